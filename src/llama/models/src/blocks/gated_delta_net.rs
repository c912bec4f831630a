//! Gated DeltaNet: linear attention by the gated delta rule.

use anyhow::Result;
use ggml_client::{Tensor, Unary};

use super::{Bias, Block, CausalConv, Linear, Norm, NormKind, RecurrentState, SsmHparams, by_group, in_group, step};
use crate::{GraphBuilder, Scope, Weight};

/// The logarithm of the decay is `lower_bound * sigmoid(sign * logit)`.
#[derive(Clone, Copy)]
pub struct DecayBound {
    pub lower_bound: f32,
    pub sign: f32,
}

#[derive(Clone, Copy)]
pub struct DeltaNetSpec {
    pub head_dim: usize,
    pub n_head_k: usize,
    pub n_head: usize,
    /// Whether the value heads that share a key head are adjacent. Otherwise they are interleaved.
    pub grouped: bool,
    /// Whether each element of a key has a decay of its own, and not each head.
    pub per_channel_decay: bool,
    /// The function of the gate on the results.
    pub gate: Unary,
    pub norm: NormKind,
    /// Added to the squared lengths of queries and keys.
    pub epsilon: f32,
    /// Without one, the logarithm of the decay is a softplus.
    pub bound: Option<DecayBound>,
    /// Whether the rates of decay are a row, and not a column, in a model without a file.
    pub rate_is_row: bool,
    pub output_name: &'static str,
}

impl DeltaNetSpec {
    /// The widths of the queries, keys and values.
    pub fn widths(self) -> [usize; 3] {
        [self.n_head_k, self.n_head_k, self.n_head].map(|n_head| n_head * self.head_dim)
    }

    pub fn load(self, layer: &Scope<'_>, convolution: CausalConv) -> Result<GatedDeltaNet> {
        let Self { head_dim, n_head, per_channel_decay, .. } = self;
        let rate_is_row = layer.shape("ssm_a").map_or(self.rate_is_row, |shape| shape[0] == n_head);
        Ok(GatedDeltaNet {
            spec: self,
            convolution,
            dt_bias: layer.weight("ssm_dt.bias", [if per_channel_decay { head_dim * n_head } else { n_head }])?,
            decay_rate: layer.weight("ssm_a", if rate_is_row { [n_head, 1] } else { [1, n_head] })?,
            state: RecurrentState::load(layer, head_dim * head_dim * n_head),
            norm: self.norm.load(layer, "ssm_norm", head_dim)?,
            output: Linear::plain(layer, self.output_name, [head_dim * n_head, layer.hparams.n_embd])?,
        })
    }
}

/// What an architecture's own projections make of a layer's input. Each has a row for each token.
pub struct DeltaNetInputs<'g> {
    /// Queries, keys and values, one after another.
    pub qkv: Tensor<'g>,
    pub gate: Tensor<'g>,
    /// The logits of how much each head writes.
    pub beta: Tensor<'g>,
    /// The step sizes that decays come from, before their bias.
    pub dt: Tensor<'g>,
}

pub struct GatedDeltaNet {
    spec: DeltaNetSpec,
    convolution: CausalConv,
    dt_bias: Weight,
    decay_rate: Weight,
    state: RecurrentState,
    norm: Norm,
    output: Linear,
}

impl GatedDeltaNet {
    pub fn apply<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        DeltaNetInputs { qkv, gate, beta, dt }: DeltaNetInputs<'g>,
    ) -> Tensor<'g> {
        let DeltaNetSpec { head_dim, n_head_k, n_head, grouped, .. } = self.spec;
        let n_tokens = qkv.dim(1);
        let [q, k, v] = self.convolution.forward(builder, qkv).unary(Unary::SILU).split(self.spec.widths());
        let [q, k] = [q, k].map(|x| {
            let unit = x.unflatten(0, head_dim).rms_norm(self.spec.epsilon / head_dim as f32)
                * (head_dim as f32).sqrt().recip();
            if grouped && n_head > n_head_k {
                unit.unflatten(1, 1)
                    .repeat([head_dim, n_head / n_head_k, n_head_k, n_tokens])
                    .reshape([head_dim, n_head, n_tokens])
            } else {
                unit
            }
        });
        let dt = (dt + builder.weight(self.dt_bias)).unflatten(0, dt.dim(0) / n_head);
        let rate = builder.weight(self.decay_rate).reshape([1, n_head]);
        let log_decay = match self.spec.bound {
            Some(DecayBound { lower_bound, sign }) => (dt * rate * sign).unary(Unary::SIGMOID) * lower_bound,
            None => dt.unary(Unary::SOFTPLUS) * rate,
        };
        let operands = [q, k, v.unflatten(0, head_dim), log_decay, beta.unary(Unary::SIGMOID).unflatten(0, 1)];
        let y = by_group(builder, |group| {
            let [q, k, v, log_decay, beta] = operands.map(|operand| in_group(operand, group, 2));
            let n_snapshots = RecurrentState::snapshots(builder, group);
            let results = self.state.read(builder, group).gated_delta_net([q, k, v], log_decay, beta, n_snapshots);
            self.state.keep(builder, group, results)
        });
        let gated =
            self.norm.forward(builder, y.unflatten(0, head_dim)) * gate.unary(self.spec.gate).unflatten(0, head_dim);
        builder.name(self.output.forward(builder, gated.flatten_rows()), "linear_attn_out")
    }
}

