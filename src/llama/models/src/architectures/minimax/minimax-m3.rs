//! MiniMax M3: block-sparse attention.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let n_dense = model.keys.or("leading_dense_block_count", 0)?;
    Transformer::decoder(model, norm, |layer| {
        let rope = Rope::load(layer, Neox)?;
        let activation = Activation::SwigluOai;
        let mut attention = AttentionSpec::rotary(layer, Neox)?.normed(norm).load(layer)?;
        attention.sdpa.is_sparse = layer.setting("attention.indexer.types")?.unwrap_or(layer.index() >= n_dense);
        let indexer = attention.sdpa.is_sparse.then(|| BlockIndexer::load(layer, norm, rope)).transpose()?;
        let mixer = step(move |builder, x| {
            if let Some(indexer) = &indexer {
                indexer.select(builder, x, x);
            }
            attention.forward(builder, x)
        });
        let feed_forward = if MoeSpec::present(layer)? {
            MoeSpec::from_file(layer, Gating::Sigmoid)?.activated(activation).load(layer)?.boxed()
        } else {
            FeedForwardSpec { activation, ..FeedForwardSpec::of(layer) }.load(layer)?.boxed()
        };
        Layer::pre_norm(layer, norm, mixer, feed_forward)
    })?
    .boxed()
}
