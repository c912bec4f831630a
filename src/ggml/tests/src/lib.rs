//! What the tests share: seeded numbers, small conveniences, and a [`mock`] device.
//!
//! The conveniences make owners without `unsafe`, on one rule: a test keeps each owner in a variable for as long as it
//! uses the handle or the tensors in it.

pub mod mock;

use ggml_abi::{Graph, Tensor, ggml_backend_buffer_usage, ggml_op, ggml_type, ggml_unary_op};
use ggml_backend::{Aliased, Backend, Buffer, BufferType, Device};
use ggml_core::alloc::GraphAllocator;
use ggml_core::build::Target::New;
use ggml_core::{Context, Scheduler, alloc, graph, tensor};

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    /// Between -1 and 1.
    pub fn values(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.below(2001) as f32 / 1000.0 - 1.0).collect()
    }

    pub fn fill(&mut self, tensor: Tensor) {
        set(tensor, &self.values(tensor.n_elements()));
    }
}

pub fn cpu_device() -> Device {
    ggml_cpu::registration().device(0).expect("there is a CPU")
}

pub fn cpu() -> Aliased<Backend> {
    start(cpu_device())
}

pub fn start(device: Device) -> Aliased<Backend> {
    // SAFETY: see the crate's description.
    unsafe { device.init(None).expect("the device starts").aliased() }
}

/// A context whose tensors have no data.
pub fn context() -> Aliased<Context> {
    context_of(8 << 20, true)
}

pub fn context_of(size: usize, no_alloc: bool) -> Aliased<Context> {
    // SAFETY: see the crate's description.
    unsafe { Context::new(size, no_alloc).expect("there is memory").aliased() }
}

pub fn allocate(context: Context, buft: BufferType) -> Option<Aliased<Buffer>> {
    // SAFETY: see the crate's description.
    unsafe { alloc::allocate_context(context, buft) }
}

pub fn graph_allocator(buft: BufferType) -> GraphAllocator {
    // SAFETY: see the crate's description.
    unsafe { GraphAllocator::new(&[buft], false) }
}

pub fn floats(context: Context, lengths: &[usize]) -> Tensor {
    context.tensor(ggml_type::F32, std::array::from_fn(|dim| lengths.get(dim).copied().unwrap_or(1)))
}

pub fn input(context: Context, lengths: &[usize]) -> Tensor {
    let input = floats(context, lengths);
    tensor::mark_input(input);
    input
}

pub fn set<T: bytemuck::Pod>(tensor: Tensor, values: &[T]) {
    tensor::write(tensor, bytemuck::cast_slice(values));
}

pub fn get(tensor: Tensor) -> Vec<f32> {
    let mut values = vec![0.0; tensor.n_elements()];
    tensor::read(tensor, bytemuck::cast_slice_mut(&mut values));
    values
}

/// The graph of these outputs.
pub fn graph_of(context: Context, outputs: &[Tensor]) -> Graph {
    let graph = context.graph(1024, true);
    for &output in outputs {
        tensor::mark_output(output);
        graph::expand(graph, output);
    }
    graph
}

/// Gives a context's tensors memory as weights, with values from the seed in those that are `F32`.
pub fn weights(context: Context, memory: BufferType, seed: u64) -> Aliased<Buffer> {
    let buffer = allocate(context, memory).expect("there is memory");
    buffer.set_usage(ggml_backend_buffer_usage::WEIGHTS.into());
    buffer.clear(0);
    let mut random = Random(seed);
    let filled = context.tensors().filter(|tensor| tensor.ty() == ggml_type::F32 && tensor.view_src().is_none());
    for tensor in filled {
        random.fill(tensor);
    }
    buffer
}

pub fn scheduler(backends: &[Backend], pipelined: bool) -> Scheduler {
    let backends: Vec<_> = backends.iter().map(|&backend| (backend, backend.device().buffer_type())).collect();
    // SAFETY: see the crate's description.
    unsafe { Scheduler::new(&backends, pipelined, true) }
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() <= tolerance * (1.0 + expected.abs()),
            "element {index} is {actual}, not {expected}"
        );
    }
}

/// A graph of square matrices whose form depends on a seed: with shared sources, views, and several outputs.
pub struct RandomGraph {
    pub graph: Graph,
    inputs: [Tensor; 3],
    outputs: Vec<Tensor>,
    pub context: Aliased<Context>,
}

impl RandomGraph {
    pub fn new(seed: u64, side: usize) -> Self {
        let context = context();
        let mut random = Random(seed);
        let inputs = [(); 3].map(|()| input(*context, &[side, side]));
        let mut all = inputs.to_vec();
        for _ in 0..40 {
            // Mostly recent tensors, so that lives end.
            let [a, b] = [4, all.len()].map(|reach| all[all.len() - 1 - random.below(reach.min(all.len()))]);
            all.push(match random.below(6) {
                0 => context.binary(ggml_op::ADD, a, b, New),
                1 => context.binary(ggml_op::SUB, a, context.reshape(b, b.ne()), New),
                2 => context.scale(a, 0.5, 0.25, New),
                3 => context.rms_norm(context.mul_mat(a, b), 1e-3, New),
                4 => context.cont(context.transpose(a), a.ne()),
                _ => context.unary(ggml_unary_op::TANH, a, New),
            });
        }
        let outputs: Vec<Tensor> = all.iter().rev().step_by(7).take(5).copied().collect();
        Self { graph: graph_of(*context, &outputs), inputs, outputs, context }
    }

    pub fn set_inputs(&self, seed: u64) {
        let used = self.inputs.iter().zip(seed..).filter(|(input, _)| self.graph.leafs().contains(input));
        for (&input, seed) in used {
            Random(seed).fill(input);
        }
    }

    pub fn results(&self) -> Vec<f32> {
        self.outputs.iter().copied().flat_map(get).collect()
    }

    /// The results when no tensor shares memory with another.
    pub fn expected(seed: u64, side: usize, input_seed: u64) -> Vec<f32> {
        let random_graph = Self::new(seed, side);
        let cpu = cpu();
        let _buffer = allocate(*random_graph.context, cpu.device().buffer_type());
        random_graph.set_inputs(input_seed);
        cpu.compute(random_graph.graph).expect("the CPU computes it");
        random_graph.results()
    }
}
