//! OpenBMB's MiniCPM: Llama with muP scales. Version 3 has MLA.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let scales = MupScales { scores: None, ..MupScales::of_minicpm(model.hparams).read(model.keys)? };
    mup_decoder(model, scales, |layer| scales.attention(layer))
}

pub fn build_v3(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let usual = MupScales::of_minicpm(model.hparams);
    let scales = MupScales { logits: usual.logits.recip(), ..usual };
    let decoder = Transformer::decoder(model, norm, |layer| {
        let attention = MlaSpec::of(layer, norm, Some(Rope::load(layer, Neox)?))?.load(layer)?;
        Ok(Layer::pre_norm(layer, norm, attention, FeedForward::swiglu(layer)?)?.with_branch_scale(scales.branch))
    })?;
    scales.apply(decoder).boxed()
}
