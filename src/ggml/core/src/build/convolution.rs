//! Convolutions: as one node, or as a matrix product with the patches that `im2col` lays out in rows.

use ggml_abi::ggml_type::*;
use ggml_abi::*;

use crate::Context;

/// How a kernel moves along each of `N` dimensions.
#[derive(Clone, Copy, Debug)]
pub struct Window<const N: usize> {
    pub stride: [i32; N],
    pub padding: [i32; N],
    pub dilation: [i32; N],
}

impl<const N: usize> Window<N> {
    pub fn new(stride: [i32; N], padding: [i32; N], dilation: [i32; N]) -> Self {
        Self { stride, padding, dilation }
    }

    /// The number of places for the kernel along a dimension.
    fn places(self, dim: usize, kernel: Tensor, input: Tensor) -> usize {
        let [stride, padding, dilation] =
            [self.stride, self.padding, self.dilation].map(|values| i64::from(values[dim]));
        let reach = dilation * (kernel.ne()[dim] as i64 - 1) + 1;
        let places = (input.ne()[dim] as i64 + 2 * padding - reach).checked_div(stride).map_or(0, |steps| steps + 1);
        check!(kernel, input, self => places > 0);
        places as usize
    }

    /// Stores the window at the start of a node's `op_params`, followed by `more`.
    pub(super) fn store(self, node: Tensor, more: &[i32]) -> Tensor {
        let window = [self.stride, self.padding, self.dilation];
        window.as_flattened().iter().chain(more).enumerate().for_each(|(index, &value)| node.set_param(index, value));
        node
    }
}

impl Window<1> {
    fn widen(self) -> Window<2> {
        Window::new([self.stride[0], 0], [self.padding[0], 0], [self.dilation[0], 0])
    }
}

/// Patches meet the kernel in a product, which cannot mix the two kinds of 16-bit float.
fn patch_type(kernel: Tensor) -> ggml_type {
    if kernel.ty() == BF16 { F32 } else { F16 }
}

impl Context {
    /// The patches of `input` that the kernel covers, one a row.
    pub fn im2col(self, kernel: Tensor, input: Tensor, window: Window<2>, is_2d: bool, ty: ggml_type) -> Tensor {
        let ([k0, k1, k2, _], [_, i1, i2, i3]) = (kernel.ne(), input.ne());
        check!(kernel, input => if is_2d { k2 == i2 } else { k1 == i1 && i3 == 1 });
        let places = |dim| window.places(dim, kernel, input);
        let ne = if is_2d { [k0 * k1 * k2, places(0), places(1), i3] } else { [k0 * k1, places(0), i2, 1] };
        window.store(node!(self.tensor(ty, ne), IM2COL(kernel, input)), &[is_2d.into()])
    }

    /// The last dimension of the kernel and of the input holds groups of `n_channels`.
    pub fn im2col_3d(
        self,
        kernel: Tensor,
        input: Tensor,
        n_channels: usize,
        window: Window<3>,
        ty: ggml_type,
    ) -> Tensor {
        check!(n_channels => (1..=i32::MAX as usize).contains(&n_channels));
        let [k0, k1, k2, _] = kernel.ne();
        let [width, height, depth] = [0, 1, 2].map(|dim| window.places(dim, kernel, input));
        let ne = [k0 * k1 * k2 * n_channels, width, height, depth * (input.ne()[3] / n_channels)];
        window.store(node!(self.tensor(ty, ne), IM2COL_3D(kernel, input)), &[n_channels as i32])
    }

    /// Each patch times each of the kernel's filters, in the shape `ne`, whose last dimension counts the filters.
    fn filter_patches(self, patches: Tensor, kernel: Tensor, ne: [usize; 4]) -> Tensor {
        let len = patches.ne()[0];
        let patches = self.reshape(patches, [len, patches.n_rows(), 1, 1]);
        let product = self.mul_mat(patches, self.reshape(kernel, [len, ne[3], 1, 1]));
        let swapped = self.permute(self.reshape(product, ne), [0, 1, 3, 2]);
        self.contiguous(swapped, swapped.ne())
    }

    pub fn conv_1d(self, kernel: Tensor, input: Tensor, window: Window<1>) -> Tensor {
        let patches = self.im2col(kernel, input, window.widen(), false, patch_type(kernel));
        let ([len, width, batch, _], n_filters) = (patches.ne(), kernel.ne()[2]);
        let patches = self.reshape(patches, [len, width * batch, 1, 1]);
        let product = self.mul_mat(patches, self.reshape(kernel, [len, n_filters, 1, 1]));
        let swapped = self.permute(self.reshape(product, [width, batch, n_filters, 1]), [0, 2, 1, 3]);
        self.contiguous(swapped, swapped.ne())
    }

    pub fn conv_2d(self, kernel: Tensor, input: Tensor, window: Window<2>) -> Tensor {
        let patches = self.im2col(kernel, input, window, true, patch_type(kernel));
        let [_, width, height, batch] = patches.ne();
        self.filter_patches(patches, kernel, [width, height, batch, kernel.ne()[3]])
    }

    pub fn conv_3d(self, kernel: Tensor, input: Tensor, n_channels: usize, window: Window<3>) -> Tensor {
        let patches = self.im2col_3d(kernel, input, n_channels, window, patch_type(kernel));
        let [width, height, depth] = [0, 1, 2].map(|dim| window.places(dim, kernel, input));
        let [n_filters, batch] = [kernel, input].map(|operand| operand.ne()[3] / n_channels);
        let result = self.filter_patches(patches, kernel, [width * height, depth, batch, n_filters]);
        self.reshape(result, [width, height, depth, n_filters * batch])
    }

