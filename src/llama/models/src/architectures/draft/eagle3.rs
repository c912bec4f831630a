//! EAGLE-3.

use super::target::{Vocabulary, encoded, feature_matrix};
use crate::architectures::prelude::*;

/// One layer, which reads a token and the state of the one before. That comes from the encoder, or from the layer.
struct Eagle {
    encoder: (Option<Norm>, Linear),
    vocabulary: Vocabulary,
    layer: Stack,
    norm: Norm,
}

impl Network for Eagle {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>) -> Output<'g> {
        if builder.key.stage == Stage::Encode {
            return encoded(builder, self.encoder.forward(builder, builder.features()));
        }
        let Output { hidden, .. } =
            encoded(builder, self.layer.run(builder, builder.states(), builder.hands_over_all()));
        let hidden = self.norm.forward(builder, hidden);
        Output {
            hidden,
            logits: Some(self.vocabulary.widen(builder, self.vocabulary.project(builder, hidden), f32::NEG_INFINITY)),
        }
    }
}

pub fn build(model: &Scope<'_>) -> Assembled {
    let keys = model.keys;
    let n_embd = model.hparams.n_embd;
    let norm = NormKind::rms(model)?;
    let vocabulary = Vocabulary::load(model)?;
    let (features, matrix) = feature_matrix(model, model.size("target_hidden_size")?)?;
    let before =
        keys.or("norm_before_fc", false)?.then(|| norm.load(model, "enc.output_norm", features)).transpose()?;
    let keeps_normed = keys.or("norm_before_residual", false)?;
    ensure!(model.hparams.n_layer == 1, "an EAGLE-3 model has one layer, not {}", model.hparams.n_layer);
    model.require_hidden_states(n_embd);
    let layer = Stack::load(model, 1, |layer| {
        let spec = AttentionSpec::rotary(layer, Normal)?;
        let attention =
            spec.load_around(layer, Projections::load(layer, 2 * n_embd, spec.widths(), Bias::Unusual, false)?)?;
        let token_norm = norm.named(layer, "attn_norm")?;
        let state_norm = norm.named(layer, "attn_norm_2")?;
        let mixing = step(move |builder, states| {
            let tokens = vocabulary.embed(builder, Embedding::ids(builder));
            let normed = state_norm.forward(builder, states);
            let mixed = attention.forward(builder, token_norm.forward(builder, tokens).concat(normed, 0));
            builder.select_outputs_if_last([mixed + if keeps_normed { normed } else { states }])[0]
        });
        Ok((mixing, Residual::pre_norm(norm.named(layer, "ffn_norm")?, FeedForward::swiglu(layer)?)))
    })?;
    Ok(Box::new(Eagle { encoder: (before, matrix), vocabulary, layer, norm: norm.named(model, "output_norm")? }))
}
