//! Gated linear units.

use ggml_abi::{Tensor, ggml_glu_op};

use super::math;
use super::node::{Cost, Node};

/// With one operand, the gates are one half of each row.
pub fn compute(node: &Node) {
    let (first, ne) = (node.operand(0), node.result.ne);
    let operands = match (node.optional(1), node.param::<bool>(1)) {
        (Some(second), _) => [first, second],
        (None, is_swapped) => {
            [is_swapped, !is_swapped].map(|half| first.part([usize::from(half) * ne[0], 0, 0, 0], ne))
        }
    };
    let tensor = node.tensor;
    node.map(Cost::HEAVY, operands, &|[gates, values], out| apply(tensor, gates, values, out));
}

/// The function of the `GLU` node `glu`.
pub fn apply(glu: Tensor, gates: &[f32], values: &[f32], out: &mut [f32]) {
    macro_rules! each {
        (|$gate:ident, $value:ident| $result:expr) => {
            vectorized! {
                for (out, (&$gate, &$value)) in out.iter_mut().zip(gates.iter().zip(values)) {
                    *out = $result;
                }
            }
        };
    }
    let [sharpness, limit]: [f32; 2] = glu.params(2);
    match glu.glu_op().expect("the function is known") {
        ggml_glu_op::REGLU => each!(|gate, value| if gate > 0.0 { gate * value } else { 0.0 }),
        ggml_glu_op::GEGLU => each!(|gate, value| math::gelu(gate) * value),
        ggml_glu_op::GEGLU_ERF => each!(|gate, value| math::gelu_erf(gate) * value),
        ggml_glu_op::GEGLU_QUICK => each!(|gate, value| math::gelu_quick(gate) * value),
        ggml_glu_op::SWIGLU => each!(|gate, value| math::silu(gate) * value),
        ggml_glu_op::SWIGLU_CLAMP => each!(|gate, value| math::silu(gate.min(limit)) * value.min(limit).max(-limit)),
        ggml_glu_op::SWIGLU_OAI => each!(|gate, value| {
            math::gated(gate.min(limit), sharpness * gate.min(limit)) * (value.min(limit).max(-limit) + 1.0)
        }),
    }
}
