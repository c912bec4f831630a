//! What is fused, and what must not be. `capi-tests/device` checks the values.

use std::sync::Arc;

use ggml_abi::{Tensor, ggml_glu_op, ggml_op, ggml_tensor_flag, ggml_type};
use ggml_core::build::Target::New;
use ggml_core::{Context, graph};

use super::{Addresses, Lowering, Plan, Target, Verdicts};
use crate::driver::{DriverKernels, Limits};
use crate::problem::Problem;
use crate::tuning::{Outcome, SHARED, Trial, Verdict};
use crate::{Call, KernelFile};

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

/// Every tensor has memory of its own, unless `build` gives it another's.
fn plan_for(target: Target, verdicts: Verdicts, build: impl FnOnce(Context) -> Tensor) -> Plan {
    // SAFETY: the plan holds no tensor, and is never run.
    let context = unsafe { Context::new(8 << 20, false).unwrap().aliased() };
    let result = build(*context);
    let graph = context.graph(64, false);
    graph::expand(graph, result);
    let addresses = Addresses { of_tensor: &|tensor| Some(tensor.data().addr() as u64), grids: 256, scratch: 1 << 16 };
    target.plan(graph, graph.nodes(), &addresses, verdicts).unwrap()
}

/// The kernels of each concurrent set.
fn kernels_for(target: Target, verdicts: Verdicts, build: impl FnOnce(Context) -> Tensor) -> Vec<Vec<&'static str>> {
    let plan = plan_for(target, verdicts, build);
    plan.sets.iter().map(|set| set.iter().map(|launch| launch.source.file).collect()).collect()
}

fn kernels(build: impl FnOnce(Context) -> Tensor) -> Vec<Vec<&'static str>> {
    kernels_for(TARGET, &|_| None, build)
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

#[test]
fn no_group_has_more_threads_than_the_device_allows() {
    let limits = Limits { threads: 128, cores: 1, ..LIMITS };
    let large_tiles: fn(Context) -> Tensor = |c| feed_forward(c, 130);
    let experts: fn(Context) -> Tensor = |c| {
        let ids = c.tensor(ggml_type::I32, [2, 40, 1, 1]);
        c.mul_mat_id(c.tensor(ggml_type::Q4_0, [64, 64, 4, 1]), c.tensor(ggml_type::F32, [64, 1, 40, 1]), ids)
    };
    for build in [large_tiles, experts] {
        let plan = plan_for(Target { limits, ..TARGET }, &|_| None, build);
        assert_eq!(plan.sets.iter().flatten().map(|launch| launch.source.threads).max(), Some(128));
    }
    assert!(!Call::new("cpy.c").groups(1, 256).is_possible(&limits));
}

#[test]
fn a_mul_mat_counts_its_work() {
    let plan = plan_for(TARGET, &|_| None, |c| c.mul_mat(floats(c, 512, 100), floats(c, 512, 70)));
    assert_eq!(plan.sets[0][0].flops, 2 * 512 * 100 * 70);
}

/// A driver whose one variant is a launch for any problem.
struct OneLaunch;

impl DriverKernels for OneLaunch {
    fn files(&self) -> &'static [KernelFile] {
        &[KernelFile { name: "own.cu", text: "" }]
    }

    fn cache_bytes(&self) -> usize {
        0
    }

    fn variants(&self, _: &Problem, _: &Limits, _: bool) -> Vec<String> {
        vec!["own".into()]
    }

    fn lower(&self, lowering: &mut Lowering, _: &Problem, _: &str) -> Option<()> {
        lowering.push(Call::of_driver(self.files(), "own.cu").items(1))
    }
}

/// The kernels of a feed-forward block, sorted. The shared ones take 10 microseconds for every problem.
fn tuned_feed_forward(n_tokens: usize, outcome: impl Fn(&Problem) -> Outcome) -> Vec<&'static str> {
    let verdicts = |problem: &Problem| {
        let trials = [(SHARED, Outcome::Agreed(10.0)), ("own", outcome(problem))];
        let trials = trials.map(|(variant, outcome)| Trial { variant: variant.into(), outcome });
        Some(Arc::new(Verdict { trials: trials.into() }))
    };
    let target = Target { driver_kernels: Some(&OneLaunch), ..TARGET };
    let mut kernels = kernels_for(target, &verdicts, |c| feed_forward(c, n_tokens)).concat();
    kernels.sort_unstable();
    kernels
}

#[test]
fn a_driver_takes_a_feed_forward_block_as_two_problems() {
    for n_tokens in [1, 32, 40] {
        assert_eq!(tuned_feed_forward(n_tokens, |_| Outcome::Agreed(5.0)), ["own.cu"; 2]);
    }
}

#[test]
fn in_decode_the_verdict_for_one_token_decides_for_every_batch() {
    let is_for_one = |problem: &Problem| problem.n_tokens() == 1;
    let slow_for_one = |problem: &Problem| Outcome::Agreed(if is_for_one(problem) { 20.0 } else { 1.0 });
    let fast_for_one = |problem: &Problem| Outcome::Agreed(if is_for_one(problem) { 1.0 } else { 20.0 });
    let shared = tuned_feed_forward(32, slow_for_one);
    assert!(shared.contains(&"mul_mat_vec.c") && !shared.contains(&"own.cu") && !shared.contains(&"mul_mm.c"));
    assert_eq!(tuned_feed_forward(32, fast_for_one), ["own.cu"; 2]);
    assert!(!tuned_feed_forward(33, fast_for_one).contains(&"own.cu"));
}

#[test]
fn in_decode_a_wrong_variant_falls_back_to_the_one_for_a_token() {
    let only_alone = |problem: &Problem| match problem {
        Problem::MulMat(mul_mats) if mul_mats.is_plain() && mul_mats.n_tokens() == 1 => Outcome::Agreed(1.0),
        _ => Outcome::Failed("wrong".into()),
    };
    let expected = [&["norm.c"][..], &["own.cu"; 6], &["rearrange.c"; 2]].concat();
    assert_eq!(tuned_feed_forward(2, only_alone), expected);
}
