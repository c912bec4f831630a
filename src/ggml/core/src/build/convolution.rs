//! Convolutions: as one node, or as a `mul_mat` with the patches that `im2col` lays out in rows.

use ggml_abi::ggml_type::*;
use ggml_abi::{Tensor, ggml_type};
use ggml_ops::{
    Col2im1d, Conv2d, Conv2dDw, Conv3d, ConvParams, ConvTranspose1d, ConvTranspose2d, Im2col, Im2col3d, Op,
};

use crate::Context;

fn widen(conv: ConvParams<1>) -> ConvParams<2> {
    ConvParams::new([conv.stride[0], 0], [conv.padding[0], 0], [conv.dilation[0], 0])
}

/// Patches meet the kernel in a `mul_mat`, which cannot mix the two kinds of 16-bit float.
fn patch_type(kernel: Tensor) -> ggml_type {
    if kernel.ty() == BF16 { F32 } else { F16 }
}

impl Context {
    pub fn im2col(self, kernel: Tensor, input: Tensor, conv: ConvParams<2>, is_2d: bool, ty: ggml_type) -> Tensor {
        self.node(Op::Im2col(Im2col { kernel, input, conv, is_2d, ty }))
    }

    pub fn im2col_3d(
        self,
        kernel: Tensor,
        input: Tensor,
        n_channels: usize,
        conv: ConvParams<3>,
        ty: ggml_type,
    ) -> Tensor {
        self.node(Op::Im2col3d(Im2col3d { kernel, input, conv, n_channels, ty }))
    }

    /// Each patch times each of the kernel's filters, in the shape `ne`, whose last dimension counts the filters.
    fn filter_patches(self, patches: Tensor, kernel: Tensor, ne: [usize; 4]) -> Tensor {
        let len = patches.ne()[0];
        let patches = self.reshape(patches, [len, patches.n_rows(), 1, 1]);
        let filtered = self.mul_mat(patches, self.reshape(kernel, [len, ne[3], 1, 1]));
        let swapped = self.permute(self.reshape(filtered, ne), [0, 1, 3, 2]);
        self.cont(swapped, swapped.ne())
    }

    pub fn conv_1d(self, kernel: Tensor, input: Tensor, conv: ConvParams<1>) -> Tensor {
        let patches = self.im2col(kernel, input, widen(conv), false, patch_type(kernel));
        let ([len, width, batch, _], n_filters) = (patches.ne(), kernel.ne()[2]);
        let patches = self.reshape(patches, [len, width * batch, 1, 1]);
        let filtered = self.mul_mat(patches, self.reshape(kernel, [len, n_filters, 1, 1]));
        let swapped = self.permute(self.reshape(filtered, [width, batch, n_filters, 1]), [0, 2, 1, 3]);
        self.cont(swapped, swapped.ne())
    }

    pub fn conv_2d(self, kernel: Tensor, input: Tensor, conv: ConvParams<2>) -> Tensor {
        let patches = self.im2col(kernel, input, conv, true, patch_type(kernel));
        let [_, width, height, batch] = patches.ne();
        self.filter_patches(patches, kernel, [width, height, batch, kernel.ne()[3]])
    }

    pub fn conv_3d(self, kernel: Tensor, input: Tensor, n_channels: usize, conv: ConvParams<3>) -> Tensor {
        let patches = self.im2col_3d(kernel, input, n_channels, conv, patch_type(kernel));
        let [width, height, depth] = conv.output_shape(kernel.layout(), input.layout()).expect("im2col has checked it");
        let [n_filters, batch] = [kernel, input].map(|operand| operand.ne()[3] / n_channels);
        let result = self.filter_patches(patches, kernel, [width * height, depth, batch, n_filters]);
        self.reshape(result, [width, height, depth, n_filters * batch])
    }

    pub fn conv_1d_dw(self, kernel: Tensor, input: Tensor, conv: ConvParams<1>) -> Tensor {
        let [len, n_channels, batch, _] = input.ne();
        let channels = self.reshape(input, [len, 1, n_channels, batch]);
        let filtered = self.mul_mat(self.im2col(kernel, channels, widen(conv), false, patch_type(kernel)), kernel);
        self.reshape(filtered, [filtered.ne()[0], n_channels, 1, 1])
    }

    pub fn conv_2d_dw(self, kernel: Tensor, input: Tensor, conv: ConvParams<2>) -> Tensor {
        let ([k0, k1, k2, k3], [i0, i1, n_channels, batch]) = (kernel.ne(), input.ne());
        let planes = self.reshape(input, [i0, i1, 1, n_channels * batch]);
        let patches = self.im2col(self.reshape(kernel, [k0, k1, 1, k2 * k3]), planes, conv, true, patch_type(kernel));
        let [len, width, height, _] = patches.ne();
        let patches = self.reshape(patches, [len, width * height, n_channels, batch]);
        let filtered = self.mul_mat(self.reshape(kernel, [len, 1, k2 * k3, 1]), patches);
        self.reshape(filtered, [width, height, n_channels, batch])
    }

    pub fn conv_2d_dw_direct(self, kernel: Tensor, input: Tensor, conv: ConvParams<2>) -> Tensor {
        self.node(Op::Conv2dDw(Conv2dDw { kernel, input, conv }))
    }

    pub fn conv_2d_direct(self, kernel: Tensor, input: Tensor, conv: ConvParams<2>) -> Tensor {
        self.node(Op::Conv2d(Conv2d { kernel, input, conv }))
    }

    pub fn conv_3d_direct(
        self,
        kernel: Tensor,
        input: Tensor,
        conv: ConvParams<3>,
        [n_channels, batch, n_filters]: [usize; 3],
    ) -> Tensor {
        self.node(Op::Conv3d(Conv3d { kernel, input, conv, n_channels, batch, n_filters }))
    }

    pub fn conv_transpose_1d(self, kernel: Tensor, input: Tensor, conv: ConvParams<1>) -> Tensor {
        self.node(Op::ConvTranspose1d(ConvTranspose1d { kernel, input, conv }))
    }

    pub fn conv_transpose_2d(self, kernel: Tensor, input: Tensor, stride: i32) -> Tensor {
        self.node(Op::ConvTranspose2d(ConvTranspose2d { kernel, input, stride }))
    }

    pub fn col2im_1d(self, patches: Tensor, stride: i32, n_channels: usize, padding: usize) -> Tensor {
        self.node(Op::Col2im1d(Col2im1d { patches, stride, n_channels, padding }))
    }
}
