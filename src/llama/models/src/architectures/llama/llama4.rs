//! Llama 4.

use crate::architectures::prelude::*;

/// Three layers with RoPE and chunked attention, to each one with neither.
pub fn build(model: &Scope<'_>) -> Assembled {
    const CHUNK: usize = 8192;
    let norm = NormKind::rms(model)?;
    let chunked = SwaPattern::size(model, CHUNK)?.is_some();
    let swa_pattern = SwaPattern::new(model, chunked.then_some(Swa::Chunked(CHUNK)), 4, false)?;
    let expert_period = model.keys.get("interleave_moe_layer_step")?;
    Transformer::decoder(model, norm, |layer| {
        let has_rope = !layer.ends_period(if chunked { 4 } else { model.hparams.n_layer });
        let spec = AttentionSpec::rotary(layer, Normal)?.with_swa(layer, swa_pattern.at(layer), SwaRope::Trained)?;
        let mut attention = spec.rope_if(has_rope).load(layer)?;
        // Maverick, with its 128 experts, alone has no norm here.
        if has_rope && model.hparams.n_expert != 128 {
            for steps in &mut attention.head_steps[..2] {
                steps.push(norm);
            }
        } else if !has_rope && chunked {
            attention.head_steps[0].push(Temperature { scale: 0.1, length: CHUNK, offset: 1.0, smooth: false });
        }
        if !layer.ends_period(expert_period) {
            return Layer::pre_norm(layer, norm, attention, FeedForward::swiglu(layer)?);
        }
        let router = RouterSpec { gating: Gating::Sigmoid, normalize: false, by_logits: true, ..RouterSpec::of(layer) };
        let experts = MoeSpec { router, weigh_inputs: true, ..MoeSpec::of(layer)?.with_shared(layer)? };
        Layer::pre_norm(layer, norm, attention, experts.load(layer)?)
    })?
    .boxed()
}
