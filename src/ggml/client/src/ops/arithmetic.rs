//! Operators on single elements and single rows.

use std::ffi::c_int;
use std::ops::{Add, Div, Mul, Sub};

use crate::{Glu, Tensor, Type, Unary};

/// The right operand is repeated to the shape of the left.
macro_rules! binary {
    ($($operator:ident $method:ident $function:ident;)+) => {$(
        impl<'g> $operator for Tensor<'g> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                let suitable = self.is_float() && other.is_float() && other.raw.can_repeat(self.raw);
                self.require(suitable, stringify!($method), &[other]);
                // The CPU has kernels for equal types, and for an F32 operand on the right.
                let other = if other.ty() == self.ty() { other } else { other.cast(Type::F32) };
                let left = self.with_contiguous_rows();
                node!(self, $function(left.raw, other.raw))
            }
        }
    )+};
}

binary! {
    Add add ggml_add;
    Sub sub ggml_sub;
    Mul mul ggml_mul;
    Div div ggml_div;
}

impl Mul<f32> for Tensor<'_> {
    type Output = Self;

    fn mul(self, factor: f32) -> Self {
        if factor == 1.0 { self } else { self.affine(factor, 0.0) }
    }
}

impl<'g> Tensor<'g> {
    /// This tensor in the form that the operators below need.
    pub(super) fn real_rows(self, operator: &str) -> Self {
        self.require(self.is_float(), operator, &[]);
        self.cast(Type::F32).with_contiguous_rows()
    }

    /// `x * factor + offset`.
    pub fn affine(self, factor: f32, offset: f32) -> Self {
        let x = self.real_rows("affine").contiguous();
        node!(self, ggml_scale_bias(x.raw, factor, offset))
    }

    pub fn clamp(self, min: f32, max: f32) -> Self {
        let x = self.real_rows("clamp").contiguous();
        node!(self, ggml_clamp(x.raw, min, max))
    }

    pub fn square(self) -> Self {
        let x = self.real_rows("square");
        node!(self, ggml_sqr(x.raw))
    }

    pub fn sqrt(self) -> Self {
        let x = self.real_rows("sqrt");
        node!(self, ggml_sqrt(x.raw))
    }

    pub fn ln(self) -> Self {
        let x = self.real_rows("ln");
        node!(self, ggml_log(x.raw))
    }

    pub fn unary(self, function: Unary) -> Self {
        let x = self.real_rows("unary");
        node!(self, ggml_unary(x.raw, function))
    }

    /// `limit * tanh(x / limit)`. A limit of 0 means none.
    pub fn soft_cap(self, limit: f32) -> Self {
        if limit == 0.0 { self } else { (self * limit.recip()).unary(Unary::TANH) * limit }
    }

    /// xIELU, from its two learned slopes, its beta and its epsilon.
    pub fn xielu(self, [negative, positive, beta, epsilon]: [f32; 4]) -> Self {
        let x = self.real_rows("xielu").contiguous();
        node!(self, ggml_xielu(x.raw, negative, positive, beta, epsilon))
    }

    fn gate_and_up(self, up: Self) -> [Self; 2] {
        self.require(self.shape() == up.shape(), "glu", &[up]);
        [self, up].map(|x| x.real_rows("glu")).map(|x| if x.raw.is_contiguous_from(1) { x } else { x.copy() })
    }

    /// `activation(self) * up`.
    pub fn glu(self, up: Self, function: Glu) -> Self {
        let [gate, up] = self.gate_and_up(up);
        node!(self, ggml_glu_split(gate.raw, up.raw, function))
    }

    /// SwiGLU, with this gate held below `limit` and `up` within it.
    pub fn clamped_swiglu(self, up: Self, limit: f32) -> Self {
        let [gate, up] = self.gate_and_up(up);
        node!(self, ggml_swiglu_clamp(gate.raw, up.raw, limit))
    }

    /// As [`clamped_swiglu`](Self::clamped_swiglu), with the sigmoid `alpha` times as steep and 1 added to `up`.
    pub fn steep_swiglu(self, up: Self, alpha: f32, limit: f32) -> Self {
        let [gate, up] = self.gate_and_up(up);
        node!(self, ggml_swiglu_oai(gate.raw, up.raw, alpha, limit))
    }

    /// Each row's sum, as a row of one element.
    pub fn sum_rows(self) -> Self {
        let x = self.real_rows("sum_rows");
        node!(self, ggml_sum_rows(x.raw))
    }

    /// Gives each row a mean of 0 and a variance of 1.
    pub fn layer_norm(self, epsilon: f32) -> Self {
        self.require(epsilon >= 0.0, "layer_norm with this epsilon", &[]);
        let x = self.real_rows("layer_norm");
        node!(self, ggml_norm(x.raw, epsilon))
    }

    /// Gives each row a mean square of 1.
    pub fn rms_norm(self, epsilon: f32) -> Self {
        self.require(epsilon >= 0.0, "rms_norm with this epsilon", &[]);
        let x = self.real_rows("rms_norm");
        node!(self, ggml_rms_norm(x.raw, epsilon))
    }

    /// The indices of each row's `k` largest elements, largest first.
    pub fn sorted_top_k(self, k: usize) -> Self {
        self.require(k <= self.dim(0) && c_int::try_from(self.dim(0)).is_ok(), "sorted_top_k with this k", &[]);
        let x = self.real_rows("sorted_top_k").contiguous();
        node!(self, ggml_argsort_top_k(x.raw, k as c_int))
    }

    /// Adds to row `[i, j]` the row of `table` that `ids[i, j]` names.
    pub fn add_rows(self, table: Self, ids: Self) -> Self {
        let aligned = [table.dim(0), ids.dim(0), ids.dim(1)] == self.shape()[..3];
        self.require(aligned && ids.ty() == Type::I32, "add_rows", &[table, ids]);
        let [x, table] = [self, table].map(|x| x.real_rows("add_rows"));
        node!(self, ggml_add_id(x.raw, table.raw, ids.raw))
    }
}
