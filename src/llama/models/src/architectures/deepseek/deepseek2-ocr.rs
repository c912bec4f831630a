//! The decoder of DeepSeek-OCR, which has no MLA.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let rope = Rope { mode: Neox, n_rot: model.hparams.head_dim_k, ..Rope::load(layer, Normal)?.plain() };
        let attention = AttentionSpec { rope: Some(rope), ..AttentionSpec::of(layer) }.load(layer)?;
        Layer::pre_norm(layer, norm, attention, MoeSpec::from_file(layer, Gating::Softmax)?.load_or_dense(layer)?)
    })?
    .boxed()
}
