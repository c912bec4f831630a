//! Arcee's AFMoE, and other decoders with windows and norms on both sides of each branch.

use super::prelude::*;

pub const ALL: Family = &[
    ("afmoe", afmoe),
    ("kolibri1", kolibri),
    ("maion-coder", maion),
    ("plamo3", plamo3),
    ("domynedge", domyn),
    ("ricursive", ricursive),
    ("beam", beam),
];

/// Norms on the heads, and the layer's window if it has one.
pub fn attention(layer: &Scope<'_>, windows: &Windows, style: WindowRope) -> Result<AttentionSpec> {
    AttentionSpec::rotary(layer, Neox)?.normed(NormKind::rms(layer)?).within(layer, windows.at(layer), style)
}

fn afmoe(model: &Scope<'_>) -> Assembled {
    let (norm, windows) = (NormKind::rms(model)?, Windows::sliding(model, 4)?);
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let spec =
            attention(layer, &windows, WindowRope::Trained)?.gated(GateSpan::Element).turning_if(!layer.ends_period(4));
        Layer::sandwich(
            layer,
            norm,
            spec.load(layer)?,
            ExpertsSpec::from_file(layer, Gating::Sigmoid)?.load_or_dense(layer)?,
        )
    })?;
    decoder.embedding.scale = (model.hparams.n_embd as f32).sqrt();
    decoder.boxed()
}

fn kolibri(model: &Scope<'_>) -> Assembled {
    let (norm, windows) = (NormKind::rms(model)?, Windows::sliding(model, 4)?);
    Transformer::decoder(model, norm, |layer| {
        let mut experts = ExpertsSpec::from_file(layer, Gating::Sigmoid)?;
        (experts.router.by_logits, experts.router.scale) = (true, 1.0);
        let spec = attention(layer, &windows, WindowRope::Same)?.turning_in_windows();
        Layer::sandwich(layer, norm, spec.load(layer)?, experts.load(layer)?)
    })?
    .boxed()
}

fn maion(model: &Scope<'_>) -> Assembled {
    let (norm, windows) = (NormKind::rms(model)?, Windows::sliding(model, 4)?);
    let period = model.keys.get("interleave_moe_layer_step")?;
    Transformer::decoder(model, norm, |layer| {
        let feed_forward = match layer.ends_period(period) {
            true => ExpertsSpec::of(layer)?.in_latent_space(layer)?.load(layer)?.boxed(),
            false => FeedForward::swiglu(layer)?.boxed(),
        };
        Layer::sandwich(
            layer,
            norm,
            attention(layer, &windows, WindowRope::Same)?.turning_in_windows().load(layer)?,
            feed_forward,
        )
    })?
    .boxed()
}

fn plamo3(model: &Scope<'_>) -> Assembled {
    let (norm, windows) = (NormKind::rms(model)?, Windows::sliding(model, 8)?);
    Transformer::decoder(model, norm, |layer| {
        let spec = AttentionSpec { fused: true, bias: Bias::Unusual, ..attention(layer, &windows, WindowRope::Local)? };
        Layer::sandwich(layer, norm, spec.load(layer)?, FeedForward::fused_swiglu(layer)?)
    })?
    .boxed()
}

/// The norm of its queries has no weights.
fn domyn(model: &Scope<'_>) -> Assembled {
    let (norm, windows) = (NormKind::rms(model)?, Windows::sliding(model, 4)?);
    Transformer::decoder(model, norm, |layer| {
        let turns = layer.setting("attention.rope_pattern")?.unwrap_or(true);
        let spec = AttentionSpec { norm: None, ..attention(layer, &windows, WindowRope::Same)?.turning_if(turns) };
        let mut attention = spec.load(layer)?;
        attention.heads[0].prepend(norm);
        attention.heads[1].prepend(norm.load(layer, "attn_k_norm", spec.key_size)?);
        Layer::sandwich(layer, norm, attention, FeedForward::swiglu(layer)?)
    })?
    .boxed()
}

/// Values are made from a mixture of the layer's input and the token's embedding.
fn ricursive(model: &Scope<'_>) -> Assembled {
    let (norm, windows) = (NormKind::rms(model)?, Windows::sliding(model, 5)?);
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let turns = layer.setting("attention.rope_pattern")?.unwrap_or(windows.at(layer).is_some());
        let spec =
            AttentionSpec { bias: Bias::Unusual, ..attention(layer, &windows, WindowRope::Trained)?.turning_if(turns) };
        let attention =
            if layer.offers("attn_gate.weight") { spec.gated(GateSpan::Element) } else { spec }.load(layer)?;
        let share = layer.optional("attn_vres_lambda.weight", [1])?;
        let mixer = step(move |pass, x| match (&attention.projections, share) {
            (Projections::Split([q, k, v]), Some(share)) => {
                let ([q, k], embedded) = (Linear::apply_all([q, k], pass, x, None), pass.recall(Stack::INPUT));
                let v = v.forward(pass, embedded + (x - embedded) * pass.weight(share).unary(Unary::SIGMOID));
                attention.attend(pass, x, [q, k, v])
            }
            _ => attention.forward(pass, x),
        });
        let limit = layer.setting("swiglu_clamp")?.filter(|&limit| limit > 0.0);
        let activation = limit.map_or(Activation::Silu, Activation::ClampedSilu);
        Layer::sandwich(layer, norm, mixer, FeedForwardSpec { activation, ..FeedForwardSpec::of(layer) }.load(layer)?)
    })?;
    decoder.embedding.scale = model.keys.factor("embedding_scale")?;
    decoder.boxed()
}

/// The `n`th sum gives its branch `1 / n` of the variance, so the residual stream keeps its size.
fn beam(model: &Scope<'_>) -> Assembled {
    let (keys, norm, windows) = (model.keys, NormKind::rms(model)?, Windows::sliding(model, 4)?);
    let (scale, length) =
        (keys.or("attention.temperature_scale", 0.1)?, keys.or("attention.temperature_length", 2048)?);
    let decoder = Transformer::decoder(model, norm, |layer| {
        let spec = attention(layer, &windows, WindowRope::Trained)?.turning_in_windows();
        let mut attention = spec.load(layer)?;
        attention.heads[0].push(spec.window.is_none().then_some(Temperature {
            scale,
            length,
            offset: 1.0,
            smooth: true,
        }));
        let gate = Linear::load(layer, "attn_gate", [spec.width, spec.widths()[0]], Bias::Never)?;
        let by_head = layer.weight("attn_gate.bias", [spec.heads])?;
        let biased =
            step(move |pass, x| (x.unflatten(0, spec.key_size) + pass.weight(by_head).unflatten(0, 1)).flatten_rows());
        attention.gate = Some(((gate, biased), step(|_, x| x.unary(Unary::SIGMOID))).boxed());
        let experts = ExpertsSpec { shared: None, ..ExpertsSpec::from_file(layer, Gating::Sigmoid)? };
        let mut own = Layer::sandwich(layer, norm, attention, experts.load_or_dense(layer)?)?;
        for (sum, n) in own.mixing.iter_mut().chain(&mut own.pointwise).zip(2 * layer.index() + 2..) {
            (sum.scale, sum.kept) = ((n as f32).sqrt().recip(), ((n - 1) as f32 / n as f32).sqrt());
        }
        Ok(own)
    })?;
    decoder.capped(model, 0.0)?.boxed()
}
