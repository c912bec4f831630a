//! Graphs on a meta device against the same graphs on the CPU.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ggml_abi::ggml_op::{ADD, MUL};
use ggml_abi::{CEnum, Tensor, ggml_backend_meta_split_axis, ggml_backend_meta_split_state, ggml_glu_op, ggml_type};
use ggml_backend::Device;
use ggml_core::Context;
use ggml_core::build::Target::{InPlace, New};
use ggml_ops::{FlashAttnExt, RopeParams};
use ggml_tests::*;

const WIDTH: usize = 32;
const N_TOKENS: usize = 3;

/// A weight whose name says how to divide it: the axis, and the length of each segment.
fn weight(context: Context, shape: &[usize], axis: usize, segments: &[usize]) -> Tensor {
    let weight = floats(context, shape);
    weight.set_name([axis].iter().chain(segments).map(usize::to_string).collect::<Vec<_>>().join(" "));
    weight
}

/// A device whose members get these shares of each segment, and what each member has been asked.
fn meta_device(shares: &'static [usize]) -> (Device, Vec<Arc<mock::Record>>) {
    let divide = move |tensor: Tensor| {
        let numbers: Vec<usize> = tensor.name().to_string().split(' ').filter_map(|word| word.parse().ok()).collect();
        let axis = ggml_backend_meta_split_axis::MIRRORED.into();
        let mut state = ggml_backend_meta_split_state { axis, ne: [0; 256], nr: [1; 16], n_segments: 1 };
        if let [axis, segments @ ..] = &numbers[..] {
            (state.axis, state.n_segments) = (CEnum::from_raw(*axis as i32), segments.len() as u32);
            let lens = segments
                .iter()
                .flat_map(|len| shares.iter().map(move |share| len * share / shares.iter().sum::<usize>()));
            for (place, len) in state.ne.iter_mut().zip(lens) {
                *place = len as i64;
            }
        }
        state
    };
    let (members, records) = shares.iter().map(|_| mock::device(Default::default())).unzip();
    (ggml_meta::device(members, Arc::new(divide)), records)
}

/// Gets a context for weights, one for the graph, and its input. Returns the outputs.
type Model = fn(Context, Context, Tensor) -> Vec<Tensor>;

/// The outputs of two computations, the second with the first one's plan.
fn run(device: Device, model: Model, mut computed: impl FnMut()) -> Vec<f32> {
    let backend = start(device);
    let cpu = cpu();
    let stored = context();
    let context = context();
    let x = input(*context, &[WIDTH, N_TOKENS]);
    let outputs = model(*stored, *context, x);
    let _buffer = weights(*stored, device.buffer_type(), 1);
    for ids in stored.tensors().filter(|tensor| tensor.ty() == ggml_type::I32) {
        set(ids, &(0..ids.n_elements() as i32).map(|index| (3 * index + 1) % 4).collect::<Vec<_>>());
    }
    let graph = graph_of(*context, &outputs);
    let scheduler = scheduler(&[*backend, *cpu], false);
    for &node in graph.nodes().iter().filter(|node| !node.op().is_empty()) {
        scheduler.assign(node, *backend);
    }
    scheduler.allocate(graph).unwrap();
    let compute = |seed| {
        Random(seed).fill(x);
        scheduler.compute(graph).unwrap();
        computed();
        outputs.iter().copied().flat_map(get).collect::<Vec<_>>()
    };
    [1, 2].into_iter().flat_map(compute).collect()
}

/// Returns how many floats the first computation fetched from two equal members.
#[track_caller]
fn check(model: Model) -> usize {
    let expected = run(cpu_device(), model, || {});
    let mut fetched = None;
    for shares in [&[1, 1][..], &[1], &[1, 0, 3], &[0, 1], &[1, 2, 1]] {
        let (device, records) = meta_device(shares);
        let bytes = || records.iter().map(|record| record.bytes_read.load(Ordering::Relaxed)).sum::<usize>();
        assert_close(&run(device, model, || _ = fetched.get_or_insert_with(bytes)), &expected, 1e-3);
    }
    fetched.unwrap() / 4
}

fn normalized(context: Context, x: Tensor) -> Tensor {
    context.rms_norm(x, 1e-5, New)
}