/// Two projections of one input, in any of the forms that files have.
enum ProjectionPair {
    Apart([Linear; 2]),
    /// One matrix, whose rows are `n_groups` groups. Each group has a part of each of these lengths. The last parts are
    /// the second projection.
    Joined {
        matrix: Linear,
        n_groups: usize,
        lens: Vec<usize>,
    },
}

impl ProjectionPair {
    fn apart(layer: &Scope<'_>, [first, second]: [(&str, usize); 2]) -> Result<Self> {
        let load = |(name, len)| Linear::plain(layer, name, [layer.hparams.n_embd, len]);
        Ok(Self::Apart([load(first)?, load(second)?]))
    }

    fn joined(layer: &Scope<'_>, name: &str, n_groups: usize, widths: &[usize]) -> Result<Self> {
        let matrix = Linear::plain(layer, name, [layer.hparams.n_embd, widths.iter().sum()])?;
        Ok(Self::Joined { matrix, n_groups, lens: widths.iter().map(|len| len / n_groups).collect() })
    }

    fn apply<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> [Tensor<'g>; 2] {
        match self {
            Self::Apart([first, second]) => Linear::apply_all([first, second], builder, x, None),
            Self::Joined { matrix, n_groups, lens } => {
                let all = matrix.forward(builder, x);
                let all = all.unflatten(0, all.dim(0) / n_groups);
                let part = |at: usize| all.narrow(0, lens[..at].iter().sum(), lens[at]).flatten_rows();
                let last = lens.len() - 1;
                [(1..last).fold(part(0), |first, at| first.concat(part(at), 0)), part(last)]
            }
        }
    }
}

/// Qwen's Gated DeltaNet layer. With `grouped`, all rows that belong to one key head are adjacent.
pub fn gated_delta_net(
    layer: &Scope<'_>,
    norm: NormKind,
    grouped: bool,
    epsilon: f32,
    gate: Unary,
) -> Result<impl Block + use<>> {
    let SsmHparams { d_conv, d_state: head_dim, n_head, n_group: n_head_k, .. } = SsmHparams::of(layer)?;
    let spec = DeltaNetSpec {
        head_dim,
        n_head_k,
        n_head,
        grouped,
        per_channel_decay: false,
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
        ProjectionPair::joined(layer, "attn_qkv_gate", 1, &[channels, values])?
    } else if layer.offers("attn_qkv.weight") {
        layer.ignore(&["ssm_in."]);
        ProjectionPair::apart(layer, [("attn_qkv", channels), ("attn_gate", values)])?
    } else {
        ProjectionPair::joined(layer, "ssm_in", n_head_k, &[queries, keys, values, values])?
    };
    let controls = if grouped {
        ProjectionPair::joined(layer, "ssm_ba", n_head_k, &[n_head; 2])?
    } else if layer.has("ssm_beta_alpha.weight") {
        ProjectionPair::joined(layer, "ssm_beta_alpha", 1, &[n_head; 2])?
    } else {
        ProjectionPair::apart(layer, [("ssm_beta", n_head), ("ssm_alpha", n_head)])?
    };
    let rule = spec.load(layer, CausalConv::load(layer, "ssm_conv1d", [d_conv, channels], Bias::Unusual)?)?;
    Ok(step(move |builder, x| {
        let [qkv, gate] = inputs.apply(builder, x);
        let [beta, dt] = controls.apply(builder, x);
        rule.apply(builder, DeltaNetInputs { qkv, gate, beta, dt })
    }))
}
