//! Zyphra's ZAYA1: compressed convolutional attention (CCA), and top-1 MoE.

use crate::architectures::prelude::*;

/// Attention whose queries and keys pass two convolutions. Half of each value is the last token's.
fn convolved_attention(layer: &Scope<'_>) -> Result<impl Block + use<>> {
    let spec = AttentionSpec::rotary(layer, Neox)?;
    let AttentionSpec { n_head, n_head_kv, head_dim_k: head_dim, .. } = spec;
    let [queries, keys, values] = spec.widths();
    let attention = spec.load(layer)?;
    let channels = queries + keys;
    let kernel = layer.weight("ssm_conv1d.weight", [2, channels])?;
    let kernel_bias = layer.weight("ssm_conv1d.bias", [channels])?;
    let matrices = layer.weight("cca_conv_grp.weight", [head_dim, head_dim, n_head + n_head_kv, 2])?;
    let bias = layer.weight("cca_conv_grp.bias", [channels])?;
    let temperature = layer.weight("cca_temp.weight", [n_head_kv])?;
    let conv_state = ConvState::load(layer, 2, channels);
    let last_values = ConvState::in_part(layer, StatePart::Ssm, 1, values / 2);
    Ok(step(move |builder, x| {
        let [q, k, v] = attention.projections.apply(builder, x);
        let n_tokens = x.dim(1);
        let convolved = by_group(builder, |group| {
            let first = conv_state.extend(builder, group, q.concat(k, 0)).ssm_conv(builder.weight(kernel))
                + builder.weight(kernel_bias);
            let by_head = first.unflatten(0, head_dim).permute([0, 2, 1, 3]);
            let term =
                |tap| builder.weight(matrices).narrow(3, tap, 1).mul_mat(by_head.narrow(1, tap, group.n_seq_tokens));
            (term(0) + term(1)).permute([0, 2, 1, 3])
        });
        let [own_q, own_k] = (convolved + builder.weight(bias)).split([queries, keys]);
        let means = (q.reshape([head_dim, n_head / n_head_kv, n_head_kv, n_tokens])
            + k.reshape([head_dim, 1, n_head_kv, n_tokens]))
            * 0.5;
        let key_means = stream_mean(means.reshape([queries / n_head_kv, n_head_kv * n_tokens]), n_head / n_head_kv);
        let [q, k] = [own_q + means.reshape([queries, n_tokens]), own_k + key_means.reshape([keys, n_tokens])]
            .map(|it| it.unflatten(0, head_dim).l2_norm(1e-6) * (head_dim as f32).sqrt());
        let k = k * builder.weight(temperature).reshape([1, n_head_kv]);
        let [now, delayed] = v.split([values / 2; 2]);
        attention.attend(
            builder,
            x,
            [q.flatten_rows(), k.flatten_rows(), now.concat(last_values.previous(builder, delayed), 0)],
        )
    }))
}

/// The router's hidden state, which the next layer's router starts from.
#[derive(Clone, Copy, Debug, PartialEq)]
struct RouterState;

impl TensorKey for RouterState {}

/// One expert or none for each token, by a router that goes on from the last layer's.
fn skipping_experts(layer: &Scope<'_>, norm: NormKind) -> Result<impl Block + use<>> {
    let n_hidden = layer.size("router_hidden_size")?;
    let n_expert = layer.hparams.n_expert;
    let first = layer.index() == 0;
    let own = layer.within("ffn_router_");
    let input = Linear::biased(layer, "ffn_gate_inp", [layer.hparams.n_embd, n_hidden])?;
    let carried = if first {
        own.if_present("eda.weight", [n_hidden])?.and(None)
    } else {
        Some(own.weight("eda.weight", [n_hidden])?)
    };
    let hidden = |name| anyhow::Ok((Linear::biased(&own, name, [n_hidden, n_hidden])?, activation(Unary::GELU_ERF)));
    let logits = (
        (norm.load(&own, "norm", n_hidden)?, hidden("fc1")?),
        (hidden("fc2")?, Linear::plain(&own, "out", [n_hidden, n_expert + 1])?),
    );
    let selection_bias = layer.weight("exp_probs_b.bias", [n_expert + 1])?;
    let experts = MoeSpec::of(layer)?.expert.load_stacked(layer, n_expert)?;
    Ok(step(move |builder, x| {
        let state = input.forward(builder, x);
        let n_tokens = x.dim(1);
        let state = carried.map_or(state, |share| state + builder.saved(RouterState) * builder.weight(share));
        builder.save(RouterState, state);
        let probs = logits.forward(builder, state).soft_max();
        let selection_scores = probs + builder.weight(selection_bias);
        let ids = selection_scores.narrow(0, 0, n_expert).cont().argsort_top_k(1);
        let [prob, best] = [probs, selection_scores].map(|it| it.unflatten(0, 1).get_rows(ids).reshape([1, n_tokens]));
        let skips = (selection_scores.narrow(0, n_expert, 1) - best).unary(Unary::STEP);
        experts.apply(builder, x.unflatten(1, 1), Some(ids)).flatten_rows() * (prob * skips.scale_bias(-1.0, 1.0))
    }))
}

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let n_embd = model.hparams.n_embd;
    let decoder = Transformer::decoder(model, norm, |layer| {
        let half = |name: &str, branch: Box<dyn Block>| {
            let [change, kept, offset] = ["res_scale_hs.weight", "resid_scale.weight", "resid_scale.bias"]
                .map(|it| layer.weight(&format!("{name}_{it}"), [n_embd]));
            let weights = [change?, kept?, offset?];
            anyhow::Ok(step(move |builder, x| {
                let [change, kept, offset] = weights.map(|it| builder.weight(it));
                branch.forward(builder, x) * change + (x * kept + offset)
            }))
        };
        let mixing = half("attn", (norm.named(layer, "attn_norm")?, convolved_attention(layer)?).boxed())?;
        Ok((mixing, half("ffn", (norm.named(layer, "ffn_norm")?, skipping_experts(layer, norm)?).boxed())?))
    })?;
    let first = model.at(Site::Layer(0));
    let gain = first.weight("res_scale_in.weight", [n_embd])?;
    let offset = first.weight("res_scale_in.bias", [n_embd])?;
    Transformer {
        open: Steps::of(step(move |builder, x| (x + builder.weight(offset)) * builder.weight(gain))),
        ..decoder
    }
    .boxed()
}
