//! Gathering and scattering rows. The ids are data, so a kernel checks them.

use ggml_abi::Layout;
use ggml_abi::ggml_type::*;

use crate::{Operand, Operator, Result, is_float, require, result};

operator! {
    /// The rows of `table` that `ids` name, as F32 unless they are I32.
    pub struct GetRows<T> {
        sources { table: T, ids: T }
    }
}

impl<T: Operand> Operator for GetRows<T> {
    fn infer(&self) -> Result<Layout> {
        let [table, ids] = [self.table, self.ids].map(T::layout);
        let [len, _, ne2, ne3] = table.ne;
        require(ids.ty == I32 && ids.ne[1..] == [ne2, ne3, 1], "a row of I32 ids for each matrix")?;
        result(if table.ty == I32 { I32 } else { F32 }, [len, ids.ne[0], ne2, ne3])
    }
}

operator! {
    /// Writes `rows` into `table` at `ids`, and stands for `table` after that.
    pub struct SetRows<T> {
        sources { rows: T, ids: T, table: T }
    }
}

impl<T: Operand> Operator for SetRows<T> {
    fn infer(&self) -> Result<Layout> {
        let [rows, ids, table] = [self.rows, self.ids, self.table].map(T::layout);
        let [len, n_rows, ne2, ne3] = rows.ne;
        require(table.ne == [len, table.ne[1], ne2, ne3], "rows that fit the table")?;
        require(is_float(rows.ty), "rows of floats")?;
        require(table.is_contiguous_rows() && rows.is_contiguous_rows(), "contiguous rows")?;
        let ids_broadcast = ne2.is_multiple_of(ids.ne[1]) && ne3.is_multiple_of(ids.ne[2]) && ids.ne[3] == 1;
        require(matches!(ids.ty, I32 | I64) && ids.ne[0] == n_rows && ids_broadcast, "an I32 or I64 id for each row")?;
        Ok(table)
    }
}
