//! SenseNova U1.

use crate::architectures::prelude::*;

/// Half of each head rotates with time, and a quarter each with height and width, which are 0 for text.
pub fn build(model: &Scope<'_>) -> Assembled {
    let head_dim = model.hparams.head_dim_k;
    let spatial_base = model.keys.get("rope.freq_base_spatial")?;
    let halves = NormKind::GroupRms(NormKind::rms(model)?.epsilon(), head_dim / 2);
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let rope = Rope { mode: Neox, ..Rope::load(layer, RopeMode::MRope)?.plain() };
        let rotate = move || {
            step(move |builder, x| {
                (0..3).fold(x, |x, axis| {
                    let on_axis = move |token: &BatchToken| {
                        if axis > 0 && token.token.is_some() { 0 } else { token.positions[axis] }
                    };
                    let own = match axis {
                        0 => Rope { n_rot: head_dim / 2, ..rope },
                        _ => Rope {
                            n_rot: head_dim / 4,
                            offset: (axis + 1) * head_dim / 4,
                            base: Some(spatial_base),
                            ..rope
                        },
                    };
                    own.rotate(builder, x, builder.per_token(["inp_time", "inp_height", "inp_width"][axis], on_axis))
                })
            })
        };
        let mut attention = AttentionSpec::of(layer).normed(halves).load(layer)?;
        for steps in &mut attention.head_steps[..2] {
            steps.push(rotate());
        }
        Layer::pre_norm(layer, norm, attention, FeedForward::swiglu(layer)?)
    })?
    .boxed()
}
