//! Qwen3-Next: Gated DeltaNet in three layers of four, and gated attention in the fourth.

use crate::architectures::prelude::*;

/// Attention in which each head's query is followed by a gate for its result.
pub fn gated_attention(
    layer: &Scope<'_>,
    norm: NormKind,
    mode: RopeMode,
    indexer: Option<PooledIndexer>,
) -> Result<impl Block + use<>> {
    let spec = AttentionSpec::rotary(layer, mode)?.normed(norm);
    let [queries, keys, values] = spec.widths();
    let head_dim = spec.head_dim_k;
    let projections = Projections::load(layer, spec.n_embd, [2 * queries, keys, values], spec.bias, false)?;
    let mut attention = spec.load_around(layer, projections)?;
    attention.sdpa.is_sparse = indexer.is_some();
    Ok(step(move |builder, x| {
        if let Some(indexer) = &indexer {
            indexer.select(builder, x, x);
        }
        let [both, k, v] = attention.projections.apply(builder, x);
        let [q, gate] = both.unflatten(0, 2 * head_dim).split([head_dim; 2]);
        let qkv = [
            attention.head_steps[0].forward(builder, q),
            attention.prepare(builder, 1, k),
            attention.prepare(builder, 2, v),
        ];
        attention.finish(builder, x, attention.sdpa.attend(builder, qkv) * gate.flatten_rows().unary(Unary::SIGMOID))
    }))
}

pub fn qwen_feed_forward(layer: &Scope<'_>) -> Result<Box<dyn Block>> {
    Ok(match layer.hparams.n_expert {
        0 => FeedForward::swiglu(layer)?.boxed(),
        _ if !layer.offers("ffn_up_shexp.weight") => MoeSpec::of(layer)?.load(layer)?.boxed(),
        _ => MoeSpec { shared_gate: true, ..MoeSpec::of(layer)?.with_shared(layer)? }.load(layer)?.boxed(),
    })
}

pub fn hybrid_decoder(model: &Scope<'_>, mode: RopeMode, grouped: bool, epsilon: Option<f32>) -> Result<Transformer> {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["ffn_norm.weight"]);
        let mixer = if is_recurrent_layer(layer, 4)? {
            gated_delta_net(layer, norm, grouped, epsilon.unwrap_or(norm.epsilon()), Unary::SILU)?.boxed()
        } else {
            gated_attention(layer, norm, mode, None)?.boxed()
        };
        Layer::pre_norm(layer, norm, mixer, qwen_feed_forward(layer)?)
    })
}

pub fn build(model: &Scope<'_>) -> Assembled {
    hybrid_decoder(model, Neox, true, None)?.boxed()
}
