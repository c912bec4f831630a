//! Softmax, flash attention, and the indexer of sparse attention.

use ggml_abi::{Tensor, ggml_op};
use ggml_ops::{FlashAttnExt, LightningIndexer, Op, SoftMax, TopKMask};

use super::{Target, decode, replace};
use crate::Context;

impl Context {
    pub fn soft_max(self, scores: Tensor, mask: Option<Tensor>, scale: f32, max_bias: f32, target: Target) -> Tensor {
        self.node_at(target, scores, Op::SoftMax(SoftMax { scores, mask, sinks: None, scale, max_bias }))
    }

    pub fn flash_attn_ext(self, attention: FlashAttnExt<Tensor>) -> Tensor {
        self.node(Op::FlashAttnExt(attention))
    }

    pub fn lightning_indexer(self, q: Tensor, k: Tensor, weights: Tensor, mask: Tensor) -> Tensor {
        self.node(Op::LightningIndexer(LightningIndexer { q, k, weights, mask }))
    }

    pub fn top_k_mask(
        self,
        mask: Tensor,
        top_k: Tensor,
        score: Option<Tensor>,
        blocks: Option<Tensor>,
        extra: Option<Tensor>,
    ) -> Tensor {
        self.node(Op::TopKMask(TopKMask { mask, top_k, score, blocks, extra }))
    }
}

pub fn set_soft_max_sinks(node: Tensor, sinks: Option<Tensor>) {
    if sinks.is_some() || node.op() == ggml_op::SOFT_MAX {
        replace(node, Op::SoftMax(SoftMax { sinks, ..decode(node, &[ggml_op::SOFT_MAX], SoftMax::decode) }));
    }
}

fn flash_attn(node: Tensor) -> FlashAttnExt<Tensor> {
    decode(node, &[ggml_op::FLASH_ATTN_EXT], FlashAttnExt::decode)
}

pub fn set_flash_attn_sinks(node: Tensor, sinks: Option<Tensor>) {
    if sinks.is_some() || node.op() == ggml_op::FLASH_ATTN_EXT {
        replace(node, Op::FlashAttnExt(FlashAttnExt { sinks, ..flash_attn(node) }));
    }
}

pub fn set_n_kv_max(node: Tensor, n_kv_max: usize) {
    FlashAttnExt { n_kv_max, ..flash_attn(node) }.encode(node);
}
