//! Arcee's AFMoE (Trinity).

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 4)?;
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let spec = qk_norm_attention(layer, &swa_pattern, SwaRope::Trained)?
            .gated(GateSpan::Element)
            .rope_if(!layer.ends_period(4));
        Layer::sandwich(
            layer,
            norm,
            spec.load(layer)?,
            MoeSpec::from_file(layer, Gating::Sigmoid)?.load_or_dense(layer)?,
        )
    })?;
    decoder.embedding.scale = (model.hparams.n_embd as f32).sqrt();
    decoder.boxed()
}
