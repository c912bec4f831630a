//! What is fused, and what must not be. `capi-tests/device` checks the values.

use ggml_abi::{Tensor, ggml_glu_op, ggml_op, ggml_tensor_flag, ggml_type};
use ggml_core::build::Target::New;
use ggml_core::{Context, graph};

use ggml_ops::Op;

use super::{Addresses, Lowering, Output, Target};
use crate::driver::{DriverKernels, Limits};
use crate::{Call, KernelFile, LaunchAttributes};

pub const LIMITS: Limits = Limits {
    subgroup: 32,
    threads: 1024,
    shared_bytes: 48 << 10,
    dynamic_shared_bytes: 64 << 10,
    groups: 65535,
    cores: 64,
    tensor_cores: Some([16; 3]),
    has_int8_tensor_cores: false,
};
const TARGET: Target = Target { limits: LIMITS, is_invariant: false, driver_kernels: None };

/// The kernels of each concurrent set. Every tensor has memory of its own, unless `build` gives it another's.
fn kernels_for(target: Target, build: impl FnOnce(Context) -> Tensor) -> Vec<Vec<&'static str>> {
    // SAFETY: only the names of kernels leave this function.
    let context = unsafe { Context::new(8 << 20, false).unwrap().aliased() };
    let result = build(*context);
    let graph = context.graph(64, false);
    graph::expand(graph, result);
    let addresses = Addresses { of_tensor: &|tensor| Some(tensor.data().addr() as u64), grids: 256, scratch: 1 << 16 };
    let plan = target.plan(graph, graph.nodes(), &addresses).unwrap();
    plan.sets.iter().map(|set| set.iter().map(|launch| launch.source.file).collect()).collect()
}

fn kernels(build: impl FnOnce(Context) -> Tensor) -> Vec<Vec<&'static str>> {
    kernels_for(TARGET, build)
}

fn floats(context: Context, len: usize, rows: usize) -> Tensor {
    context.tensor(ggml_type::F32, [len, rows, 1, 1])
}

fn feed_forward(c: Context, n_tokens: usize) -> Tensor {
    let mul_mat = |x: Tensor, rows| c.mul_mat(c.tensor(ggml_type::Q4_0, [x.ne()[0], rows, 1, 1]), x);
    let residual = floats(c, 64, n_tokens);
    let x = c.binary(ggml_op::MUL, c.rms_norm(residual, 1e-5, New), floats(c, 64, 1), New);
    let hidden = c.glu(ggml_glu_op::SWIGLU, mul_mat(x, 96), Some(mul_mat(x, 96)));
    c.binary(ggml_op::ADD, mul_mat(hidden, 64), residual, New)
}

#[test]
fn a_feed_forward_block_is_four_launches_for_a_token() {
    assert_eq!(
        kernels(|c| feed_forward(c, 1)),
        [["norm.c"], ["mul_mat_vec.c"], ["convert_activations.c"], ["mul_mat_vec.c"]]
    );
}

#[test]
fn mul_mats_in_prefill_share_their_converted_activations() {
    let expected = ["norm.c", "convert_activations.c", "mul_mm.c", "mul_mm.c", "convert_activations.c", "mul_mm.c"];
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
    assert_eq!(kernels(routing), [["topk_moe.c"]]);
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
fn a_mul_mat_does_not_write_over_its_own_activations() {
    let sets = kernels(|c| {
        let activations = floats(c, 8, 1);
        let result = c.map(ggml_op::SQR, c.mul_mat(floats(c, 8, 8), activations), New);
        // SAFETY: the activations have as many bytes, and the context outlives both.
        unsafe { result.set_storage(std::ptr::null_mut(), activations.data()) };
        result
    });
    assert_eq!(sets, [["mul_mat_vec.c"], ["rearrange.c"]]);
}

#[test]
fn a_grid_wider_than_the_device_allows_is_folded() {
    let call = Call::new("cpy.c").groups(200_000, 128);
    assert_eq!(call.finish(&LIMITS, 256).grid, [50_000, 4]);
}

/// An RMS norm in two launches, the second with a row in dynamic shared memory.
struct TwoPassNorm {
    takes_epilogue: bool,
}

impl DriverKernels for TwoPassNorm {
    fn files(&self) -> &'static [KernelFile] {
        &[KernelFile { name: "first.cu", text: "" }, KernelFile { name: "second.cu", text: "" }]
    }

    fn lower(&self, lowering: &mut Lowering, op: Op<Tensor>, output: &Output) -> Option<()> {
        let Op::RmsNorm(op) = op else { return None };
        let rows = lowering.view(op.a)?;
        let sums = lowering.scratch(ggml_type::F32, [rows.n_rows(), 1, 1, 1]);
        lowering.push(Call::of_driver(self.files(), "first.cu").reads("ROWS", rows).writes("SUMS", sums).items(1))?;
        let call = output
            .attach(Call::of_driver(self.files(), "second.cu"))
            .reads("SUMS", sums)
            .attributes(LaunchAttributes { dynamic_shared_bytes: rows.row_bytes(), ..Default::default() })
            .only_if(self.takes_epilogue || !output.has_epilogue());
        lowering.push(call.items(1))
    }
}

#[test]
fn a_driver_lowers_what_it_can_and_the_shared_kernels_the_rest() {
    let norm = |driver: &'static TwoPassNorm, n_embd| {
        let build =
            |c: Context| c.binary(ggml_op::MUL, c.rms_norm(floats(c, n_embd, 1), 1e-5, New), floats(c, n_embd, 1), New);
        kernels_for(Target { driver_kernels: Some(driver), ..TARGET }, build).concat()
    };
    let longest = LIMITS.dynamic_shared_bytes / 4;
    assert_eq!(norm(&TwoPassNorm { takes_epilogue: true }, longest), ["first.cu", "second.cu"]);
    assert_eq!(norm(&TwoPassNorm { takes_epilogue: false }, longest), ["first.cu", "second.cu", "rearrange.c"]);
    assert_eq!(norm(&TwoPassNorm { takes_epilogue: true }, longest + 1), ["norm.c"]);
}

#[test]
fn a_driver_that_declines_changes_nothing() {
    let target = Target { driver_kernels: Some(&TwoPassNorm { takes_epilogue: true }), ..TARGET };
    let shared = kernels(|c| feed_forward(c, 40)).concat();
    assert_eq!(kernels_for(target, |c| feed_forward(c, 40)).concat()[2..], shared[1..]);
}
