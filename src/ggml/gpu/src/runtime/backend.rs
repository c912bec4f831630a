//! A backend: graphs are recorded once, and replayed for as long as nothing in them moves.

use std::ffi::CStr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, thread};

use ggml_abi::{Graph, Tensor, ggml_op, ggml_status};
use ggml_backend::implement::{BackendImpl, EventImpl};
use ggml_backend::transfer::{Rows, read_rows, write_rows};
use ggml_backend::{Backend, Event, Status, debug, error, warn};
use ggml_ops::Sleep;
use rustc_hash::FxHashMap;

use super::buffer::{Location, address_on};
use super::lock;
use super::open_device::OpenDevice;
use super::stream::{FenceOf, RecordingOf, Stream};
use super::tuner::Tuner;
use crate::driver::{Error, Fence, Gpu, Memory, MemoryKind, MemoryPtr, Queue, Result};
use crate::lower::{Addresses, Target, Verdicts, has_work};
use crate::problem::Problem;

/// A model whose experts are on the host has a few graphs for each layer.
const MAX_RECORDINGS: usize = 1024;
/// The words of all their keys, which bounds the memory that large graphs take.
const MAX_KEY_WORDS: usize = 1 << 20;

struct Recordings<G: Gpu> {
    by_key: FxHashMap<Vec<u64>, RecordingOf<G>>,
    key_words: usize,
    /// The scratch memory that all recordings use.
    scratch: Option<G::Memory>,
}

pub struct GpuBackend<G: Gpu> {
    device: &'static OpenDevice<G>,
    target: Target,
    tuner: Option<Arc<Tuner>>,
    stream: Arc<Mutex<Stream<G>>>,
    recordings: Mutex<Recordings<G>>,
}

impl<G: Gpu> GpuBackend<G> {
    pub fn new(device: &'static OpenDevice<G>, target: Target, tuner: Option<Arc<Tuner>>) -> Result<Self> {
        let recordings = Recordings { by_key: FxHashMap::default(), key_words: 0, scratch: None };
        Ok(Self { device, target, tuner, stream: device.new_stream()?, recordings: recordings.into() })
    }

    /// Gives the stream work, which follows all that buffers have been told to do.
    fn queue<T>(&self, work: impl FnOnce(&mut Stream<G>) -> Result<T>) -> Result<T> {
        let written = lock(&self.device.transfers).mark()?;
        let mut stream = lock(&self.stream);
        stream.wait(written)?;
        work(&mut stream)
    }

    /// All that the launches of some nodes depend on. A uid vouches for everything but the addresses.
    fn key(&self, graph: Graph, nodes: &[Tensor]) -> Vec<u64> {
        let mut key = vec![graph.uid()];
        for &node in nodes.iter().filter(|node| has_work(node)) {
            for tensor in node.sources().chain([node]) {
                key.push(address_on(self.device, tensor).unwrap_or(0));
                if graph.uid() == 0 {
                    let kinds = [tensor.ty() as usize, tensor.op() as usize, tensor.flags() as usize];
                    let ties = [tensor.as_ptr().addr(), graph.use_count(tensor), graph.use_count(tensor.owner())];
                    key.extend(
                        [&kinds[..], &ties, &tensor.ne(), &tensor.nb()].into_iter().flatten().map(|&word| word as u64),
                    );
                }
            }
            if graph.uid() == 0 {
                key.extend(node.op_params().map(|slot| slot as u64));
                key.push(node.src_slots().iter().fold(0, |present, source| present << 1 | u64::from(source.is_some())));
            }
        }
        key
    }

    fn forget(&self, recordings: &mut Recordings<G>) -> Result {
        lock(&self.stream).synchronize()?;
        recordings.by_key.clear();
        recordings.key_words = 0;
        Ok(())
    }

    /// Records some nodes. A kernel of the driver's that worked when it was tuned may not now, and then the shared
    /// kernels serve.
    fn prepare(&self, graph: Graph, nodes: &[Tensor], recordings: &mut Recordings<G>) -> Result<RecordingOf<G>> {
        let all_shared = |_: &Problem| Some(Arc::default());
        let Some(tuner) = &self.tuner else { return self.record_nodes(graph, nodes, recordings, &all_shared) };
        match self.record_nodes(graph, nodes, recordings, &|problem| tuner.verdict(problem)) {
            // Variants for prefill may need much scratch memory. Those for decode must stay, for batch invariance.
            Err(Error::OutOfMemory) => self.record_nodes(graph, nodes, recordings, &|problem| {
                if problem.is_decode() || self.target.is_invariant {
                    tuner.verdict(problem)
                } else {
                    all_shared(problem)
                }
            }),
            Err(Error::Other(cause)) => {
                let recording = self.record_nodes(graph, nodes, recordings, &all_shared)?;
                let cause = cause.lines().next().unwrap_or_default();
                warn!("{} uses only the shared kernels from now on: {cause}", self.device.name.to_string_lossy());
                tuner.give_up();
                // The other recordings would give other bits.
                self.forget(recordings)?;
                Ok(recording)
            }
            outcome => outcome,
        }
    }

