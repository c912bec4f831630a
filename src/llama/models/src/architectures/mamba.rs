//! Mamba, and the models in which its layers take turns with attention.

use ggml_client::Glu;

use super::granite::Factors;
use super::llama::dense_or_experts;
use super::prelude::*;

pub const ALL: Family = &[
    ("mamba", |model| alone(model, |layer, norm| Ok(Mamba::load(layer, norm, false)?.boxed()))),
    ("mamba2", |model| alone(model, |layer, norm| Ok(Mamba2::load(layer, norm)?.boxed()))),
    ("jamba", jamba),
    ("granitehybrid", granite),
    ("falcon-h1", falcon),
    ("nemotron_h", nemotron),
    ("nemotron_h_moe", nemotron),
    ("plamo2", plamo),
];

/// Most hybrids mark their recurrent layers by giving them no key heads.
pub fn attends(layer: &Scope<'_>) -> bool {
    layer.of(&layer.hparams.n_head_kv) > 0
}

fn alone(model: &Scope<'_>, mixer: impl Fn(&Scope<'_>, NormKind) -> Result<Box<dyn Block>>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        Ok(Residual::pre_norm(norm.named(layer, "attn_norm")?, mixer(layer, norm)?))
    })?
    .boxed()
}

fn jamba(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let mixer = match attends(layer) {
            true => AttentionSpec::of(layer).load(layer)?.boxed(),
            false => Mamba::load(layer, norm, true)?.boxed(),
        };
        let router = RouterSpec { normalize: false, ..RouterSpec::of(layer) };
        Layer::pre_norm(layer, norm, mixer, ExpertsSpec { router, ..ExpertsSpec::of(layer)? }.load_or_dense(layer)?)
    })?
    .boxed()
}

fn granite(model: &Scope<'_>) -> Assembled {
    let (norm, factors) = (NormKind::rms(model)?, Factors::NONE.read(model.keys)?);
    let turns = model.keys.or("rope.scaling.finetuned", true)?;
    let decoder = Transformer::decoder(model, norm, |layer| {
        let mixer = match attends(layer) {
            true => factors.attention(layer)?.turning_if(turns).load(layer)?.boxed(),
            false => Mamba2::load(layer, norm)?.boxed(),
        };
        Ok(Layer::pre_norm(layer, norm, mixer, dense_or_experts(layer)?)?.with_branch_scale(factors.branch))
    })?;
    factors.apply(decoder).boxed()
}

/// Every layer has both mixers, side by side.
fn falcon(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    model.ignore(&["rope_freqs.weight"]);
    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["attn_output.bias"]);
        let (attention, mamba) = (AttentionSpec::rotary(layer, Neox)?.load(layer)?, Mamba2::load(layer, norm)?);
        let both = step(move |pass, x| attention.forward(pass, x) + mamba.forward(pass, x));
        let feed_forward = FeedForwardSpec { bias: Bias::Optional, ..FeedForwardSpec::of(layer) }.load(layer)?;
        Ok(Layer::new(
            Residual::pre_norm(norm.named(layer, "attn_norm")?, both),
            Residual::pre_norm(norm.named(layer, "ffn_norm")?, feed_forward),
        ))
    })?
    .boxed()
}

fn nemotron_experts(layer: &Scope<'_>) -> Result<Experts> {
    layer.ignore(&["ffn_gate_exps.weight"]);
    let count = layer.shape("ffn_gate_inp.weight").map_or(layer.hparams.n_expert, |shape| shape[1]);
    let router = RouterSpec { count, gating: Gating::Sigmoid, ..RouterSpec::from_file(layer, Gating::Sigmoid)? };
    let spec = ExpertsSpec { router, ..ExpertsSpec::of(layer)?.with_shared(layer)? };
    spec.activated(Activation::ReluSquared).in_latent_space(layer)?.load(layer)
}

/// Each layer has one branch, of one of three kinds. A block that predicts further tokens has two.
fn nemotron(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::Rms(NormKind::rms(model).or_else(|_| NormKind::layer(model))?.epsilon());
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let attention = || AttentionSpec { output_bias: Bias::Optional, ..AttentionSpec::of(layer) }.load(layer);
        if model.predicts() {
            layer.ignore(&["ffn_norm.weight"]);
            return Ok(Layer::pre_norm(layer, norm, attention()?, nemotron_experts(layer)?)?.boxed());
        }
        let branch = match layer.of(&model.hparams.n_ff) {
            0 if attends(layer) => attention()?.boxed(),
            0 => Mamba2::load(layer, norm)?.boxed(),
            _ if model.hparams.n_expert == 0 => {
                FeedForwardSpec::ungated(layer, Activation::ReluSquared).load(layer)?.boxed()
            }
            _ => nemotron_experts(layer)?.boxed(),
        };
        Ok(Residual::pre_norm(norm.named(layer, "attn_norm")?, branch).boxed())
    })?;
    for (predictor, index) in decoder.predictors.iter_mut().zip(model.hparams.n_layer..) {
        let last_norm = norm.named(&model.layer(index).within("nextn."), "shared_head_norm")?;
        predictor.finish = Some(Steps::of(Norm { kind: NormKind::layer(model)?, ..last_norm }));
    }
    decoder.boxed()
}

/// The first Mamba's block, with heads.
fn plamo_scan(layer: &Scope<'_>, norm: NormKind) -> Result<impl Block + use<>> {
    let (sizes, width) = (StateSpace::of(layer)?, layer.hparams.n_embd);
    let (StateSpace { taps, inner, state_size, heads, .. }, rank) = (sizes, (width / 16).max(64));
    let input = Linear::plain(layer, "ssm_in", [width, 2 * inner])?;
    let convolution = Convolution::load(layer, "ssm_conv1d", [taps, inner], Bias::Unusual)?;
    let select = Linear::plain(layer, "ssm_x", [inner, 2 * state_size + rank])?;
    let norms = [norm.load(layer, "ssm_b_norm", state_size)?, norm.load(layer, "ssm_c_norm", state_size)?];
    let to_steps =
        (norm.load(layer, "ssm_dt_norm", rank)?, Linear::load(layer, "ssm_dt", [rank, heads], Bias::Required)?);
    let (scan, output) = (Scan::load(layer, sizes, [[heads, 1]; 2])?, Linear::plain(layer, "ssm_out", [inner, width])?);
    Ok(step(move |pass, x| {
        let by_head = input.forward(pass, x).unflatten(0, 2 * (inner / heads));
        let [gate, x] = by_head.split([inner / heads; 2]).map(Tensor::flatten_rows);
        let x = convolution.forward(pass, x).unary(Unary::SILU);
        let [b, c, steps] = select.forward(pass, x).split([state_size, state_size, rank]);
        let y =
            scan.apply(pass, x, to_steps.forward(pass, steps), [norms[0].forward(pass, b), norms[1].forward(pass, c)]);
        output.forward(pass, gate.glu(y, Glu::SWIGLU))
    }))
}

fn plamo(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let mixer = if attends(layer) {
            let spec = AttentionSpec { fused: true, bias: Bias::Unusual, ..AttentionSpec::rotary(layer, Neox)? };
            let scale = Some((spec.value_size as f32).sqrt().recip());
            AttentionSpec { norm: Some((norm, NormSpan::EachHead)), scale, ..spec }.load(layer)?.boxed()
        } else {
            plamo_scan(layer, norm)?.boxed()
        };
        Layer::sandwich(layer, norm, mixer, FeedForward::fused_swiglu(layer)?)
    })?
    .boxed()
}
