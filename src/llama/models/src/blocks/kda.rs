//! Kimi Delta Attention (KDA): the gated delta rule with a decay for each channel.

use anyhow::Result;
use ggml_client::Unary;

use super::{Bias, Block, CausalConv, DecayBound, DeltaNetInputs, DeltaNetSpec, Linear, NormKind, Projections, step};
use crate::Scope;

/// The forms of the projections to the decays and to the gate on the results.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KdaGates {
    LowRank,
    /// The same, as in GLM: decays may have a bound.
    BoundedLowRank,
    LowRankDecay,
    FullRank,
}

/// Kimi's delta attention, in which each element of a key decays at its own rate.
pub fn kda(layer: &Scope<'_>, norm: NormKind, gates: KdaGates) -> Result<impl Block + use<>> {
    let head_dim: usize = layer.keys.get("kda.head_dim")?;
    let n_embd = layer.hparams.n_embd;
    // Files may give these layers no heads.
    let n_head = layer.hparams.n_head.iter().copied().find(|&n_head| n_head > 0).unwrap_or(0);
    let bound =
        layer.keys.optional::<f32>("kda.gate_lower_bound")?.filter(|it| it.is_finite() && gates != KdaGates::LowRank);
    let spec = DeltaNetSpec {
        head_dim,
        n_head_k: n_head,
        n_head,
        grouped: false,
        per_channel_decay: true,
        gate: Unary::SIGMOID,
        norm,
        epsilon: if gates == KdaGates::BoundedLowRank { 1e-6 } else { norm.epsilon() },
        bound: bound
            .map(|lower_bound| DecayBound { lower_bound, sign: if gates == KdaGates::FullRank { 1.0 } else { -1.0 } }),
        rate_is_row: matches!(gates, KdaGates::LowRankDecay | KdaGates::BoundedLowRank),
        output_name: "attn_output",
    };
    layer.ignore(&["attn_q.bias", "attn_k.bias", "attn_v.bias", "attn_qkv.bias"]);
    layer.ignore_scales("attn_q attn_k attn_v attn_qkv attn_output ssm_beta");
    let projections = Projections::load(layer, n_embd, spec.widths(), Bias::Unusual, false)?;
    let full = |name| Linear::plain(layer, name, [n_embd, head_dim * n_head]).map(Block::boxed);
    let low_rank = |name: &str| {
        let down = Linear::plain(layer, &format!("{name}_a"), [n_embd, head_dim])?;
        anyhow::Ok((down, Linear::plain(layer, &format!("{name}_b"), [head_dim, head_dim * n_head])?).boxed())
    };
    let (dt, gate) = match gates {
        KdaGates::LowRank | KdaGates::BoundedLowRank => (low_rank("ssm_f")?, low_rank("ssm_g")?),
        KdaGates::LowRankDecay => (low_rank("ssm_f")?, full("ssm_g")?),
        KdaGates::FullRank => (full("ssm_f_a")?, full("ssm_g_a")?),
    };
    let beta = Linear::plain(layer, "ssm_beta", [n_embd, n_head])?;
    let names = ["ssm_conv1d_q", "ssm_conv1d_k", "ssm_conv1d_v"];
    let d_conv = layer.keys.get("ssm.conv_kernel")?;
    let rule = spec.load(layer, CausalConv::joined(layer, &names, [d_conv, head_dim * n_head])?)?;
    Ok(step(move |builder, x| {
        let [q, k, v] = projections.apply(builder, x);
        let gate = gate.forward(builder, x);
        let beta = beta.forward(builder, x);
        let dt = dt.forward(builder, x);
        rule.apply(builder, DeltaNetInputs { qkv: q.concat(k, 0).concat(v, 0), gate, beta, dt })
    }))
}
