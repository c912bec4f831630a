//! Llama, and the decoders that differ from it in a few settings.

use super::prelude::*;

pub const ALL: Family = &[
    ("llama", llama),
    ("llama-embed", llama_embed),
    ("llama4", llama4),
    ("internlm2", |model| plain(model, Normal)),
    ("xverse", |model| plain(model, Normal)),
    ("exaone", |model| plain(model, Neox)),
    ("seed_oss", |model| plain(model, Neox)),
    ("pangu-embedded", pangu),
    ("ernie4_5", |model| ernie(model, Normal)),
    ("paddleocr", |model| plain(model, RopeMode::MRope)),
    ("smollm3", smollm3),
    ("baichuan", baichuan),
    ("refact", refact),
    ("deci", deci),
    ("arcee", arcee),
    ("apertus", apertus),
    ("bitnet", bitnet),
    ("openelm", openelm),
    ("maincoder", maincoder),
    ("plamo", plamo),
];

/// RMS norms before the attention that `attention` describes, and before SwiGLU.
pub fn dense(
    model: &Scope<'_>,
    attention: impl Fn(&Scope<'_>, NormKind) -> Result<AttentionSpec>,
) -> Result<Transformer> {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        Layer::pre_norm(layer, norm, attention(layer, norm)?.load(layer)?, FeedForward::swiglu(layer)?)
    })
}

pub fn plain(model: &Scope<'_>, mode: RopeMode) -> Assembled {
    dense(model, |layer, _| AttentionSpec::rotary(layer, mode))?.boxed()
}

/// A SwiGLU block that may have biases, or in a model with experts those.
pub fn dense_or_experts(layer: &Scope<'_>) -> Result<Box<dyn Block>> {
    Ok(match layer.hparams.n_expert {
        0 => FeedForwardSpec { bias: Bias::Optional, ..FeedForwardSpec::of(layer) }.load(layer)?.boxed(),
        _ => ExpertsSpec::of(layer)?.load(layer)?.boxed(),
    })
}

fn llama_layer(layer: &Scope<'_>, norm: NormKind, cached: bool) -> Result<Layer> {
    let attention = AttentionSpec { cached, output_bias: Bias::Optional, ..AttentionSpec::rotary(layer, Normal)? };
    Layer::pre_norm(layer, norm, attention.load(layer)?, dense_or_experts(layer)?)
}

/// Llama 1 to 3, Mistral, Mixtral, SmolLM and many more.
fn llama(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| llama_layer(layer, norm, true))?.boxed()
}

fn llama_embed(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    model.ignore(&["output."]);
    Transformer::encoder(model, norm, |layer| llama_layer(layer, norm, false))?.boxed()
}

/// Three layers that turn and see their own chunk, to each one that does neither.
fn llama4(model: &Scope<'_>) -> Assembled {
    const CHUNK: usize = 8192;
    let (norm, chunked) = (NormKind::rms(model)?, Windows::size(model, CHUNK)?.is_some());
    let windows = Windows::new(model, chunked.then_some(Swa::Chunked(CHUNK)), 4, false)?;
    let expert_period = model.keys.get("interleave_moe_layer_step")?;
    Transformer::decoder(model, norm, |layer| {
        let turns = !layer.ends_period(if chunked { 4 } else { model.hparams.n_layer });
        let spec = AttentionSpec::rotary(layer, Normal)?.within(layer, windows.at(layer), WindowRope::Trained)?;
        let mut attention = spec.turning_if(turns).load(layer)?;
        // Maverick, with its 128 experts, alone has no norm here.
        if turns && model.hparams.n_expert != 128 {
            attention.heads[..2].iter_mut().for_each(|steps| steps.push(norm));
        } else if !turns && chunked {
            attention.heads[0].push(Temperature { scale: 0.1, length: CHUNK, offset: 1.0, smooth: false });
        }
        if !layer.ends_period(expert_period) {
            return Layer::pre_norm(layer, norm, attention, FeedForward::swiglu(layer)?);
        }
        let router = RouterSpec { gating: Gating::Sigmoid, normalize: false, by_logits: true, ..RouterSpec::of(layer) };
        let experts = ExpertsSpec { router, weigh_inputs: true, ..ExpertsSpec::of(layer)?.with_shared(layer)? };
        Layer::pre_norm(layer, norm, attention, experts.load(layer)?)
    })?
    .boxed()
}

fn pangu(model: &Scope<'_>) -> Assembled {
    model.ignore(&["rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"]);
    dense(model, |layer, _| Ok(AttentionSpec { output_bias: Bias::Required, ..AttentionSpec::rotary(layer, Neox)? }))?
        .boxed()
}

fn ernie(model: &Scope<'_>, mode: RopeMode) -> Assembled {
    (0..model.hparams.n_layer).for_each(|index| model.layer(index).ignore(&["attn_output.bias"]));
    plain(model, mode)
}

fn smollm3(model: &Scope<'_>) -> Assembled {
    dense(model, |layer, _| Ok(AttentionSpec::rotary(layer, Normal)?.turning_if(!layer.ends_period(4))))?.boxed()
}

