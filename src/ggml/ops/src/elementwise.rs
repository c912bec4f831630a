//! Functions of single elements, and of the elements at one position in two tensors.

use ggml_abi::ggml_type::*;
use ggml_abi::{Layout, ggml_glu_op, ggml_type, ggml_unary_op};

use crate::{Operand, Operator, Result, require, result, result_like, with_row_len};

operator! {
    /// `DUP`, `SQR`, `SQRT`, `LOG`, `SIN` or `COS`.
    pub struct Map<T> {
        sources { a: T }
    }
}

impl<T: Operand> Operator for Map<T> {
    fn infer(&self) -> Result<Layout> {
        result_like(self.a)
    }
}

params! {
    /// The alphas are the effective ones, after softplus.
    pub struct XieluParams {
        alpha_n: f32 = 0,
        alpha_p: f32 = 1,
        beta: f32 = 2,
        eps: f32 = 3,
    }
}

impl XieluParams {
    /// From the alphas as they are trained, before the softplus that keeps them positive.
    pub fn from_trained(alpha_n: f32, alpha_p: f32, beta: f32, eps: f32) -> Self {
        let softplus = |x: f32| if x > 20.0 { x } else { (1.0 + x.exp()).ln() };
        Self { alpha_n: beta + softplus(alpha_n), alpha_p: softplus(alpha_p), beta, eps }
    }
}

operator! {
    pub struct Unary<T> {
        sources { a: T }
        params {
            function: ggml_unary_op = 0,
            /// Zeros for other functions than `XIELU`.
            xielu: XieluParams = 1,
        }
    }
}

impl<T> Unary<T> {
    pub fn new(function: ggml_unary_op, a: T) -> Self {
        Self { a, function, xielu: XieluParams { alpha_n: 0.0, alpha_p: 0.0, beta: 0.0, eps: 0.0 } }
    }
}

impl<T: Operand> Operator for Unary<T> {
    fn infer(&self) -> Result<Layout> {
        if self.function != ggml_unary_op::XIELU {
            self.check_bounds()?;
        }
        result_like(self.a)
    }

    fn check_bounds(&self) -> Result<()> {
        require(self.a.layout().is_contiguous_rows(), "contiguous rows")
    }
}

operator! {
    /// `SUB`, `MUL` or `DIV`. `b` is repeated to the shape of `a`.
    pub struct Binary<T> {
        sources { a: T, b: T }
    }
}

impl<T: Operand> Operator for Binary<T> {
    fn infer(&self) -> Result<Layout> {
        require(self.b.layout().can_repeat(self.a.layout()), "a second operand that repeats to the first's shape")?;
        result_like(self.a)
    }
}

operator! {
    /// Like [`Binary`], but the sum may have another type than `a`.
    pub struct Add<T> {
        sources { a: T, b: T }
        result { ty: ggml_type }
    }
}

impl<T: Operand> Add<T> {
    pub fn new(a: T, b: T) -> Self {
        Self { a, b, ty: a.layout().ty }
    }
}

impl<T: Operand> Operator for Add<T> {
    fn infer(&self) -> Result<Layout> {
        let a = Binary { a: self.a, b: self.b }.infer()?;
        if self.ty != a.ty {
            require(a.ne[0] == self.b.layout().ne[0], "rows of equal length, to cast the sum")?;
            require(a.ty.is_quantized() || matches!(a.ty, F16 | BF16), "a quantized or 16-bit operand to cast")?;
        }
        result(self.ty, a.ne)
    }
}

operator! {
    /// Adds to row `[i, j]` of `a` the row of `table` that `ids[i, j]` names.
    pub struct AddId<T> {
        sources { a: T, table: T, ids: T }
    }
}

impl<T: Operand> Operator for AddId<T> {
    fn infer(&self) -> Result<Layout> {
        let [a, table, ids] = [self.a, self.table, self.ids].map(T::layout);
        require(a.ne[0] == table.ne[0], "rows of equal length")?;
        require(ids.ty == I32 && a.ne[1..3] == ids.ne[..2], "an I32 id for each row")?;
        result_like(a)
    }
}

operator! {
    /// `a * scale + bias`.
    pub struct Scale<T> {
        sources { a: T }
        params { scale: f32 = 0, bias: f32 = 1 }
    }
}

impl<T: Operand> Operator for Scale<T> {
    fn infer(&self) -> Result<Layout> {
        require(self.a.layout().is_contiguous_rows(), "contiguous rows")?;
        result_like(self.a)
    }
}

operator! {
    pub struct Clamp<T> {
        sources { a: T }
        params { min: f32 = 0, max: f32 = 1 }
    }
}

impl<T: Operand> Operator for Clamp<T> {
    fn infer(&self) -> Result<Layout> {
        result_like(self.a)
    }
}

operator! {
    /// `value` everywhere, in the type and shape of `a`.
    pub struct Fill<T> {
        sources { a: T }
        params { value: f32 = 0 }
    }
}

impl<T: Operand> Operator for Fill<T> {
    fn infer(&self) -> Result<Layout> {
        let a = self.a.layout();
        require(matches!(a.ty, F32 | F16) && a.is_contiguous(), "a contiguous F32 or F16 operand")?;
        result_like(a)
    }
}

operator! {
    pub struct LeakyRelu<T> {
        sources { a: T }
        params { negative_slope: f32 = 0 }
    }
}

impl<T: Operand> Operator for LeakyRelu<T> {
    fn infer(&self) -> Result<Layout> {
        result_like(self.a)
    }
}

operator! {
    /// A gated linear unit: the activation of the gate, times `up`.
    pub struct Glu<T> {
        sources {
            gate: T,
            /// Without it, each row of `gate` holds both: the gate in its first half, or if `swapped` in its second.
            up: Option<T>,
        }
        params {
            function: ggml_glu_op = 0,
            swapped: bool = 1,
            /// The steepness of `SWIGLU_OAI`'s sigmoid.
            alpha: f32 = 2,
            /// Where `SWIGLU_OAI` and `SWIGLU_CLAMP` clamp their operands.
            limit: f32 = 3,
        }
    }
}

impl<T> Glu<T> {
    pub fn new(function: ggml_glu_op, gate: T, up: Option<T>) -> Self {
        Self { gate, up, function, swapped: false, alpha: 0.0, limit: 0.0 }
    }
}

impl<T: Operand> Operator for Glu<T> {
    fn infer(&self) -> Result<Layout> {
        let gate = self.gate.layout();
        require(gate.is_contiguous_from(1), "evenly spaced contiguous rows")?;
        let Some(up) = self.up.map(T::layout) else { return result(gate.ty, with_row_len(gate.ne, gate.ne[0] / 2)) };
        require(up.is_contiguous_from(1), "evenly spaced contiguous rows")?;
        require(gate.ty == up.ty && gate.ne == up.ne, "operands of one type and shape")?;
        result_like(gate)
    }
}

operator! {
    pub struct Arange {
        params { start: f32 = 0, stop: f32 = 1, step: f32 = 2 }
    }
}

impl Operator for Arange {
    fn infer(&self) -> Result<Layout> {
        require(self.stop > self.start && self.step > 0.0, "a rising range")?;
        result(F32, [((self.stop - self.start) / self.step).ceil() as usize, 1, 1, 1])
    }
}
