//! RWKV 6 and 7, and the Qwen models that were given their time mixing.

use super::prelude::*;

pub const ALL: Family = &[
    ("rwkv6", rwkv6),
    ("rwkv7", |model| rwkv(model, |layer| Ok([time_mix7(layer, true)?, channel_mix(layer, false)?]), 0)),
    ("rwkv6qwen2", |model| converted(model, |layer| time_mix6(layer, false))),
    ("arwkv7", |model| converted(model, |layer| time_mix7(layer, false))),
];

/// The epsilon of the norm of each head's results.
const HEAD_EPSILON: f32 = 64e-5;

/// The names of a layer's tensors start with `time_mix_` or `channel_mix_`, and this scope's are what follows.
#[derive(Clone)]
struct Part<'a>(Scope<'a>);

impl Part<'_> {
    fn vector(&self, name: &str) -> Result<Weight> {
        self.0.weight(&format!("{name}.weight"), [self.0.hparams.n_embd])
    }

    fn square(&self, name: &str) -> Result<Linear> {
        Linear::plain(&self.0, name, [self.0.hparams.n_embd; 2])
    }

    /// Two matrices, with `between` applied to the first one's result.
    fn low_rank(&self, name: &str, rank: usize, between: Option<Unary>) -> Result<impl Block + use<>> {
        let (scope, width) = (&self.0, self.0.hparams.n_embd);
        let down = Linear::plain(scope, &format!("{name}1"), [width, rank])?;
        let up = Linear::plain(scope, &format!("{name}2"), [rank, width])?;
        Ok((down, (step(move |_, x| between.map_or(x, |function| x.unary(function))), up)))
    }

    /// The same, with a bias and a sigmoid after them.
    fn share(&self, name: &str, rank: usize, between: Option<Unary>) -> Result<impl Block + use<>> {
        let bias = self.vector(&format!("{name}0"))?;
        Ok((self.low_rank(name, rank, between)?, step(move |pass, x| (x + pass.weight(bias)).unary(Unary::SIGMOID))))
    }

    fn head_size(&self) -> Result<usize> {
        let (size, width) = (self.0.keys.get("wkv.head_size")?, self.0.hparams.n_embd);
        ensure!(size > 0 && width.is_multiple_of(size), "a width of {width} cannot have heads of {size}");
        Ok(size)
    }

    fn head_norm(&self) -> Result<impl Block + use<>> {
        let (size, gain, bias) =
            (self.head_size()?, self.vector("ln")?, self.0.weight("ln.bias", [self.0.hparams.n_embd])?);
        Ok(step(move |pass, x| {
            x.unflatten(0, size).norm(HEAD_EPSILON).flatten_rows() * pass.weight(gain) + pass.weight(bias)
        }))
    }
}

/// One of the vectors in `[width, 1, 1, vectors]`.
fn nth<'g>(pass: &GraphBuilder<'g>, vectors: Weight, index: usize) -> Tensor<'g> {
    pass.weight(vectors).narrow(3, index, 1)
}

fn channel_mix(layer: &Scope<'_>, gated: bool) -> Result<Box<dyn Block>> {
    let (part, width, hidden) =
        (Part(layer.within("channel_mix_")), layer.hparams.n_embd, layer.of(&layer.hparams.n_ff));
    let (tail, blend) = (Tail::load(layer, 1, width), part.vector("lerp_k")?);
    let (up, down) =
        (Linear::plain(&part.0, "key", [width, hidden])?, Linear::plain(&part.0, "value", [hidden, width])?);
    let gate = gated.then(|| anyhow::Ok((part.vector("lerp_r")?, part.square("receptance")?))).transpose()?;
    let mix = step(move |pass, x| {
        let change = tail.previous(pass, x) - x;
        let blended = |blend| change * pass.weight(blend) + x;
        let y = down.forward(pass, Activation::ReluSquared.apply(up.forward(pass, blended(blend))));
        gate.map_or(y, |(blend, gate)| y * gate.forward(pass, blended(blend)).unary(Unary::SIGMOID))
    });
    Ok(mix.boxed())
}