    fn record_nodes(
        &self,
        graph: Graph,
        nodes: &[Tensor],
        recordings: &mut Recordings<G>,
        verdicts: Verdicts,
    ) -> Result<RecordingOf<G>> {
        let device = self.device;
        let plan = loop {
            let scratch = recordings.scratch.as_ref().map_or(0, Memory::address);
            let room = recordings.scratch.as_ref().map_or(0, Memory::size);
            let addresses =
                Addresses { of_tensor: &|tensor| address_on(device, tensor), grids: device.grids.address(), scratch };
            let plan = self.target.plan(graph, nodes, &addresses, verdicts).map_err(|node| {
                Error::Other(format!(
                    "{} of {node:?} is not supported, or an operand is elsewhere",
                    node.op_name().to_string_lossy()
                ))
            })?;
            if let Some(tuner) = self.tuner.as_ref().filter(|_| !plan.untuned.is_empty()) {
                tuner.tune(device, &plan.untuned)?;
                continue;
            }
            if plan.scratch_bytes <= room {
                break plan;
            }
            self.forget(recordings)?;
            recordings.scratch = None;
            recordings.scratch =
                Some(device.gpu.allocate(plan.scratch_bytes.next_multiple_of(4 << 20), MemoryKind::Device)?);
        };
        let launches: usize = plan.sets.iter().map(Vec::len).sum();
        let barriers = plan.sets.len().saturating_sub(1);
        if launches > 8 {
            debug!(
                "{}: {launches} launches and {barriers} barriers for {} nodes",
                device.name.to_string_lossy(),
                nodes.len()
            );
        }
        let sets = device.with_pipelines(&plan.sets)?;
        lock(&self.stream).queue().record(&sets)
    }

    fn run(&self, graph: Graph, nodes: &[Tensor]) -> Result {
        let key = self.key(graph, nodes);
        let mut recordings = lock(&self.recordings);
        if key.len() == 1 {
            return Ok(());
        }
        if !recordings.by_key.contains_key(&key) {
            if recordings.by_key.len() >= MAX_RECORDINGS || recordings.key_words >= MAX_KEY_WORDS {
                self.forget(&mut recordings)?;
            }
            let recording = self.prepare(graph, nodes, &mut recordings)?;
            recordings.key_words += key.len();
            recordings.by_key.insert(key.clone(), recording);
        }
        // SAFETY: the key holds the addresses that the tensors have now, and dropping their buffers waits for the
        // stream. So do `forget` and `drop`, before the recording or the scratch memory goes.
        self.queue(|stream| unsafe { stream.queue().run(&recordings.by_key[&key]) })
    }

    /// Computes a graph and waits for it. A failure is the caller's to log.
    pub fn run_to_the_end(&self, graph: Graph) -> Result {
        let outcome = self.run(graph, graph.nodes()).and_then(|()| lock(&self.stream).synchronize());
        if let Err(Error::Lost(_)) = outcome {
            self.device.fail_quietly();
        }
        outcome
    }

    fn location(&self, tensor: Tensor) -> Option<Location<G>> {
        Location::of(tensor).filter(|location| ptr::eq(location.device, self.device))
    }
}

/// Gives a driver the queue of a backend, if that is one of its own.
pub fn with_queue<G: Gpu, T>(backend: Option<Backend>, action: impl FnOnce(&mut G::Queue) -> T) -> Option<T> {
    Some(action(lock(&backend?.downcast::<GpuBackend<G>>()?.stream).queue()))
}

impl<G: Gpu> BackendImpl for GpuBackend<G> {
    fn name(&self) -> &CStr {
        &self.device.name
    }

    fn compute(&self, graph: Graph) -> Status {
        let sleeps = |node: &Tensor| node.op() == ggml_op::SLEEP && has_work(node);
        if self.device.has_failed() {
            return Err(ggml_status::FAILED);
        }
        let outcome = graph.nodes().split_inclusive(sleeps).try_for_each(|nodes| {
            self.run(graph, nodes)?;
            if let Some(sleep) = nodes.last()
                && sleeps(sleep)
            {
                lock(&self.stream).synchronize()?;
                let microseconds = Sleep::decode(*sleep).map_or(0, |op| op.microseconds.max(0));
                thread::sleep(Duration::from_micros(microseconds as u64));
            }
            Ok(())
        });
        outcome.map_err(|cause| {
            match cause {
                Error::Aborted => return ggml_status::ABORTED,
                Error::Lost(_) | Error::Interrupted(_) => self.device.fail(&cause),
                _ => error!("{} cannot compute a graph: {cause}", self.device.name.to_string_lossy()),
            }
            if matches!(cause, Error::OutOfMemory) { ggml_status::ALLOC_FAILED } else { ggml_status::FAILED }
        })
    }

    fn synchronize(&self) {
        lock(&self.stream).synchronize().unwrap_or_else(|cause| self.device.fail(&cause));
    }

