//! Language models that refine all their tokens at once. They see both ways, and keep nothing between batches.

use super::prelude::*;

pub const ALL: Family = &[
    ("dream", |model| diffusion(model, Neox, false)),
    ("llada", |model| diffusion(model, Normal, false)),
    ("llada-moe", |model| diffusion(model, Neox, false)),
    ("rnd1", |model| diffusion(model, Neox, true)),
];

/// Those with experts have a norm on their heads too. `normalize` is for the experts' weights.
fn diffusion(model: &Scope<'_>, mode: RopeMode, normalize: bool) -> Assembled {
    let norm = NormKind::rms(model)?;

    model.ignore(&["output.bias", "rope_freqs.weight"]);
    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["attn_output.bias", "ffn_gate.bias", "ffn_up.bias", "ffn_down.bias"]);
        let attention = AttentionSpec { cached: false, ..AttentionSpec::rotary(layer, mode)? };
        if model.hparams.n_expert == 0 {
            return Layer::pre_norm(layer, norm, attention.load(layer)?, FeedForward::swiglu(layer)?);
        }
        let experts =
            ExpertsSpec { router: RouterSpec { normalize, ..RouterSpec::of(layer) }, ..ExpertsSpec::of(layer)? };
        Layer::pre_norm(layer, norm, attention.normed(norm).load(layer)?, experts.load(layer)?)
    })?
    .boxed()
}
