//! Operators that compute each value from the values in the same place.

use ggml_abi::{ggml_op, ggml_unary_op};

use super::math;
use super::node::{Cost, Node};

/// Fills a node's result with an expression of its first operands' values.
macro_rules! map {
    ($node:expr, $cost:ident, |$x:ident| $value:expr) => {
        $node.map(Cost::$cost, $node.operands(), &|[xs], out| {
            vectorized! {
                for (out, &$x) in out.iter_mut().zip(xs) {
                    *out = $value;
                }
            }
        })
    };
    ($node:expr, $cost:ident, |$x:ident, $y:ident| $value:expr) => {
        $node.map(Cost::$cost, $node.operands(), &|[xs, ys], out| {
            vectorized! {
                for (out, (&$x, &$y)) in out.iter_mut().zip(xs.iter().zip(ys)) {
                    *out = $value;
                }
            }
        })
    };
}

pub fn arithmetic(node: &Node) {
    let [first, second]: [f32; 2] = node.params(0);
    match node.tensor.op() {
        ggml_op::ADD => map!(node, LIGHT, |a, b| a + b),
        ggml_op::SUB => map!(node, LIGHT, |a, b| a - b),
        ggml_op::MUL => map!(node, LIGHT, |a, b| a * b),
        ggml_op::DIV => map!(node, LIGHT, |a, b| a / b),
        ggml_op::SQR => map!(node, LIGHT, |x| x * x),
        ggml_op::SQRT => map!(node, LIGHT, |x| x.sqrt()),
        ggml_op::LOG => by_call(node, f32::ln),
        ggml_op::SIN => by_call(node, f32::sin),
        ggml_op::COS => by_call(node, f32::cos),
        // Adding minus zero changes nothing, where adding zero would lose a zero's sign.
        ggml_op::SCALE => map!(node, LIGHT, |x| x * first + if second == 0.0 { -0.0 } else { second }),
        ggml_op::CLAMP => map!(node, LIGHT, |x| x.min(second).max(first)),
        ggml_op::LEAKY_RELU => map!(node, LIGHT, |x| if x > 0.0 { x } else { first * x }),
        ggml_op::FILL => node.map(Cost::LIGHT, [], &|[], out| out.fill(first)),
        ggml_op::SILU_BACK => map!(node, HEAVY, |gradient, x| {
            let gate = math::sigmoid(x);
            gradient * gate * (1.0 + x * (1.0 - gate))
        }),
        ggml_op::SIGMOID_BACK => map!(node, HEAVY, |gradient, x| {
            let gate = math::sigmoid(x);
            gradient * gate * (1.0 - gate)
        }),
        other => unreachable!("{other:?} is not arithmetic"),
    }
}

pub fn unary(node: &Node) {
    use ggml_unary_op::*;
    #[inline(always)]
    fn hard_sigmoid(x: f32) -> f32 {
        ((x + 3.0) / 6.0).clamp(0.0, 1.0)
    }
    match node.tensor.unary_op().expect("the function is known") {
        ABS => map!(node, LIGHT, |x| x.abs()),
        SGN => map!(node, LIGHT, |x| f32::from(x > 0.0) - f32::from(x < 0.0)),
        NEG => map!(node, LIGHT, |x| -x),
        STEP => map!(node, LIGHT, |x| f32::from(x > 0.0)),
        RELU => map!(node, LIGHT, |x| x.max(0.0)),
        HARDSWISH => map!(node, LIGHT, |x| x * hard_sigmoid(x)),
        HARDSIGMOID => map!(node, LIGHT, |x| hard_sigmoid(x)),
        FLOOR => map!(node, LIGHT, |x| x.floor()),
        CEIL => map!(node, LIGHT, |x| x.ceil()),
        ROUND => map!(node, LIGHT, |x| x.round()),
        TRUNC => map!(node, LIGHT, |x| x.trunc()),
        TANH => map!(node, HEAVY, |x| math::tanh(x)),
        ELU => map!(node, HEAVY, |x| if x > 0.0 { x } else { math::exp_minus_one(x) }),
        SIGMOID => map!(node, HEAVY, |x| math::sigmoid(x)),
        GELU => map!(node, HEAVY, |x| math::gelu(x)),
        GELU_QUICK => map!(node, HEAVY, |x| math::gelu_quick(x)),
        GELU_ERF => map!(node, HEAVY, |x| math::gelu_erf(x)),
        SILU => map!(node, HEAVY, |x| math::silu(x)),
        EXP => map!(node, HEAVY, |x| math::exp(x)),
        EXPM1 => map!(node, HEAVY, |x| math::exp_minus_one(x)),
        SOFTPLUS => by_call(node, math::softplus),
        XIELU => {
            let [negative, positive, linear, ceiling]: [f32; 4] = node.params(1);
            map!(node, HEAVY, |x| {
                linear * x
                    + if x > 0.0 { positive * x * x } else { negative * (math::exp_minus_one(x.min(ceiling)) - x) }
            });
        }
    }
}

/// For the functions that the C library computes.
fn by_call(node: &Node, function: fn(f32) -> f32) {
    node.map(Cost::SCALAR, node.operands(), &|[xs], out| {
        out.iter_mut().zip(xs).for_each(|(out, &x)| *out = function(x))
    });
}

/// Adds to each row the bias of its expert. An id of -1 has none.
pub fn add_by_id(node: &Node) {
    let [rows, biases, ids] = node.operands();
    node.fill_rows(Cost::LIGHT, [rows.ne[0]], |at @ [slot, token, _], out, [spare]| {
        rows.row(at).read(out);
        let ids = ids.row([token, 0, 0]);
        if ids.integer(slot) != -1 {
            let bias = biases.row([ids.index(slot, biases.ne[1]), 0, 0]).floats(spare);
            vectorized! { math::add_scaled(out, 1.0, bias) }
        }
    });
}
