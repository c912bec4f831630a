//! Ricursive.

use crate::architectures::prelude::*;

/// Values are made from a mixture of the layer's input and the token's embedding.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 5)?;
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let has_rope = layer.setting("attention.rope_pattern")?.unwrap_or(swa_pattern.at(layer).is_some());
        let spec = AttentionSpec {
            bias: Bias::Unusual,
            ..qk_norm_attention(layer, &swa_pattern, SwaRope::Trained)?.rope_if(has_rope)
        };
        let attention =
            if layer.offers("attn_gate.weight") { spec.gated(GateSpan::Element) } else { spec }.load(layer)?;
        let share = layer.optional("attn_vres_lambda.weight", [1])?;
        let mixer = step(move |builder, x| match (&attention.projections, share) {
            (Projections::Split([q, k, v]), Some(share)) => {
                let [q, k] = Linear::apply_all([q, k], builder, x, None);
                let embedded = builder.saved(FirstLayerInput);
                let v = v.forward(builder, embedded + (x - embedded) * builder.weight(share).unary(Unary::SIGMOID));
                attention.attend(builder, x, [q, k, v])
            }
            _ => attention.forward(builder, x),
        });
        let limit = layer.setting("swiglu_clamp")?.filter(|&limit| limit > 0.0);
        let activation = limit.map_or(Activation::Silu, Activation::ClampedSilu);
        Layer::sandwich(layer, norm, mixer, FeedForwardSpec { activation, ..FeedForwardSpec::of(layer) }.load(layer)?)
    })?;
    decoder.embedding.scale = model.keys.factor("embedding_scale")?;
    decoder.boxed()
}
