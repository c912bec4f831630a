//! The chain rule for each operator.

use ggml_abi::ggml_op::*;
use ggml_abi::{Tensor, ggml_glu_op, ggml_op, ggml_unary_op as Unary};
use ggml_backend::{abort, require};

use crate::Context;
use crate::build::Target::New;
use crate::build::{Pooling, Region, Window};

/// What one use of a tensor adds to its gradient.
#[derive(Clone, Copy)]
pub enum Term {
    Plus(Tensor),
    Minus(Tensor),
    /// Added to a region of the gradient of `of`.
    Within {
        of: Tensor,
        region: Region,
        value: Tensor,
    },
}

use Term::{Minus, Plus};

/// Whether small changes to this source leave the node as it is.
pub fn is_constant_in(node: Tensor, source: usize) -> bool {
    match node.op() {
        // Only the kernel's shape is used.
        IM2COL => source == 0,
        CPY | IM2COL_BACK | GET_ROWS | GET_ROWS_BACK | ROPE => source == 1,
        FILL => true,
        UNARY => matches!(node.unary_op(), Some(Unary::SGN | Unary::STEP)),
        _ => false,
    }
}

/// The term for a node's source number `index`, given the node's own gradient.
pub fn derivative(context: Context, node: Tensor, index: usize, gradient: Tensor) -> Term {
    let source = |index| node.src(index).unwrap_or_else(|| unsupported(node, index));
    let (a, this) = (source(0), source(index));
    let mul = |x, y| context.arithmetic(MUL, x, y, New);
    let div = |x, y| context.arithmetic(DIV, x, y, New);
    let scale = |x, factor| context.scale(rows_packed(context, x), factor, 0.0, New);
    // An operand that was repeated gets the sum over its repetitions.
    let gather = |x: Tensor| if x.same_shape(this) { x } else { context.repeat_back(x, this) };
    let region =
        || context.view(packed(context, gradient), source(1).ne(), Region::of(node).strides, Region::of(node).offset);

    match (node.op(), index) {
        (DUP, 0) | (ADD | SUB | ACC, 0) => Plus(gradient),
        (ADD, 1) => Plus(gather(gradient)),
        (SUB, 1) => Minus(gather(gradient)),
        (MUL, 0) => Plus(mul(gradient, source(1))),
        (MUL, 1) => Plus(gather(mul(a, gradient))),
        (DIV, 0) => Plus(div(gradient, source(1))),
        (DIV, 1) => Minus(gather(mul(gradient, div(node, this)))),
        (SQR, 0) => Plus(scale(mul(a, gradient), 2.0)),
        (SQRT, 0) => Plus(scale(div(gradient, node), 0.5)),
        (LOG, 0) => Plus(div(gradient, a)),
        (SIN, 0) => Plus(mul(gradient, context.map(COS, a, New))),
        (COS, 0) => Minus(mul(gradient, context.map(SIN, a, New))),
        (SCALE, 0) => Plus(scale(gradient, node.param(0))),
        (UNARY, 0) => activation(context, node, a, gradient),
        (GLU, _) if node.glu_op() == Some(ggml_glu_op::SWIGLU) => Plus(match index {
            0 => context.activation_back(SILU_BACK, mul(gradient, source(1)), a),
            _ => mul(context.unary(Unary::SILU, a, New), gradient),
        }),

        (SUM | SUM_ROWS | REPEAT_BACK, 0) => Plus(context.repeat(gradient, a.ne())),
        (MEAN, 0) => Plus(context.repeat(scale(gradient, 1.0 / a.ne()[0] as f32), a.ne())),
        (REPEAT, 0) => Plus(context.repeat_back(gradient, a)),
        (RMS_NORM, 0) => Plus(context.rms_norm_back(gradient, a, node.param(0))),
        (SOFT_MAX, 0) => {
            Plus(context.soft_max_back(packed(context, gradient), node, node.param(0), node.param(1), New))
        }
        (CROSS_ENTROPY_LOSS, 0) => Plus(context.cross_entropy_back(gradient, a, source(1))),

        (MUL_MAT, 0) => Plus(sum_over_shared(context, context.outer_product(source(1), gradient), a)),
        (MUL_MAT, 1) => Plus(context.outer_product(a, context.transpose(gradient))),
        (GET_ROWS, 0) => Plus(context.get_rows_back(gradient, source(1), a)),
        (TRI, 0) => Plus(like_node(context, node, TRI, packed(context, gradient))),
        (ROPE, 0) => Plus(like_node(context, node, ROPE_BACK, rows_packed(context, gradient))),
        (IM2COL, 1) => {
            let window = Window::new(node.params(0), node.params(2), node.params(4));
            Plus(context.im2col_back(gradient, a, this.ne(), window, node.param(6)))
        }
        (POOL_2D, 0) => {
            let kind = node.enum_param(0).unwrap_or_else(|| unsupported(node, 0));
            let padding = node.params(5).map(|padding: i32| padding as f32);
            Plus(context.pool_2d_back(
                gradient,
                a,
                Pooling { kind, size: node.params(1), stride: node.params(3), padding },
            ))
        }

        (ACC | SET, 1) => Plus(context.contiguous(region(), this.ne())),
        (SET, 0) => {
            let cancelled = context.unary(Unary::NEG, region(), New);
            Plus(context.accumulate(packed(context, gradient), cancelled, Region::of(node), New))
        }
        (CPY | CONT | RESHAPE, 0) => Plus(match packed(context, gradient) {
            gradient if gradient.same_shape(a) => gradient,
            gradient => context.reshape(gradient, a.ne()),
        }),
        (VIEW, 0) => within_viewed(node, a, rows_packed(context, gradient)),
        (PERMUTE, 0) => {
            let axes: [usize; 4] = node.params(0);
            let origin = |axis| axes.iter().position(|&moved| moved == axis).unwrap_or(axis);
            Plus(context.permute(gradient, std::array::from_fn(origin)))
        }
        (TRANSPOSE, 0) => Plus(context.transpose(gradient)),
        _ => unsupported(node, index),
    }
}

