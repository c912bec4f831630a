//! Losses, the steps of optimizers, and the operators that only gradients need.

use ggml_abi::{Tensor, ggml_tensor_flag};
use ggml_backend::require;
use ggml_ops::{
    ActivationBack, ConvParams, CrossEntropyLoss, CrossEntropyLossBack, GetRowsBack, Im2colBack, Op, OptStepAdamw,
    OptStepSgd, Pool2dBack, PoolParams, RepeatBack, RmsNormBack, SoftMaxBack,
};

use super::Target;
use crate::Context;

impl Context {
    pub fn cross_entropy_loss(self, logits: Tensor, labels: Tensor) -> Tensor {
        self.node(Op::CrossEntropyLoss(CrossEntropyLoss { logits, labels }))
    }

    pub fn cross_entropy_loss_back(self, gradient: Tensor, logits: Tensor, labels: Tensor) -> Tensor {
        self.node(Op::CrossEntropyLossBack(CrossEntropyLossBack { gradient, logits, labels }))
    }

    pub fn silu_back(self, gradient: Tensor, input: Tensor) -> Tensor {
        self.node(Op::SiluBack(ActivationBack { gradient, input }))
    }

    pub fn sigmoid_back(self, gradient: Tensor, input: Tensor) -> Tensor {
        self.node(Op::SigmoidBack(ActivationBack { gradient, input }))
    }

    pub fn rms_norm_back(self, gradient: Tensor, input: Tensor, eps: f32) -> Tensor {
        self.node(Op::RmsNormBack(RmsNormBack { gradient, input, eps }))
    }

    pub fn soft_max_back(self, gradient: Tensor, output: Tensor, scale: f32, max_bias: f32, target: Target) -> Tensor {
        self.node_at(target, gradient, Op::SoftMaxBack(SoftMaxBack { gradient, output, scale, max_bias }))
    }

    pub fn repeat_back(self, gradient: Tensor, tile: Tensor) -> Tensor {
        self.node(Op::RepeatBack(RepeatBack { gradient, ne: tile.ne() }))
    }

    pub fn get_rows_back(self, gradient: Tensor, ids: Tensor, table: Tensor) -> Tensor {
        self.node(Op::GetRowsBack(GetRowsBack { gradient, ids, ne: table.ne() }))
    }

    /// `ne` is the shape of the convolution's input.
    pub fn im2col_back(
        self,
        gradient: Tensor,
        kernel: Tensor,
        ne: [usize; 4],
        conv: ConvParams<2>,
        is_2d: bool,
    ) -> Tensor {
        self.node(Op::Im2colBack(Im2colBack { gradient, kernel, conv, is_2d, ne }))
    }

    pub fn pool_2d_back(self, gradient: Tensor, input: Tensor, pool: PoolParams<2>) -> Tensor {
        self.node(Op::Pool2dBack(Pool2dBack { gradient, input, pool }))
    }

    pub fn opt_step_adamw(self, weights: Tensor, gradient: Tensor, [m, v]: [Tensor; 2], settings: Tensor) -> Tensor {
        self.opt_step(weights, Op::OptStepAdamw(OptStepAdamw { weights, gradient, m, v, settings }))
    }

    pub fn opt_step_sgd(self, weights: Tensor, gradient: Tensor, settings: Tensor) -> Tensor {
        self.opt_step(weights, Op::OptStepSgd(OptStepSgd { weights, gradient, settings }))
    }

    fn opt_step(self, weights: Tensor, op: Op<Tensor>) -> Tensor {
        require!(weights.has_flag(ggml_tensor_flag::PARAM), "{weights:?} is not marked as a parameter");
        self.node_at(Target::InPlace, weights, op)
    }
}
