//! DeciLM.

use crate::architectures::prelude::*;

/// Nemotron's pruned Llamas. A layer may have one matrix in place of attention, or neither, or nothing at all.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let n_embd = model.hparams.n_embd;
    Transformer::decoder(model, norm, |layer| {
        let spec = AttentionSpec { output_bias: Bias::Optional, ..AttentionSpec::rotary(layer, Normal)? };
        let mixer = match (spec.n_head, spec.n_head_kv) {
            (0, _) => None,
            (_, 0) => Some(Linear::load(layer, "attn_output", [n_embd, n_embd], Bias::Never)?.boxed()),
            _ => Some(spec.load(layer)?.boxed()),
        };
        let mixing =
            mixer.map(|mixer| anyhow::Ok(Residual::pre_norm(norm.named(layer, "attn_norm")?, mixer))).transpose()?;
        if layer.of(&model.hparams.n_ff) == 0 {
            return Ok(Layer { mixing: Vec::new(), pointwise: Vec::new() });
        }
        let pointwise = Residual::pre_norm(norm.named(layer, "ffn_norm")?, dense_or_moe(layer)?);
        Ok(Layer { mixing: mixing.into_iter().collect(), pointwise: vec![pointwise] })
    })?
    .boxed()
}
