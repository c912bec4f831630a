//! What is fused, and what must not be. `capi-tests/device` checks the values.

use ggml_abi::{Tensor, ggml_glu_op, ggml_op, ggml_tensor_flag, ggml_type};
use ggml_core::build::Target::New;
use ggml_core::{Context, graph};

use super::{Addresses, Target};
use crate::driver::Limits;

pub const LIMITS: Limits = Limits {
    subgroup: 32,
    threads: 1024,
    shared_bytes: 48 << 10,
    groups: 65535,
    cores: 64,
    matrix: Some([16; 3]),
    multiplies_bytes: false,
};
const TARGET: Target = Target { limits: LIMITS, is_invariant: false };

/// The kernels of each wave. Every tensor has memory of its own, unless `build` gives it another's.
fn kernels(build: impl FnOnce(Context) -> Tensor) -> Vec<Vec<&'static str>> {
    let context = Context::new(8 << 20, false).unwrap();
    let (result, graph) = (build(*context), context.graph(64, false));
    graph::expand(graph, result);
    let addresses = Addresses { of_tensor: &|tensor| Some(tensor.data().addr() as u64), grids: 256, scratch: 1 << 16 };
    let plan = TARGET.plan(graph, graph.nodes(), &addresses).unwrap();
    plan.waves.iter().map(|wave| wave.iter().map(|launch| launch.source.file).collect()).collect()
}

fn floats(context: Context, len: usize, rows: usize) -> Tensor {
    context.tensor(ggml_type::F32, [len, rows, 1, 1])
}

fn feed_forward(c: Context, tokens: usize) -> Tensor {
    let times = |x: Tensor, rows| c.mul_mat(c.tensor(ggml_type::Q4_0, [x.ne()[0], rows, 1, 1]), x);
    let residual = floats(c, 64, tokens);
    let x = c.binary(ggml_op::MUL, c.rms_norm(residual, 1e-5, New), floats(c, 64, 1), New);
    let hidden = c.glu(ggml_glu_op::SWIGLU, times(x, 96), Some(times(x, 96)));
    c.binary(ggml_op::ADD, times(hidden, 64), residual, New)
}

#[test]
fn a_feed_forward_block_is_four_launches_for_a_token() {
    assert_eq!(kernels(|c| feed_forward(c, 1)), [["norm.c"], ["vector_product.c"], ["tokens.c"], ["vector_product.c"]]);
}

#[test]
fn products_of_a_prompt_share_their_converted_tokens() {
    let expected = ["norm.c", "tokens.c", "tile_product.c", "tile_product.c", "tokens.c", "tile_product.c"];
    assert_eq!(kernels(|c| feed_forward(c, 40)).concat(), expected);
}

#[test]
fn routing_is_one_launch() {
    let routing = |c: Context| {
        let scores = c.unary(ggml_abi::ggml_unary_op::SIGMOID, floats(c, 16, 3), New);
        let chosen = c.get_rows(c.reshape(scores, [1, 16, 3, 1]), c.argsort_top_k(scores, 4));
        let weights = c.reshape(chosen, [4, 3, 1, 1]);
        c.binary(ggml_op::DIV, weights, c.sum_rows(weights), New)
    };
    assert_eq!(kernels(routing), [["route.c"]]);
}

#[test]
fn a_result_that_is_wanted_is_stored() {
    let chain = |is_wanted: bool| {
        kernels(|c| {
            let middle = c.map(ggml_op::SQR, floats(c, 8, 1), New);
            if is_wanted {
                middle.add_flag(ggml_tensor_flag::OUTPUT);
            }
            c.map(ggml_op::SIN, middle, New)
        })
    };
    assert_eq!([false, true].map(|is_wanted| chain(is_wanted).len()), [1, 2]);
}

#[test]
fn a_product_does_not_write_over_its_own_tokens() {
    let waves = kernels(|c| {
        let tokens = floats(c, 8, 1);
        let result = c.map(ggml_op::SQR, c.mul_mat(floats(c, 8, 8), tokens), New);
        // SAFETY: the tokens have as many bytes, and the context outlives both.
        unsafe { result.set_storage(std::ptr::null_mut(), tokens.data()) };
        result
    });
    assert_eq!(waves, [["vector_product.c"], ["rearrange.c"]]);
}

#[test]
fn a_grid_wider_than_the_device_allows_is_folded() {
    let call = crate::launch::Call::new("copy.c").groups(200_000, 128);
    assert_eq!(call.finish(&LIMITS, 256).grid, [50_000, 4]);
}