    fn has_failed(&self) -> bool {
        self.device.has_failed()
    }

    unsafe fn write_async(&self, tensor: Tensor, offset: usize, bytes: *const [u8]) {
        let location = if bytes.is_empty() { None } else { self.location(tensor) };
        let Some(location) = location else {
            self.synchronize();
            // SAFETY: the caller lends the bytes for reading.
            return unsafe { write_rows(tensor, bytes.cast(), Rows::one(offset, bytes.len())) };
        };
        let to = location.ptr(offset, bytes.len());
        self.device.attempt(|| {
            self.queue(|stream| match self.device.find_pinned(bytes) {
                Some((memory, from)) => {
                    // SAFETY: `find_pinned` and `ptr` have checked the ranges. Dropping either buffer waits for the
                    // stream.
                    unsafe { stream.queue().copy(MemoryPtr { memory: &memory, offset: from }, to, bytes.len()) }
                }
                // SAFETY: the caller lends the bytes, `ptr` has checked the range, and dropping its buffer waits.
                None => unsafe { stream.upload(to, &*bytes) },
            })
        });
    }

    unsafe fn read_async(&self, tensor: Tensor, offset: usize, bytes: *mut [u8]) {
        let location = if bytes.is_empty() { None } else { self.location(tensor) };
        let Some(location) = location else {
            self.synchronize();
            // SAFETY: the caller lends the bytes for writing.
            return unsafe { read_rows(tensor, bytes.cast(), Rows::one(offset, bytes.len())) };
        };
        let from = location.ptr(offset, bytes.len());
        let outcome = self.device.attempt(|| {
            self.queue(|stream| match self.device.find_pinned(bytes) {
                Some((memory, to)) => {
                    // SAFETY: `find_pinned` and `ptr` have checked the ranges. Dropping either buffer waits for the
                    // stream.
                    unsafe { stream.queue().copy(from, MemoryPtr { memory: &memory, offset: to }, bytes.len()) }
                }
                // SAFETY: the caller lends the bytes, `ptr` has checked the range, and dropping its buffer waits.
                None => unsafe { stream.download(from, &mut *bytes) },
            })
        });
        if outcome.is_none() {
            // SAFETY: the caller lends the bytes for writing. As floats these bytes are NaN.
            unsafe { (*bytes).fill(0xff) };
        }
    }

    fn copy_async(&self, from: Backend, src: Tensor, dst: Tensor) -> bool {
        let Some(sender) = from.downcast::<Self>() else { return false };
        // What a failed device holds must be read as NaN, and not copied.
        if !sender.device.gpu.reaches(self.device.gpu) || sender.device.has_failed() {
            return false;
        }
        let Some(source) = sender.location(src) else { return false };
        let Some(target) = self.location(dst) else { return false };
        let len = src.n_bytes();
        // The sender copies, so that its later work cannot overwrite the source too soon.
        self.device.attempt(|| {
            let is_free = self.queue(Stream::mark)?;
            let has_arrived = sender.queue(|stream| {
                stream.wait(is_free)?;
                if len > 0 {
                    // SAFETY: `ptr` checks both ranges. Dropping the source's buffer waits for this stream, and
                    // dropping the target's waits for the receiver's, which follows this one.
                    unsafe { stream.queue().copy(source.ptr(0, len), target.ptr(0, len), len) }?;
                }
                stream.mark()
            })?;
            lock(&self.stream).wait(has_arrived)
        });
        true
    }

    fn record(&self, event: Event) {
        match event.downcast::<GpuEvent<G>>() {
            Some(event) => {
                let fence = self.device.attempt(|| self.queue(Stream::mark)).flatten();
                *lock(&event.recorded) = fence.map(|fence| (self.device, fence));
            }
            None => self.synchronize(),
        }
    }

    fn wait(&self, event: Event) {
        match event.downcast::<GpuEvent<G>>().and_then(|event| lock(&event.recorded).clone()) {
            Some((device, fence)) if device.gpu.reaches(self.device.gpu) && !device.has_failed() => {
                self.device.attempt(|| lock(&self.stream).wait(Some(fence)));
            }
            _ => event.synchronize(),
        }
    }

    fn optimize(&self, graph: Graph, keep: &mut dyn FnMut(Tensor, Tensor)) {
        self.target.protect_fusions(graph, keep);
    }
}

impl<G: Gpu> Drop for GpuBackend<G> {
    fn drop(&mut self) {
        self.synchronize();
    }
}

pub struct GpuEvent<G: Gpu> {
    /// The fence that was last recorded and its device, if work was pending then.
    pub recorded: Mutex<Option<(&'static OpenDevice<G>, FenceOf<G>)>>,
}

impl<G: Gpu> EventImpl for GpuEvent<G> {
    fn synchronize(&self) {
        let recorded = lock(&self.recorded).clone();
        if let Some((device, fence)) = recorded {
            device.attempt(|| fence.wait());
        }
    }
}
