use std::cell::RefCell;
use std::rc::Rc;

use ggml_abi::{Tensor, ggml_op, ggml_status, ggml_unary_op};
use ggml_backend::{host, transfer};
use ggml_core::build::Target::{InPlace, New};
use ggml_core::sched::EvalPhase;
use ggml_tests::*;

#[test]
fn any_assignment_gives_the_same_results() {
    let owned = [start(mock::device(Default::default()).0), start(mock::device(Default::default()).0), cpu()];
    let backends = owned.each_ref().map(|backend| **backend);
    for pipelined in [false, true] {
        let scheduler = scheduler(&backends, pipelined);
        for seed in 0..40 {
            let random_graph = RandomGraph::new(seed, 6);
            let mut random = Random(seed);
            scheduler.reset();
            for &node in random_graph.graph.nodes().iter().filter(|node| !node.op().is_view()) {
                backends.get(random.below(5)).inspect(|&&backend| scheduler.assign(node, backend));
            }
            scheduler.allocate(random_graph.graph).unwrap();
            // The second time, the graph is reused.
            for inputs in [1, 2] {
                random_graph.set_inputs(inputs);
                scheduler.compute(random_graph.graph).unwrap();
                assert_close(&random_graph.results(), &RandomGraph::expected(seed, 6, inputs), 1e-5);
            }
        }
    }
}

#[test]
fn nodes_go_to_their_weights_unless_the_device_lacks_the_operator() {
    let (device, record) = mock::device(mock::Options { unsupported: &[ggml_op::UNARY], ..Default::default() });
    let gpu = start(device);
    let cpu = cpu();
    let stored = context();
    let context = context();
    let matrix = floats(*stored, &[4, 4]);
    let _buffer = weights(*stored, device.buffer_type(), 1);
    let first = context.mul_mat(matrix, input(*context, &[4, 2]));
    let scaled = context.scale(first, 2.0, 0.0, New);
    let activated = context.unary(ggml_unary_op::TANH, scaled, New);
    let second = context.mul_mat(matrix, activated);
    let graph = graph_of(*context, &[second]);
    let scheduler = scheduler(&[*gpu, *cpu], false);

    scheduler.reserve(graph).unwrap();
    assert_eq!(second.src(1), Some(activated), "reserving leaves the graph as it was");
    scheduler.allocate(graph).unwrap();
    assert!(
        [first, scaled, activated, second].map(|node| scheduler.backend_of(node)) == [*gpu, *gpu, *cpu, *gpu].map(Some)
    );
    assert_eq!(scheduler.n_splits(), 3);

    for _ in 0..2 {
        scheduler.compute(graph).unwrap();
    }
    let uids = record.queued.lock().unwrap().clone();
    assert!(uids[..2] == uids[2..] && uids[0] != uids[1] && !uids.contains(&0), "each split keeps a uid of its own");
    assert_eq!(record.allocations.lock().unwrap().len(), 2, "the weights and the reservation");
}

#[test]
fn large_products_borrow_host_weights_through_the_callback() {
    let gpu = start(mock::device(mock::Options { offload_rows: 4, ..Default::default() }).0);
    let cpu = cpu();
    let stored = context();
    let matrix = floats(*stored, &[2, 2]);
    let _buffer = weights(*stored, host::buffer_type(), 1);
    set(matrix, &[1f32, 0.0, 0.0, 1.0]);
    let scheduler = scheduler(&[*gpu, *cpu], false);
    scheduler.callbacks.borrow_mut().copy = Some(Box::new(|_, _, copy, _| {
        transfer::write(copy, 0, bytemuck::cast_slice(&[3f32, 0.0, 0.0, 3.0]));
        true
    }));
    for (n_rows, factor) in [(3, 1.0), (4, 3.0)] {
        let context = context();
        let x = input(*context, &[2, n_rows]);
        let product = context.mul_mat(matrix, x);
        let graph = graph_of(*context, &[product]);
        scheduler.reset();
        scheduler.allocate(graph).unwrap();
        set(x, &vec![1f32; 2 * n_rows]);
        scheduler.compute(graph).unwrap();
        assert_eq!(get(product), vec![factor; 2 * n_rows]);
    }
}

