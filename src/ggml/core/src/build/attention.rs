//! Softmax, and attention in one node.

use ggml_abi::ggml_type::*;
use ggml_abi::*;

use super::{Target, broadcasts_from};
use crate::Context;

/// What attention takes besides queries, keys and values.
#[derive(Clone, Copy)]
pub struct Attention {
    pub mask: Option<Tensor>,
    /// For each sequence, the row of the keys and values that each column of the mask stands for.
    pub kv_rows: Option<Tensor>,
    pub scale: f32,
    /// The greatest ALiBi bias, or 0.
    pub max_bias: f32,
    pub logit_softcap: f32,
}

impl Context {
    pub fn soft_max(self, a: Tensor, mask: Option<Tensor>, scale: f32, max_bias: f32, target: Target) -> Tensor {
        check!(a, mask, max_bias => a.is_contiguous(), mask.is_some() || max_bias <= 0.0);
        if let Some(mask) = mask {
            check!(a, mask =>
                matches!(mask.ty(), F32 | F16) && mask.is_contiguous(),
                mask.ne()[0] == a.ne()[0] && mask.ne()[1] >= a.ne()[1] && broadcasts_from(2, mask, a));
        }
        node!(self.target(a, target), SOFT_MAX(a, mask)[scale, max_bias])
    }

    pub fn attention(self, q: Tensor, k: Tensor, v: Tensor, options: Attention) -> Tensor {
        let Attention { mask, kv_rows, scale, max_bias, logit_softcap } = options;
        let [key_len, n_queries, n_heads, n_sequences] = q.ne();
        let n_streams = if kv_rows.is_some() { 1 } else { n_sequences };
        check!(q, k, v, mask, kv_rows =>
            k.ne()[0] == key_len && broadcasts_from(2, k, q),
            k.ne()[3] == n_streams && v.ne()[3] == n_streams,
            mask.is_some() || max_bias <= 0.0,
            mask.is_none_or(|mask| mask.ty() == F16 && mask.is_contiguous() && broadcasts_from(2, mask, q)),
            kv_rows.is_none_or(|rows| rows.ty() == I32 && rows.is_contiguous()),
            kv_rows.is_none_or(|rows| mask.is_some_and(|mask| rows.ne() == [mask.ne()[0], n_sequences, 1, 1])));
        let result = self.tensor(F32, [v.ne()[0], n_heads, n_queries, n_sequences]);
        node!(result, FLASH_ATTN_EXT(q, k, v, mask, None, kv_rows)[scale, max_bias, logit_softcap])
    }

    /// Scores each key for each token, to choose the keys that sparse attention looks at.
    pub fn lightning_indexer(self, q: Tensor, k: Tensor, weights: Tensor, mask: Tensor) -> Tensor {
        let ([len, n_heads, n_tokens, n_streams], n_keys) = (q.ne(), k.ne()[2]);
        check!(q, k, weights, mask =>
            [q.ty(), weights.ty(), mask.ty()] == [F32, F32, F16],
            k.ne() == [len, 1, n_keys, n_streams],
            weights.ne() == [n_heads, n_tokens, 1, n_streams],
            mask.ne()[..3] == [n_keys, n_tokens, 1] && broadcasts_from(3, mask, q));
        node!(self.tensor(F32, [n_keys, n_tokens, 1, n_streams]), LIGHTNING_INDEXER(q, k, weights, mask))
    }
}

pub fn set_soft_max_sinks(node: Tensor, sinks: Option<Tensor>) {
    set_sinks(node, ggml_op::SOFT_MAX, 2, sinks);
}

pub fn set_attention_sinks(node: Tensor, sinks: Option<Tensor>) {
    set_sinks(node, ggml_op::FLASH_ATTN_EXT, 4, sinks);
}

fn set_sinks(node: Tensor, op: ggml_op, slot: usize, sinks: Option<Tensor>) {
    if let Some(sinks) = sinks {
        check!(node, op, sinks =>
            node.op() == op && node.src(slot).is_none(),
            sinks.ty() == F32 && node.src(0).is_some_and(|heads| heads.ne()[2] == sinks.ne()[0]));
    }
    node.set_src(slot, sinks);
}

/// Promises that no row of the mask has more finite entries than this. 0 promises nothing.
pub fn set_max_visible_cells(node: Tensor, count: i32) {
    check!(node, count => node.op() == ggml_op::FLASH_ATTN_EXT, count >= 0);
    node.set_param(4, count);
}
