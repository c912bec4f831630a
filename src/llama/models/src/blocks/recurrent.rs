//! What a layer keeps of each sequence in place of keys and values, and the simplest things made of that.

use anyhow::{Result, ensure};
use ggml_client::Tensor;

use super::Bias;
use crate::{GraphBuilder, Scope, SeqGroup, StatePart, StateSlot, Weight};

/// One group's entries of `[size, entries]` or `[size, heads, entries]`, with one more dimension for its sequences.
pub fn in_group(x: Tensor<'_>, group: SeqGroup, dim: usize) -> Tensor<'_> {
    x.narrow(dim, group.first, group.n_tokens()).unflatten(dim, group.n_seq_tokens)
}

/// Runs `work` on each group, and joins the results into `[width, entries]`.
pub fn by_group<'g>(pass: &GraphBuilder<'g>, work: impl Fn(SeqGroup) -> Tensor<'g>) -> Tensor<'g> {
    let parts = pass.key.groups.iter().map(|&group| {
        let part = work(group);
        part.reshape([part.n_elements() / group.n_tokens(), group.n_tokens()])
    });
    parts.reduce(|all, part| all.concat(part, 1)).unwrap_or_else(|| pass.graph.fail("the batch is empty"))
}

/// So many numbers for each sequence, which start as zeros.
#[derive(Clone, Copy)]
pub struct State(StateSlot);

impl State {
    /// The state of a scan or of linear attention.
    pub fn load(layer: &Scope<'_>, width: usize) -> Self {
        Self(layer.state(StatePart::Ssm, width))
    }

    fn stored<'g>(self, pass: &GraphBuilder<'g>) -> Option<Tensor<'g>> {
        pass.host.recurrent_state(self.0).map(|table| pass.graph.import(table).narrow(0, self.0.offset, self.0.width))
    }

    /// A table of states, and the row that each of a group's sequences starts from.
    pub fn table<'g>(self, pass: &GraphBuilder<'g>, group: SeqGroup) -> [Tensor<'g>; 2] {
        let stored = self.stored(pass);
        let kept = stored.is_some();
        let rows = pass.input(format_args!("inp_state_from_{}", group.first), [group.n_seqs], move |step, out| {
            for (out, slice) in out.iter_mut().zip(group.seq_ranges()) {
                *out = if kept { step.memory.state_row(step.ubatch.tokens[slice.start].seq_id()) as i32 } else { 0 };
            }
        });
        [stored.unwrap_or_else(|| pass.graph.filled([self.0.width, 1], 0.0)), rows]
    }

    /// The states that a group's sequences start from, as `[width, sequences]`.
    pub fn read<'g>(self, pass: &GraphBuilder<'g>, group: SeqGroup) -> Tensor<'g> {
        let [table, rows] = self.table(pass, group);
        table.get_rows(rows)
    }

    /// How many states a group leaves: the last, and in a short slice each earlier one too, for going back to.
    pub fn snapshots(pass: &GraphBuilder<'_>, group: SeqGroup) -> usize {
        if group.n_seq_tokens <= pass.options.drafting.n_rs_seq + 1 { group.n_seq_tokens } else { 1 }
    }

    /// Keeps the second of an operator's results, which has each snapshot of every sequence, and returns the first.
    pub fn keep<'g>(self, pass: &GraphBuilder<'g>, group: SeqGroup, [result, states]: [Tensor<'g>; 2]) -> Tensor<'g> {
        if let Some(table) = self.stored(pass) {
            let count = Self::snapshots(pass, group) * group.n_seqs;
            let rows = pass.input(format_args!("inp_state_to_{}", group.first), [count], move |step, out| {
                for (back, rows) in out.chunks_exact_mut(group.n_seqs).enumerate() {
                    for (row, slice) in rows.iter_mut().zip(group.seq_ranges()) {
                        *row = (step.memory.next_state_row(step.ubatch.tokens[slice.start].seq_id()) + back) as i64;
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
pub struct Tail {
    state: State,
    len: usize,
}

impl Tail {
    pub fn load(layer: &Scope<'_>, len: usize, channels: usize) -> Self {
        Self::in_part(layer, StatePart::Conv, len, channels)
    }

    pub fn in_part(layer: &Scope<'_>, part: StatePart, len: usize, channels: usize) -> Self {
        Self { state: State(layer.state(part, len * channels)), len }
    }

    /// Keeps the tails that end with each of the last steps, which lie along `dim`.
    fn keep<'g>(self, pass: &GraphBuilder<'g>, group: SeqGroup, all: Tensor<'g>, dim: usize) {
        let tails = (0..State::snapshots(pass, group)).map(|back| all.narrow(dim, group.n_seq_tokens - back, self.len));
        let tails = tails.reduce(|tails, earlier| tails.concat(earlier, 2)).expect("there is a last");
        self.state.keep(pass, group, [all, tails]);
    }

    /// A group's entries after those that came before, as `[steps, channels, sequences]`.
    pub fn extend<'g>(self, pass: &GraphBuilder<'g>, group: SeqGroup, x: Tensor<'g>) -> Tensor<'g> {
        let before = self.state.read(pass, group).reshape([self.len, x.dim(0), group.n_seqs]);
        let all = before.concat(in_group(x, group, 1).transpose(), 0);
        self.keep(pass, group, all, 0);
        all
    }

    /// For a tail of one: each entry's predecessor in its sequence.
    pub fn previous<'g>(self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        by_group(pass, |group| {
            let all = self.state.read(pass, group).unflatten(1, 1).concat(in_group(x, group, 1), 1);
            self.keep(pass, group, all, 1);
            all.narrow(1, 0, group.n_seq_tokens)
        })
    }
}

/// A short causal convolution of each channel by itself.
pub struct Convolution {
    /// One after another, they cover the channels.
    kernels: Vec<Weight>,
    taps: usize,
    bias: Option<Weight>,
    tail: Tail,
}

impl Convolution {
    pub fn load(layer: &Scope<'_>, name: &str, [taps, channels]: [usize; 2], bias: Bias) -> Result<Self> {
        Ok(Self { bias: bias.load(layer, name, [channels])?, ..Self::joined(layer, &[name], [taps, channels])? })
    }

    /// From several kernels of so many channels each.
    pub fn joined(layer: &Scope<'_>, names: &[&str], [taps, channels]: [usize; 2]) -> Result<Self> {
        ensure!(taps > 1, "a convolution cannot have {taps} taps");
        let load = |name| match format!("{name}.weight") {
            name if layer.shape(&name).map_or(names.len() > 1, |shape| shape[2] > 1) => {
                layer.weight(&name, [taps, 1, channels])
            }
            name => layer.weight(&name, [taps, channels]),
        };
        let kernels = names.iter().map(load).collect::<Result<_>>()?;
        Ok(Self { kernels, taps, bias: None, tail: Tail::load(layer, taps - 1, channels * names.len()) })
    }

    /// With `centred`, half of the taps look ahead, and see zeros past the batch's end.
    pub fn apply<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, centred: bool) -> Tensor<'g> {
        let kernels = self.kernels.iter().map(|&kernel| pass.weight(kernel));
        let kernels = kernels.map(|kernel| kernel.reshape([self.taps, kernel.n_elements() / self.taps]));
        let kernel = kernels.reduce(|all, kernel| all.concat(kernel, 1)).expect("there is a kernel");
        let ahead = if centred { (self.taps - 1) / 2 } else { 0 };
        let y = by_group(pass, |group| {
            let steps = self.tail.extend(pass, group, x);
            steps.narrow(0, ahead, steps.dim(0) - ahead).pad([ahead, 0, 0, 0]).ssm_conv(kernel)
        });
        pass.name(self.bias.map_or(y, |bias| y + pass.weight(bias)), "conv_out")
    }
}

impl super::Block for Convolution {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.apply(pass, x, false)
    }
}

/// The sizes that files give under `ssm`.
#[derive(Clone, Copy)]
pub struct StateSpace {
    pub taps: usize,
    pub inner: usize,
    pub state_size: usize,
    /// The number of heads. In the first Mamba, it is the rank of the projection of the step sizes.
    pub heads: usize,
    pub groups: usize,
}

impl StateSpace {
    pub fn of(layer: &Scope<'_>) -> Result<Self> {
        let size = |key| layer.size(key);
        Ok(Self {
            taps: size("ssm.conv_kernel")?,
            inner: size("ssm.inner_size")?,
            state_size: size("ssm.state_size")?,
            heads: size("ssm.time_step_rank")?,
            groups: layer.keys.or::<usize>("ssm.group_count", 1)?.clamp(1, 1 << 20),
        })
    }
}
