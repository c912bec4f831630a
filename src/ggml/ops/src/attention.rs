//! Softmax, flash attention, and the indexer of sparse attention.

use ggml_abi::ggml_type::*;
use ggml_abi::{CEnum, Layout, ggml_prec};

use crate::{Operand, Operator, Result, broadcasts_from, require, result, result_like, with_row_len};

/// `heads` is the scores or the queries, whose third dimension counts the heads.
fn check_sinks(sinks: Option<impl Operand>, heads: Layout) -> Result<()> {
    let Some(sinks) = sinks.map(Operand::layout) else { return Ok(()) };
    require(sinks.ty == F32 && sinks.ne[0] == heads.ne[2], "an F32 sink for each head")
}

operator! {
    /// The softmax of each row of `scores * scale + mask`.
    pub struct SoftMax<T> {
        sources {
            /// `[n_kv, n_tokens, n_head, n_seqs]`.
            scores: T,
            mask: Option<T>,
            /// A score for each head that takes a share of the attention and has no value.
            sinks: Option<T>,
        }
        params {
            scale: f32 = 0,
            /// The largest ALiBi bias, or 0.
            max_bias: f32 = 1,
        }
    }
}

impl<T: Operand> Operator for SoftMax<T> {
    fn infer(&self) -> Result<Layout> {
        let scores = self.scores.layout();
        require(scores.is_contiguous(), "contiguous scores")?;
        require(self.mask.is_some() || self.max_bias <= 0.0, "a mask for ALiBi")?;
        if let Some(mask) = self.mask.map(T::layout) {
            require(matches!(mask.ty, F32 | F16) && mask.is_contiguous(), "a contiguous F32 or F16 mask")?;
            let covers = mask.ne[0] == scores.ne[0] && mask.ne[1] >= scores.ne[1] && broadcasts_from(2, mask, scores);
            require(covers, "a mask that covers the scores")?;
        }
        check_sinks(self.sinks, scores)?;
        result_like(scores)
    }
}

operator! {
    /// Attention in one node. The result is `[head_dim_v, n_head, n_tokens, n_seqs]`.
    pub struct FlashAttnExt<T> {
        sources {
            /// `[head_dim, n_tokens, n_head, n_seqs]`.
            q: T,
            /// `[head_dim, n_kv, n_head_kv, n_seqs]`. Under GQA several heads share one of these.
            k: T,
            /// `[head_dim_v, n_kv, n_head_kv, n_seqs]`.
            v: T,
            mask: Option<T>,
            /// As in [`SoftMax`].
            sinks: Option<T>,
            /// For each sequence, the row of `k` and `v` that each column of the mask stands for. All sequences then
            /// share one `k` and `v`.
            kv_rows: Option<T>,
        }
        params {
            scale: f32 = 0,
            /// The largest ALiBi bias, or 0.
            max_bias: f32 = 1,
            /// The limit of the scores, or 0.
            logit_softcap: f32 = 2,
            acc_prec: CEnum<ggml_prec> = 3,
            /// No row of the mask has more finite entries than this. 0 promises nothing.
            n_kv_max: usize = 4,
        }
    }
}

impl<T> FlashAttnExt<T> {
    /// With a scale of 1, and nothing optional.
    pub fn new(q: T, k: T, v: T) -> Self {
        Self {
            q,
            k,
            v,
            mask: None,
            sinks: None,
            kv_rows: None,
            scale: 1.0,
            max_bias: 0.0,
            logit_softcap: 0.0,
            acc_prec: ggml_prec::UNDEFINED.into(),
            n_kv_max: 0,
        }
    }
}

