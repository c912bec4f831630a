//! The recurrent state, which a layer keeps for each sequence in place of a KV cache, and short convolutions on it.

use anyhow::{Result, ensure};
use ggml_client::Tensor;

use super::{Bias, Block};
use crate::{GraphBuilder, Scope, SeqGroup, StatePart, StateSlot, Weight};

/// One group's tokens of `[width, n_tokens]` or `[width, n_head, n_tokens]`, with one more dimension for its sequences.
pub fn in_group(x: Tensor<'_>, group: SeqGroup, dim: usize) -> Tensor<'_> {
    x.narrow(dim, group.first, group.n_tokens()).unflatten(dim, group.n_seq_tokens)
}

/// Runs `work` on each group, and joins the results into `[width, n_tokens]`.
pub fn by_group<'g>(builder: &GraphBuilder<'g>, work: impl Fn(SeqGroup) -> Tensor<'g>) -> Tensor<'g> {
    let parts = builder.key.groups.iter().map(|&group| {
        let part = work(group);
        part.reshape([part.n_elements() / group.n_tokens(), group.n_tokens()])
    });
    parts.reduce(|all, part| all.concat(part, 1)).unwrap_or_else(|| builder.graph.fail("the batch is empty"))
}

/// So many numbers for each sequence, which start as zeros.
#[derive(Clone, Copy)]
pub struct RecurrentState(StateSlot);

impl RecurrentState {
    /// The state of a scan or of linear attention.
    pub fn load(layer: &Scope<'_>, width: usize) -> Self {
        Self(layer.recurrent_state(StatePart::Ssm, width))
    }

    fn stored<'g>(self, builder: &GraphBuilder<'g>) -> Option<Tensor<'g>> {
        builder
            .host
            .recurrent_state(self.0)
            .map(|table| builder.graph.import(table).narrow(0, self.0.offset, self.0.width))
    }

    /// A table of states, and the row that each of a group's sequences starts from.
    pub fn table<'g>(self, builder: &GraphBuilder<'g>, group: SeqGroup) -> [Tensor<'g>; 2] {
        let stored = self.stored(builder);
        let kept = stored.is_some();
        let rows = builder.input(format_args!("inp_state_from_{}", group.first), [group.n_seqs], move |source, out| {
            for (out, range) in out.iter_mut().zip(group.seq_ranges()) {
                *out =
                    if kept { source.memory.state_row(source.ubatch.tokens[range.start].seq_id()) as i32 } else { 0 };
            }
        });
        [stored.unwrap_or_else(|| builder.graph.filled([self.0.width, 1], 0.0)), rows]
    }

    /// The states that a group's sequences start from, as `[width, n_seqs]`.
    pub fn read<'g>(self, builder: &GraphBuilder<'g>, group: SeqGroup) -> Tensor<'g> {
        let [table, rows] = self.table(builder, group);
        table.get_rows(rows)
    }

    /// How many states a group leaves: the last, and for a few tokens each earlier one too, for rollback.
    pub fn snapshots(builder: &GraphBuilder<'_>, group: SeqGroup) -> usize {
        if group.n_seq_tokens <= builder.options.drafting.n_rs_seq + 1 { group.n_seq_tokens } else { 1 }
    }

    /// Keeps the second of an operator's results, which has each snapshot of every sequence, and returns the first.
    pub fn keep<'g>(
        self,
        builder: &GraphBuilder<'g>,
        group: SeqGroup,
        [result, states]: [Tensor<'g>; 2],
    ) -> Tensor<'g> {
        if let Some(table) = self.stored(builder) {
            let count = Self::snapshots(builder, group) * group.n_seqs;
            let rows = builder.input(format_args!("inp_state_to_{}", group.first), [count], move |source, out| {
                for (back, rows) in out.chunks_exact_mut(group.n_seqs).enumerate() {
                    for (row, range) in rows.iter_mut().zip(group.seq_ranges()) {
                        *row = (source.memory.next_state_row(source.ubatch.tokens[range.start].seq_id()) + back) as i64;
                    }
                }
            });
            table.set_rows(states.reshape([self.0.width, count]), rows).emit();
        }
        result
    }
}

/// The last few inputs of each sequence.
#[derive(Clone, Copy)]
pub struct ConvState {
    state: RecurrentState,
    len: usize,
}

impl ConvState {
    pub fn load(layer: &Scope<'_>, len: usize, channels: usize) -> Self {
        Self::in_part(layer, StatePart::Conv, len, channels)
    }

