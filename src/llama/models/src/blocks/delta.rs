//! Linear attention by the gated delta rule.

use anyhow::Result;
use ggml_client::{Tensor, Unary};

use super::{Block, Convolution, Linear, Norm, NormKind, State, by_group, in_group};
use crate::{GraphBuilder, Scope, Weight};

#[derive(Clone, Copy)]
pub struct DeltaSpec {
    pub size: usize,
    pub key_heads: usize,
    pub heads: usize,
    /// Whether the heads that share a key lie together. Otherwise they take turns.
    pub grouped: bool,
    /// Whether each element of a key has a decay of its own, and not each head.
    pub fine_decay: bool,
    /// The function of the gate on the results.
    pub gate: Unary,
    pub norm: NormKind,
    /// Added to the squared lengths of queries and keys.
    pub epsilon: f32,
    /// If the logarithms of decays are sigmoids: their lower bound, and a factor for their logits.
    pub bound: Option<[f32; 2]>,
    /// Whether the rates of decay are a row, and not a column, in a model without a file.
    pub rate_is_row: bool,
    pub output_name: &'static str,
}

impl DeltaSpec {
    /// The widths of the queries, keys and values.
    pub fn widths(self) -> [usize; 3] {
        [self.key_heads, self.key_heads, self.heads].map(|heads| heads * self.size)
    }

    pub fn load(self, layer: &Scope<'_>, convolution: Convolution) -> Result<DeltaRule> {
        let Self { size, heads, fine_decay, .. } = self;
        let rate_is_row = layer.shape("ssm_a").map_or(self.rate_is_row, |shape| shape[0] == heads);
        Ok(DeltaRule {
            spec: self,
            convolution,
            step_bias: layer.weight("ssm_dt.bias", [if fine_decay { size * heads } else { heads }])?,
            decay_rate: layer.weight("ssm_a", if rate_is_row { [heads, 1] } else { [1, heads] })?,
            state: State::load(layer, size * size * heads),
            norm: self.norm.load(layer, "ssm_norm", size)?,
            output: Linear::plain(layer, self.output_name, [size * heads, layer.hparams.n_embd])?,
        })
    }
}

/// What an architecture's own projections make of a layer's input. Each has a row for each entry.
pub struct DeltaInputs<'g> {
    /// Queries, keys and values, one after another.
    pub mixed: Tensor<'g>,
    pub gate: Tensor<'g>,
    /// The logits of how much each head writes.
    pub writes: Tensor<'g>,
    /// The step sizes that decays come from, before their bias.
    pub steps: Tensor<'g>,
}

pub struct DeltaRule {
    spec: DeltaSpec,
    convolution: Convolution,
    step_bias: Weight,
    decay_rate: Weight,
    state: State,
    norm: Norm,
    output: Linear,
}

impl DeltaRule {
    pub fn apply<'g>(
        &self,
        pass: &GraphBuilder<'g>,
        DeltaInputs { mixed, gate, writes, steps }: DeltaInputs<'g>,
    ) -> Tensor<'g> {
        let (DeltaSpec { size, key_heads, heads, grouped, .. }, n) = (self.spec, mixed.dim(1));
        let [q, k, v] = self.convolution.forward(pass, mixed).unary(Unary::SILU).split(self.spec.widths());
        let [q, k] = [q, k].map(|x| {
            let unit = x.unflatten(0, size).rms_norm(self.spec.epsilon / size as f32) * (size as f32).sqrt().recip();
            match grouped && heads > key_heads {
                true => unit.unflatten(1, 1).repeat([size, heads / key_heads, key_heads, n]).reshape([size, heads, n]),
                false => unit,
            }
        });
        let steps = (steps + pass.weight(self.step_bias)).unflatten(0, steps.dim(0) / heads);
        let rate = pass.weight(self.decay_rate).reshape([1, heads]);
        let log_decay = match self.spec.bound {
            Some([bound, sign]) => (steps * rate * sign).unary(Unary::SIGMOID) * bound,
            None => steps.unary(Unary::SOFTPLUS) * rate,
        };
        let operands = [q, k, v.unflatten(0, size), log_decay, writes.unary(Unary::SIGMOID).unflatten(0, 1)];
        let y = by_group(pass, |group| {
            let [q, k, v, log_decay, rate] = operands.map(|operand| in_group(operand, group, 2));
            self.state.keep(
                pass,
                group,
                self.state.read(pass, group).gated_delta_net([q, k, v], log_decay, rate, State::snapshots(pass, group)),
            )
        });
        let gated = self.norm.forward(pass, y.unflatten(0, size)) * gate.unary(self.spec.gate).unflatten(0, size);
        pass.name(self.output.forward(pass, gated.flatten_rows()), "linear_attn_out")
    }
}