#[test]
fn an_earlier_result_is_read_before_the_devices_next_split() {
    let (device, record) = mock::device(Default::default());
    let gpu = start(device);
    let cpu = cpu();
    let context = context();
    let x = input(*context, &[4]);
    let scheduler = scheduler(&[*gpu, *cpu], false);
    let on = |backend, source: Tensor, factor| {
        let node = context.scale(source, factor, 0.0, New);
        scheduler.assign(node, backend);
        node
    };
    let [early, other] = [2.0, 3.0].map(|factor| on(*gpu, x, factor));
    let slow = on(*gpu, on(*cpu, other, 5.0), 7.0);
    let meanwhile = on(*cpu, early, 11.0);
    let graph = graph_of(*context, &[early, slow, meanwhile]);
    scheduler.allocate(graph).unwrap();
    set(x, &[1f32; 4]);
    scheduler.compute_async(graph).unwrap();
    assert_eq!(record.queued.lock().unwrap().iter().map(|&uid| uid == 0).collect::<Vec<_>>(), [false, true, false]);
    assert!(get(meanwhile) == [22.0; 4] && get(slow) != [105.0; 4], "the CPU has not waited for the device");
    scheduler.synchronize();
    assert_eq!(get(slow), [105.0; 4]);
}

#[test]
fn the_eval_callback_sees_results_and_can_stop() {
    let cpu = cpu();
    let context = context();
    let seen = Rc::new(RefCell::new(Vec::new()));
    let x = input(*context, &[1]);
    let nodes: Vec<Tensor> =
        std::iter::successors(Some(x), |&last| Some(context.scale(last, 2.0, 0.0, New))).skip(1).take(5).collect();
    let graph = graph_of(*context, &nodes[4..]);
    let scheduler = scheduler(&[*cpu], false);
    let wanted = [nodes[0], nodes[2], nodes[3]];
    let log = seen.clone();
    scheduler.callbacks.borrow_mut().eval = Some(Box::new(move |node, phase| match phase {
        EvalPhase::Before => wanted.contains(&node),
        EvalPhase::After => {
            log.borrow_mut().extend(get(node));
            node != wanted[1]
        }
    }));
    scheduler.allocate(graph).unwrap();
    set(x, &[1f32]);
    scheduler.compute(graph).unwrap();
    assert_eq!(*seen.borrow(), [2.0, 8.0]);
}

#[test]
fn only_a_graph_beyond_the_reservation_is_reported() {
    let cpu = cpu();
    let reports = Rc::new(RefCell::new(Vec::new()));
    let scheduler = scheduler(&[*cpu], false);
    let log = reports.clone();
    let measured = scheduler.measure(RandomGraph::new(1, 8).graph).unwrap();
    scheduler.reserve(RandomGraph::new(1, 8).graph).unwrap();
    assert_eq!(measured, [scheduler.buffer_size(*cpu)]);
    scheduler.callbacks.borrow_mut().realloc =
        Some(Box::new(move |_, graph, _| log.borrow_mut().push(graph.leafs()[0].ne()[0])));
    for side in [2, 8, 12, 10] {
        scheduler.reset();
        scheduler.allocate(RandomGraph::new(1, side).graph).unwrap();
    }
    assert_eq!(*reports.borrow(), [12]);
}

#[test]
fn what_cannot_be_computed_or_allocated_is_an_error() {
    let (device, _) =
        mock::device(mock::Options { unsupported: &[ggml_op::SQR], n_allocations: 1, ..Default::default() });
    let gpu = start(device);
    let cpu = cpu();
    let stored = context();
    let matrix = floats(*stored, &[4, 4]);
    let _buffer = weights(*stored, device.buffer_type(), 1);
    let scheduler = scheduler(&[*gpu, *cpu], false);
    let context = context();
    assert_eq!(
        scheduler.allocate(graph_of(*context, &[context.map(ggml_op::SQR, matrix, InPlace)])),
        Err(ggml_status::FAILED)
    );
    assert_eq!(
        scheduler.compute(graph_of(*context, &[context.mul_mat(matrix, matrix)])),
        Err(ggml_status::ALLOC_FAILED)
    );
}
