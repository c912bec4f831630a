//! MiniMax-01: lightning attention in seven layers of eight.

use crate::architectures::prelude::*;

/// Lightning attention: each head forgets at a fixed rate, and later layers more slowly.
fn lightning(layer: &Scope<'_>, norm: NormKind) -> Result<impl Block + use<>> {
    let head_dim = layer.hparams.head_dim_k;
    let n_head = layer.of(&layer.hparams.n_head);
    let n_embd = layer.hparams.n_embd;
    let input = Linear::plain(layer, "attn_qkv", [n_embd, 3 * head_dim * n_head])?;
    let gate = Linear::plain(layer, "attn_gate", [n_embd, head_dim * n_head])?;
    let norm = norm.load(layer, "attn_norm_2", head_dim * n_head)?;
    let state = RecurrentState::load(layer, head_dim * head_dim * n_head);
    let output = Linear::plain(layer, "attn_output", [head_dim * n_head, n_embd])?;
    let layer_scale = 1.0 - layer.index() as f32 / (layer.hparams.n_layer.max(2) - 1) as f32 + 1e-5;
    Ok(step(move |builder, x| {
        let slopes = builder.input("inp_slopes", [1, n_head], move |_, out: &mut [f32]| {
            for (head, out) in (1..).zip(out) {
                *out = (-8.0 * head as f32 / n_head as f32).exp2();
            }
        });
        let [q, k, v] = input.forward(builder, x).unary(Unary::SILU).unflatten(0, 3 * head_dim).split([head_dim; 3]);
        let decay = (slopes * -layer_scale).unary(Unary::EXP).repeat(q.shape());
        let y = by_group(builder, |group| {
            // Saved states have each head's matrix the other way round.
            let flip = |it: Tensor<'_>| [head_dim, head_dim, it.n_elements() / (head_dim * head_dim)];
            let before = state.read(builder, group);
            let before = before.reshape(flip(before)).transpose().reshape(before.shape());
            let [y, after] = before.gated_linear_attn([q, k, v, decay].map(|it| in_group(it, group, 2)), 1.0);
            state.keep(builder, group, [y, after.reshape(flip(after)).transpose()])
        });
        output.forward(builder, norm.forward(builder, y) * gate.forward(builder, x).unary(Unary::SIGMOID))
    }))
}

/// The residual stream goes on from each norm's result, and not from its input.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let kept = model.keys.get("residual_scale")?;
    Transformer::decoder(model, norm, |layer| {
        let mixer = if is_recurrent_layer(layer, 8)? {
            lightning(layer, norm)?.boxed()
        } else {
            AttentionSpec::rotary(layer, Neox)?.load(layer)?.boxed()
        };
        let half = |name, branch| anyhow::Ok((norm.named(layer, name)?, Residual { kept, ..Residual::plain(branch) }));
        Ok((half("attn_norm", mixer)?, half("ffn_norm", MoeSpec::of(layer)?.load(layer)?.boxed())?))
    })?
    .boxed()
}