impl<T: Operand> Operator for FlashAttnExt<T> {
    fn infer(&self) -> Result<Layout> {
        let [q, k, v] = [self.q, self.k, self.v].map(T::layout);
        let [head_dim, n_tokens, n_head, n_seqs] = q.ne;
        let mask = self.mask.map(T::layout);
        require(k.ne[0] == head_dim && broadcasts_from(2, k, q), "keys that fit the queries")?;
        let n_streams = if self.kv_rows.is_some() { 1 } else { n_seqs };
        require(k.ne[3] == n_streams && v.ne[3] == n_streams, "keys and values for each sequence")?;
        require(mask.is_some() || self.max_bias <= 0.0, "a mask for ALiBi")?;
        if let Some(mask) = mask {
            require(mask.ty == F16 && mask.is_contiguous(), "a contiguous F16 mask")?;
            require(broadcasts_from(2, mask, q), "a mask that broadcasts over the heads and sequences")?;
        }
        if let Some(rows) = self.kv_rows.map(T::layout) {
            require(rows.ty == I32 && rows.is_contiguous(), "contiguous I32 rows")?;
            require(mask.is_some_and(|mask| rows.ne == [mask.ne[0], n_seqs, 1, 1]), "a row for each mask column")?;
        }
        check_sinks(self.sinks, q)?;
        result(F32, [v.ne[0], n_head, n_tokens, n_seqs])
    }

    fn check_bounds(&self) -> Result<()> {
        let [q, k, v] = [self.q, self.k, self.v].map(T::layout);
        require(v.ne[1] == k.ne[1] && q.ne[2].is_multiple_of(v.ne[2]), "values that fit the keys and queries")?;
        let Some(mask) = self.mask.map(T::layout) else { return Ok(()) };
        let covers_keys = self.kv_rows.is_some() || mask.ne[0] >= k.ne[1];
        require(covers_keys && mask.ne[1] >= q.ne[1], "a mask that covers the scores")
    }
}

operator! {
    /// Scores each key for each token, to choose the keys that sparse attention looks at. It sums the ReLU of each
    /// head's dot product, times that head's weight.
    pub struct LightningIndexer<T> {
        sources {
            /// `[head_dim, n_head, n_tokens, n_seqs]`.
            q: T,
            /// `[head_dim, 1, n_kv, n_seqs]`.
            k: T,
            weights: T,
            mask: T,
        }
    }
}

impl<T: Operand> Operator for LightningIndexer<T> {
    fn infer(&self) -> Result<Layout> {
        let [q, k, weights, mask] = [self.q, self.k, self.weights, self.mask].map(T::layout);
        let [head_dim, n_head, n_tokens, n_seqs] = q.ne;
        let n_kv = k.ne[2];
        require([q.ty, weights.ty, mask.ty] == [F32, F32, F16], "F32 queries and weights, and an F16 mask")?;
        require(k.ne == [head_dim, 1, n_kv, n_seqs], "keys of one head for each sequence")?;
        require(weights.ne == [n_head, n_tokens, 1, n_seqs], "a weight for each head and token")?;
        require(mask.ne[..3] == [n_kv, n_tokens, 1] && broadcasts_from(3, mask, q), "a mask that covers the scores")?;
        result(F32, [n_kv, n_tokens, 1, n_seqs])
    }
}

operator! {
    /// The mask, with every column that `top_k` does not select set to minus infinity.
    pub struct TopKMask<T> {
        sources { mask: T, top_k: T, score: Option<T>, blocks: Option<T>, extra: Option<T> }
    }
}

impl<T: Operand> Operator for TopKMask<T> {
    fn infer(&self) -> Result<Layout> {
        let [mask, top_k] = [self.mask, self.top_k].map(T::layout);
        let score = self.score.map(T::layout);
        let has_same_rows = |other: Layout| other.ne[1..] == top_k.ne[1..];
        let has_contiguous_rows = mask.nb[0] == mask.ty.block_bytes();
        require(matches!(mask.ty, F32 | F16) && has_contiguous_rows, "an F32 or F16 mask with contiguous rows")?;
        require(top_k.ty == I32 && broadcasts_from(1, mask, top_k), "I32 indices for the mask's rows")?;
        if let Some(score) = score {
            require(score.ty == F32 && has_same_rows(score), "F32 scores for each row")?;
        }
        if let Some(blocks) = self.blocks.map(T::layout) {
            require(blocks.ty == I32 && blocks.is_matrix(), "an I32 matrix of blocks")?;
            require(score.is_none_or(|score| blocks.ne[1] == score.ne[0]), "a score for each block")?;
        }
        if let Some(extra) = self.extra.map(T::layout) {
            require(extra.ty == I32 && has_same_rows(extra), "extra I32 indices for each row")?;
        }
        result(mask.ty, with_row_len(top_k.ne, mask.ne[0]))
    }
}