fn activation(context: Context, node: Tensor, input: Tensor, gradient: Tensor) -> Term {
    let times = |slope| Plus(context.arithmetic(MUL, slope, gradient, New));
    let of_input = |function| context.unary(function, input, New);
    match node.unary_op() {
        Some(Unary::NEG) => Minus(rows_packed(context, gradient)),
        Some(Unary::ABS) => times(of_input(Unary::SGN)),
        Some(Unary::RELU) => times(of_input(Unary::STEP)),
        Some(Unary::EXP) => times(node),
        Some(Unary::EXPM1) => times(of_input(Unary::EXP)),
        Some(Unary::SOFTPLUS) => times(of_input(Unary::SIGMOID)),
        Some(Unary::TANH) => times(context.scale(context.map(SQR, node, New), -1.0, 1.0, New)),
        Some(Unary::SILU) => Plus(context.activation_back(SILU_BACK, packed(context, gradient), input)),
        Some(Unary::SIGMOID) => Plus(context.activation_back(SIGMOID_BACK, packed(context, gradient), input)),
        _ => unsupported(node, 0),
    }
}

fn unsupported(node: Tensor, source: usize) -> ! {
    abort!("{} has no gradient for source {source}, which {node:?} needs", node.op_name().to_string_lossy())
}

fn packed(context: Context, tensor: Tensor) -> Tensor {
    if tensor.is_contiguous() { tensor } else { context.contiguous(tensor, tensor.ne()) }
}

fn rows_packed(context: Context, tensor: Tensor) -> Tensor {
    if tensor.is_contiguous_rows() { tensor } else { context.contiguous(tensor, tensor.ne()) }
}

/// An operator with the options and further sources of `node`, applied to `input`.
fn like_node(context: Context, node: Tensor, op: ggml_op, input: Tensor) -> Tensor {
    let result = context.map(op, input, New);
    result.set_op_params(node.op_params());
    node.src_slots().into_iter().enumerate().skip(1).for_each(|(index, source)| result.set_src(index, source));
    result
}

/// Adds up the gradients of a product's matrices, each of which served a run of neighbours in dimensions 2 and 3.
fn sum_over_shared(context: Context, gradients: Tensor, matrices: Tensor) -> Tensor {
    let [ne0, ne1, ne2, ne3] = matrices.ne();
    let sum_runs = |all: Tensor, len: usize, n_runs: usize| {
        let run = all.n_elements() / (len * n_runs);
        if run == 1 {
            return all;
        }
        context.repeat_back(
            context.reshape(all, [len, run, n_runs, 1]),
            context.alias(all, [len, 1, n_runs, 1], [4, 0, 0, 0], 0),
        )
    };
    if gradients.same_shape(matrices) {
        return gradients;
    }
    let over_heads = sum_runs(gradients, ne0 * ne1, ne2 * gradients.ne()[3]);
    context.reshape(sum_runs(over_heads, ne0 * ne1 * ne2, ne3), matrices.ne())
}

/// A view's strides describe memory, so its gradient belongs in that of a tensor whose memory has no gaps.
fn within_viewed(view: Tensor, source: Tensor, gradient: Tensor) -> Term {
    let mut of = source;
    while let (false, true, Some(next)) = (of.is_contiguous(), of.op().is_view(), of.src(0)) {
        of = next;
    }
    require!(of.is_contiguous(), "{view:?} has no gradient, since it is a view of {of:?}, which has gaps");
    let in_gradient = |bytes: usize| bytes / of.ty().block_bytes() * gradient.ty().block_bytes();
    let [_, strides @ ..] = view.nb().map(in_gradient);
    Term::Within {
        of,
        region: Region { strides, offset: in_gradient(view.view_offs() - of.view_offs()) },
        value: gradient,
    }
}
