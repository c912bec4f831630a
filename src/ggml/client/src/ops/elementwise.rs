//! Functions of single elements, and of the elements at one position in two tensors.

use std::ops;

use ggml_abi::Tensor as Raw;
use ggml_ops::{Add, AddId, Binary, Clamp, Fill, Map, Op, Scale, XieluParams};

use crate::tensor::padded;
use crate::{Glu, Graph, Tensor, Type, Unary};

/// The right operand is repeated to the shape of the left.
macro_rules! binary {
    ($($operator:ident $method:ident: $op:expr;)+) => {$(
        impl ops::$operator for Tensor<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary(other, stringify!($method), $op)
            }
        }
    )+};
}

binary! {
    Add add: |a, b| Op::Add(Add::new(a, b));
    Sub sub: |a, b| Op::Sub(Binary { a, b });
    Mul mul: |a, b| Op::Mul(Binary { a, b });
    Div div: |a, b| Op::Div(Binary { a, b });
}

impl ops::Mul<f32> for Tensor<'_> {
    type Output = Self;

    fn mul(self, factor: f32) -> Self {
        if factor == 1.0 { self } else { self.scale_bias(factor, 0.0) }
    }
}

impl Tensor<'_> {
    fn binary(self, other: Self, name: &str, op: fn(Raw, Raw) -> Op<Raw>) -> Self {
        self.require_type(self.is_float(), name);
        other.require_type(other.is_float(), name);
        // The CPU has kernels for equal types, and for an F32 operand on the right.
        let other = if other.ty() == self.ty() { other } else { other.cast(Type::F32) };
        self.node(op(self.with_contiguous_rows().raw, self.operand(other)))
    }

    /// `x * scale + bias`.
    pub fn scale_bias(self, scale: f32, bias: f32) -> Self {
        self.node(Op::Scale(Scale { a: self.f32_contiguous("scale").raw, scale, bias }))
    }

    pub fn clamp(self, min: f32, max: f32) -> Self {
        self.node(Op::Clamp(Clamp { a: self.f32_contiguous("clamp").raw, min, max }))
    }

    /// A new tensor of this shape with `value` everywhere.
    pub fn fill(self, value: f32) -> Self {
        self.node(Op::Fill(Fill { a: self.f32_contiguous("fill").raw, value }))
    }

    pub fn sqr(self) -> Self {
        self.node(Op::Sqr(Map { a: self.f32_rows("sqr").raw }))
    }

    pub fn sqrt(self) -> Self {
        self.node(Op::Sqrt(Map { a: self.f32_rows("sqrt").raw }))
    }

    pub fn log(self) -> Self {
        self.node(Op::Log(Map { a: self.f32_rows("log").raw }))
    }

    pub fn unary(self, function: Unary) -> Self {
        self.node(Op::Unary(ggml_ops::Unary::new(function, self.f32_rows("unary").raw)))
    }

    /// `limit * tanh(x / limit)`. A limit of 0 means none.
    pub fn soft_cap(self, limit: f32) -> Self {
        if limit == 0.0 { self } else { (self * limit.recip()).unary(Unary::TANH) * limit }
    }

    /// xIELU, from its parameters as they were trained.
    pub fn xielu(self, [alpha_n, alpha_p, beta, eps]: [f32; 4]) -> Self {
        let xielu = XieluParams::from_trained(alpha_n, alpha_p, beta, eps);
        self.node(Op::Unary(ggml_ops::Unary { a: self.f32_contiguous("xielu").raw, function: Unary::XIELU, xielu }))
    }

    fn gating(self, up: Self, function: Glu) -> ggml_ops::Glu<Raw> {
        let [gate, up] = [self, up].map(|x| x.f32_rows("glu"));
        let [gate, up] = [gate, up].map(|x| if x.raw.is_contiguous_from(1) { x } else { x.cont() });
        ggml_ops::Glu::new(function, gate.raw, Some(self.operand(up)))
    }

    /// `activation(self) * up`.
    pub fn glu(self, up: Self, function: Glu) -> Self {
        self.node(Op::Glu(self.gating(up, function)))
    }

    /// SwiGLU, with this gate held below `limit`, and `up` within it.
    pub fn swiglu_clamp(self, up: Self, limit: f32) -> Self {
        self.node(Op::Glu(ggml_ops::Glu { limit, ..self.gating(up, Glu::SWIGLU_CLAMP) }))
    }

    /// gpt-oss's SwiGLU: clamped, with the sigmoid `alpha` times as steep, and 1 added to `up`.
    pub fn swiglu_oai(self, up: Self, alpha: f32, limit: f32) -> Self {
        self.node(Op::Glu(ggml_ops::Glu { alpha, limit, ..self.gating(up, Glu::SWIGLU_OAI) }))
    }

    /// Adds to row `[i, j]` the row of `table` that `ids[i, j]` names.
    pub fn add_id(self, table: Self, ids: Self) -> Self {
        let [a, table] = [self, table].map(|x| self.operand(x.f32_rows("add_id")));
        self.node(Op::AddId(AddId { a, table, ids: self.operand(ids) }))
    }
}

impl Graph {
    /// A new F32 tensor with `value` everywhere.
    pub fn filled<const N: usize>(&self, shape: [usize; N], value: f32) -> Tensor<'_> {
        let shape = padded(shape);
        self.check_size(Type::F32, shape);
        self.new_tensor(Type::F32, shape).fill(value)
    }
}
