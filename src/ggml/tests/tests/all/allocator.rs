use ggml_abi::{Graph, ggml_op};
use ggml_backend::{Status, host};
use ggml_core::alloc::{self, Fit, GraphAllocator, Lifetimes};
use ggml_core::build::Target::New;
use ggml_tests::*;

fn lifetimes(graph: Graph) -> Lifetimes {
    let mut lifetimes = Lifetimes::default();
    lifetimes.record_graph(graph, |_| 0, |_| 0);
    lifetimes
}

fn allocate_graph(allocator: &mut GraphAllocator, graph: Graph) -> Status {
    allocator.allocate(&lifetimes(graph))
}

#[test]
fn sharing_memory_never_changes_a_result() {
    for max_buffer_size in [usize::MAX, 1024] {
        let (device, record) = mock::device(mock::Options { max_buffer_size, ..Default::default() });
        let backend = start(device);
        let mut allocator = graph_allocator(device.buffer_type());
        for seed in 0..60 {
            let form = seed / 2;
            let side = 8 - seed as usize % 2 * 3;
            let random_graph = RandomGraph::new(form, side);
            allocate_graph(&mut allocator, random_graph.graph).unwrap();
            random_graph.set_inputs(seed);
            backend.compute(random_graph.graph).unwrap();
            assert_close(&random_graph.results(), &RandomGraph::expected(form, side, seed), 1e-5);
        }
        assert!(record.allocations.lock().unwrap().iter().all(|&size| size <= max_buffer_size));
    }
}

#[test]
fn a_smaller_graph_fits_the_reservation_and_a_larger_does_not() {
    let mut allocator = graph_allocator(host::buffer_type());
    allocator.reserve(&lifetimes(RandomGraph::new(1, 8).graph)).unwrap();
    let fits = [3, 8, 9].map(|side| allocator.fit(&lifetimes(RandomGraph::new(1, side).graph)));
    assert_eq!(fits, [Fit::Fits, Fit::Fits, Fit::TooSmall]);
}

#[test]
fn a_graph_of_the_same_sizes_but_longer_lives_gets_a_new_layout() {
    let cpu = cpu();
    let mut allocator = graph_allocator(host::buffer_type());
    for (reads_first_again, expected) in [(false, 12.0), (true, 8.0)] {
        let context = context();
        let x = input(*context, &[1]);
        let first = context.scale(x, 2.0, 0.0, New);
        let second = context.scale(first, 3.0, 0.0, New);
        let sum = context.binary(ggml_op::ADD, second, if reads_first_again { first } else { second }, New);
        let graph = graph_of(*context, &[sum]);
        allocate_graph(&mut allocator, graph).unwrap();
        set(x, &[1f32]);
        cpu.compute(graph).unwrap();
        assert_eq!(get(sum), [expected]);
    }
}

#[test]
fn a_chain_takes_the_memory_of_two_tensors() {
    let context = context();
    let step = |x, _| context.scale(context.cont(context.transpose(x), [16, 16, 1, 1]), 2.0, 0.0, New);
    let graph = graph_of(*context, &[(0..50).fold(input(*context, &[16, 16]), step)]);
    let mut allocator = graph_allocator(host::buffer_type());
    allocator.plan(&lifetimes(graph));
    assert_eq!((allocator.planned_size(0), allocator.allocated_size(0)), (2 * 16 * 16 * 4, 0));
}

#[test]
fn weights_spread_over_buffers_or_stay_as_they_were() {
    for (n_allocations, succeeds) in [(3, true), (2, false)] {
        let (device, record) =
            mock::device(mock::Options { max_buffer_size: 256, n_allocations, ..Default::default() });
        let context = context();
        let tensors = [30, 30, 60, 10].map(|len| floats(*context, &[len]));
        context.view_1d(tensors[2], 4, 8);
        assert_eq!(alloc::context_size(*context, device.buffer_type()), 256 + 256 + 64);
        let buffer = allocate(*context, device.buffer_type());
        assert_eq!((buffer.is_some(), &record.allocations.lock().unwrap()[..2]), (succeeds, &[256, 256][..]));
        assert!(context.tensors().all(|tensor| tensor.data().is_null() != succeeds));
    }
}

#[test]
fn clearing_a_large_host_buffer_reaches_every_byte() {
    let context = context();
    let tensor = floats(*context, &[(5 << 20) / 4 + 8]);
    let buffer = allocate(*context, host::buffer_type()).unwrap();
    for value in [0x3f, 0] {
        buffer.clear(value);
        assert!(get(tensor).iter().all(|element| element.to_ne_bytes() == [value; 4]));
    }
}
