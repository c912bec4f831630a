//! Gathering and scattering rows.

use ggml_abi::Tensor;
use ggml_abi::ggml_type::*;

use super::broadcasts_from;
use crate::Context;

impl Context {
    pub fn get_rows(self, a: Tensor, ids: Tensor) -> Tensor {
        let ([len, _, a2, a3], [n_ids, ids1, ids2, ids3]) = (a.ne(), ids.ne());
        check!(a, ids => [a2, a3, 1] == [ids1, ids2, ids3], ids.ty() == I32);
        node!(self.tensor(if a.ty() == I32 { I32 } else { F32 }, [len, n_ids, a2, a3]), GET_ROWS(a, ids))
    }

    /// Writes `rows` into `a` at `ids`, and stands for `a` after that.
    pub fn set_rows(self, a: Tensor, rows: Tensor, ids: Tensor) -> Tensor {
        let ([len, n_rows, ne2, ne3], [n_ids, ids1, ids2, ids3]) = (rows.ne(), ids.ne());
        check!(a, rows, ids =>
            a.ne() == [len, a.ne()[1], ne2, ne3],
            n_ids == n_rows && ne2.is_multiple_of(ids1) && ne3.is_multiple_of(ids2) && ids3 == 1,
            matches!(rows.ty(), F32 | F16 | BF16),
            matches!(ids.ty(), I32 | I64),
            a.is_contiguous_rows() && rows.is_contiguous_rows());
        node!(self.view_all(a), SET_ROWS(rows, ids, a))
    }

    /// The mask with every column that `top_k` does not select set to minus infinity.
    pub fn top_k_mask(
        self,
        mask: Tensor,
        top_k: Tensor,
        score: Option<Tensor>,
        blocks: Option<Tensor>,
        extra: Option<Tensor>,
    ) -> Tensor {
        let has_same_rows = |other: Tensor| other.ne()[1..] == top_k.ne()[1..];
        check!(mask, top_k, score, blocks, extra =>
            matches!(mask.ty(), F32 | F16) && mask.nb()[0] == mask.ty().block_bytes(),
            top_k.ty() == I32 && broadcasts_from(1, mask, top_k),
            score.is_none_or(|score| score.ty() == F32 && has_same_rows(score)),
            blocks.is_none_or(|blocks| blocks.ty() == I32 && blocks.is_matrix()),
            blocks.zip(score).is_none_or(|(blocks, score)| blocks.ne()[1] == score.ne()[0]),
            extra.is_none_or(|extra| extra.ty() == I32 && has_same_rows(extra)));
        let result = self.tensor(mask.ty(), super::with_row_len(top_k.ne(), mask.ne()[0]));
        node!(result, TOP_K_MASK(mask, top_k, score, blocks, extra))
    }
}
