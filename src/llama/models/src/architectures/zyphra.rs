//! Zyphra's ZAYA and Zonos.

use super::linear::{is_linear, qwen_delta};
use super::prelude::*;

pub const ALL: Family = &[("zaya1", zaya), ("zonos3", zonos)];

/// Attention whose queries and keys pass two convolutions. Half of each value is the last token's.
fn convolved_attention(layer: &Scope<'_>) -> Result<impl Block + use<>> {
    let spec = AttentionSpec::rotary(layer, Neox)?;
    let (AttentionSpec { heads, kv_heads, key_size: size, .. }, [queries, keys, values]) = (spec, spec.widths());
    let (attention, channels) = (spec.load(layer)?, queries + keys);
    let (kernel, kernel_bias) =
        (layer.weight("ssm_conv1d.weight", [2, channels])?, layer.weight("ssm_conv1d.bias", [channels])?);
    let matrices = layer.weight("cca_conv_grp.weight", [size, size, heads + kv_heads, 2])?;
    let (bias, sharpness) =
        (layer.weight("cca_conv_grp.bias", [channels])?, layer.weight("cca_temp.weight", [kv_heads])?);
    let (tail, last_values) = (Tail::load(layer, 2, channels), Tail::in_part(layer, StatePart::Ssm, 1, values / 2));
    Ok(step(move |pass, x| {
        let ([q, k, v], n) = (attention.projections.apply(pass, x), x.dim(1));
        let convolved = by_group(pass, |group| {
            let first =
                tail.extend(pass, group, q.concat(k, 0)).ssm_conv(pass.weight(kernel)) + pass.weight(kernel_bias);
            let by_head = first.unflatten(0, size).permute([0, 2, 1, 3]);
            let term =
                |tap| pass.weight(matrices).narrow(3, tap, 1).mul_mat(by_head.narrow(1, tap, group.n_seq_tokens));
            (term(0) + term(1)).permute([0, 2, 1, 3])
        });
        let [own_q, own_k] = (convolved + pass.weight(bias)).split([queries, keys]);
        let means = (q.reshape([size, heads / kv_heads, kv_heads, n]) + k.reshape([size, 1, kv_heads, n])) * 0.5;
        let key_means = stream_mean(means.reshape([queries / kv_heads, kv_heads * n]), heads / kv_heads);
        let [q, k] = [own_q + means.reshape([queries, n]), own_k + key_means.reshape([keys, n])]
            .map(|it| it.unflatten(0, size).l2_norm(1e-6) * (size as f32).sqrt());
        let k = k * pass.weight(sharpness).reshape([1, kv_heads]);
        let [now, delayed] = v.split([values / 2; 2]);
        attention.attend(
            pass,
            x,
            [q.flatten_rows(), k.flatten_rows(), now.concat(last_values.previous(pass, delayed), 0)],
        )
    }))
}

/// One expert or none for each entry, by a router that goes on from the last layer's.
fn skipping_experts(layer: &Scope<'_>, norm: NormKind) -> Result<impl Block + use<>> {
    const STATE: &str = "the router's state";
    let (size, count, first) = (layer.size("router_hidden_size")?, layer.hparams.n_expert, layer.index() == 0);
    let (own, input) =
        (layer.within("ffn_router_"), Linear::biased(layer, "ffn_gate_inp", [layer.hparams.n_embd, size])?);
    let carried =
        if first { own.if_present("eda.weight", [size])?.and(None) } else { Some(own.weight("eda.weight", [size])?) };
    let hidden = |name| anyhow::Ok((Linear::biased(&own, name, [size, size])?, activation(Unary::GELU_ERF)));
    let logits = (
        (norm.load(&own, "norm", size)?, hidden("fc1")?),
        (hidden("fc2")?, Linear::plain(&own, "out", [size, count + 1])?),
    );
    let preference = layer.weight("exp_probs_b.bias", [count + 1])?;
    let experts = ExpertsSpec::of(layer)?.expert.load_stacked(layer, count)?;
    Ok(step(move |pass, x| {
        let (state, n) = (input.forward(pass, x), x.dim(1));
        let state = carried.map_or(state, |share| state + pass.recall(STATE) * pass.weight(share));
        pass.remember(STATE, state);
        let chances = logits.forward(pass, state).soft_max();
        let merits = chances + pass.weight(preference);
        let ids = merits.narrow(0, 0, count).cont().argsort_top_k(1);
        let [chance, best] = [chances, merits].map(|it| it.unflatten(0, 1).get_rows(ids).reshape([1, n]));
        let skips = (merits.narrow(0, count, 1) - best).unary(Unary::STEP);
        experts.apply(pass, x.unflatten(1, 1), Some(ids)).flatten_rows() * (chance * skips.scale_bias(-1.0, 1.0))
    }))
}

