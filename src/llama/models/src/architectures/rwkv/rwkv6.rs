//! RWKV 6, and `rwkv6qwen2`: Qwen 2 with its time mixing in place of attention.

use super::common::{Part, channel_mix, converted_qwen, nth, rwkv_decoder};
use crate::architectures::prelude::*;

/// Without the bonus for the current token that `original` models have, it is gated linear attention.
fn time_mix6(layer: &Scope<'_>, original: bool) -> Result<Box<dyn Block>> {
    let part = Part(layer.within("time_mix_"));
    let n_embd = layer.hparams.n_embd;
    let scope = &part.0;
    let head_dim = part.head_dim()?;
    let rank: usize = layer.keys.get("time_mix_extra_dim")?;
    let n_head = n_embd / head_dim;
    let token_shift = ConvState::load(layer, 1, n_embd);
    let state = RecurrentState::load(layer, n_embd * head_dim);
    let n_head_k = Some(layer.of(&layer.hparams.n_head_kv)).filter(|&count| count > 0).unwrap_or(n_head);
    let lerps: Vec<(Weight, usize)> = match scope.optional("lerp_fused.weight", [n_embd, 1, 1, 5])? {
        Some(fused) => (0..5).map(|index| (fused, index)).collect(),
        None => "wkvrg".chars().map(|it| Ok((part.vector(&format!("lerp_{it}"))?, 0))).collect::<Result<_>>()?,
    };
    let lerp_x = part.vector("lerp_x")?;
    let down = Linear::plain(scope, "w1", [n_embd, 5 * rank])?;
    let up = scope.weight("w2.weight", [rank, n_embd, 5])?;
    let to_decay = part.low_rank("decay_w", layer.keys.get("time_decay_extra_dim")?, Some(Unary::TANH))?;
    let decay_bias = part.vector("decay")?;
    let receptance = part.square("receptance")?;
    let gate = part.square("gate")?;
    let [keys, values] = ["key", "value"].map(|name| Linear::plain(scope, name, [n_embd, n_head_k * head_dim]));
    let keys = keys?;
    let values = values?;
    let output = part.square("output")?;
    let bonus = if original {
        Some(scope.weight("first.weight", [head_dim, n_head])?)
    } else {
        scope.if_present("first.weight", [head_dim, n_head])?
    };
    let norm = original.then(|| part.head_norm()).transpose()?;
    let mix = step(move |builder, x| {
        let change = token_shift.previous(builder, x) - x;
        let n_tokens = x.dim(1);
        let hidden = down.forward(builder, change * builder.weight(lerp_x) + x).unary(Unary::TANH);
        let offsets = builder.weight(up).mul_mat(hidden.unflatten(0, rank).permute([0, 2, 1, 3]).cont());
        let [w, k, v, r, g] = std::array::from_fn(|at| {
            let (vectors, index) = lerps[at];
            (offsets.narrow(2, at, 1) + nth(builder, vectors, index)) * change + x
        });
        let [k, v] = [keys.forward(builder, k), values.forward(builder, v)].map(|it| {
            it.reshape([head_dim, 1, n_head_k, n_tokens])
                .repeat([head_dim, n_head / n_head_k, n_head_k, n_tokens])
                .reshape([n_embd, n_tokens])
        });
        let decay =
            ((to_decay.forward(builder, w) + builder.weight(decay_bias)).unary(Unary::EXP) * -1.0).unary(Unary::EXP);
        let operands = [receptance.forward(builder, r), if bonus.is_some() { k } else { k - k * decay }, v, decay];
        let y = by_group(builder, |group| {
            let before = state.read(builder, group);
            let operands = operands.map(|it| in_group(it.unflatten(0, head_dim), group, 2));
            let results = match bonus {
                Some(bonus) => before.rwkv_wkv6(operands, builder.weight(bonus)),
                None => before.gated_linear_attn(operands, (head_dim as f32).sqrt().recip()),
            };
            state.keep(builder, group, results)
        });
        let function = if bonus.is_some() { Unary::SILU } else { Unary::SIGMOID };
        output.forward(builder, norm.forward(builder, y) * gate.forward(builder, g).unary(function))
    });
    Ok(mix.boxed())
}

pub fn build(model: &Scope<'_>) -> Assembled {
    let period = model.keys.or("rescale_every_n_layers", 0)?;
    rwkv_decoder(model, |layer| Ok([time_mix6(layer, true)?, channel_mix(layer, true)?]), period)
}

pub fn build_qwen2(model: &Scope<'_>) -> Assembled {
    converted_qwen(model, |layer| time_mix6(layer, false))
}
