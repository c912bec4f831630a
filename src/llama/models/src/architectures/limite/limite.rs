//! Limite: value embeddings, exclusive self-attention (XSA) and dense connections between layers (MUDD).

use crate::architectures::prelude::*;

/// From `[n_embd, n_streams, n_tokens]` and `[n_streams, sums, n_tokens]` to the weighted sums, each after the other in
/// a row.
fn blend<'g>(streams: Tensor<'g>, weights: Tensor<'g>) -> Tensor<'g> {
    streams.transpose().cont().mul_mat(weights.contiguous()).flatten_rows()
}

/// Attention that adds a learned value for each token, and takes each token's own value out of its result.
fn limite_attention(
    layer: &Scope<'_>,
    norm: NormKind,
    spec: AttentionSpec,
    table: Weight,
) -> Result<impl Block + use<>> {
    let AttentionSpec { n_embd, n_head, n_head_kv, head_dim_v: head_dim, .. } = spec;
    let mut attention = if layer.offers("attn_gate.weight") { spec.gated(GateSpan::Head) } else { spec }.load(layer)?;
    for steps in &mut attention.head_steps[..2] {
        steps.prepend(norm);
    }
    let gate = Linear::optional(layer, "attn_ve_gate", [n_embd, n_head_kv], Bias::Never)?;
    let share = layer.optional("attn_xsa_alpha.weight", [n_head])?;
    let l2_epsilon = layer.keys.or("attention.xsa_epsilon", 0.0)?;
    Ok(step(move |builder, x| {
        let projected = attention.projections.apply(builder, x);
        let n_tokens = x.dim(1);
        let [q, k, mut v] = [0, 1, 2].map(|part| attention.prepare(builder, part, projected[part]));
        if let Some(gate) = gate {
            let learned = builder.weight(table).get_rows(Embedding::ids(builder)).unflatten(0, head_dim);
            v = v + learned * gate.forward(builder, x).unary(Unary::SIGMOID).unflatten(0, 1);
        }
        let mut attn_out = attention.sdpa.attend(builder, [q, k, v]);
        if let Some(share) = share {
            let y = attn_out.reshape([head_dim, n_head / n_head_kv, n_head_kv, n_tokens]);
            let own = v.l2_norm(l2_epsilon).unflatten(1, 1).repeat(y.shape());
            let along = (y * own).sum_rows() * builder.weight(share).reshape([1, n_head / n_head_kv, n_head_kv]);
            attn_out = (y - own * along).reshape(attn_out.shape());
        }
        attention.finish(builder, x, attn_out)
    }))
}

/// The input of the layer with this index.
#[derive(Clone, Copy, Debug, PartialEq)]
struct LayerInput(i32);

impl TensorKey for LayerInput {}

/// Some layers start from blends of the inputs of earlier ones: one for attention, and one for the stream.
pub fn build(model: &Scope<'_>) -> Assembled {
    let keys = model.keys;
    let hparams = model.hparams;
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 4)?;
    let n_taps = keys.or::<usize>("mudd.tap_count", 0)?;
    let all_taps = keys.list::<i32>("mudd.tap_indices")?.unwrap_or_default();
    let table = model
        .at(Site::Input)
        .weight("value_embd.weight", [hparams.n_head_kv[0] * hparams.head_dim_v, hparams.n_vocab])?;
    let mut decoder = Transformer::bare(model, |layer| {
        let spec = AttentionSpec { scale: Some(keys.get("attention.scale")?), ..AttentionSpec::rotary(layer, Normal)? };
        let spec = AttentionSpec { swa: swa_pattern.at(layer), ..spec }.rope_if_swa();
        let attention = limite_attention(layer, norm, spec, table)?;
        let feed_forward = FeedForward::swiglu(layer)?;
        let kept = [layer.weight("attn_resid_scale.weight", [1])?, layer.weight("ffn_resid_scale.weight", [1])?];
        let index = layer.index();
        let tap_layers: Vec<i32> = all_taps.iter().copied().skip(index.saturating_mul(n_taps)).take(n_taps).collect();
        let load_shares = || {
            let n_ff = keys.get("mudd.feed_forward_length")?;
            let down =
                (Linear::plain(layer, "mudd_down", [hparams.n_embd, n_ff])?, step(|_, x| x.unary(Unary::GELU_ERF)));
            anyhow::Ok(((norm, down), Linear::load(layer, "mudd_up", [n_ff, 2 * n_taps], Bias::Required)?))
        };
        let shares = tap_layers.first().is_some_and(|&tap| tap >= 0).then(load_shares).transpose()?;
        Ok(step(move |builder, x| {
            builder.save(LayerInput(index as i32), x.unflatten(1, 1));
            let [input, stream] = shares.as_ref().map_or([x; 2], |shares| {
                let earlier = tap_layers.iter().map(|&tap| builder.saved(LayerInput(tap)));
                let all = earlier.reduce(|all, next| all.concat(next, 1)).expect("there is a first");
                blend(all, shares.forward(builder, x).unflatten(0, n_taps)).split([x.dim(0); 2])
            });
            let [x] = builder.select_outputs_if_last([
                stream * builder.weight(kept[0]) + attention.forward(builder, norm.forward(builder, input))
            ]);
            x * builder.weight(kept[1]) + feed_forward.forward(builder, norm.forward(builder, x))
        }))
    })?;
    let cap = keys.list::<f32>("final_logit_sigmoid_capping")?.and_then(|it| <[f32; 3]>::try_from(it).ok());
    let cap = cap.filter(|it| it[0] != 0.0 && it[2] != 0.0).map(|[height, shift, spread]| {
        step(move |_, x| x.scale_bias(spread.recip(), shift / spread).unary(Unary::SIGMOID) * height)
    });
    decoder.embedding.norm = Some(norm.bare());
    decoder.norm = Some(norm.bare());
    Transformer { head: Some((Linear::head(model)?, cap).boxed()), ..decoder }.boxed()
}
