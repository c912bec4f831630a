//! Models in which most layers have linear attention: Qwen 3.5, Kimi Linear, MiniMax-01 and their kin.

use super::mamba::attends;
use super::prelude::*;
use super::routed::experts_over_dense;

pub const ALL: Family = &[
    ("qwen35", qwen35),
    ("qwen35moe", qwen35),
    ("qwen3next", qwen3_next),
    ("clover_moe", clover),
    ("kimi-linear", kimi),
    ("bailingmoe3", bailing),
    ("minimax-01", minimax),
];

/// Whether a layer is recurrent. Unless the file says otherwise, all but the last of each `period` are.
pub fn is_linear(layer: &Scope<'_>, period: usize) -> Result<bool> {
    let usual = !layer.ends_period(layer.keys.or("full_attention_interval", period)?);
    Ok(!layer.predicts() && layer.setting("attention.recurrent_layers")?.unwrap_or(usual))
}

/// Attention in which each head's query is followed by a gate for its result.
pub fn gated_attention(
    layer: &Scope<'_>,
    norm: NormKind,
    mode: RopeMode,
    indexer: Option<PooledIndexer>,
) -> Result<impl Block + use<>> {
    let spec = AttentionSpec::rotary(layer, mode)?.normed(norm);
    let ([queries, keys, values], size) = (spec.widths(), spec.key_size);
    let projections = Projections::load(layer, spec.width, [2 * queries, keys, values], spec.bias, false)?;
    let mut attention = spec.load_around(layer, projections)?;
    attention.scores.selective = indexer.is_some();
    Ok(step(move |pass, x| {
        indexer.iter().for_each(|indexer| indexer.select(pass, x, x));
        let [both, k, v] = attention.projections.apply(pass, x);
        let [q, gate] = both.unflatten(0, 2 * size).split([size; 2]);
        let heads = [attention.heads[0].forward(pass, q), attention.prepare(pass, 1, k), attention.prepare(pass, 2, v)];
        attention.finish(pass, x, attention.scores.attend(pass, heads) * gate.flatten_rows().unary(Unary::SIGMOID))
    }))
}

/// Two projections of one input, in any of the forms that files have.
enum Pair {
    Apart([Linear; 2]),
    /// One matrix, whose rows are so many runs. Each run has a part of each of these lengths. The last parts are the
    /// second projection.
    Joined(Linear, usize, Vec<usize>),
}

impl Pair {
    fn apart(layer: &Scope<'_>, [first, second]: [(&str, usize); 2]) -> Result<Self> {
        let load = |(name, len)| Linear::plain(layer, name, [layer.hparams.n_embd, len]);
        Ok(Self::Apart([load(first)?, load(second)?]))
    }

    fn joined(layer: &Scope<'_>, name: &str, runs: usize, widths: &[usize]) -> Result<Self> {
        let matrix = Linear::plain(layer, name, [layer.hparams.n_embd, widths.iter().sum()])?;
        Ok(Self::Joined(matrix, runs, widths.iter().map(|width| width / runs).collect()))
    }

    fn apply<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> [Tensor<'g>; 2] {
        match self {
            Self::Apart([first, second]) => Linear::apply_all([first, second], pass, x, None),
            Self::Joined(matrix, runs, lens) => {
                let all = matrix.forward(pass, x);
                let all = all.unflatten(0, all.dim(0) / runs);
                let part = |at: usize| all.narrow(0, lens[..at].iter().sum(), lens[at]).flatten_rows();
                let last = lens.len() - 1;
                [(1..last).fold(part(0), |first, at| first.concat(part(at), 0)), part(last)]
            }
        }
    }
}

