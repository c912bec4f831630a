//! IBM's Granite: Llama with muP scales.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let scales = MupScales::NONE.read(model.keys)?;
    let has_rope = model.keys.or("rope.scaling.finetuned", true)?;
    mup_decoder(model, scales, |layer| Ok(scales.attention(layer)?.rope_if(has_rope)))
}

pub fn build_moe(model: &Scope<'_>) -> Assembled {
    let scales = MupScales::NONE.read(model.keys)?;
    mup_decoder(model, scales, |layer| scales.attention(layer))
}

pub fn build_swa(model: &Scope<'_>) -> Assembled {
    let scales = MupScales::NONE.read(model.keys)?;
    let swa_pattern = SwaPattern::sliding(model, 2)?;
    mup_decoder(model, scales, |layer| {
        let spec = AttentionSpec { sinks: true, ..scales.attention(layer)? }.with_swa(
            layer,
            swa_pattern.at(layer),
            SwaRope::Same,
        )?;
        Ok(spec.rope_if(layer.setting("attention.rope_pattern")?.unwrap_or(true)))
    })
}
