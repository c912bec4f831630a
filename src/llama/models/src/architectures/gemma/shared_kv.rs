//! Attention in Gemma 3n and Gemma 4, whose later layers read the KV cache of earlier ones.

use crate::architectures::prelude::*;

/// Makes each layer's attention. From `first_sharing` on, a layer reads the last KV cache of its own kind.
pub struct SharedKv {
    pub swa_pattern: SwaPattern,
    pub first_sharing: usize,
    /// Of the last full-attention layer, and of the last SWA layer.
    pub sources: [Option<Sdpa>; 2],
}

impl SharedKv {
    pub fn load(&mut self, layer: &Scope<'_>, norm: NormKind) -> Result<Box<dyn Block>> {
        let spec = AttentionSpec { scale: Some(1.0), bias: Bias::Unusual, ..AttentionSpec::rotary(layer, Neox)? };
        let spec = spec.with_swa(layer, self.swa_pattern.at(layer), SwaRope::Local)?;
        let source = &mut self.sources[usize::from(spec.swa.is_some())];
        if layer.index() < self.first_sharing {
            let mut attention = if layer.offers("attn_v.weight") || layer.has("attn_qkv.weight") {
                spec.normed(norm).load(layer)?
            } else {
                spec.normed(norm).load_around(layer, Projections::load_shared(layer, spec.n_embd, spec.widths())?)?
            };
            attention.head_steps[2].push(norm);
            *source = Some(attention.sdpa);
            return Ok(attention.boxed());
        }

        layer.ignore(&["attn_k.", "attn_v.", "attn_k_norm."]);
        let sdpa = source.context("a layer shares the KV cache of an earlier one, and there is none of its kind")?;
        let [n_embd_q, ..] = spec.widths();
        let queries = if layer.has("attn_qkv.weight") {
            Linear::plain(layer, "attn_qkv", [spec.n_embd, spec.widths().iter().sum()])?
        } else {
            Linear::load(layer, "attn_q", [spec.n_embd, n_embd_q], Bias::Unusual)?
        };
        let prepare = (norm.load(layer, "attn_q_norm", spec.head_dim_k)?, spec.rope);
        let output = Linear::plain(layer, "attn_output", [spec.n_head * spec.head_dim_v, spec.n_embd])?;
        let attention = step(move |builder, x| {
            let q = prepare
                .forward(builder, queries.forward(builder, x).narrow(0, 0, n_embd_q).unflatten(0, spec.head_dim_k));
            output.forward(builder, sdpa.attend_shared_kv(builder, q, spec.head_dim_v))
        });
        Ok(attention.boxed())
    }
}