/// With `grouped`, all that belongs to one key head lies together.
pub fn qwen_delta(
    layer: &Scope<'_>,
    norm: NormKind,
    grouped: bool,
    epsilon: f32,
    gate: Unary,
) -> Result<impl Block + use<>> {
    let StateSpace { taps, state_size: size, heads, groups: key_heads, .. } = StateSpace::of(layer)?;
    let spec = DeltaSpec {
        size,
        key_heads,
        heads,
        grouped,
        fine_decay: false,
        gate,
        norm,
        epsilon,
        bound: None,
        rate_is_row: true,
        output_name: "ssm_out",
    };
    let [queries, keys, values] = spec.widths();
    let channels = queries + keys + values;
    let inputs = if layer.has("attn_qkv_gate.weight") {
        Pair::joined(layer, "attn_qkv_gate", 1, &[channels, values])?
    } else if layer.offers("attn_qkv.weight") {
        layer.ignore(&["ssm_in."]);
        Pair::apart(layer, [("attn_qkv", channels), ("attn_gate", values)])?
    } else {
        Pair::joined(layer, "ssm_in", key_heads, &[queries, keys, values, values])?
    };
    let controls = match grouped {
        true => Pair::joined(layer, "ssm_ba", key_heads, &[heads; 2])?,
        false if layer.has("ssm_beta_alpha.weight") => Pair::joined(layer, "ssm_beta_alpha", 1, &[heads; 2])?,
        false => Pair::apart(layer, [("ssm_beta", heads), ("ssm_alpha", heads)])?,
    };
    let rule = spec.load(layer, Convolution::load(layer, "ssm_conv1d", [taps, channels], Bias::Unusual)?)?;
    Ok(step(move |pass, x| {
        let ([mixed, gate], [writes, steps]) = (inputs.apply(pass, x), controls.apply(pass, x));
        rule.apply(pass, DeltaInputs { mixed, gate, writes, steps })
    }))
}

pub fn qwen_feed_forward(layer: &Scope<'_>) -> Result<Box<dyn Block>> {
    Ok(match layer.hparams.n_expert {
        0 => FeedForward::swiglu(layer)?.boxed(),
        _ if !layer.offers("ffn_up_shexp.weight") => ExpertsSpec::of(layer)?.load(layer)?.boxed(),
        _ => ExpertsSpec { shared_gate: true, ..ExpertsSpec::of(layer)?.with_shared(layer)? }.load(layer)?.boxed(),
    })
}

pub fn qwen(model: &Scope<'_>, mode: RopeMode, grouped: bool, epsilon: Option<f32>) -> Result<Transformer> {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["ffn_norm.weight"]);
        let mixer = match is_linear(layer, 4)? {
            true => qwen_delta(layer, norm, grouped, epsilon.unwrap_or(norm.epsilon()), Unary::SILU)?.boxed(),
            false => gated_attention(layer, norm, mode, None)?.boxed(),
        };
        Layer::pre_norm(layer, norm, mixer, qwen_feed_forward(layer)?)
    })
}

fn qwen35(model: &Scope<'_>) -> Assembled {
    let pooler = Pooler { classifier: None, projections: Linear::as_found(model, "cls.output")?.into_iter().collect() };
    Transformer { pooler, ..qwen(model, RopeMode::IMRope, false, None)? }.boxed()
}

fn qwen3_next(model: &Scope<'_>) -> Assembled {
    qwen(model, Neox, true, None)?.boxed()
}

fn clover(model: &Scope<'_>) -> Assembled {
    qwen(model, Neox, false, Some(1e-6))?.boxed()
}

/// The forms of the projections to the decays and to the gate on the results.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KimiGates {
    LowRank,
    /// The same, as in GLM: decays may have a bound.
    BoundedLowRank,
    LowRankDecay,
    FullRank,
}

