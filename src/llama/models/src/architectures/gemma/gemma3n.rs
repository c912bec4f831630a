//! Gemma 3n: AltUp, LAuReL, per-layer embeddings and a shared KV cache.

use super::gemma::embedding_scale;
use super::per_layer_embd::PerLayerEmbd;
use super::shared_kv::SharedKv;
use crate::architectures::prelude::*;

/// AltUp keeps four residual streams, `[n_embd, n_tokens, 4]`. A layer works on the first, and predicts the others.
const N_ALTUP: usize = 4;

fn stream(x: Tensor<'_>, index: usize) -> Tensor<'_> {
    x.narrow(2, index, 1)
}

/// Projects `x` once for each further stream, and gives the results the lengths of the rows of `like`.
fn project_streams<'g>(builder: &GraphBuilder<'g>, matrices: Weight, x: Tensor<'g>, like: Tensor<'g>) -> Tensor<'g> {
    let projected = builder.weight(matrices).mul_mat(x);
    let length = |x: Tensor<'g>| x.sqr().sum_rows().sqrt();
    projected * length(like) / length(projected)
}

/// The first ten layers keep only the gates that lie in the top 5% of a normal distribution.
fn sparse_geglu(layer: &Scope<'_>) -> Result<impl Block + use<>> {
    let block = FeedForward::geglu(layer)?;
    let sparse = layer.index() < 10;
    Ok(step(move |builder, x| {
        if !sparse {
            return block.forward(builder, x);
        }
        let gate = block.gate.forward(builder, x);
        let len = gate.dim(0) as f32;
        let centred = gate - gate.sum_rows() * len.recip();
        let kept = (centred - (centred.sqr().sum_rows() * (len - 1.0).recip()).sqrt() * 1.644_853_4).unary(Unary::RELU);
        block.down.forward(builder, Activation::Gelu.gate(kept, block.up.forward(builder, x)))
    }))
}

fn gemma3n_layer(
    layer: &Scope<'_>,
    norm: NormKind,
    attention: Box<dyn Block>,
    inputs: PerLayerEmbd,
) -> Result<impl Block + use<>> {
    const LAUREL_RANK: usize = 64;
    let n_embd = layer.hparams.n_embd;
    let router = (norm.named(layer, "altup_router_norm")?, Linear::plain(layer, "altup_router", [n_embd, N_ALTUP])?);
    let predict = Linear::plain(layer, "altup_predict_coef", [N_ALTUP, N_ALTUP * N_ALTUP])?;
    let correct = Linear::plain(layer, "altup_correct_coef", [N_ALTUP, N_ALTUP])?;
    let laurel = (
        Linear::plain(layer, "laurel_l", [n_embd, LAUREL_RANK])?,
        Linear::plain(layer, "laurel_r", [LAUREL_RANK, n_embd])?,
    );
    let laurel = (laurel, norm.named(layer, "laurel_post_norm")?);
    let attention_norm = norm.named(layer, "attn_norm")?;
    let attention = (attention, norm.named(layer, "post_attention_norm")?);
    let feed_forward = ((norm.named(layer, "ffn_norm")?, sparse_geglu(layer)?), norm.named(layer, "post_ffw_norm")?);
    let own_input =
        (times_weight(Some(layer.weight("altup_correct_scale.weight", [n_embd])?)), inputs.gate(layer, norm)?);
    Ok(step(move |builder, x| {
        let n_tokens = x.dim(1);
        let modalities = |x| (router.forward(builder, x) * (n_embd as f32).recip()).unary(Unary::TANH);
        let mixture = predict.forward(builder, modalities(stream(x, 0))).reshape([N_ALTUP, N_ALTUP, n_tokens]);
        let predictions = x.permute([1, 2, 0, 3]).cont().mul_mat(mixture).permute([0, 2, 1, 3]).cont() + x;
        let prediction = stream(predictions, 0);
        let normed = attention_norm.forward(builder, stream(predictions, 0));
        let mixed = (attention.forward(builder, normed) + prediction + laurel.forward(builder, normed) + normed)
            * 0.5f32.sqrt();
        let actual = feed_forward.forward(builder, mixed) + mixed;
        let shares = correct
            .forward(builder, modalities(actual))
            .scale_bias(1.0, 1.0)
            .transpose()
            .reshape([1, n_tokens, N_ALTUP]);
        let corrected = (actual - prediction).repeat([n_embd, n_tokens, N_ALTUP]) * shares + predictions;
        let first = stream(corrected, 0);
        first.concat(corrected.narrow(2, 1, N_ALTUP - 1) + own_input.forward(builder, first), 2)
    }))
}

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let n_embd = model.hparams.n_embd;
    let last = model.hparams.n_layer.saturating_sub(1);
    let inputs = PerLayerEmbd::load(model, norm, 256, true)?;
    let expand = model.at(Site::Layer(0)).weight("altup_proj.weight", [n_embd, n_embd, N_ALTUP - 1])?;
    let gather = model.weight("altup_unembd_proj.weight", [n_embd, n_embd, N_ALTUP - 1])?;
    let mut shared_kv = SharedKv { swa_pattern: SwaPattern::sliding(model, 5)?, first_sharing: 20, sources: [None; 2] };
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let open = step(move |builder, x| {
            x.concat(project_streams(builder, expand, x.repeat([n_embd, x.dim(1), N_ALTUP - 1]), x), 2)
        });
        let close = step(move |builder, x| {
            let others = project_streams(builder, gather, x.narrow(2, 1, N_ALTUP - 1), stream(x, 0));
            (0..N_ALTUP - 1).fold(stream(x, 0), |sum, index| sum + stream(others, index)) * (N_ALTUP as f32).recip()
        });
        let own = gemma3n_layer(layer, norm, shared_kv.load(layer, norm)?, inputs)?;
        Ok((((layer.index() == 0).then_some(open), own), (layer.index() == last).then_some(close)))
    })?;
    decoder.embedding.token_scale = embedding_scale(model);
    decoder.logit_cap = 30.0;
    decoder.boxed()
}
