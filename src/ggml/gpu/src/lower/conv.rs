//! Convolutions, pooling and upscaling.

use ggml_abi::{Layout, Tensor, ggml_op_pool, ggml_prec, ggml_scale_flag, ggml_scale_mode, ggml_type};
use ggml_ops::{
    Col2im1d, Conv2d, Conv2dDw, Conv3d, ConvParams, ConvTranspose1d, Im2col, Im2col3d, PoolParams, Upscale,
};

use super::mul_mat::Operands;
use super::{Lowering, Output, as_uint, require};
use crate::{Call, View};

/// The most scratch memory that the im2col of one convolution takes.
const MAX_IM2COL_BYTES: usize = 64 << 20;

/// A sliding window along up to three dimensions. The last entry is for channels.
#[derive(Clone, Copy)]
struct Window {
    taps: [usize; 4],
    strides: [usize; 4],
    padding: [usize; 4],
    dilation: [usize; 4],
}

impl Window {
    const POINT: Self = Self { taps: [1; 4], strides: [1; 4], padding: [0; 4], dilation: [1; 4] };

    fn of_conv<const N: usize>(conv: ConvParams<N>, kernel: Tensor, n_dims: usize) -> Self {
        let mut window = Self::POINT;
        for dim in 0..n_dims {
            window.taps[dim] = kernel.ne()[dim];
            window.strides[dim] = as_uint(conv.stride[dim]).max(1);
            window.padding[dim] = as_uint(conv.padding[dim]);
            window.dilation[dim] = as_uint(conv.dilation[dim]).max(1);
        }
        window
    }

    fn of_pool<const N: usize>(pool: PoolParams<N>) -> Self {
        let mut window = Self::POINT;
        for dim in 0..N {
            window.taps[dim] = as_uint(pool.size[dim]);
            window.strides[dim] = as_uint(pool.stride[dim]);
            window.padding[dim] = as_uint(pool.padding[dim]);
        }
        window
    }

    fn call(self, variant: &str, image: View) -> Call {
        Call::new("conv.c")
            .flag(variant)
            .reads("IMAGE", image)
            .uvec4("TAPS", self.taps)
            .uvec4("STRIDES", self.strides)
            .uvec4("PADDING", self.padding)
            .uvec4("DILATION", self.dilation)
    }
}

/// The patches that a kernel covers in a batch of images.
pub struct Patches {
    input: View,
    /// The first image, as x, y, z and channel.
    image: View,
    n_images: usize,
    image_stride: usize,
    window: Window,
    /// How many windows lie along each dimension.
    n_windows: [usize; 4],
}

impl Patches {
    fn in_1d(input: View, window: Window, width: usize) -> Self {
        let Layout { ty, ne: [ne0, n_channels, n_images, _], nb: [nb0, nb1, image_stride, _] } = input.layout;
        let image = input.with_layout(Layout { ty, ne: [ne0, 1, 1, n_channels], nb: [nb0, 0, 0, nb1] });
        Self { input, image, n_images, image_stride, window, n_windows: [width, 1, 1, 1] }
    }

    fn in_2d(input: View, window: Window, [width, height]: [usize; 2]) -> Self {
        let Layout { ty, ne: [ne0, ne1, n_channels, n_images], nb: [nb0, nb1, nb2, image_stride] } = input.layout;
        let image = input.with_layout(Layout { ty, ne: [ne0, ne1, 1, n_channels], nb: [nb0, nb1, 0, nb2] });
        Self { input, image, n_images, image_stride, window, n_windows: [width, height, 1, 1] }
    }

    fn in_3d(input: View, window: Window, [width, height, depth]: [usize; 3], n_channels: usize) -> Option<Self> {
        let [ne0, ne1, ne2, ne3] = input.ne;
        Some(Self {
            input,
            image: input.part([0; 4], [ne0, ne1, ne2, n_channels]),
            n_images: ne3.checked_div(n_channels)?,
            image_stride: n_channels * input.nb[3],
            window,
            n_windows: [width, height, depth, 1],
        })
    }