/// Kimi's delta attention, in which each element of a key decays at its own rate.
pub fn kimi_delta(layer: &Scope<'_>, norm: NormKind, gates: KimiGates) -> Result<impl Block + use<>> {
    let (size, width): (usize, _) = (layer.keys.get("kda.head_dim")?, layer.hparams.n_embd);
    // Files may give these layers no heads.
    let heads = layer.hparams.n_head.iter().copied().find(|&heads| heads > 0).unwrap_or(0);
    let bound =
        layer.keys.optional::<f32>("kda.gate_lower_bound")?.filter(|it| it.is_finite() && gates != KimiGates::LowRank);
    let spec = DeltaSpec {
        size,
        key_heads: heads,
        heads,
        grouped: false,
        fine_decay: true,
        gate: Unary::SIGMOID,
        norm,
        epsilon: if gates == KimiGates::BoundedLowRank { 1e-6 } else { norm.epsilon() },
        bound: bound.map(|bound| [bound, if gates == KimiGates::FullRank { 1.0 } else { -1.0 }]),
        rate_is_row: matches!(gates, KimiGates::LowRankDecay | KimiGates::BoundedLowRank),
        output_name: "attn_output",
    };
    layer.ignore(&["attn_q.bias", "attn_k.bias", "attn_v.bias", "attn_qkv.bias"]);
    layer.ignore_factors("attn_q attn_k attn_v attn_qkv attn_output ssm_beta");
    let projections = Projections::load(layer, width, spec.widths(), Bias::Unusual, false)?;
    let full = |name| Linear::plain(layer, name, [width, size * heads]).map(Block::boxed);
    let low_rank = |name: &str| {
        let down = Linear::plain(layer, &format!("{name}_a"), [width, size])?;
        anyhow::Ok((down, Linear::plain(layer, &format!("{name}_b"), [size, size * heads])?).boxed())
    };
    let (steps, gate) = match gates {
        KimiGates::LowRank | KimiGates::BoundedLowRank => (low_rank("ssm_f")?, low_rank("ssm_g")?),
        KimiGates::LowRankDecay => (low_rank("ssm_f")?, full("ssm_g")?),
        KimiGates::FullRank => (full("ssm_f_a")?, full("ssm_g_a")?),
    };
    let writes = Linear::plain(layer, "ssm_beta", [width, heads])?;
    let (names, taps) = (["ssm_conv1d_q", "ssm_conv1d_k", "ssm_conv1d_v"], layer.keys.get("ssm.conv_kernel")?);
    let rule = spec.load(layer, Convolution::joined(layer, &names, [taps, size * heads])?)?;
    Ok(step(move |pass, x| {
        let [q, k, v] = projections.apply(pass, x);
        let (gate, writes, steps) = (gate.forward(pass, x), writes.forward(pass, x), steps.forward(pass, x));
        rule.apply(pass, DeltaInputs { mixed: q.concat(k, 0).concat(v, 0), gate, writes, steps })
    }))
}

fn kimi(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    model.ignore_factors("output");
    Transformer::decoder(model, norm, |layer| {
        layer.ignore_factors("attn_q");
        let mixer = match attends(layer) {
            true => LatentSpec::of(layer, norm, None)?.load(layer)?.boxed(),
            false => kimi_delta(layer, norm, KimiGates::LowRank)?.boxed(),
        };
        let spec = ExpertsSpec::from_file(layer, Gating::Sigmoid)?;
        let experts = ExpertsSpec { router: RouterSpec { normalize: true, ..spec.router }, ..spec };
        Layer::pre_norm(layer, norm, mixer, experts.load_or_dense(layer)?)
    })?
    .boxed()
}

/// From a layer's input to so many factors for what attention has mixed.
pub fn sigmoid_gate(layer: &Scope<'_>, len: usize) -> Result<Box<dyn Block>> {
    Ok((Linear::plain(layer, "attn_gate", [layer.hparams.n_embd, len])?, step(|_, x| x.unary(Unary::SIGMOID))).boxed())
}

/// Experts or a dense block, within the limits that the file gives. `dense_key` has those of all but routed experts.
pub fn clamped_feed_forward(
    layer: &Scope<'_>,
    clamped: fn(f32) -> Activation,
    dense_key: &str,
) -> Result<Box<dyn Block>> {
    let activation = Activation::silu_within(layer, dense_key, clamped)?;
    if !ExpertsSpec::present(layer)? {
        return Ok(FeedForwardSpec { activation, ..FeedForwardSpec::of(layer) }.load(layer)?.boxed());
    }
    let mut experts = ExpertsSpec::from_file(layer, Gating::Sigmoid)?.activated(activation);
    experts.expert.activation = Activation::silu_within(layer, "swiglu_clamp_exp", clamped)?;
    experts_over_dense(layer, experts)
}

