//! The chain rule for each operator.

use ggml_abi::ggml_op::*;
use ggml_abi::{Tensor, ggml_glu_op, ggml_unary_op as Unary};
use ggml_backend::{abort, require};
use ggml_ops::{Acc, Im2col, Op, Permute, Pool2d, Region, Rope, Set, SoftMax, Tri};

use crate::Context;
use crate::build::Target::New;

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
    let a = source(0);
    let this = source(index);
    let mul = |x, y| context.binary(MUL, x, y, New);
    let div = |x, y| context.binary(DIV, x, y, New);
    let scale = |x, factor| context.scale(rows_packed(context, x), factor, 0.0, New);
    // An operand that was repeated gets the sum over its repetitions.
    let gather = |x: Tensor| if x.same_shape(this) { x } else { context.repeat_back(x, this) };
    let in_region =
        |region: Region| context.view(packed(context, gradient), source(1).ne(), region.strides, region.offset);

    match (Op::decode(node).unwrap_or_else(|_| unsupported(node, index)), index) {
        (Op::Dup(_) | Op::Add(_) | Op::Sub(_) | Op::Acc(_), 0) => Plus(gradient),
        (Op::Add(_), 1) => Plus(gather(gradient)),
        (Op::Sub(_), 1) => Minus(gather(gradient)),
        (Op::Mul(_), 0) => Plus(mul(gradient, source(1))),
        (Op::Mul(_), 1) => Plus(gather(mul(a, gradient))),
        (Op::Div(_), 0) => Plus(div(gradient, source(1))),
        (Op::Div(_), 1) => Minus(gather(mul(gradient, div(node, this)))),
        (Op::Sqr(_), 0) => Plus(scale(mul(a, gradient), 2.0)),
        (Op::Sqrt(_), 0) => Plus(scale(div(gradient, node), 0.5)),
        (Op::Log(_), 0) => Plus(div(gradient, a)),
        (Op::Sin(_), 0) => Plus(mul(gradient, context.map(COS, a, New))),
        (Op::Cos(_), 0) => Minus(mul(gradient, context.map(SIN, a, New))),
        (Op::Scale(op), 0) => Plus(scale(gradient, op.scale)),
        (Op::Unary(_), 0) => activation(context, node, a, gradient),
        (Op::Glu(glu), _) if glu.function == ggml_glu_op::SWIGLU => Plus(match index {
            0 => context.silu_back(mul(gradient, source(1)), a),
            _ => mul(context.unary(Unary::SILU, a, New), gradient),
        }),

        (Op::Sum(_) | Op::SumRows(_) | Op::RepeatBack(_), 0) => Plus(context.repeat(gradient, a.ne())),
        (Op::Mean(_), 0) => Plus(context.repeat(scale(gradient, 1.0 / a.ne()[0] as f32), a.ne())),
        (Op::Repeat(_), 0) => Plus(context.repeat_back(gradient, a)),
        (Op::RmsNorm(norm), 0) => Plus(context.rms_norm_back(gradient, a, norm.eps)),
        (Op::SoftMax(SoftMax { scale, max_bias, .. }), 0) => {
            Plus(context.soft_max_back(packed(context, gradient), node, scale, max_bias, New))
        }
        (Op::CrossEntropyLoss(loss), 0) => Plus(context.cross_entropy_loss_back(gradient, a, loss.labels)),

        (Op::MulMat(op), 0) => Plus(sum_over_shared(context, context.out_prod(op.activations, gradient), a)),
        (Op::MulMat(op), 1) => Plus(context.out_prod(op.weights, context.transpose(gradient))),
        (Op::GetRows(op), 0) => Plus(context.get_rows_back(gradient, op.ids, a)),
        (Op::Tri(Tri { kept, .. }), 0) => Plus(context.tri(packed(context, gradient), kept)),
        (Op::Rope(rope), 0) => Plus(context.node(Op::RopeBack(Rope { a: rows_packed(context, gradient), ..rope }))),
        (Op::Im2col(Im2col { conv, is_2d, .. }), 1) => Plus(context.im2col_back(gradient, a, this.ne(), conv, is_2d)),
        (Op::Pool2d(Pool2d { pool, .. }), 0) => Plus(context.pool_2d_back(gradient, a, pool)),

        (Op::Acc(Acc { region, .. }) | Op::Set(Set { region, .. }), 1) => {
            Plus(context.cont(in_region(region), this.ne()))
        }
        (Op::Set(Set { region, .. }), 0) => {
            let cancelled = context.unary(Unary::NEG, in_region(region), New);
            Plus(context.acc(packed(context, gradient), cancelled, region, New))
        }
        (Op::Cpy(_) | Op::Cont(_) | Op::Reshape(_), 0) => Plus(match packed(context, gradient) {
            gradient if gradient.same_shape(a) => gradient,
            gradient => context.reshape(gradient, a.ne()),
        }),
        (Op::View(_), 0) => within_viewed(node, a, rows_packed(context, gradient)),
        (Op::Permute(Permute { axes, .. }), 0) => {
            let origin = |axis| axes.iter().position(|&moved| moved == axis).unwrap_or(axis);
            Plus(context.permute(gradient, std::array::from_fn(origin)))
        }
        (Op::Transpose(_), 0) => Plus(context.transpose(gradient)),
        _ => unsupported(node, index),
    }
}

fn activation(context: Context, node: Tensor, input: Tensor, gradient: Tensor) -> Term {
    let times = |slope| Plus(context.binary(MUL, slope, gradient, New));
    let of_input = |function| context.unary(function, input, New);
    match node.unary_op() {
        Some(Unary::NEG) => Minus(rows_packed(context, gradient)),
        Some(Unary::ABS) => times(of_input(Unary::SGN)),
        Some(Unary::RELU) => times(of_input(Unary::STEP)),
        Some(Unary::EXP) => times(node),
        Some(Unary::EXPM1) => times(of_input(Unary::EXP)),
        Some(Unary::SOFTPLUS) => times(of_input(Unary::SIGMOID)),
        Some(Unary::TANH) => times(context.scale(context.map(SQR, node, New), -1.0, 1.0, New)),
        Some(Unary::SILU) => Plus(context.silu_back(packed(context, gradient), input)),
        Some(Unary::SIGMOID) => Plus(context.sigmoid_back(packed(context, gradient), input)),
        _ => unsupported(node, 0),
    }
}

fn unsupported(node: Tensor, source: usize) -> ! {
    abort!("{} has no gradient for source {source}, which {node:?} needs", node.op_name().to_string_lossy())
}

fn packed(context: Context, tensor: Tensor) -> Tensor {
    if tensor.is_contiguous() { tensor } else { context.cont(tensor, tensor.ne()) }
}

fn rows_packed(context: Context, tensor: Tensor) -> Tensor {
    if tensor.is_contiguous_rows() { tensor } else { context.cont(tensor, tensor.ne()) }
}

/// Adds up the gradients of a `mul_mat`'s matrices, each of which served a run of neighbours in dimensions 2 and 3.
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
