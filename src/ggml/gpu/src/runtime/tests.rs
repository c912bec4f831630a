//! Failures that no real driver makes on request.

use std::cell::Cell;

use ggml_abi::{Graph, ggml_status, ggml_type};
use ggml_backend::{Aliased, Backend, Buffer, transfer};
use ggml_core::{Context, graph};

use crate::Source;
use crate::driver::*;

thread_local! {
    /// What the driver answers to allocating and running.
    static ANSWER: Cell<fn() -> Result> = const { Cell::new(|| Ok(())) };
    /// What it answers to starting queued work, and to waiting for it.
    static STARTING: Cell<fn() -> Result> = const { Cell::new(|| Ok(())) };
    static WAITING: Cell<fn() -> Result> = const { Cell::new(|| Ok(())) };
    static COPIES: Cell<usize> = const { Cell::new(0) };
    static OFFERS_PINNED_MEMORY: Cell<bool> = const { Cell::new(true) };
    /// Whether the host can reach device memory, past its caches.
    static IS_INTEGRATED: Cell<bool> = const { Cell::new(false) };
    static RECORDINGS: Cell<usize> = const { Cell::new(0) };
}

const MAX_ALLOCATION: usize = 16 << 20;

/// A driver that computes nothing.
struct Idle(Properties);
#[derive(Clone)]
struct Nothing;

impl Adapter for Idle {
    type Gpu = Nothing;

    fn properties(&self) -> &Properties {
        &self.0
    }

    fn memory(&self) -> (usize, usize) {
        (1 << 30, 1 << 30)
    }

    fn open(&self) -> Result<Nothing> {
        Ok(Nothing)
    }

    fn offers_pinned_memory(&self) -> bool {
        OFFERS_PINNED_MEMORY.get()
    }
}

/// Host memory that is never freed.
struct Pages {
    address: usize,
    size: usize,
    kind: MemoryKind,
}

impl Memory for Pages {
    fn address(&self) -> u64 {
        self.address as u64
    }

    fn host(&self) -> Option<*mut u8> {
        (self.kind == MemoryKind::Host || IS_INTEGRATED.get())
            .then(|| std::ptr::with_exposed_provenance_mut(self.address))
    }

    fn is_uncached(&self) -> bool {
        self.kind == MemoryKind::Device
    }

    fn size(&self) -> usize {
        self.size
    }
}

impl Gpu for Nothing {
    type Memory = Pages;
    type Pipeline = ();
    type Queue = Nothing;

    fn allocate(&self, size: usize, kind: MemoryKind) -> Result<Pages> {
        ANSWER.get()()?;
        assert!(size <= MAX_ALLOCATION);
        Ok(Pages { address: vec![0u128; size / 16].leak().as_mut_ptr().expose_provenance(), size, kind })
    }

    unsafe fn import(&self, bytes: *mut [u8]) -> Result<Pages> {
        assert!(bytes.len() <= MAX_ALLOCATION);
        Ok(Pages { address: bytes.expose_provenance(), size: bytes.len(), kind: MemoryKind::Host })
    }

    fn compile(&self, _: &Source) -> Result {
        Ok(())
    }

    fn queue(&self) -> Result<Nothing> {
        Ok(Nothing)
    }
}

impl Queue<Nothing> for Nothing {
    type Recording = ();
    type Fence = Nothing;

    fn record(&mut self, _: &[ConcurrentSet<()>]) -> Result {
        RECORDINGS.set(RECORDINGS.get() + 1);
        Ok(())
    }

    unsafe fn run(&mut self, (): &()) -> Result {
        ANSWER.get()()
    }

    unsafe fn copy(&mut self, _: MemoryPtr<Pages>, _: MemoryPtr<Pages>, _: usize) -> Result {
        COPIES.set(COPIES.get() + 1);
        Ok(())
    }

    unsafe fn fill(&mut self, _: &Pages, _: u8) -> Result {
        Ok(())
    }

    fn mark(&mut self) -> Result<Nothing> {
        STARTING.get()().map(|()| Nothing)
    }

    fn wait(&mut self, _: &Nothing) -> Result {
        Ok(())
    }
}

impl Fence for Nothing {
    fn wait(&self) -> Result {
        WAITING.get()()
    }
}

/// A quantized mul_mat on a device of its own. It needs scratch memory.
struct MulMat {
    backend: Aliased<Backend>,
    graph: Graph,
    buffer: Aliased<Buffer>,
    context: Aliased<Context>,
}

fn idle_adapters() -> Vec<Idle> {
    vec![Idle(Properties {
        description: c"a GPU".into(),
        driver: String::new(),
        pci_address: None,
        is_integrated: false,
        maps_files: false,
        max_allocation: MAX_ALLOCATION,
        limits: crate::lower::tests::LIMITS,
    })]
}

