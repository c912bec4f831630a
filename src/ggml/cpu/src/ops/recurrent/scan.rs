//! What the recurrent operators share: their shapes, and the loop over heads, tokens and snapshots.

use std::ops::Range;

use ggml_abi::Tensor;
use ggml_ops::Op;

use crate::ops::node::{Cost, Node};
use crate::view::{Row, RowIndex, View};

/// The tokens that pass over a state at a time, whose operands stay in the L1 cache.
const TOKENS_PER_RUN: usize = 16;

#[derive(Clone, Copy)]
pub struct Shape {
    /// The length of a head's output for one token.
    pub head_dim: usize,
    pub n_head: usize,
    /// In each sequence.
    pub n_tokens: usize,
    pub n_seqs: usize,
    /// A head's state is `head_dim` rows of this length.
    pub d_state: usize,
    pub n_snapshots: usize,
}

impl Shape {
    /// The shape of a recurrent operator, and its operand of states.
    pub fn of(op: &Op<Tensor>) -> Option<(Self, Tensor)> {
        let by_sequence = |values: Tensor, states: Tensor, n_snapshots| {
            let [head_dim, n_head, n_tokens, n_seqs] = values.ne();
            (Self { head_dim, n_head, n_tokens, n_seqs, d_state: states.ne()[0], n_snapshots }, states)
        };
        // These list the tokens of all sequences together.
        let linear_attention = |values: Tensor, states: Tensor| {
            let [head_dim, n_head, n_tokens, _] = values.ne();
            let n_seqs = states.ne()[1];
            (Self { head_dim, n_head, n_tokens: n_tokens / n_seqs, n_seqs, d_state: head_dim, n_snapshots: 1 }, states)
        };
        Some(match op {
            Op::SsmScan(op) => by_sequence(op.x, op.states, op.n_snapshots),
            Op::GatedDeltaNet(op) => by_sequence(op.v, op.state, op.n_snapshots),
            Op::RwkvWkv6(op) => linear_attention(op.v, op.state),
            Op::RwkvWkv7(op) => linear_attention(op.v, op.state),
            Op::GatedLinearAttn(op) => linear_attention(op.v, op.state),
            _ => return None,
        })
    }

    /// The values of one sequence's state.
    pub fn state_len(self) -> usize {
        self.n_head * self.head_dim * self.d_state
    }

    /// The values of the result that come before its states.
    pub fn outputs_len(self) -> usize {
        self.head_dim * self.n_head * self.n_tokens * self.n_seqs
    }

    /// A head's values in each of some operands that list all sequences' tokens together.
    pub fn head_rows<'a, const N: usize>(
        self,
        operands: &[View<'a>; N],
        [head, token, seq]: RowIndex,
    ) -> [&'a [f32]; N] {
        operands.each_ref().map(|operand| operand.row([head, seq * self.n_tokens + token, 0]).as_f32())
    }
}

/// Neighbouring tokens of one sequence, as one head sees them.
pub struct Run {
    pub head: usize,
    pub seq: usize,
    pub tokens: Range<usize>,
}

/// A recurrent operator's node, and where its states lie.
pub struct Scan<'a> {
    pub node: &'a Node<'a>,
    pub shape: Shape,
    /// The state that each sequence starts from.
    from: Vec<Row<'a>>,
    /// Where each sequence's last state goes, and then each earlier snapshot.
    to: Vec<Row<'a>>,
}

impl<'a> Scan<'a> {
    /// From the node's operand to its result.
    pub fn new(node: &'a Node<'a>, op: &Op<Tensor>) -> Self {
        let (shape, states) = Shape::of(op).expect("the operator is recurrent");
        let states = node.source(states);
        let state_at = |all: &View<'a>, start: usize| all.flat().slice(start..start + shape.state_len());
        let row_of = |seq| match op {
            Op::SsmScan(op) => node.source(op.ids).row([0; 3]).index(seq, states.ne[3]),
            _ => seq,
        };
        let n_states = shape.n_seqs * shape.n_snapshots.min(shape.n_tokens).max(1);
        Self {
            node,
            shape,
            from: (0..shape.n_seqs).map(|seq| state_at(&states, row_of(seq) * shape.state_len())).collect(),
            to: (0..n_states).map(|at| state_at(&node.result, shape.outputs_len() + at * shape.state_len())).collect(),
        }
    }

