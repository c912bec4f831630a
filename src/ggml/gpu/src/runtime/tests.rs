//! Failures that no real driver makes on request.

use std::cell::Cell;

use ggml_abi::{Graph, ggml_status, ggml_type};
use ggml_backend::{Backend, Buffer, Owned, transfer};
use ggml_core::{Context, graph};

use crate::Source;
use crate::driver::*;

thread_local! {
    /// What the driver answers to allocating and running.
    static ANSWER: Cell<fn() -> Result> = const { Cell::new(|| Ok(())) };
    static RECORDINGS: Cell<usize> = const { Cell::new(0) };
}

/// A driver that computes nothing.
struct Idle(Facts);
#[derive(Clone)]
struct Nothing;

impl Adapter for Idle {
    type Gpu = Nothing;

    fn facts(&self) -> &Facts {
        &self.0
    }

    fn memory(&self) -> (usize, usize) {
        (1 << 30, 1 << 30)
    }

    fn open(&self) -> Result<Nothing> {
        Ok(Nothing)
    }
}

/// Host memory that is never freed.
struct Pages {
    address: usize,
    size: usize,
    place: Place,
}

impl Memory for Pages {
    fn address(&self) -> u64 {
        self.address as u64
    }

    fn host(&self) -> Option<*mut u8> {
        (self.place == Place::Host).then(|| std::ptr::with_exposed_provenance_mut(self.address))
    }

    fn size(&self) -> usize {
        self.size
    }
}

impl Gpu for Nothing {
    type Memory = Pages;
    type Pipeline = ();
    type Queue = Nothing;

    fn allocate(&self, size: usize, place: Place) -> Result<Pages> {
        ANSWER.get()()?;
        Ok(Pages { address: vec![0u128; size / 16].leak().as_mut_ptr().expose_provenance(), size, place })
    }

    unsafe fn import(&self, _: *mut [u8]) -> Result<Pages> {
        Err(Error::OutOfMemory)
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

    fn record(&mut self, _: &[Wave<()>]) -> Result {
        RECORDINGS.set(RECORDINGS.get() + 1);
        Ok(())
    }

    fn run(&mut self, (): &()) -> Result {
        ANSWER.get()()
    }

    fn copy(&mut self, _: Spot<Pages>, _: Spot<Pages>, _: usize) -> Result {
        Ok(())
    }

    fn fill(&mut self, _: &Pages, _: u8) -> Result {
        Ok(())
    }

    fn mark(&mut self) -> Result<Nothing> {
        Ok(Nothing)
    }

    fn wait(&mut self, _: &Nothing) -> Result {
        Ok(())
    }
}

impl Fence for Nothing {
    fn wait(&self) -> Result {
        Ok(())
    }
}

/// A quantized product on a device of its own. It needs scratch memory.
struct Product {
    backend: Owned<Backend>,
    graph: Graph,
    buffer: Owned<Buffer>,
    _context: Owned<Context>,
}

fn product() -> Product {
    let list = || {
        let limits = crate::lower::tests::LIMITS;
        let (description, pci_address) = Default::default();
        let largest_allocation = 1 << 30;
        vec![Idle(Facts {
            description,
            pci_address,
            is_integrated: false,
            maps_files: false,
            largest_allocation,
            limits,
        })]
    };
    let device = super::family(c"Idle", &[0; 16], list).device(0).unwrap();
    let (context, buffer) = (Context::new(1 << 20, true).unwrap(), device.buffer_type().alloc(4096).unwrap());
    let [weights, tokens] = [ggml_type::Q8_0, ggml_type::F32].map(|ty| context.tensor(ty, [32, 1, 1, 1]));
    let graph = context.graph(8, false);
    graph::expand(graph, context.mul_mat(weights, tokens));
    (0..).zip(context.tensors()).for_each(|(index, tensor)| buffer.place(tensor, 256 * index).unwrap());
    Product { backend: device.init(None).unwrap(), graph, buffer, _context: context }
}

#[test]
fn a_graph_is_recorded_again_only_when_it_moves() {
    let Product { backend, graph, buffer, _context } = product();
    (0..3).for_each(|_| backend.compute(graph).unwrap());
    assert_eq!(RECORDINGS.get(), 1);
    // SAFETY: the place lies in the buffer.
    unsafe { graph.nodes()[0].set_storage(buffer.as_ptr(), buffer.base().wrapping_add(2048)) };
    backend.compute(graph).unwrap();
    assert_eq!(RECORDINGS.get(), 2);
}

#[test]
fn a_lack_of_memory_fails_one_graph() {
    let product = product();
    ANSWER.set(|| Err(Error::OutOfMemory));
    assert_eq!(product.backend.compute(product.graph), Err(ggml_status::ALLOC_FAILED));
    ANSWER.set(|| Ok(()));
    assert_eq!(product.backend.compute(product.graph), Ok(()));
}

#[test]
fn a_lost_device_fails_every_graph_and_reads_as_nan() {
    let product = product();
    product.backend.compute(product.graph).unwrap();
    ANSWER.set(|| Err(Error::Lost("unplugged".into())));
    assert_eq!(product.backend.compute(product.graph), Err(ggml_status::FAILED));
    ANSWER.set(|| Ok(()));
    assert_eq!(product.backend.compute(product.graph), Err(ggml_status::FAILED));
    let mut bytes = [0; 4];
    transfer::read(product.graph.nodes()[0], 0, &mut bytes);
    assert!(f32::from_ne_bytes(bytes).is_nan());
}
