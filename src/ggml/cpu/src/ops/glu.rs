//! Gated linear units.

use ggml_abi::{Tensor, ggml_glu_op};
use ggml_ops::Glu;

use super::math;
use super::node::{Cost, Node};

pub fn glu(node: &Node, op: &Glu<Tensor>) {
    let source = node.source(op.gate);
    let ne = node.result.ne;
    let half = |start: usize| source.part([start, 0, 0, 0], ne);
    let gate_and_up = match op.up {
        Some(up) => [source, node.source(up)],
        None if op.swapped => [half(ne[0]), half(0)],
        None => [half(0), half(ne[0])],
    };
    node.map(Cost::HEAVY, gate_and_up, &|[gates, ups], out| apply(op, gates, ups, out));
}

/// The function of a `GLU` node, on values from anywhere.
pub fn apply(op: &Glu<Tensor>, gates: &[f32], ups: &[f32], out: &mut [f32]) {
    macro_rules! each {
        (|$gate:ident, $up:ident| $result:expr) => {
            vectorized! {
                for (out, (&$gate, &$up)) in out.iter_mut().zip(gates.iter().zip(ups)) {
                    *out = $result;
                }
            }
        };
    }
    let Glu { alpha, limit, .. } = *op;
    match op.function {
        ggml_glu_op::REGLU => each!(|gate, up| if gate > 0.0 { gate * up } else { 0.0 }),
        ggml_glu_op::GEGLU => each!(|gate, up| math::gelu(gate) * up),
        ggml_glu_op::GEGLU_ERF => each!(|gate, up| math::gelu_erf(gate) * up),
        ggml_glu_op::GEGLU_QUICK => each!(|gate, up| math::gelu_quick(gate) * up),
        ggml_glu_op::SWIGLU => each!(|gate, up| math::silu(gate) * up),
        ggml_glu_op::SWIGLU_CLAMP => each!(|gate, up| math::silu(gate.min(limit)) * up.min(limit).max(-limit)),
        ggml_glu_op::SWIGLU_OAI => each!(|gate, up| {
            math::gated(gate.min(limit), alpha * gate.min(limit)) * (up.min(limit).max(-limit) + 1.0)
        }),
    }
}
