//! BERT, for embeddings and reranking: learned positions, and a norm after each residual sum.

use crate::architectures::prelude::*;

pub fn bert(model: &Scope<'_>) -> Assembled {
    let (width, norm) = (model.dims.width, NormKind::layer(model)?);
    let mut embedding = Embedding::load(model)?.with_token_types(model)?.with_positions(model)?;
    embedding.norm = Some(norm.load(&model.at(Site::Layer(0)), "token_embd_norm", width)?);
    let layers = Stack::load(model, model.dims.layers, |layer| {
        let attention = AttentionSpec { cached: false, output_bias: Bias::Optional, ..AttentionSpec::of(layer) };
        let feed_forward = FeedForwardSpec {
            activation: Activation::Gelu,
            gate: Gate::None,
            bias: Bias::Optional,
            ..FeedForwardSpec::of(layer)
        };
        let attention = Residual::post_norm(attention.load(layer)?, norm.load(layer, "attn_output_norm", width)?);
        let feed_forward =
            Residual::post_norm(feed_forward.load(layer)?, norm.load(layer, "layer_output_norm", width)?);
        Ok(Layer { mixing: vec![attention], pointwise: vec![feed_forward] })
    })?;
    let pooler = Pooler { classifier: Classifier::load(model)?, ..Pooler::default() };
    Ok(Box::new(Transformer { pooler, ..Transformer::new(embedding, layers) }))
}
