//! RWKV 7, and `arwkv7`: Qwen 2.5 with its time mixing in place of attention.

use super::common::{Part, channel_mix, converted_qwen, nth, rwkv_decoder};
use crate::architectures::prelude::*;

/// The first layer's values, which later layers mix into their own.
#[derive(Clone, Copy, Debug, PartialEq)]
struct VFirst;

impl TensorKey for VFirst {}

/// Only `original` models are sure to have the gate and the norm.
fn time_mix7(layer: &Scope<'_>, original: bool) -> Result<Box<dyn Block>> {
    let part = Part(layer.within("time_mix_"));
    let n_embd = layer.hparams.n_embd;
    let scope = &part.0;
    let head_dim = part.head_dim()?;
    let rank = |name: &str| layer.keys.get(&format!("attention.{name}_lora_rank"));
    let token_shift = ConvState::load(layer, 1, n_embd);
    let state = RecurrentState::load(layer, n_embd * head_dim);
    let to_decay = part.sigmoid_low_rank("w", rank("decay")?, Some(Unary::TANH))?;
    let to_rate = part.sigmoid_low_rank("a", rank("iclr")?, None)?;
    let to_first =
        (layer.index() > 0).then(|| part.sigmoid_low_rank("v", rank("value_residual_mix")?, None)).transpose()?;
    // The first layer has these weights too, and no use for them.
    if layer.index() == 0 {
        part.sigmoid_low_rank("v", rank("iclr")?, None)?;
    }
    let has = |name| original || scope.offers(name);
    let gate = has("g1.weight").then(|| part.low_rank("g", rank("gate")?, Some(Unary::SIGMOID))).transpose()?;
    let norm = has("ln.weight").then(|| part.head_norm()).transpose()?;
    let n_lerps = match scope.shape("lerp_fused.weight") {
        Some(shape) if gate.is_none() => shape[3].clamp(5, 6),
        _ => 6,
    };
    let lerps = scope.weight("lerp_fused.weight", [n_embd, 1, 1, n_lerps])?;
    let removal = part.vector("k_k")?;
    let boost = part.vector("k_a")?;
    let bonus = part.vector("r_k")?;
    let receptance = part.square("receptance")?;
    let keys = part.square("key")?;
    let values = part.square("value")?;
    let output = part.square("output")?;
    let mix = step(move |builder, x| {
        let change = token_shift.previous(builder, x) - x;
        let interpolate = |index| change * nth(builder, lerps, index) + x;
        let r = receptance.forward(builder, interpolate(0));
        let k = keys.forward(builder, interpolate(2));
        let for_v = interpolate(3);
        let decay = (to_decay.forward(builder, interpolate(1)) * -(-0.5_f32).exp()).unary(Unary::EXP);
        let mut v = values.forward(builder, for_v);
        match &to_first {
            Some(share) => v = v + (builder.saved(VFirst) - v) * share.forward(builder, for_v),
            None => builder.save(VFirst, v),
        }
        let rate = to_rate.forward(builder, interpolate(4));
        let boosted = k * builder.weight(boost);
        let removed = (k * builder.weight(removal)).unflatten(0, head_dim).l2_norm(1e-12);
        let [r, k, v, decay, rate] =
            [r, k + (rate * boosted - boosted), v, decay, rate].map(|it| it.unflatten(0, head_dim));
        let operands = [r, k, v, decay, removed * -1.0, removed * rate];
        let y = by_group(builder, |group| {
            state.keep(builder, group, state.read(builder, group).rwkv_wkv7(operands.map(|it| in_group(it, group, 2))))
        });
        let y = norm.forward(builder, y)
            + (v * (k * r * builder.weight(bonus).unflatten(0, head_dim)).sum_rows()).flatten_rows();
        output.forward(builder, gate.as_ref().map_or(y, |gate| y * gate.forward(builder, interpolate(5))))
    });
    Ok(mix.boxed())
}

pub fn build(model: &Scope<'_>) -> Assembled {
    rwkv_decoder(model, |layer| Ok([time_mix7(layer, true)?, channel_mix(layer, false)?]), 0)
}

pub fn build_arwkv(model: &Scope<'_>) -> Assembled {
    converted_qwen(model, |layer| time_mix7(layer, false))
}