/// Without the bonus for the current token that `original` models have, it is gated linear attention.
fn time_mix6(layer: &Scope<'_>, original: bool) -> Result<Box<dyn Block>> {
    let (part, width) = (Part(layer.within("time_mix_")), layer.hparams.n_embd);
    let (scope, size, rank): (_, _, usize) = (&part.0, part.head_size()?, layer.keys.get("time_mix_extra_dim")?);
    let (heads, tail, state) = (width / size, Tail::load(layer, 1, width), State::load(layer, width * size));
    let key_heads = Some(layer.of(&layer.hparams.n_head_kv)).filter(|&count| count > 0).unwrap_or(heads);
    let blends: Vec<(Weight, usize)> = match scope.optional("lerp_fused.weight", [width, 1, 1, 5])? {
        Some(fused) => (0..5).map(|index| (fused, index)).collect(),
        None => "wkvrg".chars().map(|it| Ok((part.vector(&format!("lerp_{it}"))?, 0))).collect::<Result<_>>()?,
    };
    let (first_blend, down) = (part.vector("lerp_x")?, Linear::plain(scope, "w1", [width, 5 * rank])?);
    let up = scope.weight("w2.weight", [rank, width, 5])?;
    let to_decay = part.low_rank("decay_w", layer.keys.get("time_decay_extra_dim")?, Some(Unary::TANH))?;
    let (decay_bias, receptance, gate) = (part.vector("decay")?, part.square("receptance")?, part.square("gate")?);
    let [keys, values] = ["key", "value"].map(|name| Linear::plain(scope, name, [width, key_heads * size]));
    let (keys, values, output) = (keys?, values?, part.square("output")?);
    let bonus = if original {
        Some(scope.weight("first.weight", [size, heads])?)
    } else {
        scope.if_present("first.weight", [size, heads])?
    };
    let norm = original.then(|| part.head_norm()).transpose()?;
    let mix = step(move |pass, x| {
        let (change, n) = (tail.previous(pass, x) - x, x.dim(1));
        let hidden = down.forward(pass, change * pass.weight(first_blend) + x).unary(Unary::TANH);
        let offsets = pass.weight(up).mul_mat(hidden.unflatten(0, rank).permute([0, 2, 1, 3]).cont());
        let [w, k, v, r, g] =
            std::array::from_fn(|at| (offsets.narrow(2, at, 1) + nth(pass, blends[at].0, blends[at].1)) * change + x);
        let [k, v] = [keys.forward(pass, k), values.forward(pass, v)].map(|it| {
            it.reshape([size, 1, key_heads, n]).repeat([size, heads / key_heads, key_heads, n]).reshape([width, n])
        });
        let decay = ((to_decay.forward(pass, w) + pass.weight(decay_bias)).unary(Unary::EXP) * -1.0).unary(Unary::EXP);
        let operands = [receptance.forward(pass, r), if bonus.is_some() { k } else { k - k * decay }, v, decay];
        let y = by_group(pass, |group| {
            let (before, operands) =
                (state.read(pass, group), operands.map(|it| in_group(it.unflatten(0, size), group, 2)));
            let results = match bonus {
                Some(bonus) => before.rwkv_wkv6(operands, pass.weight(bonus)),
                None => before.gated_linear_attn(operands, (size as f32).sqrt().recip()),
            };
            state.keep(pass, group, results)
        });
        let function = if bonus.is_some() { Unary::SILU } else { Unary::SIGMOID };
        output.forward(pass, norm.forward(pass, y) * gate.forward(pass, g).unary(function))
    });
    Ok(mix.boxed())
}