    pub fn in_part(layer: &Scope<'_>, part: StatePart, len: usize, channels: usize) -> Self {
        Self { state: RecurrentState(layer.recurrent_state(part, len * channels)), len }
    }

    /// Stores the state after each of the last tokens, which lie along `dim`.
    fn keep<'g>(self, builder: &GraphBuilder<'g>, group: SeqGroup, all: Tensor<'g>, dim: usize) {
        let states = (0..RecurrentState::snapshots(builder, group))
            .map(|back| all.narrow(dim, group.n_seq_tokens - back, self.len));
        let states = states.reduce(|states, earlier| states.concat(earlier, 2)).expect("there is a last");
        self.state.keep(builder, group, [all, states]);
    }

    /// A group's tokens after those that came before, as `[steps, channels, n_seqs]`.
    pub fn extend<'g>(self, builder: &GraphBuilder<'g>, group: SeqGroup, x: Tensor<'g>) -> Tensor<'g> {
        let before = self.state.read(builder, group).reshape([self.len, x.dim(0), group.n_seqs]);
        let all = before.concat(in_group(x, group, 1).transpose(), 0);
        self.keep(builder, group, all, 0);
        all
    }

    /// Token shift, for a state of one input: each token's predecessor in its sequence.
    pub fn previous<'g>(self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        by_group(builder, |group| {
            let all = self.state.read(builder, group).unflatten(1, 1).concat(in_group(x, group, 1), 1);
            self.keep(builder, group, all, 1);
            all.narrow(1, 0, group.n_seq_tokens)
        })
    }
}

/// A short causal depthwise convolution.
pub struct CausalConv {
    /// One after another, they cover the channels.
    kernels: Vec<Weight>,
    d_conv: usize,
    bias: Option<Weight>,
    conv_state: ConvState,
}

impl CausalConv {
    pub fn load(layer: &Scope<'_>, name: &str, [d_conv, channels]: [usize; 2], bias: Bias) -> Result<Self> {
        Ok(Self { bias: bias.load(layer, name, [channels])?, ..Self::joined(layer, &[name], [d_conv, channels])? })
    }

    /// From several kernels of so many channels each.
    pub fn joined(layer: &Scope<'_>, names: &[&str], [d_conv, channels]: [usize; 2]) -> Result<Self> {
        ensure!(d_conv > 1, "a convolution cannot have {d_conv} taps");
        let load = |name| match format!("{name}.weight") {
            name if layer.shape(&name).map_or(names.len() > 1, |shape| shape[2] > 1) => {
                layer.weight(&name, [d_conv, 1, channels])
            }
            name => layer.weight(&name, [d_conv, channels]),
        };
        let kernels = names.iter().map(load).collect::<Result<_>>()?;
        Ok(Self { kernels, d_conv, bias: None, conv_state: ConvState::load(layer, d_conv - 1, channels * names.len()) })
    }

    /// With `centred`, half of the taps look ahead, and see zeros past the batch's end.
    pub fn apply<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>, centred: bool) -> Tensor<'g> {
        let kernels = self.kernels.iter().map(|&kernel| builder.weight(kernel));
        let kernels = kernels.map(|kernel| kernel.reshape([self.d_conv, kernel.n_elements() / self.d_conv]));
        let kernel = kernels.reduce(|all, kernel| all.concat(kernel, 1)).expect("there is a kernel");
        let ahead = if centred { (self.d_conv - 1) / 2 } else { 0 };
        let y = by_group(builder, |group| {
            let steps = self.conv_state.extend(builder, group, x);
            steps.narrow(0, ahead, steps.dim(0) - ahead).pad([ahead, 0, 0, 0]).ssm_conv(kernel)
        });
        builder.name(self.bias.map_or(y, |bias| y + builder.weight(bias)), "conv_out")
    }
}

impl Block for CausalConv {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.apply(builder, x, false)
    }
}

/// The sizes that files give under `ssm`.
#[derive(Clone, Copy)]
pub struct SsmHparams {
    pub d_conv: usize,
    pub d_inner: usize,
    pub d_state: usize,
    /// In the first Mamba, this is `dt_rank`.
    pub n_head: usize,
    pub n_group: usize,
}

impl SsmHparams {
    pub fn of(layer: &Scope<'_>) -> Result<Self> {
        let size = |key| layer.size(key);
        Ok(Self {
            d_conv: size("ssm.conv_kernel")?,
            d_inner: size("ssm.inner_size")?,
            d_state: size("ssm.state_size")?,
            n_head: size("ssm.time_step_rank")?,
            n_group: layer.keys.or::<usize>("ssm.group_count", 1)?.clamp(1, 1 << 20),
        })
    }
}