fn mul_mat() -> MulMat {
    let device = idle_device();
    // SAFETY: each test keeps the `MulMat`, which owns it, for as long as it uses the tensors and the graph.
    let context = unsafe { Context::new(1 << 20, true).unwrap().aliased() };
    // SAFETY: the `MulMat` owns it together with the tensors in it.
    let buffer = unsafe { device.buffer_type().alloc(4096).unwrap().aliased() };
    let [weights, activations] = [ggml_type::Q8_0, ggml_type::F32].map(|ty| context.tensor(ty, [32, 1, 1, 1]));
    let graph = context.graph(8, false);
    graph::expand(graph, context.mul_mat(weights, activations));
    for (index, tensor) in context.tensors().enumerate() {
        buffer.place(tensor, 256 * index).unwrap();
    }
    // SAFETY: no test keeps a copy of the handle.
    let backend = unsafe { device.init(None).unwrap().aliased() };
    MulMat { backend, graph, buffer, context }
}

#[test]
fn a_graph_is_recorded_again_only_when_it_moves() {
    let MulMat { backend, graph, buffer, context: _context } = mul_mat();
    for _ in 0..3 {
        backend.compute(graph).unwrap();
    }
    assert_eq!(RECORDINGS.get(), 1);
    // SAFETY: the new address lies in the buffer.
    unsafe { graph.nodes()[0].set_storage(buffer.as_ptr(), buffer.base().wrapping_add(2048)) };
    backend.compute(graph).unwrap();
    assert_eq!(RECORDINGS.get(), 2);
}

#[test]
fn a_lack_of_memory_fails_one_graph() {
    let mul_mat = mul_mat();
    ANSWER.set(|| Err(Error::OutOfMemory));
    assert_eq!(mul_mat.backend.compute(mul_mat.graph), Err(ggml_status::ALLOC_FAILED));
    ANSWER.set(|| Ok(()));
    assert_eq!(mul_mat.backend.compute(mul_mat.graph), Ok(()));
}

#[test]
fn a_lost_device_fails_every_graph_and_reads_as_nan() {
    let mul_mat = mul_mat();
    mul_mat.backend.compute(mul_mat.graph).unwrap();
    ANSWER.set(|| Err(Error::Lost("unplugged".into())));
    assert_eq!(mul_mat.backend.compute(mul_mat.graph), Err(ggml_status::FAILED));
    ANSWER.set(|| Ok(()));
    assert_eq!(mul_mat.backend.compute(mul_mat.graph), Err(ggml_status::FAILED));
    let mut bytes = [0; 4];
    transfer::read(mul_mat.graph.nodes()[0], 0, &mut bytes);
    assert!(f32::from_ne_bytes(bytes).is_nan());
}

#[test]
fn every_transfer_reports_a_lost_device() {
    fn tensor(mul_mat: &MulMat, index: usize) -> ggml_abi::Tensor {
        mul_mat.context.tensors().nth(index).unwrap()
    }
    type Transfer = fn(&MulMat);
    let transfers: [(&str, Transfer); 7] = [
        ("read", |mul_mat| transfer::read(tensor(mul_mat, 1), 0, &mut [0; 4])),
        ("write", |mul_mat| transfer::write(tensor(mul_mat, 1), 0, &[0; 4])),
        ("clear", |mul_mat| mul_mat.buffer.clear(0)),
        ("copy", |mul_mat| transfer::copy(tensor(mul_mat, 1), tensor(mul_mat, 3))),
        ("queued copy", |mul_mat| {
            transfer::copy_async(*mul_mat.backend, *mul_mat.backend, tensor(mul_mat, 1), tensor(mul_mat, 3));
            mul_mat.backend.synchronize();
        }),
        ("compute", |mul_mat| assert_eq!(mul_mat.backend.compute(mul_mat.graph), Err(ggml_status::FAILED))),
        ("event", |mul_mat| {
            let event = mul_mat.buffer.buffer_type().device().unwrap().new_event().unwrap();
            // SAFETY: the event is not used after this closure.
            let event = unsafe { event.aliased() };
            mul_mat.backend.compute_async(mul_mat.graph).unwrap();
            mul_mat.backend.record(*event);
            event.synchronize();
        }),
    ];
    for (name, transfer) in transfers {
        WAITING.set(|| Ok(()));
        let mul_mat = mul_mat();
        let target = mul_mat.context.tensor_like(tensor(&mul_mat, 1));
        mul_mat.buffer.place(target, 2048).unwrap();
        assert!(mul_mat.buffer.synchronize().is_ok() && !mul_mat.backend.has_failed());
        WAITING.set(|| Err(Error::Lost("unplugged".into())));
        transfer(&mul_mat);
        assert_eq!(mul_mat.buffer.synchronize(), Err(ggml_status::FAILED), "{name}");
        WAITING.set(|| Ok(()));
        assert!(mul_mat.buffer.synchronize().is_err() && mul_mat.backend.has_failed(), "{name}");
    }
}

