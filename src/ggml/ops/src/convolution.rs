//! Convolutions, and `im2col`, which lays out their patches as rows for a `mul_mat`.

use ggml_abi::ggml_type::*;
use ggml_abi::{Layout, ggml_type};

use crate::{Operand, Operator, Result, fits_i32, is_float, require, result};

params! {
    /// How a kernel moves along each of `N` dimensions.
    pub struct ConvParams<const N: usize> {
        stride: [i32; N] = 0,
        padding: [i32; N] = N,
        dilation: [i32; N] = 2 * N,
    }
}

impl<const N: usize> ConvParams<N> {
    pub fn new(stride: [i32; N], padding: [i32; N], dilation: [i32; N]) -> Self {
        Self { stride, padding, dilation }
    }

    /// The length of the output along a dimension.
    pub fn output_len(self, dim: usize, kernel: Layout, input: Layout) -> Result<usize> {
        let [stride, padding, dilation] = [self.stride, self.padding, self.dilation].map(|it| i64::from(it[dim]));
        let reach = dilation * (kernel.ne[dim] as i64 - 1) + 1;
        let len = (input.ne[dim] as i64 + 2 * padding - reach).checked_div(stride).map_or(0, |steps| steps + 1);
        require(len > 0, "an input that covers the kernel")?;
        Ok(len as usize)
    }

    pub fn output_shape(self, kernel: Layout, input: Layout) -> Result<[usize; N]> {
        let mut shape = [0; N];
        for (dim, len) in shape.iter_mut().enumerate() {
            *len = self.output_len(dim, kernel, input)?;
        }
        Ok(shape)
    }

    pub(crate) fn check_bounds(self) -> Result<()> {
        let values = [self.stride, self.padding, self.dilation];
        require(values.as_flattened().iter().all(|&it| it >= 0), "no negative stride, padding or dilation")
    }
}

/// The length that `count` kernels of this width cover, `stride` apart.
fn transposed_len(count: usize, stride: i32, width: usize) -> usize {
    ((count as i64 - 1) * i64::from(stride) + width as i64) as usize
}

operator! {
    /// The patches of `input` that the kernel covers, one in each row. Only the kernel's shape is used.
    pub struct Im2col<T> {
        sources { kernel: T, input: T }
        params { conv: ConvParams<2> = 0, is_2d: bool = 6 }
        result { ty: ggml_type }
    }
}

impl<T: Operand> Operator for Im2col<T> {
    fn infer(&self) -> Result<Layout> {
        let [kernel, input] = [self.kernel, self.input].map(T::layout);
        let [k0, k1, k2, _] = kernel.ne;
        if self.is_2d {
            require(k2 == input.ne[2], "a kernel with the input's channels")?;
            let [width, height] = self.conv.output_shape(kernel, input)?;
            return result(self.ty, [k0 * k1 * k2, width, height, input.ne[3]]);
        }
        require(k1 == input.ne[1] && input.is_3d(), "a kernel with the input's channels")?;
        result(self.ty, [k0 * k1, self.conv.output_len(0, kernel, input)?, input.ne[2], 1])
    }

    fn check_bounds(&self) -> Result<()> {
        self.conv.check_bounds()
    }
}

operator! {
    /// The last dimension of the kernel and of the input holds groups of `n_channels`.
    pub struct Im2col3d<T> {
        sources { kernel: T, input: T }
        params { conv: ConvParams<3> = 0, n_channels: usize = 9 }
        result { ty: ggml_type }
    }
}

impl<T: Operand> Operator for Im2col3d<T> {
    fn infer(&self) -> Result<Layout> {
        let [kernel, input] = [self.kernel, self.input].map(T::layout);
        require(self.n_channels > 0 && fits_i32(self.n_channels), "at least one channel")?;
        let [k0, k1, k2, _] = kernel.ne;
        let [width, height, depth] = self.conv.output_shape(kernel, input)?;
        result(self.ty, [k0 * k1 * k2 * self.n_channels, width, height, depth * (input.ne[3] / self.n_channels)])
    }

    fn check_bounds(&self) -> Result<()> {
        self.conv.check_bounds()
    }
}

operator! {
    /// Adds up overlapping patches, and cuts `padding` off both ends.
    pub struct Col2im1d<T> {
        sources { patches: T }
        params { stride: i32 = 0, n_channels: usize = 1, padding: usize = 2 }
    }
}

