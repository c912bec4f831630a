//! Granite 4 H: Mamba-2 layers between attention layers.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let scales = MupScales::NONE.read(model.keys)?;
    let has_rope = model.keys.or("rope.scaling.finetuned", true)?;
    let decoder = Transformer::decoder(model, norm, |layer| {
        let mixer = if is_attention_layer(layer) {
            scales.attention(layer)?.rope_if(has_rope).load(layer)?.boxed()
        } else {
            Mamba2::load(layer, norm)?.boxed()
        };
        Ok(Layer::pre_norm(layer, norm, mixer, dense_or_moe(layer)?)?.with_branch_scale(scales.branch))
    })?;
    scales.apply(decoder).boxed()
}
