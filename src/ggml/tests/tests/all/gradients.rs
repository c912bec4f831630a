//! Each rule of differentiation against finite differences.

use ggml_abi::ggml_op::*;
use ggml_abi::{Tensor, ggml_glu_op, ggml_op_pool, ggml_tri_type, ggml_type, ggml_unary_op as Unary};
use ggml_core::build::Target::New;
use ggml_core::build::{Pooling, amend};
use ggml_core::{Context, graph, tensor};
use ggml_ops::{ConvParams, Region, RopeParams};
use ggml_tests::*;

/// `function` gets parameters of these shapes, whose elements lie between 0.5 and 1.5.
#[track_caller]
fn check<const N: usize>(shapes: [&[usize]; N], function: impl Fn(Context, [Tensor; N]) -> Tensor) {
    const STEP: f32 = 1e-2;
    let context = context_of(1 << 20, false);
    let cpu = cpu();
    let mut random = Random(7);
    let parameters = shapes.map(|shape| floats(*context, shape));
    for parameter in parameters {
        tensor::mark_parameter(parameter);
        set(
            parameter,
            &random.values(parameter.n_elements()).iter().map(|value| 1.0 + value / 2.0).collect::<Vec<_>>(),
        );
    }
    // Each element of the result counts differently, so that a gradient in the wrong place shows.
    let result = function(*context, parameters);
    let weights = floats(*context, &result.ne());
    random.fill(weights);
    let loss = context.sum(context.binary(MUL, context.cont(result, result.ne()), weights, New));
    tensor::mark_loss(loss);
    let forward = graph_of(*context, &[loss]);
    let backward = context.duplicate_graph(forward, true);
    graph::add_gradients(*context, backward, |_| None);
    let gradients =
        parameters.map(|parameter| context.cont(graph::gradient(backward, parameter).unwrap(), parameter.ne()));
    for &gradient in gradients.iter() {
        graph::expand(backward, gradient);
    }
    graph::reset_gradients(backward);
    cpu.compute(backward).unwrap();

    for (parameter, gradient) in parameters.into_iter().zip(gradients.map(get)) {
        let values = get(parameter);
        let loss_at = |index: usize, shift: f32| {
            let mut shifted = values.clone();
            shifted[index] += shift;
            set(parameter, &shifted);
            cpu.compute(forward).unwrap();
            get(loss)[0]
        };
        let slopes: Vec<f32> =
            (0..values.len()).map(|index| (loss_at(index, STEP) - loss_at(index, -STEP)) / (2.0 * STEP)).collect();
        assert_close(&gradient, &slopes, 5e-3);
        set(parameter, &values);
    }
}

fn integers(context: Context, values: &[i32]) -> Tensor {
    let tensor = context.tensor(ggml_type::I32, [values.len(), 1, 1, 1]);
    set(tensor, values);
    tensor
}

#[test]
fn arithmetic_with_and_without_repetition() {
    for op in [ADD, SUB, MUL, DIV] {
        check([&[3, 4], &[3, 4]], |context, [a, b]| context.binary(op, a, b, New));
        check([&[3, 4, 2], &[3, 1, 2]], |context, [a, b]| context.binary(op, a, b, New));
        check([&[5]], |context, [a]| context.binary(op, context.map(SQR, a, New), a, New));
    }
}

#[test]
fn functions_of_one_element() {
    for op in [DUP, SQR, SQRT, LOG, SIN, COS] {
        check([&[3, 2]], |context, [a]| context.map(op, a, New));
    }
    use Unary::*;
    for function in [NEG, ABS, RELU, EXP, EXPM1, SOFTPLUS, TANH, SILU, SIGMOID] {
        for factor in [1.5, -1.5] {
            check([&[3, 2]], |context, [a]| context.unary(function, context.scale(a, factor, 0.0, New), New));
        }
    }
    check([&[4, 2], &[4, 2]], |context, [a, b]| context.glu(ggml_glu_op::SWIGLU, a, Some(b)));
}

#[test]
fn functions_of_rows() {
    check([&[5, 3]], |context, [a]| context.sum_rows(a));
    check([&[5, 3]], |context, [a]| context.mean(a));
    check([&[2, 3]], |context, [a]| context.repeat(a, [4, 3, 2, 1]));
    check([&[5, 3]], |context, [a]| context.rms_norm(a, 1e-5, New));
    check([&[5, 3]], |context, [a]| context.soft_max(a, None, 0.7, 0.0, New));
    check([&[4, 5]], |context, [a]| context.get_rows(a, integers(context, &[3, 0, 3])));
    check([&[2, 2]], |context, [a]| {
        let labels = floats(context, &[2, 2]);
        set(labels, &[0.25f32, 0.75, 1.0, 0.0]);
        context.cross_entropy_loss(a, labels)
    });
}

#[test]
fn rotation_keeps_all_its_options() {
    check([&[8, 2, 3]], |context, [a]| {
        let rotated = context.rope(a, integers(context, &[1, 5, 9]), None, RopeParams::plain(4, 2), New);
        amend::set_rope_offset(rotated, 2);
        rotated
    });
}

#[test]
fn products_with_shared_matrices() {
    check([&[4, 3], &[4, 5]], |context, [a, b]| context.mul_mat(a, b));
    check([&[4, 3, 2], &[4, 2, 6]], |context, [a, b]| context.mul_mat(a, b));
    check([&[3, 2, 1, 2], &[3, 2, 2, 4]], |context, [a, b]| context.mul_mat(a, b));
    check([&[3, 3]], |context, [a]| context.tri(a, ggml_tri_type::LOWER));
}

#[test]
fn views_and_regions() {
    check([&[2, 3, 4]], |context, [a]| context.permute(a, [2, 0, 1, 3]));
    check([&[2, 6]], |context, [a]| context.transpose(context.reshape(a, [3, 4, 1, 1])));
    let middle = |context: Context, a: Tensor, ne| context.view(a, ne, [24, 96, 96], 28);
    check([&[6, 4]], |context, [a]| middle(context, a, [4, 3, 1, 1]));
    check([&[6, 4]], |context, [a]| middle(context, middle(context, a, [4, 3, 1, 1]), [2, 2, 1, 1]));
    let region = Region { strides: [16, 48, 48], offset: 20 };
    check([&[4, 3], &[2, 2]], |context, [a, b]| context.acc(a, b, region, New));
    check([&[4, 3], &[2, 2]], |context, [a, b]| context.set(a, b, region, New));
}

#[test]
fn windows() {
    let window = ConvParams::new([2, 1], [1, 0], [1, 1]);
    check([&[5, 4, 2]], |context, [a]| context.im2col(floats(context, &[3, 2, 2]), a, window, true, ggml_type::F32));
    let pooling = Pooling { kind: ggml_op_pool::AVG, size: [2, 2], stride: [2, 1], padding: [0.0; 2] };
    check([&[4, 3, 2]], |context, [a]| context.pool_2d(a, pooling));
}