    /// The window, over all channels.
    fn full_window(&self) -> Window {
        let mut window = self.window;
        window.taps[3] = self.image.ne[3];
        window
    }

    fn patch_len(&self) -> usize {
        self.full_window().taps.iter().product()
    }

    /// In one image.
    fn n_patches(&self) -> usize {
        self.n_windows.iter().product()
    }
}

impl Lowering<'_> {
    pub(super) fn patches_of_im2col(&self, op: Im2col<Tensor>, result: View) -> Option<Patches> {
        let input = self.view(op.input)?;
        let [_, width, height, _] = result.ne;
        if op.is_2d {
            Some(Patches::in_2d(input, Window::of_conv(op.conv, op.kernel, 2), [width, height]))
        } else {
            Some(Patches::in_1d(input, Window::of_conv(op.conv, op.kernel, 1), width))
        }
    }

    pub(super) fn patches_of_im2col_3d(&self, op: Im2col3d<Tensor>, result: View) -> Option<Patches> {
        let input = self.view(op.input)?;
        let [_, width, height, ne3] = result.ne;
        let depth = ne3.checked_div(input.ne[3].checked_div(op.n_channels)?)?;
        Patches::in_3d(input, Window::of_conv(op.conv, op.kernel, 3), [width, height, depth], op.n_channels)
    }

    /// Fills `columns`, which is `[patch_len, n_patches, n_images]`, with the patches from `first` on.
    fn gather_patches(&mut self, patches: &Patches, first: usize, columns: View) -> Option<()> {
        let call = patches
            .full_window()
            .call("IM2COL", patches.image)
            .also_uses(patches.input, columns)
            .uvec4("WINDOWS", patches.n_windows)
            .uint("image_stride", patches.image_stride)
            .uint("first_window", first);
        self.each_element(call, &Output::plain(columns))
    }

    pub(super) fn im2col(&mut self, patches: Patches, result: View) -> Option<()> {
        let columns = result.reshaped([patches.patch_len(), patches.n_patches(), patches.n_images, 1]);
        require(result.is_contiguous() && columns.n_elements() == result.n_elements())?;
        self.gather_patches(&patches, 0, columns)
    }

    pub(super) fn conv_2d(&mut self, op: Conv2d<Tensor>, result: View) -> Option<()> {
        let [width, height, n_filters, n_images] = result.ne;
        require(height == 1 || result.nb[1] == width * result.nb[0])?;
        let patches = Patches::in_2d(self.view(op.input)?, Window::of_conv(op.conv, op.kernel, 2), [width, height]);
        let by_patch = result.permuted([1, 3, 0, 2]).part([0; 4], [n_filters, width * height, n_images, 1]);
        self.conv_by_mul_mat(op.kernel, &patches, by_patch)
    }

    pub(super) fn conv_3d(&mut self, op: Conv3d<Tensor>, result: View) -> Option<()> {
        require(result.is_contiguous())?;
        let [width, height, depth, _] = result.ne;
        let window = Window::of_conv(op.conv, op.kernel, 3);
        let patches = Patches::in_3d(self.view(op.input)?, window, [width, height, depth], op.n_channels)?;
        let by_patch = result.reshaped([patches.n_patches(), op.n_filters, patches.n_images, 1]).transposed();
        self.conv_by_mul_mat(op.kernel, &patches, by_patch)
    }

    /// im2col and a mul_mat, for some of the patches at a time. The result is `[n_filters, n_patches, n_images]`.
    fn conv_by_mul_mat(&mut self, kernel: Tensor, patches: &Patches, result: View) -> Option<()> {
        let [n_filters, n_patches, n_images, _] = result.ne;
        let patch_len = patches.patch_len();
        if patch_len == 0 {
            return self.epilogue_only(&Output::filled(result, 0.0));
        }
        require(kernel.is_contiguous())?;
        let weights = self.view(kernel)?.reshaped([patch_len, n_filters, 1, 1]);
        let at_once = (MAX_IM2COL_BYTES / (4 * patch_len * n_images)).clamp(1, n_patches);
        let scratch = self.scratch(ggml_type::F32, [patch_len, at_once, n_images, 1]);
        for first in (0..n_patches).step_by(at_once) {
            let count = at_once.min(n_patches - first);
            let activations = scratch.reshaped([patch_len, count, n_images, 1]);
            self.gather_patches(patches, first, activations)?;
            let output = Output::plain(result.part([0, first, 0, 0], [n_filters, count, n_images, 1]));
            self.mul_mat_views(Operands { weights, activations, ids: None, src_prec: ggml_prec::F16 }, &output)?;
        }
        Some(())
    }

    pub(super) fn conv_2d_dw(&mut self, op: Conv2dDw<Tensor>, output: &Output) -> Option<()> {
        let call = Window::of_conv(op.conv, op.kernel, 2).call("CONV_2D_DW", self.view(op.input)?);
        self.each_element(call.reads("WEIGHTS", self.view(op.kernel)?), output)
    }

    pub(super) fn conv_transpose_1d(&mut self, op: ConvTranspose1d<Tensor>, result: View) -> Option<()> {
        let as_2d = |view: View| view.permuted([0, 2, 3, 1]);
        self.conv_transpose(as_2d(self.view(op.kernel)?), as_2d(self.view(op.input)?), op.conv.stride[0], as_2d(result))
    }

    pub(super) fn conv_transpose(&mut self, kernel: View, input: View, stride: i32, result: View) -> Option<()> {
        let window = Window { taps: kernel.ne, strides: [as_uint(stride).max(1); 4], ..Window::POINT };
        self.each_element(window.call("CONV_TRANSPOSE", input).reads("WEIGHTS", kernel), &Output::plain(result))
    }

    pub(super) fn col2im_1d(&mut self, op: Col2im1d<Tensor>, output: &Output) -> Option<()> {
        let window = Window {
            taps: [op.patches.ne()[0].checked_div(op.n_channels)?, 1, 1, 1],
            strides: [as_uint(op.stride).max(1); 4],
            padding: [op.padding; 4],
            ..Window::POINT
        };
        self.each_element(window.call("COL2IM_1D", self.view(op.patches)?), output)
    }

    pub(super) fn pool<const N: usize>(&mut self, input: Tensor, pool: PoolParams<N>, output: &Output) -> Option<()> {
        let variant = match pool.kind {
            ggml_op_pool::MAX => "POOL_MAX",
            // Only in two dimensions does ggml's average count the padding.
            _ if N == 1 => "POOL_AVG",
            _ => "POOL_AVG_WITH_PADDING",
        };
        self.each_element(Window::of_pool(pool).call(variant, self.view(input)?), output)
    }

    pub(super) fn upscale(&mut self, op: Upscale<Tensor>, output: &Output) -> Option<()> {
        let image = self.view(op.input)?;
        require(!image.is_empty())?;
        let filter = op.filter()?;
        let radius = match filter {
            ggml_scale_mode::NEAREST => 0,
            ggml_scale_mode::BILINEAR => 1,
            ggml_scale_mode::BICUBIC => 2,
        };
        let aligns_corners = op.has_flag(ggml_scale_flag::ALIGN_CORNERS);
        let mut call = Call::new("upscale.c")
            .reads("IMAGE", image)
            .constant("RADIUS", radius)
            .flag_if(filter == ggml_scale_mode::BILINEAR && op.has_flag(ggml_scale_flag::ANTIALIAS), "ANTIALIASED")
            .float("offset", if aligns_corners { 0.0 } else { 0.5 });
        for (dim, (from, to)) in image.ne.into_iter().zip(output.view.ne).enumerate() {
            let ends = usize::from(aligns_corners && dim < 2 && from > 1 && to > 1);
            call = call.float(&format!("scale{dim}"), (to - ends) as f32 / (from - ends) as f32);
        }
        self.each_element(call, output)
    }
}
