//! Operators that carry a recurrent state from token to token.

use ggml_abi::{Tensor, ggml_type};
use ggml_ops::{GatedDeltaNet, GatedLinearAttn, RwkvWkv6, RwkvWkv7, SsmConv, SsmScan};

use super::{Lowering, Output, require};
use crate::{Call, View};

/// A row of a state must fit in a team's registers.
const MAX_D_STATE: usize = 1024;

/// What the variants of `ssm_scan.c` have in common.
struct Scan {
    /// With the variant's flag and its own operands.
    call: Call,
    states: View,
    /// The outputs' `[head_dim, n_head, n_tokens, n_seqs]`.
    ne: [usize; 4],
    d_state: usize,
    /// Whether the values that give one output are a column of the state.
    is_state_transposed: bool,
    n_snapshots: usize,
    scale: f32,
}

impl Scan {
    fn new(call: Call, states: View, ne: [usize; 4]) -> Self {
        Self { call, states, ne, d_state: ne[0], is_state_transposed: false, n_snapshots: 1, scale: 1.0 }
    }
}

impl Lowering<'_> {
    pub(super) fn ssm_conv(&mut self, op: SsmConv<Tensor>, output: &Output) -> Option<()> {
        let call = Call::new("ssm_conv.c").reads("INPUT", self.view(op.input)?).reads("WEIGHTS", self.view(op.kernel)?);
        self.each_element(call, output)
    }

    pub(super) fn ssm_scan(&mut self, op: SsmScan<Tensor>, result: View) -> Option<()> {
        let call = Call::new("ssm_scan.c")
            .flag("SSM_SCAN")
            .reads("VALUES", self.view(op.x)?)
            .reads("DT", self.view(op.dt)?)
            .reads("SSM_A", self.view(op.a)?)
            .reads("KEYS", self.view(op.b)?)
            .reads("QUERIES", self.view(op.c)?)
            .reads_indices("STATE_IDS", self.view(op.ids)?);
        let scan = Scan::new(call, self.view(op.states)?, op.x.ne());
        self.scan(Scan { d_state: op.states.ne()[0], n_snapshots: op.n_snapshots, ..scan }, result)
    }

    pub(super) fn gated_delta_net_views(&self, op: GatedDeltaNet<Tensor>) -> Option<GatedDeltaNet<View>> {
        Some(GatedDeltaNet {
            q: self.view(op.q)?,
            k: self.view(op.k)?,
            v: self.view(op.v)?,
            gate: self.view(op.gate)?,
            beta: self.view(op.beta)?,
            state: self.view(op.state)?,
            n_snapshots: op.n_snapshots,
        })
    }

    pub(super) fn gated_delta_net(&mut self, op: GatedDeltaNet<View>, result: View) -> Option<()> {
        let call = Call::new("ssm_scan.c")
            .flag("GATED_DELTA_NET")
            .reads("QUERIES", op.q)
            .reads("KEYS", op.k)
            .reads("VALUES", op.v)
            .reads("DECAYS", op.gate)
            .reads("BETA", op.beta);
        let scan = Scan::new(call, op.state, op.v.ne);
        let scale = 1.0 / (scan.d_state as f32).sqrt();
        self.scan(Scan { scale, n_snapshots: op.n_snapshots, ..scan }, result)
    }

    pub(super) fn rwkv_wkv6(&mut self, op: RwkvWkv6<Tensor>, result: View) -> Option<()> {
        let [head_dim, n_head, ..] = op.k.ne();
        require(op.time_first.is_contiguous())?;
        let time_first = self.view(op.time_first)?.reshaped([head_dim, n_head, 1, 1]);
        let inputs = [("KEYS", op.k), ("VALUES", op.v), ("QUERIES", op.r), ("DECAYS", op.time_decay)];
        let scan = self.linear_attention(Call::new("ssm_scan.c").reads("TIME_FIRST", time_first), &inputs, op.state)?;
        self.scan(Scan { is_state_transposed: true, ..scan }, result)
    }

    pub(super) fn gated_linear_attn(&mut self, op: GatedLinearAttn<Tensor>, result: View) -> Option<()> {
        let call = Call::new("ssm_scan.c").may_read("TIME_FIRST", None, ggml_type::F32);
        let inputs = [("KEYS", op.k), ("VALUES", op.v), ("QUERIES", op.q), ("DECAYS", op.gate)];
        let scan = self.linear_attention(call, &inputs, op.state)?;
        self.scan(Scan { is_state_transposed: true, scale: op.scale, ..scan }, result)
    }

    pub(super) fn rwkv_wkv7(&mut self, op: RwkvWkv7<Tensor>, result: View) -> Option<()> {
        let inputs =
            [("QUERIES", op.r), ("DECAYS", op.w), ("KEYS", op.k), ("VALUES", op.v), ("WKV7_A", op.a), ("WKV7_B", op.b)];
        let scan = self.linear_attention(Call::new("ssm_scan.c").flag("RWKV_WKV7"), &inputs, op.state)?;
        self.scan(scan, result)
    }

    /// These operators list the tokens of all sequences along one dimension, which the kernel takes as two.
    fn linear_attention(&self, mut call: Call, inputs: &[(&str, Tensor)], state: Tensor) -> Option<Scan> {
        let (_, first) = inputs[0];
        let [head_dim, n_head, n_tokens_all, _] = first.ne();
        let n_seqs = state.ne()[1];
        let n_tokens = n_tokens_all.checked_div(n_seqs)?;
        let ne = [head_dim, n_head, n_tokens, n_seqs];
        for &(name, input) in inputs {
            let mut view = self.view(input)?;
            view.layout.ne = ne;
            view.layout.nb[3] = view.nb[2] * n_tokens;
            call = call.reads(name, view);
        }
        Some(Scan::new(call, self.view(state)?, ne))
    }

    /// The result holds the outputs, and after them the snapshots of the states.
    fn scan(&mut self, scan: Scan, result: View) -> Option<()> {
        let Scan { call, states, ne, d_state, is_state_transposed, n_snapshots, scale } = scan;
        let [head_dim, n_head, n_tokens, n_seqs] = ne;
        require(n_tokens > 0 && d_state <= MAX_D_STATE && states.is_contiguous() && result.ty == ggml_type::F32)?;
        let as_states = |memory: View, ne2, ne3| {
            let states = memory.reshaped([d_state, head_dim, ne2, ne3]);
            if is_state_transposed { states.transposed() } else { states }
        };
        let outputs = result.reshaped(ne);
        let n_states = states.n_elements().checked_div(d_state * head_dim * n_head)?;
        let team = d_state.next_power_of_two().min(self.limits.subgroup);
        let call = call
            .reads("STATES", as_states(states, n_head, n_states))
            .writes("RESULT", outputs)
            .writes("SNAPSHOTS", as_states(result.offset_by(outputs.n_bytes()), n_head * n_seqs, n_snapshots.max(1)))
            .constant("D_STATE", d_state)
            .constant("TEAM", team)
            .float("scale", scale)
            // Each value of a state decays, is updated and is read, for every token.
            .multiply_adds(&[3, d_state, outputs.n_elements()])
            .items(head_dim * n_head * n_seqs * team);
        self.push(call)
    }
}
