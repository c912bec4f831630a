//! Snowflake's Arctic.

use crate::architectures::prelude::*;

/// A small dense layer, with experts beside the whole of it.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let small = FeedForwardSpec { n_ff: model.hparams.n_embd, ..FeedForwardSpec::of(layer) }.load(layer)?;
        let dense = Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Normal)?.load(layer)?, small)?;
        let experts = (norm.named(layer, "ffn_norm_exps")?, MoeSpec::of(layer)?.load(layer)?);
        Ok(step(move |builder, x| {
            let [x, input] = builder.select_outputs_if_last([dense.mixing[0].forward(builder, x), x]);
            dense.pointwise[0].forward(builder, x) + experts.forward(builder, input)
        }))
    })?
    .boxed()
}
