//! What RWKV 6 and 7 share: channel mixing, and the decoders around their time mixing.

use crate::architectures::prelude::*;

/// The epsilon of the norm of each head's results.
const HEAD_EPSILON: f32 = 64e-5;

/// The names of a layer's tensors start with `time_mix_` or `channel_mix_`, and this scope's are what follows.
#[derive(Clone)]
pub struct Part<'a>(pub Scope<'a>);

impl Part<'_> {
    pub fn vector(&self, name: &str) -> Result<Weight> {
        self.0.weight(&format!("{name}.weight"), [self.0.hparams.n_embd])
    }

    pub fn square(&self, name: &str) -> Result<Linear> {
        Linear::plain(&self.0, name, [self.0.hparams.n_embd; 2])
    }

    /// Two matrices, with `between` applied to the first one's result.
    pub fn low_rank(&self, name: &str, rank: usize, between: Option<Unary>) -> Result<impl Block + use<>> {
        let scope = &self.0;
        let n_embd = self.0.hparams.n_embd;
        let down = Linear::plain(scope, &format!("{name}1"), [n_embd, rank])?;
        let up = Linear::plain(scope, &format!("{name}2"), [rank, n_embd])?;
        Ok((down, (step(move |_, x| between.map_or(x, |function| x.unary(function))), up)))
    }

    /// The same, with a bias and a sigmoid after them.
    pub fn sigmoid_low_rank(&self, name: &str, rank: usize, between: Option<Unary>) -> Result<impl Block + use<>> {
        let bias = self.vector(&format!("{name}0"))?;
        Ok((
            self.low_rank(name, rank, between)?,
            step(move |builder, x| (x + builder.weight(bias)).unary(Unary::SIGMOID)),
        ))
    }

    pub fn head_dim(&self) -> Result<usize> {
        let head_dim = self.0.keys.get("wkv.head_size")?;
        let n_embd = self.0.hparams.n_embd;
        ensure!(
            head_dim > 0 && n_embd.is_multiple_of(head_dim),
            "an embedding length of {n_embd} cannot have heads of {head_dim}"
        );
        Ok(head_dim)
    }

    pub fn head_norm(&self) -> Result<impl Block + use<>> {
        let head_dim = self.head_dim()?;
        let gain = self.vector("ln")?;
        let bias = self.0.weight("ln.bias", [self.0.hparams.n_embd])?;
        Ok(step(move |builder, x| {
            x.unflatten(0, head_dim).norm(HEAD_EPSILON).flatten_rows() * builder.weight(gain) + builder.weight(bias)
        }))
    }
}

/// One of the vectors in `[n_embd, 1, 1, vectors]`.
pub fn nth<'g>(builder: &GraphBuilder<'g>, vectors: Weight, index: usize) -> Tensor<'g> {
    builder.weight(vectors).narrow(3, index, 1)
}

pub fn channel_mix(layer: &Scope<'_>, gated: bool) -> Result<Box<dyn Block>> {
    let part = Part(layer.within("channel_mix_"));
    let n_embd = layer.hparams.n_embd;
    let n_ff = layer.of(&layer.hparams.n_ff);
    let token_shift = ConvState::load(layer, 1, n_embd);
    let lerp = part.vector("lerp_k")?;
    let up = Linear::plain(&part.0, "key", [n_embd, n_ff])?;
    let down = Linear::plain(&part.0, "value", [n_ff, n_embd])?;
    let gate = gated.then(|| anyhow::Ok((part.vector("lerp_r")?, part.square("receptance")?))).transpose()?;
    let mix = step(move |builder, x| {
        let change = token_shift.previous(builder, x) - x;
        let interpolate = |lerp| change * builder.weight(lerp) + x;
        let y = down.forward(builder, Activation::ReluSquared.apply(up.forward(builder, interpolate(lerp))));
        gate.map_or(y, |(lerp, gate)| y * gate.forward(builder, interpolate(lerp)).unary(Unary::SIGMOID))
    });
    Ok(mix.boxed())
}

/// The residual stream is halved after each `period` layers, so that it stays in the range of f16.
pub fn rwkv_decoder(
    model: &Scope<'_>,
    load: impl Fn(&Scope<'_>) -> Result<[Box<dyn Block>; 2]>,
    period: usize,
) -> Assembled {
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

pub fn converted_qwen(model: &Scope<'_>, time_mix: impl Fn(&Scope<'_>) -> Result<Box<dyn Block>>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        Layer::pre_norm(layer, norm, time_mix(layer)?, FeedForward::swiglu(layer)?)
    })?
    .boxed()
}
