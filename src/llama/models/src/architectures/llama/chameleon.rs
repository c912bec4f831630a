//! Meta's Chameleon.

use crate::architectures::prelude::*;

/// The tokens of images are never predicted.
pub fn build(model: &Scope<'_>) -> Assembled {
    const IMAGE_TOKENS: std::ops::Range<usize> = 4..8196;
    let norm = NormKind::rms(model)?;
    let norms_after = model.keys.or("swin_norm", false)?;
    let body = Transformer::encoder(model, norm, |layer| {
        let spec = AttentionSpec {
            norm: Some((NormKind::Layer(1e-5), QkNorm::EachHead)),
            ..AttentionSpec::rotary(layer, Normal)?
        };
        let mut block = Layer::pre_norm(layer, norm, spec.load(layer)?, FeedForward::swiglu(layer)?)?;
        if norms_after {
            for residual in block.mixing.iter_mut().chain(&mut block.pointwise) {
                residual.after = residual.before.take();
            }
        }
        Ok(block)
    })?;
    let text_only = step(|_, logits| {
        let start = IMAGE_TOKENS.start;
        let end = IMAGE_TOKENS.end;
        let images = logits.narrow(0, start, end - start).scale_bias(0.0, f32::MIN);
        logits.narrow(0, 0, start).concat(images, 0).concat(logits.narrow(0, end, logits.dim(0) - end), 0)
    });
    Transformer { head: Some((Linear::head(model)?, text_only).boxed()), ..body }.boxed()
}
