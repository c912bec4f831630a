//! NeoBERT.

use super::bert::uncached;
use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let body = Transformer::bare(model, |layer| {
        let attention =
            AttentionSpec { fused: true, bias: Bias::Unusual, ..uncached(AttentionSpec::rotary(layer, Normal)?) };
        Layer::pre_norm(layer, norm, attention.load(layer)?, FeedForward::fused_swiglu(layer)?)
    })?;
    let pooler = Pooler::load(model, Classifier::load(model)?)?;
    Transformer { norm: Some(norm.named(&model.within("enc."), "output_norm")?), pooler, ..body }.boxed()
}
