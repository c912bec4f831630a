//! Operators that compute each value from the values at the same position.

use ggml_abi::{Tensor, ggml_unary_op};
use ggml_ops::{ActivationBack, Add, AddId, Binary, Clamp, Fill, LeakyRelu, Map, Scale, Unary, XieluParams};

use super::math;
use super::node::{Cost, Node};

/// Fills a node's result with an expression of one or two sources' values.
macro_rules! map {
    ($node:expr, $cost:ident, $a:expr, |$x:ident| $value:expr) => {
        $node.map(Cost::$cost, [$node.source($a)], &|[xs], out| {
            vectorized! {
                for (out, &$x) in out.iter_mut().zip(xs) {
                    *out = $value;
                }
            }
        })
    };
    ($node:expr, $cost:ident, $a:expr, $b:expr, |$x:ident, $y:ident| $value:expr) => {
        $node.map(Cost::$cost, $node.sources([$a, $b]), &|[xs, ys], out| {
            vectorized! {
                for (out, (&$x, &$y)) in out.iter_mut().zip(xs.iter().zip(ys)) {
                    *out = $value;
                }
            }
        })
    };
}

pub fn add(node: &Node, op: &Add<Tensor>) {
    map!(node, LIGHT, op.a, op.b, |a, b| a + b);
}

pub fn sub(node: &Node, op: &Binary<Tensor>) {
    map!(node, LIGHT, op.a, op.b, |a, b| a - b);
}

pub fn mul(node: &Node, op: &Binary<Tensor>) {
    map!(node, LIGHT, op.a, op.b, |a, b| a * b);
}

pub fn div(node: &Node, op: &Binary<Tensor>) {
    map!(node, LIGHT, op.a, op.b, |a, b| a / b);
}

pub fn sqr(node: &Node, op: &Map<Tensor>) {
    map!(node, LIGHT, op.a, |x| x * x);
}

pub fn sqrt(node: &Node, op: &Map<Tensor>) {
    map!(node, LIGHT, op.a, |x| x.sqrt());
}

pub fn scale(node: &Node, op: &Scale<Tensor>) {
    let scale = op.scale;
    // Adding minus zero changes nothing, where adding zero would lose a zero's sign.
    let bias = if op.bias == 0.0 { -0.0 } else { op.bias };
    map!(node, LIGHT, op.a, |x| x * scale + bias);
}

pub fn clamp(node: &Node, op: &Clamp<Tensor>) {
    let Clamp { a, min, max } = *op;
    map!(node, LIGHT, a, |x| x.min(max).max(min));
}

pub fn leaky_relu(node: &Node, op: &LeakyRelu<Tensor>) {
    let LeakyRelu { a, negative_slope } = *op;
    map!(node, LIGHT, a, |x| if x > 0.0 { x } else { negative_slope * x });
}

pub fn fill(node: &Node, op: &Fill<Tensor>) {
    let value = op.value;
    node.map(Cost::LIGHT, [], &|[], out| out.fill(value));
}

pub fn silu_back(node: &Node, op: &ActivationBack<Tensor>) {
    map!(node, HEAVY, op.gradient, op.input, |gradient, x| {
        let gate = math::sigmoid(x);
        gradient * gate * (1.0 + x * (1.0 - gate))
    });
}

pub fn sigmoid_back(node: &Node, op: &ActivationBack<Tensor>) {
    map!(node, HEAVY, op.gradient, op.input, |gradient, x| {
        let gate = math::sigmoid(x);
        gradient * gate * (1.0 - gate)
    });
}

pub fn unary(node: &Node, op: &Unary<Tensor>) {
    use ggml_unary_op::*;
    #[inline(always)]
    fn hard_sigmoid(x: f32) -> f32 {
        ((x + 3.0) / 6.0).clamp(0.0, 1.0)
    }
    match op.function {
        ABS => map!(node, LIGHT, op.a, |x| x.abs()),
        SGN => map!(node, LIGHT, op.a, |x| f32::from(x > 0.0) - f32::from(x < 0.0)),
        NEG => map!(node, LIGHT, op.a, |x| -x),
        STEP => map!(node, LIGHT, op.a, |x| f32::from(x > 0.0)),
        RELU => map!(node, LIGHT, op.a, |x| x.max(0.0)),
        HARDSWISH => map!(node, LIGHT, op.a, |x| x * hard_sigmoid(x)),
        HARDSIGMOID => map!(node, LIGHT, op.a, |x| hard_sigmoid(x)),
        FLOOR => map!(node, LIGHT, op.a, |x| x.floor()),
        CEIL => map!(node, LIGHT, op.a, |x| x.ceil()),
        ROUND => map!(node, LIGHT, op.a, |x| x.round()),
        TRUNC => map!(node, LIGHT, op.a, |x| x.trunc()),
        TANH => map!(node, HEAVY, op.a, |x| math::tanh(x)),
        ELU => map!(node, HEAVY, op.a, |x| if x > 0.0 { x } else { math::expm1(x) }),
        SIGMOID => map!(node, HEAVY, op.a, |x| math::sigmoid(x)),
        GELU => map!(node, HEAVY, op.a, |x| math::gelu(x)),
        GELU_QUICK => map!(node, HEAVY, op.a, |x| math::gelu_quick(x)),
        GELU_ERF => map!(node, HEAVY, op.a, |x| math::gelu_erf(x)),
        SILU => map!(node, HEAVY, op.a, |x| math::silu(x)),
        EXP => map!(node, HEAVY, op.a, |x| math::exp(x)),
        EXPM1 => map!(node, HEAVY, op.a, |x| math::expm1(x)),
        SOFTPLUS => map!(node, HEAVY, op.a, |x| math::softplus(x)),
        XIELU => {
            let XieluParams { alpha_n, alpha_p, beta, eps } = op.xielu;
            map!(node, HEAVY, op.a, |x| {
                beta * x + if x > 0.0 { alpha_p * x * x } else { alpha_n * (math::expm1(x.min(eps)) - x) }
            });
        }
    }
}

/// For the functions that the C library computes.
pub fn map_scalar(node: &Node, a: Tensor, function: fn(f32) -> f32) {
    node.map(Cost::SCALAR, [node.source(a)], &|[xs], out| {
        for (out, &x) in out.iter_mut().zip(xs) {
            *out = function(x);
        }
    });
}

/// Adds to each row the bias of its expert. An id of -1 has none.
pub fn add_id(node: &Node, op: &AddId<Tensor>) {
    let [rows, biases, ids] = node.sources([op.a, op.table, op.ids]);
    node.fill_rows(Cost::LIGHT, [rows.ne[0]], |at @ [slot, token, _], out, [spare]| {
        rows.row(at).read(out);
        let ids = ids.row([token, 0, 0]);
        if ids.integer(slot) != -1 {
            let bias = biases.row([ids.index(slot, biases.ne[1]), 0, 0]).floats(spare);
            vectorized! { math::add_scaled(out, 1.0, bias) }
        }
    });
}