    /// The same scan between other states, unless one sequence would write where another reads or writes.
    ///
    /// # Safety
    /// The rows of `to` must be writable, and lie apart from the result and from every operand but the states. Those of
    /// `from` must lie apart from the result.
    pub unsafe fn redirected(self, from: Option<Vec<Row<'a>>>, to: Vec<Row<'a>>) -> Option<Self> {
        let from = from.unwrap_or(self.from);
        let n_seqs = self.shape.n_seqs;
        assert!(from.len() == n_seqs && to.len() == self.to.len());
        let size = 4 * self.shape.state_len();
        let mut written: Vec<_> = to.iter().enumerate().map(|(at, row)| (row.address(), at % n_seqs)).collect();
        written.sort_unstable();
        let are_apart = written.windows(2).all(|pair| pair[0].0 + size <= pair[1].0);
        let is_own = |(seq, row): (usize, &Row)| {
            let first = written.partition_point(|&(start, _)| start + size <= row.address());
            written.get(first).is_none_or(|&other| other == (row.address(), seq) || other.0 >= row.address() + size)
        };
        (are_apart && from.iter().enumerate().all(is_own)).then_some(Self { from, to, ..self })
    }

    /// Takes each `count` neighbouring heads as one.
    pub fn merge_heads(&mut self, count: usize) {
        assert!(self.shape.n_head.is_multiple_of(count));
        self.shape.n_head /= count;
        self.shape.head_dim *= count;
    }

    /// `advance(run, state, outputs, spare)` advances a head's state, and sets a row of outputs for each token. It has
    /// `spare_len` values for each token to work in.
    pub fn run(&self, spare_len: usize, advance: impl Fn(&Run, &mut [f32], &mut [f32], &mut [f32]) + Sync) {
        let Shape { head_dim, n_head, n_tokens, n_seqs, d_state, .. } = self.shape;
        let Self { from: before, to: after, .. } = self;
        let result = self.node.result.flat();
        let n_snapshots = after.len() / n_seqs;
        let len = head_dim * d_state;
        // Each snapshot but the oldest is one token after another.
        let n_in_runs = (n_tokens + 1).saturating_sub(n_snapshots);
        let runs = (0..n_in_runs).step_by(TOKENS_PER_RUN).map(|first| first..n_in_runs.min(first + TOKENS_PER_RUN));
        let runs = runs.chain((n_in_runs..n_tokens).map(|token| token..token + 1));
        self.node.workers.for_each(n_head * n_seqs, Cost::LIGHT.nanos(len * (1 + n_tokens)), |items, scratch| {
            let [outputs, spare] = scratch.slices([TOKENS_PER_RUN * head_dim, TOKENS_PER_RUN * spare_len]);
            for item in items {
                let head = item % n_head;
                let seq = item / n_head;
                let own = |state: Row<'a>| state.slice(head * len..(head + 1) * len);
                let from = own(before[seq]);
                let last = own(after[seq]);
                // SAFETY: no other item reads or writes this head's part of the sequence's states in `to`. It is the
                // part in `from`, or lies apart from it.
                let state = unsafe {
                    if from.address() != last.address() {
                        last.write(from.as_f32());
                    }
                    last.elements_mut()
                };
                for tokens in runs.clone() {
                    let outputs = &mut outputs[..tokens.len() * head_dim];
                    advance(
                        &Run { head, seq, tokens: tokens.clone() },
                        state,
                        outputs,
                        &mut spare[..tokens.len() * spare_len],
                    );
                    for (token, outputs) in tokens.clone().zip(outputs.chunks_exact(head_dim)) {
                        let start = ((seq * n_tokens + token) * n_head + head) * head_dim;
                        // SAFETY: the outputs are this item's, and the result is never computed in place.
                        unsafe { result.slice(start..start + head_dim).write(outputs) };
                    }
                    let age = n_tokens - tokens.end;
                    if (1..n_snapshots).contains(&age) {
                        // SAFETY: the snapshot is this item's, and the state in `from` has been read.
                        unsafe { own(after[age * n_seqs + seq]).write(state) };
                    }
                }
            }
        });
    }

    /// [`Self::run`] a token at a time: `step([head, token, seq], state, output, spare)` has `d_state` values to work in.
    pub fn run_by_token(&self, step: impl Fn(RowIndex, &mut [f32], &mut [f32], &mut [f32]) + Sync) {
        let Shape { head_dim, d_state, .. } = self.shape;
        self.run(d_state, |run, state, outputs, spare| {
            for (token, output) in run.tokens.clone().zip(outputs.chunks_exact_mut(head_dim)) {
                step([run.head, token, run.seq], state, output, &mut spare[..d_state]);
            }
        });
    }
}
