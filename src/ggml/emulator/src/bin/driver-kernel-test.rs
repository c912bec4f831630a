//! Gives the CUDA driver a kernel of its own, and runs it on the mock of `kernels/emulator`. The mock ends the process
//! if a launch has more dynamic shared memory than its function has opted in to.

#[path = "../../../cuda/src/adapter.rs"]
mod adapter;
#[path = "../../../cuda/src/context.rs"]
mod context;
#[path = "../../../cuda/src/device.rs"]
mod device;
#[path = "../../../cuda/src/memory.rs"]
mod memory;
#[path = "../../../cuda/src/nvrtc.rs"]
mod nvrtc;
#[path = "../../../cuda/src/queue.rs"]
mod queue;
#[path = "../../../cuda/src/recording.rs"]
mod recording;

use ggml_abi::{Tensor, ggml_op, ggml_type};
use ggml_backend::{Device, transfer};
use ggml_core::build::Target::New;
use ggml_core::{Context, alloc, graph};
use ggml_gpu::driver::{Adapter, DriverKernels, Properties, Result};
use ggml_gpu::lower::{Lowering, Output};
use ggml_gpu::{Call, KernelFile, LaunchAttributes};
use ggml_ops::Op;

const EPS: f32 = 1e-5;

struct WithOwnKernel(adapter::PhysicalDevice);

impl Adapter for WithOwnKernel {
    type Gpu = device::Device;

    fn properties(&self) -> &Properties {
        self.0.properties()
    }

    fn memory(&self) -> (usize, usize) {
        self.0.memory()
    }

    fn open(&self) -> Result<Self::Gpu> {
        self.0.open()
    }

    fn driver_kernels(&self) -> Option<&dyn DriverKernels> {
        Some(self)
    }
}

impl DriverKernels for WithOwnKernel {
    fn files(&self) -> &'static [KernelFile] {
        &[KernelFile { name: "rms_norm.cu", text: include_str!("../../../../../kernels/emulator/test_rms_norm.cu") }]
    }

    fn lower(&self, lowering: &mut Lowering, op: Op<Tensor>, output: &Output) -> Option<()> {
        let Op::RmsNorm(op) = op else { return None };
        let rows = lowering.view(op.a)?;
        let call = output
            .attach(Call::of_driver(self.files(), "rms_norm.cu"))
            .reads("ROWS", rows)
            .float("eps", op.eps)
            .attributes(LaunchAttributes { dynamic_shared_bytes: 4 * rows.ne[0], shared_carveout_percent: Some(100) })
            .groups(rows.n_rows(), 128);
        lowering.push(call)
    }
}

/// How many launches have had dynamic shared memory, which only the driver's own kernel has.
fn n_own_launches() -> i32 {
    // SAFETY: the library is the mock, whose variable is an int. No kernel runs meanwhile.
    unsafe {
        **libloading::Library::new("libcuda.so").unwrap().get::<*const i32>("mock_dynamic_shared_launches").unwrap()
    }
}

/// Checks `sum_rows(rms_norm(x) * x)`, and returns how many launches were of the driver's kernel. The graph is run
/// twice, since the second run is a CUDA graph.
fn check_norm(device: Device, n_embd: usize) -> i32 {
    // SAFETY: its tensors and graph stay in this function.
    let context = unsafe { Context::new(1 << 20, true).unwrap().aliased() };
    let x = context.tensor(ggml_type::F32, [n_embd, 1, 1, 1]);
    let result = context.sum_rows(context.binary(ggml_op::MUL, context.rms_norm(x, EPS, New), x, New));
    let graph = context.graph(8, false);
    graph::expand(graph, result);
    // SAFETY: the tensors are not used after the buffer is dropped, as this function returns.
    let _buffer = unsafe { alloc::allocate_context(*context, device.buffer_type()) }.unwrap();
    // SAFETY: the handle is not copied.
    let backend = unsafe { device.init(None).unwrap().aliased() };
    let before = n_own_launches();
    for period in [5, 9] {
        let values: Vec<f32> = (0..n_embd).map(|at| (at % period) as f32).collect();
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_ne_bytes()).collect();
        transfer::write(x, 0, &bytes);
        backend.compute(graph).unwrap();
        let mut found = [0; 4];
        transfer::read(result, 0, &mut found);
        let found = f32::from_ne_bytes(found);
        let squares: f32 = values.iter().map(|value| value * value).sum();
        let expected = squares / (squares / n_embd as f32 + EPS).sqrt();
        assert!((found / expected - 1.0).abs() < 1e-4, "{found} is not {expected}");
    }
    n_own_launches() - before
}

fn main() {
    let adapters = || adapter::adapters().into_iter().take(1).map(WithOwnKernel).collect();
    let device = ggml_gpu::registration(c"CUDA", &[0; 16], adapters).device(0).expect("the self-test passes");
    assert_eq!(check_norm(device, 20_000), 2, "the driver's kernel takes a row of 80 kB");
    assert_eq!(check_norm(device, 30_000), 0, "the shared kernel takes a row that exceeds shared memory");
}
