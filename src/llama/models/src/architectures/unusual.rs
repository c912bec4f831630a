//! Decoders that are like no other.

use super::prelude::*;

pub const ALL: Family = &[("talkie", talkie), ("chameleon", chameleon)];

/// Its norms have no weights, and each layer adds a share of the token's embedding again.
fn talkie(model: &Scope<'_>) -> Assembled {
    let kind = NormKind::rms(model)?;
    let norm = kind.bare();
    let mut body = Transformer::bare(model, |layer| {
        let spec = AttentionSpec::rotary(layer, Neox)?;
        let mut attention = spec.load(layer)?;
        attention.heads[0].push(kind.load_shaped(layer, "attn_q_norm", [1, spec.heads])?);
        attention.heads[1].push(norm);
        let branches = (Residual::pre_norm(norm, attention), Residual::pre_norm(norm, FeedForward::swiglu(layer)?));
        let share = layer.weight("layer_output_scale.weight", [1])?;
        Ok((branches, step(move |pass, x| x + pass.recall(Stack::INPUT) * pass.weight(share))))
    })?;
    (body.embedding.norm, body.norm, body.logit_scale) = (Some(norm), Some(norm), model.keys.get("logit_scale")?);
    body.with_head(model)?.boxed()
}

/// The tokens of images are never predicted.
fn chameleon(model: &Scope<'_>) -> Assembled {
    const IMAGE_TOKENS: std::ops::Range<usize> = 4..8196;
    let (norm, norms_after) = (NormKind::rms(model)?, model.keys.or("swin_norm", false)?);
    let body = Transformer::encoder(model, norm, |layer| {
        let spec = AttentionSpec {
            norm: Some((NormKind::Layer(1e-5), NormSpan::EachHead)),
            ..AttentionSpec::rotary(layer, Normal)?
        };
        let mut own = Layer::pre_norm(layer, norm, spec.load(layer)?, FeedForward::swiglu(layer)?)?;
        own.mixing
            .iter_mut()
            .chain(&mut own.pointwise)
            .filter(|_| norms_after)
            .for_each(|sum| sum.after = sum.before.take());
        Ok(own)
    })?;
    let text_only = step(|_, logits| {
        let (start, end) = (IMAGE_TOKENS.start, IMAGE_TOKENS.end);
        let images = logits.narrow(0, start, end - start).scale_bias(0.0, f32::MIN);
        logits.narrow(0, 0, start).concat(images, 0).concat(logits.narrow(0, end, logits.dim(0) - end), 0)
    });
    Transformer { head: Some((Linear::head(model)?, text_only).boxed()), ..body }.boxed()
}