/// Only `original` models are sure to have the gate and the norm.
fn time_mix7(layer: &Scope<'_>, original: bool) -> Result<Box<dyn Block>> {
    const FIRST_VALUES: &str = "the first layer's values";
    let (part, width) = (Part(layer.within("time_mix_")), layer.hparams.n_embd);
    let (scope, size) = (&part.0, part.head_size()?);
    let rank = |name: &str| layer.keys.get(&format!("attention.{name}_lora_rank"));
    let (tail, state) = (Tail::load(layer, 1, width), State::load(layer, width * size));
    let (to_decay, to_rate) =
        (part.share("w", rank("decay")?, Some(Unary::TANH))?, part.share("a", rank("iclr")?, None)?);
    let to_first = (layer.index() > 0).then(|| part.share("v", rank("value_residual_mix")?, None)).transpose()?;
    // The first layer has these weights too, and no use for them.
    if layer.index() == 0 {
        part.share("v", rank("iclr")?, None)?;
    }
    let has = |name| original || scope.offers(name);
    let gate = has("g1.weight").then(|| part.low_rank("g", rank("gate")?, Some(Unary::SIGMOID))).transpose()?;
    let norm = has("ln.weight").then(|| part.head_norm()).transpose()?;
    let n_blends = scope.shape("lerp_fused.weight").filter(|_| gate.is_none()).map_or(6, |shape| shape[3].clamp(5, 6));
    let blends = scope.weight("lerp_fused.weight", [width, 1, 1, n_blends])?;
    let (removal, boost, bonus) = (part.vector("k_k")?, part.vector("k_a")?, part.vector("r_k")?);
    let (receptance, keys, values) = (part.square("receptance")?, part.square("key")?, part.square("value")?);
    let output = part.square("output")?;
    let mix = step(move |pass, x| {
        let change = tail.previous(pass, x) - x;
        let blended = |index| change * nth(pass, blends, index) + x;
        let (r, k, for_v) = (receptance.forward(pass, blended(0)), keys.forward(pass, blended(2)), blended(3));
        let decay = (to_decay.forward(pass, blended(1)) * -(-0.5_f32).exp()).unary(Unary::EXP);
        let mut v = values.forward(pass, for_v);
        match &to_first {
            Some(share) => v = v + (pass.recall(FIRST_VALUES) - v) * share.forward(pass, for_v),
            None => pass.remember(FIRST_VALUES, v),
        }
        let (rate, boosted) = (to_rate.forward(pass, blended(4)), k * pass.weight(boost));
        let removed = (k * pass.weight(removal)).unflatten(0, size).l2_norm(1e-12);
        let [r, k, v, decay, rate] =
            [r, k + (rate * boosted - boosted), v, decay, rate].map(|it| it.unflatten(0, size));
        let operands = [r, k, v, decay, removed * -1.0, removed * rate];
        let y = by_group(pass, |group| {
            state.keep(pass, group, state.read(pass, group).rwkv_wkv7(operands.map(|it| in_group(it, group, 2))))
        });
        let y = norm.forward(pass, y) + (v * (k * r * pass.weight(bonus).unflatten(0, size)).sum_rows()).flatten_rows();
        output.forward(pass, gate.as_ref().map_or(y, |gate| y * gate.forward(pass, blended(5))))
    });
    Ok(mix.boxed())
}

/// The stream is halved after each `period` layers, so that it stays in the range of F16.
fn rwkv(model: &Scope<'_>, load: impl Fn(&Scope<'_>) -> Result<[Box<dyn Block>; 2]>, period: usize) -> Assembled {
    let norm = NormKind::layer(model)?;
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let [time, channels] = load(layer)?;
        let time = Residual::pre_norm(norm.named(layer, "attn_norm")?, time);
        let channels = Residual::pre_norm(norm.named(layer, "attn_norm_2")?, channels);
        Ok(((time, channels), times(if layer.ends_period(period) { 0.5 } else { 1.0 })))
    })?;
    decoder.embedding.norm = Some(norm.named(model, "token_embd_norm")?);
    decoder.boxed()
}

fn rwkv6(model: &Scope<'_>) -> Assembled {
    let period = model.keys.or("rescale_every_n_layers", 0)?;
    rwkv(model, |layer| Ok([time_mix6(layer, true)?, channel_mix(layer, true)?]), period)
}

fn converted(model: &Scope<'_>, time_mix: impl Fn(&Scope<'_>) -> Result<Box<dyn Block>>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        Layer::pre_norm(layer, norm, time_mix(layer)?, FeedForward::swiglu(layer)?)
    })?
    .boxed()
}