#[test]
fn a_write_that_could_not_be_started_fails_the_device() {
    let mul_mat = mul_mat();
    transfer::write(mul_mat.graph.nodes()[0], 0, &[0; 4]);
    STARTING.set(|| Err(Error::OutOfMemory));
    assert_eq!(mul_mat.backend.compute(mul_mat.graph), Err(ggml_status::FAILED));
    STARTING.set(|| Ok(()));
    assert_eq!(mul_mat.backend.compute(mul_mat.graph), Err(ggml_status::FAILED));
}

#[test]
fn shared_memory_of_a_lost_device_reads_as_nan() {
    let mul_mat = mul_mat();
    let pinned = mul_mat.buffer.buffer_type().device().unwrap().host_buffer_type().unwrap().alloc(256).unwrap();
    // SAFETY: the tensor in it is not used after this test.
    let pinned = unsafe { pinned.aliased() };
    let tensor = mul_mat.context.tensor(ggml_type::F32, [1; 4]);
    pinned.place(tensor, 0).unwrap();
    transfer::write(tensor, 0, &1f32.to_ne_bytes());
    ANSWER.set(|| Err(Error::Lost("unplugged".into())));
    assert_eq!(mul_mat.backend.compute(mul_mat.graph), Err(ggml_status::FAILED));
    let mut bytes = [0; 4];
    transfer::read(tensor, 0, &mut bytes);
    assert!(f32::from_ne_bytes(bytes).is_nan() && pinned.synchronize().is_err());
}

fn idle_device() -> ggml_backend::Device {
    super::device::untested_registration(idle_adapters).device(0).unwrap()
}

#[test]
fn an_interrupted_device_is_used_again_once_its_backends_are_gone() {
    type Answer = fn() -> Result;
    let failures: [(Answer, bool); 2] =
        [(|| Err(Error::Interrupted("too slow".into())), true), (|| Err(Error::Lost("unplugged".into())), false)];
    for (failure, recovers) in failures {
        let MulMat { backend, graph, buffer, context: _context } = mul_mat();
        let device = backend.device();
        // SAFETY: each backend is used only while it is held.
        let new_backend = || unsafe { device.init(None).unwrap().aliased() };
        assert!(buffer.synchronize().is_ok());
        backend.compute_async(graph).unwrap();
        WAITING.set(failure);
        backend.synchronize();
        WAITING.set(|| Ok(()));
        assert_eq!(new_backend().compute(graph), Err(ggml_status::FAILED));
        drop(backend);
        assert!(buffer.synchronize().is_err());
        assert_eq!(new_backend().compute(graph).is_ok(), recovers);
    }
}

#[test]
fn uncached_memory_is_written_directly_and_read_by_a_copy() {
    IS_INTEGRATED.set(true);
    let mul_mat = mul_mat();
    COPIES.set(0);
    transfer::write(mul_mat.graph.nodes()[0], 0, &[0; 4]);
    assert_eq!(COPIES.get(), 0);
    transfer::read(mul_mat.graph.nodes()[0], 0, &mut [0; 4]);
    assert_eq!(COPIES.get(), 1);
}

#[test]
fn pinned_buffers_keep_to_the_allocation_limit() {
    let pinned = idle_device().host_buffer_type().unwrap();
    assert!(pinned.max_size() > MAX_ALLOCATION / 2 && pinned.alloc(pinned.max_size()).is_some());
}

#[test]
fn a_driver_may_offer_no_pinned_memory() {
    OFFERS_PINNED_MEMORY.set(false);
    assert!(idle_device().host_buffer_type().is_none());
}

#[test]
fn host_memory_may_be_larger_than_the_largest_buffer() {
    const TENSOR_BYTES: usize = 3 << 20;
    const N_TENSORS: usize = 14;
    let mut memory = vec![0u8; N_TENSORS * TENSOR_BYTES];
    let mul_mat = mul_mat();
    // SAFETY: the buffer is dropped before the memory, and its tensors are not used after that.
    let buffer =
        unsafe { mul_mat.backend.device().wrap_host_memory(memory.as_mut_slice(), TENSOR_BYTES).unwrap().aliased() };
    for index in 0..N_TENSORS {
        let tensor = mul_mat.context.tensor(ggml_type::I8, [TENSOR_BYTES, 1, 1, 1]);
        buffer.place(tensor, index * TENSOR_BYTES).unwrap();
        transfer::write(tensor, TENSOR_BYTES - 1, &[index as u8 + 1]);
    }
    drop(buffer);
    assert!(memory.chunks(TENSOR_BYTES).zip(1..).all(|(bytes, mark)| bytes.last() == Some(&mark)));
}