fn zaya(model: &Scope<'_>) -> Assembled {
    let (norm, width) = (NormKind::rms(model)?, model.hparams.n_embd);
    let decoder = Transformer::decoder(model, norm, |layer| {
        let half = |name: &str, branch: Box<dyn Block>| {
            let [change, kept, offset] = ["res_scale_hs.weight", "resid_scale.weight", "resid_scale.bias"]
                .map(|it| layer.weight(&format!("{name}_{it}"), [width]));
            let weights = [change?, kept?, offset?];
            anyhow::Ok(step(move |pass, x| {
                let [change, kept, offset] = weights.map(|it| pass.weight(it));
                branch.forward(pass, x) * change + (x * kept + offset)
            }))
        };
        let mixing = half("attn", (norm.named(layer, "attn_norm")?, convolved_attention(layer)?).boxed())?;
        Ok((mixing, half("ffn", (norm.named(layer, "ffn_norm")?, skipping_experts(layer, norm)?).boxed())?))
    })?;
    let first = model.at(Site::Layer(0));
    let (gain, offset) = (first.weight("res_scale_in.weight", [width])?, first.weight("res_scale_in.bias", [width])?);
    Transformer { open: Steps::of(step(move |pass, x| (x + pass.weight(offset)) * pass.weight(gain))), ..decoder }
        .boxed()
}

fn zonos_feed_forward(layer: &Scope<'_>, norm: NormKind) -> Result<Box<dyn Block>> {
    if !ExpertsSpec::present(layer)? {
        return Ok(FeedForward::swiglu(layer)?.boxed());
    }
    let router = RouterSpec {
        gating: Gating::SoftmaxOfChosen,
        normalize: false,
        preference: Bias::Required,
        ..RouterSpec::of(layer)
    };
    let experts = ExpertsSpec { router, ..ExpertsSpec::of(layer)? }.in_latent_space(layer)?.load(layer)?;
    Ok(step(move |pass, x| experts.follow(pass, x, experts.router.route(pass, norm.forward(pass, x)))).boxed())
}

/// There is no residual stream. Each branch attends over the results of all before it.
fn zonos(model: &Scope<'_>) -> Assembled {
    let (norm, head_norm) = (NormKind::rms(model)?, NormKind::Rms(1e-6));
    let reader = |scope: &Scope<'_>, name: &str, first: bool| {
        let query = scope.weight(&format!("{name}_res_score.weight"), [model.hparams.n_embd])?;
        anyhow::Ok(step(move |pass, x| {
            Bank::push(pass, x, first);
            Bank::attend(Bank::all(pass), pass.weight(query), norm.epsilon())
        }))
    };
    model.ignore(&["output.weight"]);
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let mixer = if is_linear(layer, 1)? {
            qwen_delta(layer, norm, false, 1e-6, Unary::SILU)?.boxed()
        } else {
            let spec = AttentionSpec::rotary(layer, Normal)?.gated(GateSpan::Head);
            let mut attention = spec.load(layer)?;
            attention.heads[0].prepend(head_norm.load_shaped(layer, "attn_q_norm", [spec.key_size, spec.heads])?);
            attention.heads[1].prepend(head_norm);
            attention.boxed()
        };
        let mixing = (reader(layer, "attn", layer.index() == 0)?, (norm.named(layer, "attn_norm")?, mixer));
        let pointwise =
            (reader(layer, "ffn", false)?, (norm.named(layer, "ffn_norm")?, zonos_feed_forward(layer, norm)?));
        Ok((
            (mixing, pointwise),
            (layer.index() + 1 == model.hparams.n_layer).then(|| reader(model, "output", false)).transpose()?,
        ))
    })?;
    decoder.embedding.norm = Some(norm.bare());
    decoder.boxed()
}
