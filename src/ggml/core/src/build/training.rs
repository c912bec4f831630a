//! Losses, the steps of optimizers, and the operators that only gradients need.

use ggml_abi::ggml_type::*;
use ggml_abi::*;

use super::{Pooling, Target, Window};
use crate::Context;

impl Context {
    pub fn cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor {
        check!(logits, labels => logits.same_shape(labels));
        node!(self.tensor(logits.ty(), [1; 4]), CROSS_ENTROPY_LOSS(logits, labels))
    }

    pub fn cross_entropy_back(self, gradient: Tensor, logits: Tensor, labels: Tensor) -> Tensor {
        check!(gradient, logits, labels => gradient.is_scalar(), logits.same_shape(labels));
        node!(self.tensor_like(logits), CROSS_ENTROPY_LOSS_BACK(gradient, logits, labels))
    }

    /// `SILU_BACK` or `SIGMOID_BACK`.
    pub fn activation_back(self, op: ggml_op, gradient: Tensor, input: Tensor) -> Tensor {
        node!(self.tensor_like(gradient), (op)(gradient, input))
    }

    pub fn rms_norm_back(self, gradient: Tensor, input: Tensor, eps: f32) -> Tensor {
        node!(self.tensor_like(gradient), RMS_NORM_BACK(gradient, input)[eps])
    }

    pub fn soft_max_back(self, gradient: Tensor, output: Tensor, scale: f32, max_bias: f32, target: Target) -> Tensor {
        node!(self.target(gradient, target), SOFT_MAX_BACK(gradient, output)[scale, max_bias])
    }

    /// The sum of the parts of `a` that have the shape of `tile`.
    pub fn repeat_back(self, a: Tensor, tile: Tensor) -> Tensor {
        check!(a, tile => tile.can_repeat(a));
        node!(self.tensor(a.ty(), tile.ne()), REPEAT_BACK(a))
    }

    pub fn get_rows_back(self, gradient: Tensor, ids: Tensor, table: Tensor) -> Tensor {
        check!(gradient, ids, table =>
            gradient.is_matrix() && table.is_matrix() && gradient.ne()[0] == table.ne()[0],
            ids.is_vector() && ids.ty() == I32);
        node!(self.tensor(F32, table.ne()), GET_ROWS_BACK(gradient, ids))
    }

    /// `ne` is the shape of the convolution's input.
    pub fn im2col_back(
        self,
        gradient: Tensor,
        kernel: Tensor,
        ne: [usize; 4],
        window: Window<2>,
        is_2d: bool,
    ) -> Tensor {
        window.store(node!(self.tensor(F32, ne), IM2COL_BACK(gradient, kernel)), &[is_2d.into()])
    }

    pub fn pool_2d_back(self, gradient: Tensor, input: Tensor, pooling: Pooling<2>) -> Tensor {
        pooling.store(node!(self.tensor(F32, input.ne()), POOL_2D_BACK(gradient, input)))
    }

    /// Updates a parameter in place, with the running means of its gradient and of that one's square.
    pub fn adamw_step(self, parameter: Tensor, gradient: Tensor, moments: [Tensor; 2], settings: Tensor) -> Tensor {
        check!(parameter, moments => moments.iter().all(|&moment| parameter.same_shape(moment)));
        let result = self.step(parameter, gradient, settings, 7);
        node!(result, OPT_STEP_ADAMW(parameter, gradient, moments[0], moments[1], settings))
    }

    pub fn sgd_step(self, parameter: Tensor, gradient: Tensor, settings: Tensor) -> Tensor {
        node!(self.step(parameter, gradient, settings, 2), OPT_STEP_SGD(parameter, gradient, settings))
    }

    fn step(self, parameter: Tensor, gradient: Tensor, settings: Tensor, n_settings: usize) -> Tensor {
        check!(parameter, gradient, settings, n_settings =>
            parameter.has_flag(ggml_tensor_flag::PARAM) && parameter.same_shape(gradient),
            settings.ty() == F32 && settings.n_elements() == n_settings);
        self.view_all(parameter)
    }
}
