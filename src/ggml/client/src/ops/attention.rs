//! RoPE, softmax, flash attention, and the indexer of sparse attention.

use ggml_abi::{Tensor as Raw, ggml_prec};
use ggml_ops::{FlashAttnExt, LightningIndexer, Op, Rope, RopeParams, SoftMax};

use crate::{Tensor, Type};

#[derive(Clone, Copy)]
pub struct AttentionParams<'g> {
    pub scale: f32,
    /// The largest ALiBi bias, or 0.
    pub max_bias: f32,
    /// The limit of the scores, or 0.
    pub logit_softcap: f32,
    /// A score for each head that takes a share of the attention and has no value.
    pub sinks: Option<Tensor<'g>>,
}

impl<'g> Tensor<'g> {
    /// An optional vector of settings, in F32.
    fn f32_operand(self, other: Option<Self>, operator: &str) -> Option<Raw> {
        let other = other?;
        other.require_type(other.is_float(), operator);
        Some(self.operand(other.cast(Type::F32)))
    }

    /// Rotates `[head_dim, n_head, n_tokens]` by the tokens' positions. `freq_factors` divide the frequencies.
    pub fn rope(self, positions: Self, freq_factors: Option<Self>, mut params: RopeParams) -> Self {
        self.require_type(matches!(self.ty(), Type::F32 | Type::F16), "rope");
        if !params.offset.is_multiple_of(2) {
            self.graph.fail(format!("rope cannot start at element {} of a head", params.offset));
        }
        if !params.is_mrope() {
            params.sections = [0; 4];
        }
        let freq_factors = self.f32_operand(freq_factors, "rope");
        let a = self.with_contiguous_rows().raw;
        self.node(Op::Rope(Rope { a, positions: self.operand(positions), freq_factors, params }))
    }

    pub fn soft_max(self) -> Self {
        self.require_type(self.ty() == Type::F32, "soft_max");
        let scores = self.contiguous().raw;
        self.node(Op::SoftMax(SoftMax { scores, mask: None, sinks: None, scale: 1.0, max_bias: 0.0 }))
    }

    /// The softmax of scores `[n_kv, n_tokens, n_head, n_seqs]`, once scaled and masked. It applies no soft cap.
    pub fn soft_max_ext(self, mask: Self, params: &AttentionParams<'g>) -> Self {
        self.require_type(self.ty() == Type::F32, "soft_max");
        self.node(Op::SoftMax(SoftMax {
            scores: self.contiguous().raw,
            mask: Some(self.operand(mask)),
            sinks: self.f32_operand(params.sinks, "soft_max"),
            scale: params.scale,
            max_bias: params.max_bias,
        }))
    }

    /// Attention for these queries, summed in F32. See [`FlashAttnExt`] for the shapes.
    pub fn flash_attn_ext(self, [k, v, mask]: [Self; 3], kv_rows: Option<Self>, params: &AttentionParams<'g>) -> Self {
        self.require_type(self.ty() == Type::F32, "flash_attn_ext");
        k.require_type(k.has_weight_type(), "flash_attn_ext");
        v.require_type(v.has_weight_type(), "flash_attn_ext");
        let [q, k, v] = [self, k, v].map(|it| self.operand(it.with_contiguous_rows()));
        self.node(Op::FlashAttnExt(FlashAttnExt {
            mask: Some(self.operand(mask)),
            sinks: self.f32_operand(params.sinks, "flash_attn_ext"),
            kv_rows: kv_rows.map(|rows| self.operand(rows)),
            scale: params.scale,
            max_bias: params.max_bias,
            logit_softcap: params.logit_softcap,
            acc_prec: ggml_prec::F32.into(),
            ..FlashAttnExt::new(q, k, v)
        }))
    }

    /// Scores each key for each of these queries. See [`LightningIndexer`].
    pub fn lightning_indexer(self, k: Self, weights: Self, mask: Self) -> Self {
        k.require_type(k.has_weight_type(), "lightning_indexer");
        let [q, weights] = [self, weights].map(|it| self.operand(it.f32_rows("lightning_indexer")));
        self.node(Op::LightningIndexer(LightningIndexer { q, k: self.operand(k), weights, mask: self.operand(mask) }))
    }
}