#[test]
fn attention_with_a_fused_projection_and_a_cache_needs_one_sum() {
    let fetched = check(|stored, context, x| {
        // 8 heads of 8 share 4 keys and values.
        let fused = context.mul_mat(weight(stored, &[WIDTH, 128], 1, &[64, 32, 32]), context.scale(x, 0.2, 0.0, New));
        let heads =
            |count, start: usize| context.view(fused, [8, count, N_TOKENS, 1], [32, 512, 512 * N_TOKENS], 4 * start);
        let cells = stored.tensor(ggml_type::I32, [N_TOKENS, 1, 1, 1]);
        let rotated = |heads| context.rope(heads, cells, None, RopeParams::plain(8, 0), New);
        let cached = |rows: Tensor| {
            let cache =
                context.set_rows(weight(stored, &[32, 4], 0, &[32]), context.cont(rows, [32, N_TOKENS, 1, 1]), cells);
            context.permute(context.reshape(cache, [8, 4, 4, 1]), [0, 2, 1, 3])
        };
        let q = context.permute(rotated(heads(8, 0)), [0, 2, 1, 3]);
        let k = cached(rotated(heads(4, 64)));
        let v = cached(heads(4, 96));
        let attended = context.flash_attn_ext(FlashAttnExt { scale: 0.3, ..FlashAttnExt::new(q, k, v) });
        let projected =
            context.mul_mat(weight(stored, &[64, WIDTH], 0, &[64]), context.reshape(attended, [64, N_TOKENS, 1, 1]));
        vec![normalized(context, context.binary(ADD, projected, x, New))]
    });
    assert_eq!(fetched, 2 * WIDTH * N_TOKENS);
}

#[test]
fn experts_are_weighted_and_added_before_their_one_sum() {
    let fetched = check(|stored, context, x| {
        let chosen = stored.tensor(ggml_type::I32, [2, N_TOKENS, 1, 1]);
        let tokens = context.reshape(x, [WIDTH, 1, N_TOKENS, 1]);
        let both = context.mul_mat_id(weight(stored, &[WIDTH, 32, 4], 1, &[16, 16]), tokens, chosen);
        let hidden = context.glu_of_halves(ggml_glu_op::SWIGLU, both, false);
        let each = context.mul_mat_id(weight(stored, &[16, WIDTH, 4], 0, &[16]), hidden, chosen);
        let biased = context.add_id(each, floats(stored, &[WIDTH, 4]), chosen);
        let weighted = context.binary(MUL, biased, floats(stored, &[1, 2, N_TOKENS]), New);
        let [first, second] =
            [0, 1].map(|slot| context.view(weighted, [WIDTH, N_TOKENS, 1, 1], [8 * WIDTH; 3], 4 * WIDTH * slot));
        vec![normalized(context, context.binary(ADD, first, second, New))]
    });
    assert_eq!(fetched, 2 * WIDTH * N_TOKENS);
}

#[test]
fn results_can_be_read_as_slices_or_as_terms() {
    let fetched = check(|stored, context, x| {
        let sliced = context.mul_mat(weight(stored, &[WIDTH, 16], 1, &[16]), x);
        let biased = context.binary(ADD, sliced, floats(stored, &[16]), New);
        vec![biased, context.mul_mat(weight(stored, &[16, 5], 0, &[16]), sliced)]
    });
    assert_eq!(fetched, 0);
}

#[test]
fn the_delta_rule_keeps_each_heads_state_on_its_device() {
    let fetched = check(|stored, context, x| {
        let project = |len| {
            let rows =
                context.mul_mat(weight(stored, &[WIDTH, 4 * len], 1, &[4 * len]), context.scale(x, 0.05, 0.0, New));
            context.reshape(rows, [len, 4, N_TOKENS, 1])
        };
        let memory = weight(stored, &[8 * 8 * 4], 0, &[256]);
        let [q, k, v, gate, beta] = [8, 8, 8, 1, 1].map(project);
        let result = context.gated_delta_net([q, k, v, gate, beta, context.reshape(memory, [8, 8, 4, 1])], 1);
        let outputs = context.view(result, [32, N_TOKENS, 1, 1], [128; 3], 0);
        let kept = context.cpy(context.view(result, [8, 8, 4, 1], [32, 256, 1024], 128 * N_TOKENS), memory);
        vec![context.cont(outputs, outputs.ne()), kept]
    });
    assert_eq!(fetched, 0);
}

#[test]
fn operators_that_need_more_than_a_slice_still_give_the_right_result() {
    let fetched = check(|stored, context, x| {
        let sliced = context.mul_mat(weight(stored, &[WIDTH, 16], 1, &[16]), x);
        let across = context.view(sliced, [3, 5, N_TOKENS, 1], [12, 64, 64 * N_TOKENS], 0);
        let cache = weight(stored, &[16, N_TOKENS], 0, &[16]);
        let in_place = context.soft_max(cache, None, 1.0, 0.0, InPlace);
        vec![normalized(context, sliced), context.cont(across, across.ne()), context.sum(in_place), in_place]
    });
    assert!(fetched > 0);
}

#[test]
fn each_member_stores_only_its_share() {
    let ((device, records), stored) = (meta_device(&[1, 3]), context());
    let matrix = weight(*stored, &[64, 10], 0, &[32, 32]);
    let _buffer = weights(*stored, device.buffer_type(), 1);
    assert_eq!(records.iter().map(|record| record.allocations.lock().unwrap()[0]).collect::<Vec<_>>(), [640, 1920]);
    assert_eq!(get(stored.view_1d(matrix, 100, 4 * 21)), Random(1).values(640)[21..121]);
}