    pub fn depthwise_conv_1d(self, kernel: Tensor, input: Tensor, window: Window<1>) -> Tensor {
        let [len, n_channels, batch, _] = input.ne();
        let channels = self.reshape(input, [len, 1, n_channels, batch]);
        let product = self.mul_mat(self.im2col(kernel, channels, window.widen(), false, patch_type(kernel)), kernel);
        self.reshape(product, [product.ne()[0], n_channels, 1, 1])
    }

    pub fn depthwise_conv_2d(self, kernel: Tensor, input: Tensor, window: Window<2>) -> Tensor {
        let ([k0, k1, k2, k3], [i0, i1, n_channels, batch]) = (kernel.ne(), input.ne());
        let planes = self.reshape(input, [i0, i1, 1, n_channels * batch]);
        let patches = self.im2col(self.reshape(kernel, [k0, k1, 1, k2 * k3]), planes, window, true, patch_type(kernel));
        let [len, width, height, _] = patches.ne();
        let patches = self.reshape(patches, [len, width * height, n_channels, batch]);
        let product = self.mul_mat(self.reshape(kernel, [len, 1, k2 * k3, 1]), patches);
        self.reshape(product, [width, height, n_channels, batch])
    }

    /// If the input has its channels innermost, so does the result.
    pub fn direct_depthwise_conv_2d(self, kernel: Tensor, input: Tensor, window: Window<2>) -> Tensor {
        let [_, _, n_channels, batch] = input.ne();
        check!(kernel, input => kernel.ne()[2..] == [1, n_channels], !input.ty().is_quantized());
        let [width, height] = [0, 1].map(|dim| window.places(dim, kernel, input));
        let result = self.tensor(input.ty(), [width, height, n_channels, batch]);
        if input.is_contiguous_channels() {
            let [channel, x, y, image] = input.ty().strides([n_channels, width, height, batch]);
            field!(result.nb = [x, y, channel, image]);
        }
        window.store(node!(result, CONV_2D_DW(kernel, input)), &[])
    }

    pub fn direct_conv_2d(self, kernel: Tensor, input: Tensor, window: Window<2>) -> Tensor {
        check!(kernel, input => kernel.ne()[2] == input.ne()[2]);
        let [width, height] = [0, 1].map(|dim| window.places(dim, kernel, input));
        let result = self.tensor(input.ty(), [width, height, kernel.ne()[3], input.ne()[3]]);
        window.store(node!(result, CONV_2D(kernel, input)), &[])
    }

    /// `counts` are those of the channels, the batch and the filters.
    pub fn direct_conv_3d(self, kernel: Tensor, input: Tensor, window: Window<3>, counts: [i32; 3]) -> Tensor {
        check!(counts => counts.iter().all(|&count| count >= 0));
        let [n_channels, batch, n_filters] = counts.map(|count| count as usize);
        check!(kernel, input, counts => kernel.ne()[3] == n_channels * n_filters, input.ne()[3] == n_channels * batch);
        let [width, height, depth] = [0, 1, 2].map(|dim| window.places(dim, kernel, input));
        let result = self.tensor(F32, [width, height, depth, n_filters * batch]);
        window.store(node!(result, CONV_3D(kernel, input)), &counts)
    }

    pub fn transposed_conv_1d(self, kernel: Tensor, input: Tensor, window: Window<1>) -> Tensor {
        let ([width, n_filters, ..], [len, n_channels, ..]) = (kernel.ne(), input.ne());
        check!(kernel, input, window =>
            input.is_matrix() && kernel.ne()[2..] == [n_channels, 1],
            window.padding == [0] && window.dilation == [1]);
        let result = self.tensor(F32, [spread(len, window.stride[0], width), n_filters, 1, 1]);
        window.store(node!(result, CONV_TRANSPOSE_1D(kernel, input)), &[])
    }

    pub fn transposed_conv_2d(self, kernel: Tensor, input: Tensor, stride: i32) -> Tensor {
        check!(kernel, input => kernel.ne()[3] == input.ne()[2]);
        let [width, height] = [0, 1].map(|dim| spread(input.ne()[dim], stride, kernel.ne()[dim]));
        let result = self.tensor(F32, [width, height, kernel.ne()[2], input.ne()[3]]);
        node!(result, CONV_TRANSPOSE_2D(kernel, input)[stride])
    }

    /// Adds up overlapping patches, and cuts `padding` off both ends.
    pub fn col2im_1d(self, patches: Tensor, stride: i32, n_channels: usize, padding: usize) -> Tensor {
        let [len, n_patches, ..] = patches.ne();
        check!(patches, stride, n_channels =>
            patches.is_matrix() && patches.is_contiguous() && matches!(patches.ty(), F32 | F16 | BF16),
            stride > 0 && len > 0 && len.is_multiple_of(n_channels));
        let width = spread(n_patches, stride, len / n_channels).saturating_sub(padding.saturating_mul(2));
        check!(patches, padding => width > 0);
        node!(self.tensor(patches.ty(), [width, n_channels, 1, 1]), COL2IM_1D(patches)[stride, n_channels, padding])
    }
}

/// The length that `count` kernels of this width cover, `stride` apart.
fn spread(count: usize, stride: i32, width: usize) -> usize {
    ((count as i64 - 1) * i64::from(stride) + width as i64) as usize
}
