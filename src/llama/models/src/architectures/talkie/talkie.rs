//! Talkie.

use crate::architectures::prelude::*;

/// Its norms have no weights, and each layer adds a share of the token's embedding again.
pub fn build(model: &Scope<'_>) -> Assembled {
    let kind = NormKind::rms(model)?;
    let norm = kind.bare();
    let mut body = Transformer::bare(model, |layer| {
        let spec = AttentionSpec::rotary(layer, Neox)?;
        let mut attention = spec.load(layer)?;
        attention.head_steps[0].push(kind.load_shaped(layer, "attn_q_norm", [1, spec.n_head])?);
        attention.head_steps[1].push(norm);
        let branches = (Residual::pre_norm(norm, attention), Residual::pre_norm(norm, FeedForward::swiglu(layer)?));
        let share = layer.weight("layer_output_scale.weight", [1])?;
        Ok((branches, step(move |builder, x| x + builder.saved(FirstLayerInput) * builder.weight(share))))
    })?;
    body.embedding.norm = Some(norm);
    body.norm = Some(norm);
    body.logit_scale = model.keys.get("logit_scale")?;
    body.with_head(model)?.boxed()
}
