//! Losses, the steps of optimizers, and the operators that only gradients need.

use ggml_abi::Layout;
use ggml_abi::ggml_type::*;

use crate::{ConvParams, Im2col, Operand, Operator, PoolParams, Result, require, result, result_like};

fn check_same_shape(a: impl Operand, b: impl Operand) -> Result<()> {
    require(a.layout().ne == b.layout().ne, "operands of one shape")
}

operator! {
    pub struct CrossEntropyLoss<T> {
        sources { logits: T, labels: T }
    }
}

impl<T: Operand> Operator for CrossEntropyLoss<T> {
    fn infer(&self) -> Result<Layout> {
        check_same_shape(self.logits, self.labels)?;
        result(self.logits.layout().ty, [1; 4])
    }
}

operator! {
    pub struct CrossEntropyLossBack<T> {
        sources { gradient: T, logits: T, labels: T }
    }
}

impl<T: Operand> Operator for CrossEntropyLossBack<T> {
    fn infer(&self) -> Result<Layout> {
        require(self.gradient.layout().is_scalar(), "a scalar gradient")?;
        check_same_shape(self.logits, self.labels)?;
        result_like(self.logits)
    }
}

operator! {
    /// `SILU_BACK` or `SIGMOID_BACK`.
    pub struct ActivationBack<T> {
        sources { gradient: T, input: T }
    }
}

impl<T: Operand> Operator for ActivationBack<T> {
    fn infer(&self) -> Result<Layout> {
        result_like(self.gradient)
    }

    fn check_bounds(&self) -> Result<()> {
        check_same_shape(self.gradient, self.input)
    }
}

operator! {
    pub struct RmsNormBack<T> {
        sources { gradient: T, input: T }
        params { eps: f32 = 0 }
    }
}

impl<T: Operand> Operator for RmsNormBack<T> {
    fn infer(&self) -> Result<Layout> {
        result_like(self.gradient)
    }

    fn check_bounds(&self) -> Result<()> {
        check_same_shape(self.gradient, self.input)
    }
}

operator! {
    pub struct SoftMaxBack<T> {
        sources { gradient: T, output: T }
        params { scale: f32 = 0, max_bias: f32 = 1 }
    }
}

impl<T: Operand> Operator for SoftMaxBack<T> {
    fn infer(&self) -> Result<Layout> {
        result_like(self.gradient)
    }

    fn check_bounds(&self) -> Result<()> {
        check_same_shape(self.gradient, self.output)
    }
}

operator! {
    /// The sum of the tiles of `gradient` that have the result's shape.
    pub struct RepeatBack<T> {
        sources { gradient: T }
        result { ne: [usize; 4] }
    }
}

impl<T: Operand> Operator for RepeatBack<T> {
    fn infer(&self) -> Result<Layout> {
        let gradient = self.gradient.layout();
        let tile = result(gradient.ty, self.ne)?;
        require(tile.can_repeat(gradient), "a shape that tiles the gradient")?;
        Ok(tile)
    }
}

operator! {
    /// The result has the shape of the table that the rows came from.
    pub struct GetRowsBack<T> {
        sources { gradient: T, ids: T }
        result { ne: [usize; 4] }
    }
}

impl<T: Operand> Operator for GetRowsBack<T> {
    fn infer(&self) -> Result<Layout> {
        let [gradient, ids] = [self.gradient, self.ids].map(T::layout);
        let table = result(F32, self.ne)?;
        require(gradient.is_matrix() && table.is_matrix(), "matrices")?;
        require(gradient.ne[0] == table.ne[0], "rows of equal length")?;
        require(ids.is_vector() && ids.ty == I32, "a vector of I32 ids")?;
        Ok(table)
    }

    fn check_bounds(&self) -> Result<()> {
        require(self.gradient.layout().ne[1] == self.ids.layout().ne[0], "an id for each row")
    }
}

operator! {
    /// The result has the shape of the convolution's input.
    pub struct Im2colBack<T> {
        sources { gradient: T, kernel: T }
        params { conv: ConvParams<2> = 0, is_2d: bool = 6 }
        result { ne: [usize; 4] }
    }
}

impl<T: Operand> Operator for Im2colBack<T> {
    fn infer(&self) -> Result<Layout> {
        result(F32, self.ne)
    }

    fn check_bounds(&self) -> Result<()> {
        let Self { conv, is_2d, .. } = *self;
        conv.check_bounds()?;
        let patches = Im2col { kernel: self.kernel.layout(), input: self.infer()?, conv, is_2d, ty: F32 }.infer()?;
        check_same_shape(patches, self.gradient)
    }
}

operator! {
    pub struct Pool2dBack<T> {
        sources { gradient: T, input: T }
        params { pool: PoolParams<2> = 0 }
    }
}

impl<T: Operand> Operator for Pool2dBack<T> {
    fn infer(&self) -> Result<Layout> {
        result(F32, self.input.layout().ne)
    }

    fn check_bounds(&self) -> Result<()> {
        self.pool.check_bounds(self.input.layout(), self.gradient.layout().ne)
    }
}

fn infer_step<T: Operand>(weights: T, gradient: T, settings: T, n_settings: usize) -> Result<Layout> {
    check_same_shape(weights, gradient)?;
    let settings = settings.layout();
    require(settings.ty == F32 && settings.n_elements() == n_settings, "its settings in F32")?;
    Ok(weights.layout())
}

operator! {
    /// Updates the weights in place. `m` and `v` are the running means of the gradient and of its square.
    pub struct OptStepAdamw<T> {
        sources { weights: T, gradient: T, m: T, v: T, settings: T }
    }
}

impl<T: Operand> Operator for OptStepAdamw<T> {
    fn infer(&self) -> Result<Layout> {
        check_same_shape(self.weights, self.m)?;
        check_same_shape(self.weights, self.v)?;
        infer_step(self.weights, self.gradient, self.settings, 7)
    }
}

operator! {
    /// Updates the weights in place.
    pub struct OptStepSgd<T> {
        sources { weights: T, gradient: T, settings: T }
    }
}

impl<T: Operand> Operator for OptStepSgd<T> {
    fn infer(&self) -> Result<Layout> {
        infer_step(self.weights, self.gradient, self.settings, 2)
    }
}