impl<T: Operand> Operator for Col2im1d<T> {
    fn infer(&self) -> Result<Layout> {
        let patches = self.patches.layout();
        let [len, n_patches, ..] = patches.ne;
        require(patches.is_matrix() && patches.is_contiguous() && is_float(patches.ty), "a contiguous float matrix")?;
        require(self.stride > 0, "a positive stride")?;
        require(len > 0 && len.is_multiple_of(self.n_channels), "patches of whole channels")?;
        let unpadded = transposed_len(n_patches, self.stride, len / self.n_channels);
        let width = unpadded.saturating_sub(self.padding.saturating_mul(2));
        require(width > 0, "padding that leaves something")?;
        result(patches.ty, [width, self.n_channels, 1, 1])
    }
}

operator! {
    pub struct Conv2d<T> {
        sources { kernel: T, input: T }
        params { conv: ConvParams<2> = 0 }
    }
}

impl<T: Operand> Operator for Conv2d<T> {
    fn infer(&self) -> Result<Layout> {
        let [kernel, input] = [self.kernel, self.input].map(T::layout);
        require(kernel.ne[2] == input.ne[2], "a kernel with the input's channels")?;
        let [width, height] = self.conv.output_shape(kernel, input)?;
        result(input.ty, [width, height, kernel.ne[3], input.ne[3]])
    }

    fn check_bounds(&self) -> Result<()> {
        self.conv.check_bounds()
    }
}

operator! {
    /// A depthwise convolution. If the input has its channels innermost, so does the result.
    pub struct Conv2dDw<T> {
        sources { kernel: T, input: T }
        params { conv: ConvParams<2> = 0 }
    }
}

impl<T: Operand> Operator for Conv2dDw<T> {
    fn infer(&self) -> Result<Layout> {
        let [kernel, input] = [self.kernel, self.input].map(T::layout);
        let [_, _, n_channels, batch] = input.ne;
        require(kernel.ne[2..] == [1, n_channels], "one filter for each channel")?;
        require(!input.ty.is_quantized(), "an input that is not quantized")?;
        let [width, height] = self.conv.output_shape(kernel, input)?;
        if input.is_contiguous_channels() {
            return Ok(result(input.ty, [n_channels, width, height, batch])?.permuted([2, 0, 1, 3]));
        }
        result(input.ty, [width, height, n_channels, batch])
    }

    fn check_bounds(&self) -> Result<()> {
        self.conv.check_bounds()
    }
}

operator! {
    pub struct Conv3d<T> {
        sources { kernel: T, input: T }
        params { conv: ConvParams<3> = 0, n_channels: usize = 9, batch: usize = 10, n_filters: usize = 11 }
    }
}

impl<T: Operand> Operator for Conv3d<T> {
    fn infer(&self) -> Result<Layout> {
        let [kernel, input] = [self.kernel, self.input].map(T::layout);
        require([self.n_channels, self.batch, self.n_filters].into_iter().all(fits_i32), "counts below 2^31")?;
        require(kernel.ne[3] == self.n_channels * self.n_filters, "a kernel for each channel and filter")?;
        require(input.ne[3] == self.n_channels * self.batch, "a volume for each channel of the batch")?;
        let [width, height, depth] = self.conv.output_shape(kernel, input)?;
        result(F32, [width, height, depth, self.n_filters * self.batch])
    }

    fn check_bounds(&self) -> Result<()> {
        self.conv.check_bounds()
    }
}

operator! {
    pub struct ConvTranspose1d<T> {
        sources { kernel: T, input: T }
        params { conv: ConvParams<1> = 0 }
    }
}

impl<T: Operand> Operator for ConvTranspose1d<T> {
    fn infer(&self) -> Result<Layout> {
        let [kernel, input] = [self.kernel, self.input].map(T::layout);
        require(input.is_matrix() && kernel.ne[2..] == [input.ne[1], 1], "a kernel with the input's channels")?;
        require(self.conv.padding == [0] && self.conv.dilation == [1], "no padding and no dilation")?;
        result(F32, [transposed_len(input.ne[0], self.conv.stride[0], kernel.ne[0]), kernel.ne[1], 1, 1])
    }

    fn check_bounds(&self) -> Result<()> {
        require(self.conv.stride[0] > 0, "a positive stride")
    }
}

operator! {
    pub struct ConvTranspose2d<T> {
        sources { kernel: T, input: T }
        params { stride: i32 = 0 }
    }
}

impl<T: Operand> Operator for ConvTranspose2d<T> {
    fn infer(&self) -> Result<Layout> {
        let [kernel, input] = [self.kernel, self.input].map(T::layout);
        require(kernel.ne[3] == input.ne[2], "a kernel with the input's channels")?;
        let [width, height] = [0, 1].map(|dim| transposed_len(input.ne[dim], self.stride, kernel.ne[dim]));
        result(F32, [width, height, kernel.ne[2], input.ne[3]])
    }

    fn check_bounds(&self) -> Result<()> {
        require(self.stride > 0, "a positive stride")
    }
}