/// The 7B model, of 32 layers, has RoPE. The 13B, of 40, has ALiBi.
fn baichuan(model: &Scope<'_>) -> Assembled {
    let (turns, max_bias) = (model.hparams.n_layer == 32, if model.hparams.n_layer == 40 { 8.0 } else { 0.0 });
    dense(model, |layer, _| Ok(AttentionSpec { max_bias, ..AttentionSpec::rotary(layer, Normal)?.turning_if(turns) }))?
        .boxed()
}

fn refact(model: &Scope<'_>) -> Assembled {
    model.ignore(&["rope_"]);
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["attn_output.bias", "ffn_gate.bias", "ffn_up.bias", "ffn_down.bias", "ffn_gate_inp."]);
        layer.ignore(&["ffn_gate_exps.", "ffn_up_exps.", "ffn_down_exps."]);
        let attention = AttentionSpec { max_bias: 8.0, ..AttentionSpec::of(layer) }.load(layer)?;
        let feed_forward = match model.hparams.n_expert {
            0 => FeedForward::swiglu(layer)?.boxed(),
            // llama.cpp passes the experts over, and keeps the activation.
            _ => activation(Unary::SILU).boxed(),
        };
        Layer::pre_norm(layer, norm, attention, feed_forward)
    })?
    .boxed()
}

/// Nemotron's pruned Llamas. A layer may have one matrix in place of attention, or neither, or nothing at all.
fn deci(model: &Scope<'_>) -> Assembled {
    let (norm, width) = (NormKind::rms(model)?, model.hparams.n_embd);
    Transformer::decoder(model, norm, |layer| {
        let spec = AttentionSpec { output_bias: Bias::Optional, ..AttentionSpec::rotary(layer, Normal)? };
        let mixer = match (spec.heads, spec.kv_heads) {
            (0, _) => None,
            (_, 0) => Some(Linear::load(layer, "attn_output", [width, width], Bias::Never)?.boxed()),
            _ => Some(spec.load(layer)?.boxed()),
        };
        let mixing =
            mixer.map(|mixer| anyhow::Ok(Residual::pre_norm(norm.named(layer, "attn_norm")?, mixer))).transpose()?;
        if layer.of(&model.hparams.n_ff) == 0 {
            return Ok(Layer { mixing: Vec::new(), pointwise: Vec::new() });
        }
        let pointwise = Residual::pre_norm(norm.named(layer, "ffn_norm")?, dense_or_experts(layer)?);
        Ok(Layer { mixing: mixing.into_iter().collect(), pointwise: vec![pointwise] })
    })?
    .boxed()
}

fn arcee(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let feed_forward =
            FeedForwardSpec { bias: Bias::Unusual, ..FeedForwardSpec::ungated(layer, Activation::ReluSquared) };
        Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Normal)?.load(layer)?, feed_forward.load(layer)?)
    })?
    .boxed()
}

fn apertus(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["attn_q_norm.bias", "attn_k_norm.bias"]);
        let setting = |key| layer.setting(key)?.ok_or_else(|| anyhow::anyhow!("the key '{key}' is missing"));
        let xielu =
            [setting("xielu.alpha_n")?, setting("xielu.alpha_p")?, setting("xielu.beta")?, setting("xielu.eps")?];
        let feed_forward =
            FeedForwardSpec { bias: Bias::Unusual, ..FeedForwardSpec::ungated(layer, Activation::Xielu(xielu)) };
        Layer::pre_norm(
            layer,
            norm,
            AttentionSpec::rotary(layer, Neox)?.normed(norm).load(layer)?,
            feed_forward.load(layer)?,
        )
    })?
    .boxed()
}

/// Ternary weights, with one more norm before the last matrix of each branch.
fn bitnet(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    model.ignore(&["output.weight"]);
    Transformer::decoder(model, norm, |layer| {
        let spec = AttentionSpec { bias: Bias::Unusual, ..AttentionSpec::rotary(layer, Neox)? };
        let (mut attention, mut feed_forward) = (spec.load(layer)?, FeedForward::swiglu(layer)?);
        attention.mixed.push(norm.named(layer, "attn_sub_norm")?);
        feed_forward.inner.push(norm.load(layer, "ffn_sub_norm", layer.of(&model.hparams.n_ff))?);
        Layer::pre_norm(layer, norm, attention, feed_forward)
    })?
    .boxed()
}

fn openelm(model: &Scope<'_>) -> Assembled {
    dense(model, |layer, norm| Ok(AttentionSpec { fused: true, ..AttentionSpec::rotary(layer, Neox)?.normed(norm) }))?
        .boxed()
}

fn maincoder(model: &Scope<'_>) -> Assembled {
    let attention = |layer: &Scope<'_>, norm| {
        Ok(AttentionSpec { norm: Some((norm, NormSpan::TurnedHead)), ..AttentionSpec::rotary(layer, Normal)? })
    };
    dense(model, attention)?.boxed()
}

fn plamo(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        Parallel::load(layer, norm, AttentionSpec::rotary(layer, Neox)?.load(layer)?, FeedForward::swiglu(layer)?)
    })?
    .boxed()
}
