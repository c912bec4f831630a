//! Functions of single elements, and of the elements at one position in two tensors.

use ggml_abi::{Tensor, ggml_glu_op, ggml_op, ggml_type, ggml_unary_op};
use ggml_ops::{Add, AddId, Arange, Binary, Clamp, Fill, Glu, LeakyRelu, Map, Op, Scale, Unary, XieluParams};

use super::Target;
use crate::Context;

impl Context {
    /// `DUP`, `SQR`, `SQRT`, `LOG`, `SIN` or `COS`.
    pub fn map(self, kind: ggml_op, a: Tensor, target: Target) -> Tensor {
        let op = match kind {
            ggml_op::DUP => Op::Dup,
            ggml_op::SQR => Op::Sqr,
            ggml_op::SQRT => Op::Sqrt,
            ggml_op::LOG => Op::Log,
            ggml_op::SIN => Op::Sin,
            ggml_op::COS => Op::Cos,
            _ => panic!("{kind:?} is no function of one element"),
        };
        self.node_at(target, a, op(Map { a }))
    }

    pub fn unary(self, function: ggml_unary_op, a: Tensor, target: Target) -> Tensor {
        self.node_at(target, a, Op::Unary(Unary::new(function, a)))
    }

    /// `ADD`, `SUB`, `MUL` or `DIV`.
    pub fn binary(self, kind: ggml_op, a: Tensor, b: Tensor, target: Target) -> Tensor {
        let op = match kind {
            ggml_op::ADD => Op::Add(Add::new(a, b)),
            ggml_op::SUB => Op::Sub(Binary { a, b }),
            ggml_op::MUL => Op::Mul(Binary { a, b }),
            ggml_op::DIV => Op::Div(Binary { a, b }),
            _ => panic!("{kind:?} is no function of two elements"),
        };
        self.node_at(target, a, op)
    }

    pub fn add_cast(self, a: Tensor, b: Tensor, ty: ggml_type) -> Tensor {
        self.node(Op::Add(Add { a, b, ty }))
    }

    pub fn add_id(self, a: Tensor, table: Tensor, ids: Tensor) -> Tensor {
        self.node(Op::AddId(AddId { a, table, ids }))
    }

    pub fn scale(self, a: Tensor, scale: f32, bias: f32, target: Target) -> Tensor {
        self.node_at(target, a, Op::Scale(Scale { a, scale, bias }))
    }

    pub fn clamp(self, a: Tensor, min: f32, max: f32, target: Target) -> Tensor {
        self.node_at(target, a, Op::Clamp(Clamp { a, min, max }))
    }

    pub fn fill(self, a: Tensor, value: f32, target: Target) -> Tensor {
        self.node_at(target, a, Op::Fill(Fill { a, value }))
    }

    pub fn leaky_relu(self, a: Tensor, negative_slope: f32, target: Target) -> Tensor {
        self.node_at(target, a, Op::LeakyRelu(LeakyRelu { a, negative_slope }))
    }

    /// The alphas are as trained.
    pub fn xielu(self, a: Tensor, alpha_n: f32, alpha_p: f32, beta: f32, eps: f32) -> Tensor {
        let xielu = XieluParams::from_trained(alpha_n, alpha_p, beta, eps);
        self.node(Op::Unary(Unary { a, function: ggml_unary_op::XIELU, xielu }))
    }

    /// The activation of one half of each row, times the other half. `swapped` activates the second half.
    pub fn glu_of_halves(self, function: ggml_glu_op, a: Tensor, swapped: bool) -> Tensor {
        self.node(Op::Glu(Glu { swapped, ..Glu::new(function, a, None) }))
    }

    pub fn glu(self, function: ggml_glu_op, gate: Tensor, up: Option<Tensor>) -> Tensor {
        self.node(Op::Glu(Glu::new(function, gate, up)))
    }

    /// `SWIGLU_OAI` or `SWIGLU_CLAMP`.
    pub fn clamped_glu(
        self,
        function: ggml_glu_op,
        gate: Tensor,
        up: Option<Tensor>,
        alpha: f32,
        limit: f32,
    ) -> Tensor {
        self.node(Op::Glu(Glu { alpha, limit, ..Glu::new(function, gate, up) }))
    }

    pub fn arange(self, start: f32, stop: f32, step: f32) -> Tensor {
        self.node(Op::Arange(Arange { start, stop, step }))
    }
}
