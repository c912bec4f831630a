//! StepFun's Step 3.5.

use crate::architectures::prelude::*;

/// In the full-attention layers, RoPE covers only half of each head.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 4)?;
    let decoder = Transformer::decoder(model, norm, |layer| {
        let mut spec = AttentionSpec::rotary(layer, Neox)?.with_swa(layer, swa_pattern.at(layer), SwaRope::Local)?;
        spec.rope = spec.rope.map(|rope| Rope { n_rot: rope.n_rot / if spec.swa.is_some() { 1 } else { 2 }, ..rope });
        spec.norm = layer.offers("attn_q_norm.weight").then_some((norm, QkNorm::Head));
        spec.gate = layer.offers("attn_gate.weight").then_some((Unary::SIGMOID, GateSpan::Head));
        let feed_forward = clamped_feed_forward(layer, Activation::SiluThenClamped, "swiglu_clamp_shexp")?;
        Layer::pre_norm(layer, norm, spec.load(layer)?, feed_forward)
    })?;
    Transformer { hands_over_early: true, ..decoder }.boxed()
}