fn bailing(model: &Scope<'_>) -> Assembled {
    let (norm, mode) = (NormKind::rms(model)?, Normal.unless_sectioned(model)?);
    model.ignore_factors("output");
    Transformer::decoder(model, norm, |layer| {
        layer.ignore_factors("attn_q attn_gate attn_output");
        let mixer = if attends(layer) || model.predicts() {
            let spec = LatentSpec::of(layer, norm, Some(Rope::load(layer, mode)?))?;
            let mut attention = spec.load(layer)?;
            attention.gate = Some(sigmoid_gate(layer, spec.heads)?);
            attention.boxed()
        } else {
            kimi_delta(layer, norm, KimiGates::FullRank)?.boxed()
        };
        Layer::pre_norm(
            layer,
            norm,
            mixer,
            clamped_feed_forward(layer, Activation::SiluThenClamped, "swiglu_clamp_shexp")?,
        )
    })?
    .boxed()
}

/// Lightning attention: each head forgets at a fixed rate, and later layers more slowly.
fn lightning(layer: &Scope<'_>, norm: NormKind) -> Result<impl Block + use<>> {
    let (size, heads, width) = (layer.hparams.head_dim_k, layer.of(&layer.hparams.n_head), layer.hparams.n_embd);
    let input = Linear::plain(layer, "attn_qkv", [width, 3 * size * heads])?;
    let (gate, norm) =
        (Linear::plain(layer, "attn_gate", [width, size * heads])?, norm.load(layer, "attn_norm_2", size * heads)?);
    let (state, output) =
        (State::load(layer, size * size * heads), Linear::plain(layer, "attn_output", [size * heads, width])?);
    let haste = 1.0 - layer.index() as f32 / (layer.hparams.n_layer.max(2) - 1) as f32 + 1e-5;
    Ok(step(move |pass, x| {
        let slopes = pass.input("inp_slopes", [1, heads], move |_, out: &mut [f32]| {
            (1..).zip(out).for_each(|(head, out)| *out = (-8.0 * head as f32 / heads as f32).exp2());
        });
        let [q, k, v] = input.forward(pass, x).unary(Unary::SILU).unflatten(0, 3 * size).split([size; 3]);
        let decay = (slopes * -haste).unary(Unary::EXP).repeat(q.shape());
        let y = by_group(pass, |group| {
            // Saved states have each head's matrix the other way round.
            let flip = |it: Tensor<'_>| [size, size, it.n_elements() / (size * size)];
            let before = state.read(pass, group);
            let before = before.reshape(flip(before)).transpose().reshape(before.shape());
            let [y, after] = before.gated_linear_attn([q, k, v, decay].map(|it| in_group(it, group, 2)), 1.0);
            state.keep(pass, group, [y, after.reshape(flip(after)).transpose()])
        });
        output.forward(pass, norm.forward(pass, y) * gate.forward(pass, x).unary(Unary::SIGMOID))
    }))
}

/// The residual stream goes on from each norm's result, and not from its input.
fn minimax(model: &Scope<'_>) -> Assembled {
    let (norm, kept) = (NormKind::rms(model)?, model.keys.get("residual_scale")?);
    Transformer::decoder(model, norm, |layer| {
        let mixer = match is_linear(layer, 8)? {
            true => lightning(layer, norm)?.boxed(),
            false => AttentionSpec::rotary(layer, Neox)?.load(layer)?.boxed(),
        };
        let half = |name, branch| anyhow::Ok((norm.named(layer, name)?, Residual { kept, ..Residual::plain(branch) }));
        Ok((half("attn_norm", mixer)?, half("ffn_norm", ExpertsSpec::of(layer)?.load(layer)?.boxed())?))
    })?
    .boxed()
}
