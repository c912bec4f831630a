//! The text encoder of Kokoro TTS.

use crate::architectures::prelude::*;

/// Kokoro's ALBERT: one layer, run many times, on embeddings that start narrower.
pub fn build(model: &Scope<'_>) -> Assembled {
    let hparams = model.hparams;
    let norm = NormKind::layer(model)?;
    let first = model.at(Site::Layer(0));
    let narrow = model.shape("position_embd.weight").map_or(hparams.n_embd, |shape| shape[0]);
    let positions = model.at(Site::Input).weight("position_embd.weight", [narrow, hparams.n_ctx_train])?;
    model.set_position_limit(hparams.n_ctx_train);
    model.ignore(&["output.weight"]);
    let mut open = Steps::of(step(move |builder, x| {
        x.narrow(0, 0, narrow) + builder.weight(positions).get_rows(builder.positions())
    }));
    open.push((
        norm.load(&first, "token_embd_norm", narrow)?,
        Linear::biased(&first, "token_embd_proj", [narrow, hparams.n_embd])?,
    ));
    let body = Transformer::bare(model, |_| {
        let layer = &model.layer(0);
        let attention = AttentionSpec { cached: false, output_bias: Bias::Required, ..AttentionSpec::of(layer) };
        let feed_forward = FeedForwardSpec::ungated(layer, Activation::Gelu);
        Ok(Layer::new(
            Residual::post_norm(attention.load(layer)?, norm.named(layer, "attn_output_norm")?),
            Residual::post_norm(feed_forward.load(layer)?, norm.named(layer, "layer_output_norm")?),
        ))
    })?;
    Transformer { open, ..body.with_head(model)? }.boxed()
}
