//! Sums, norms and sorting.

use ggml_abi::ggml_type::*;
use ggml_abi::{Layout, ggml_sort_order};

use crate::{Operand, Operator, Result, fits_i32, require, result, result_like, with_row_len};

operator! {
    /// The sum of all elements.
    pub struct Sum<T> {
        sources { a: T }
    }
}

impl<T: Operand> Operator for Sum<T> {
    fn infer(&self) -> Result<Layout> {
        result(self.a.layout().ty, [1; 4])
    }
}

operator! {
    /// The sum of each row.
    pub struct SumRows<T> {
        sources { a: T }
    }
}

impl<T: Operand> Operator for SumRows<T> {
    fn infer(&self) -> Result<Layout> {
        let a = self.a.layout();
        result(a.ty, with_row_len(a.ne, 1))
    }
}

operator! {
    /// The mean of each row.
    pub struct Mean<T> {
        sources { a: T }
    }
}

impl<T: Operand> Operator for Mean<T> {
    fn infer(&self) -> Result<Layout> {
        result(F32, with_row_len(self.a.layout().ne, 1))
    }
}

operator! {
    /// Each element plus those before it in its row.
    pub struct Cumsum<T> {
        sources { a: T }
    }
}

impl<T: Operand> Operator for Cumsum<T> {
    fn infer(&self) -> Result<Layout> {
        require(self.a.layout().ty == F32, "an F32 operand")?;
        result_like(self.a)
    }
}

operator! {
    pub struct CountEqual<T> {
        sources { a: T, b: T }
    }
}

impl<T: Operand> Operator for CountEqual<T> {
    fn infer(&self) -> Result<Layout> {
        require(self.a.layout().ne == self.b.layout().ne, "operands of one shape")?;
        result(I64, [1; 4])
    }
}

operator! {
    /// `NORM`, `RMS_NORM` or `L2_NORM` of each row.
    pub struct Norm<T> {
        sources { a: T }
        params { eps: f32 = 0 }
    }
}

impl<T: Operand> Operator for Norm<T> {
    fn infer(&self) -> Result<Layout> {
        result_like(self.a)
    }
}

operator! {
    /// Normalizes groups of the channels of `[width, height, channels, batch]`.
    pub struct GroupNorm<T> {
        sources { a: T }
        params { n_groups: usize = 0, eps: f32 = 1 }
    }
}

impl<T: Operand> Operator for GroupNorm<T> {
    fn infer(&self) -> Result<Layout> {
        result_like(self.a)
    }

    fn check_bounds(&self) -> Result<()> {
        require(self.n_groups > 0, "at least one group")
    }
}

operator! {
    /// The index of the largest element in each row of a matrix.
    pub struct Argmax<T> {
        sources { a: T }
    }
}

impl<T: Operand> Operator for Argmax<T> {
    fn infer(&self) -> Result<Layout> {
        let a = self.a.layout();
        require(a.is_matrix() && fits_i32(a.ne[0]), "a matrix with rows shorter than 2^31")?;
        result(I32, [a.ne[1], 1, 1, 1])
    }

    fn check_bounds(&self) -> Result<()> {
        require(self.a.layout().ne[0] > 0, "rows that are not empty")
    }
}

operator! {
    pub struct Argsort<T> {
        sources { a: T }
        params { order: ggml_sort_order = 0 }
    }
}

impl<T: Operand> Operator for Argsort<T> {
    fn infer(&self) -> Result<Layout> {
        let a = self.a.layout();
        require(fits_i32(a.ne[0]), "rows shorter than 2^31")?;
        result(I32, a.ne)
    }
}

operator! {
    /// The indices of each row's `ne[0]` largest elements, in any order.
    pub struct TopK<T> {
        sources { a: T }
        result { ne: [usize; 4] }
    }
}

impl<T: Operand> TopK<T> {
    pub fn new(a: T, k: usize) -> Self {
        Self { a, ne: with_row_len(a.layout().ne, k) }
    }
}

impl<T: Operand> Operator for TopK<T> {
    fn infer(&self) -> Result<Layout> {
        let a = self.a.layout();
        require(self.ne[0] <= a.ne[0], "a k no larger than a row")?;
        result(I32, with_row_len(a.ne, self.ne[0]))
    }

    fn check_bounds(&self) -> Result<()> {
        require(fits_i32(self.a.layout().ne[0]), "rows shorter than 2^31")
    }
}
