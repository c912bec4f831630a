//! Rotary positions, soft-max and fused attention.

use std::ffi::c_int;

use ggml_abi::{GGML_ROPE_TYPE_MROPE, ggml_prec};

use super::divides;
use crate::{Tensor, Type, sys};

#[derive(Clone, Copy)]
pub struct RopeParams<'g> {
    /// One of the `GGML_ROPE_TYPE_*` values.
    pub mode: c_int,
    /// How many elements of a head turn, and how many come before them.
    pub dims: usize,
    pub offset: usize,
    /// For M-RoPE: the pairs that follow each of the four positions.
    pub sections: [c_int; 4],
    /// A divisor for each frequency.
    pub factors: Option<Tensor<'g>>,
    pub base: f32,
    pub scale: f32,
    /// YaRN's settings. An `extrapolation` of 0 turns it off.
    pub original_context: u32,
    pub extrapolation: f32,
    pub magnitude: f32,
    pub beta_fast: f32,
    pub beta_slow: f32,
}

#[derive(Clone, Copy)]
pub struct AttentionParams<'g> {
    pub scale: f32,
    /// ALiBi's largest bias, or 0.
    pub max_bias: f32,
    /// The limit of the scores, or 0.
    pub soft_cap: f32,
    /// A score for each head that takes a share of the attention and gives no value.
    pub sinks: Option<Tensor<'g>>,
}

impl<'g> Tensor<'g> {
    /// Turns `[head size, heads, tokens]` by the tokens' positions.
    pub fn rope(self, positions: Self, params: &RopeParams<'g>) -> Self {
        let RopeParams {
            mode,
            dims,
            offset,
            sections,
            base,
            scale,
            extrapolation,
            magnitude,
            beta_fast,
            beta_slow,
            ..
        } = *params;
        let multi = mode & GGML_ROPE_TYPE_MROPE != 0;
        let n_positions = self.dim(2) * if multi { 4 } else { 1 };
        let aligned = positions.ty() == Type::I32 && positions.shape() == [n_positions, 1, 1, 1];
        self.require(aligned && matches!(self.ty(), Type::F32 | Type::F16), "rope", &[positions]);
        let fits = dims.saturating_add(offset) <= self.dim(0).min(c_int::MAX as usize);
        self.require(fits && dims.is_multiple_of(2) && offset.is_multiple_of(2), "rope over so many dimensions", &[]);
        let total: i64 = sections.iter().copied().map(i64::from).sum();
        let sectioned = sections.iter().all(|&n| n >= 0) && sections[..3] != [0; 3] && total <= self.dim(0) as i64;
        self.require(mode & 1 == 0 && (!multi || sectioned), "rope with these sections", &[]);
        let factors = params.factors.map(|factors| {
            self.require(factors.dim(0) >= dims / 2 && factors.is_float(), "rope", &[factors]);
            factors.cast(Type::F32).raw
        });

        let (x, positions, dims) = (self.with_contiguous_rows().raw, positions.raw, dims as c_int);
        let original = params.original_context.min(c_int::MAX as u32) as c_int;
        // SAFETY: the context has room, the operands live as long as the graph, and there are four sections.
        self.graph.node(|context| unsafe {
            #[rustfmt::skip]
            let rope = match multi {
                true => sys::ggml_rope_multi(context, x, positions, factors, dims, sections.as_ptr(), mode, original,
                    base, scale, extrapolation, magnitude, beta_fast, beta_slow),
                false => sys::ggml_rope_ext(context, x, positions, factors, dims, mode, original,
                    base, scale, extrapolation, magnitude, beta_fast, beta_slow),
            };
            if offset > 0 { sys::ggml_rope_set_offset(rope, offset as c_int) } else { rope }
        })
    }

    pub fn softmax(self) -> Self {
        self.require(self.ty() == Type::F32, "softmax", &[]);
        let x = self.contiguous();
        node!(self, ggml_soft_max_ext(x.raw, None, 1.0, 0.0))
    }

    /// The soft-max of scores `[keys, queries, heads, slices]`, once scaled and masked. It applies no soft cap.
    pub fn masked_softmax(self, mask: Self, params: &AttentionParams<'g>) -> Self {
        let typed = self.ty() == Type::F32 && matches!(mask.ty(), Type::F16 | Type::F32);
        self.require(typed && mask.covers(self.shape()), "masked_softmax", &[mask]);
        let (x, sinks) = (self.contiguous(), self.sinks(params));
        let weights = node!(self, ggml_soft_max_ext(x.raw, Some(mask.raw), params.scale, params.max_bias));
        // SAFETY: the node is a live SOFT_MAX.
        unsafe { sys::ggml_soft_max_add_sinks(weights.raw, sinks) };
        weights
    }

    /// Attention in one node, for queries `[size, queries, heads, slices]`, with keys and values
    /// `[size, keys, shared heads, slices]`. The result is `[value size, heads, queries, slices]`.
    ///
    /// With `rows`, which is `[columns, slices]`, there is one slice of keys, and each column of the mask stands for
    /// the key that `rows` names.
    pub fn flash_attention(
        self,
        [keys, values, mask]: [Self; 3],
        rows: Option<Self>,
        params: &AttentionParams<'g>,
    ) -> Self {
        let [size, queries, heads, slices] = self.shape();
        let (columns, key_slices) = rows.map_or((keys.dim(1), slices), |rows| (rows.dim(0), 1));
        let aligned = [keys.dim(0), keys.dim(3)] == [size, key_slices]
            && divides(keys.dim(2), heads)
            && values.shape()[1..] == keys.shape()[1..]
            && mask.covers([columns, queries, heads, slices]);
        let typed = self.ty() == Type::F32 && mask.ty() == Type::F16 && keys.holds_reals() && values.holds_reals();
        self.require(aligned && typed, "flash_attention", &[keys, values, mask]);
        let [q, k, v] = [self, keys, values].map(|x| x.with_contiguous_rows().raw);
        let (sinks, AttentionParams { scale, max_bias, soft_cap, .. }) = (self.sinks(params), *params);
        let attention = match rows {
            None => node!(self, ggml_flash_attn_ext(q, k, v, mask.raw, scale, max_bias, soft_cap)),
            Some(rows) => {
                let listed = rows.ty() == Type::I32 && rows.is_contiguous() && rows.shape()[1..] == [slices, 1, 1];
                self.require(listed, "flash_attention", &[rows]);
                node!(self, ggml_flash_attn_ext_rows(q, k, v, mask.raw, rows.raw, scale, max_bias, soft_cap))
            }
        };
        // SAFETY: the node is a live FLASH_ATTN_EXT.
        unsafe { sys::ggml_flash_attn_ext_add_sinks(attention.raw, sinks) };
        attention.accumulate_in(ggml_prec::F32)
    }

    /// Whether this mask has an entry for each score of a shape.
    fn covers(self, [keys, queries, heads, slices]: [usize; 4]) -> bool {
        let [columns, rows, mask_heads, mask_slices] = self.shape();
        self.is_contiguous()
            && columns == keys
            && rows >= queries
            && divides(mask_heads, heads)
            && divides(mask_slices, slices)
    }

    /// The sinks for scores or queries whose third dimension is the heads.
    fn sinks(self, params: &AttentionParams<'g>) -> Option<ggml_abi::Tensor> {
        params.sinks.map(|sinks| {
            self.require(sinks.is_float() && sinks.dim(0) == self.dim(2), "attention with sinks", &[sinks]);
            sinks.cast(Type::F32).raw
        })
    }
}
