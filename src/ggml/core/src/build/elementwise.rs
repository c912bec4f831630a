//! Functions of single elements, and of the elements at one position in two tensors.

use ggml_abi::ggml_type::*;
use ggml_abi::*;

use super::{Target, with_row_len};
use crate::Context;

impl Context {
    /// An operator with one operand and no options, such as `SQR`.
    pub fn map(self, op: ggml_op, a: Tensor, target: Target) -> Tensor {
        node!(self.target(a, target), (op)(a))
    }

    pub fn unary(self, function: ggml_unary_op, a: Tensor, target: Target) -> Tensor {
        check!(a => a.is_contiguous_rows());
        node!(self.target(a, target), UNARY(a)[function as i32])
    }

    /// `ADD`, `SUB`, `MUL` or `DIV`, with `b` repeated to the shape of `a`.
    pub fn arithmetic(self, op: ggml_op, a: Tensor, b: Tensor, target: Target) -> Tensor {
        check!(op, a, b => b.can_repeat(a));
        node!(self.target(a, target), (op)(a, b))
    }

    pub fn add_as(self, a: Tensor, b: Tensor, ty: ggml_type) -> Tensor {
        check!(a, b => b.can_repeat(a), a.ne()[0] == b.ne()[0], a.ty().is_quantized() || matches!(a.ty(), F16 | BF16));
        node!(self.tensor(ty, a.ne()), ADD(a, b))
    }

    pub fn add_by_id(self, a: Tensor, b: Tensor, ids: Tensor) -> Tensor {
        check!(a, b, ids => a.ne()[0] == b.ne()[0], a.ne()[1..3] == ids.ne()[..2], ids.ty() == I32);
        node!(self.tensor_like(a), ADD_ID(a, b, ids))
    }

    pub fn scale(self, a: Tensor, factor: f32, bias: f32, target: Target) -> Tensor {
        check!(a => a.is_contiguous_rows());
        node!(self.target(a, target), SCALE(a)[factor, bias])
    }

    pub fn clamp(self, a: Tensor, min: f32, max: f32, target: Target) -> Tensor {
        node!(self.target(a, target), CLAMP(a)[min, max])
    }

    pub fn fill(self, a: Tensor, value: f32, target: Target) -> Tensor {
        check!(a => matches!(a.ty(), F32 | F16), a.is_contiguous());
        node!(self.target(a, target), FILL(a)[value])
    }

    pub fn leaky_relu(self, a: Tensor, slope: f32, target: Target) -> Tensor {
        node!(self.target(a, target), LEAKY_RELU(a)[slope])
    }

    /// The alphas are as trained, before the softplus that keeps them positive.
    pub fn xielu(self, a: Tensor, alpha_n: f32, alpha_p: f32, beta: f32, eps: f32) -> Tensor {
        let softplus = |x: f32| if x > 20.0 { x } else { (1.0 + x.exp()).ln() };
        let function = ggml_unary_op::XIELU as i32;
        node!(self.tensor_like(a), UNARY(a)[function, beta + softplus(alpha_n), softplus(alpha_p), beta, eps])
    }

    /// The activation of one half of each row, times the other half. `swapped` activates the second half.
    pub fn glu_of_halves(self, function: ggml_glu_op, a: Tensor, swapped: bool) -> Tensor {
        check!(a => a.is_contiguous_from(1));
        node!(self.tensor(a.ty(), with_row_len(a.ne(), a.ne()[0] / 2)), GLU(a)[function as i32, swapped])
    }

    /// The activation of `a`, times `b`. Without `b`, the two are the halves of each row of `a`.
    pub fn glu(self, function: ggml_glu_op, a: Tensor, b: Option<Tensor>) -> Tensor {
        let Some(b) = b else { return self.glu_of_halves(function, a, false) };
        check!(a, b => a.is_contiguous_from(1), b.is_contiguous_from(1), a.same_shape(b), a.ty() == b.ty());
        node!(self.tensor_like(a), GLU(a, b)[function as i32])
    }

    /// [`glu`](Self::glu) for the functions that clamp their operands.
    pub fn clamped_glu(self, function: ggml_glu_op, a: Tensor, b: Option<Tensor>, alpha: f32, limit: f32) -> Tensor {
        let result = self.glu(function, a, b);
        result.set_param(2, alpha);
        result.set_param(3, limit);
        result
    }

    pub fn arange(self, start: f32, stop: f32, step: f32) -> Tensor {
        check!(start, stop, step => stop > start, step > 0.0);
        let len = ((stop - start) / step).ceil() as usize;
        node!(self.tensor(F32, [len, 1, 1, 1]), ARANGE()[start, stop, step])
    }
}
