//! BERT, for embeddings and reranking.

use crate::architectures::prelude::*;

pub fn uncached(spec: AttentionSpec) -> AttentionSpec {
    AttentionSpec { cached: false, ..spec }
}

/// The first design: a norm after each residual sum. `load` gives a layer's attention and FFN.
pub fn post_norm(
    model: &Scope<'_>,
    load: impl Fn(&Scope<'_>, NormKind) -> Result<(AttentionSpec, Box<dyn Block>)>,
) -> Result<Transformer> {
    let norm = NormKind::layer(model)?;
    let mut embedding = Embedding::load(model)?.with_token_types(model)?;
    embedding.norm = Some(norm.named(&model.at(Site::Layer(0)), "token_embd_norm")?);
    let layers = Stack::load(model, model.hparams.n_layer, |layer| {
        let (spec, feed_forward) = load(layer, norm)?;
        let attention = AttentionSpec { output_bias: Bias::Optional, ..uncached(spec) }.load(layer)?;
        let mut mixing = Residual::post_norm(attention, norm.named(layer, "attn_output_norm")?);
        // Jina's models for code add the layer's input a second time.
        if let Some(again) = norm.if_present(layer, "attn_norm_2")? {
            mixing = Residual::post_norm(mixing, again);
        }
        Ok(Layer::new(mixing, Residual::post_norm(feed_forward, norm.named(layer, "layer_output_norm")?)))
    })?;
    Ok(Transformer { pooler: Pooler::load(model, Classifier::load(model)?)?, ..Transformer::new(embedding, layers) })
}

pub fn build(model: &Scope<'_>) -> Assembled {
    let encoder = post_norm(model, |layer, _| {
        Ok((AttentionSpec::of(layer), FeedForwardSpec::ungated(layer, Activation::Gelu).load(layer)?.boxed()))
    })?;
    Transformer { embedding: encoder.embedding.with_positions(model)?, ..encoder }.boxed()
}
