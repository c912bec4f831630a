//! A back end: graphs are recorded once, and replayed for as long as nothing in them moves.

use std::ffi::CStr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, thread};

use ggml_abi::{Graph, Tensor, ggml_op, ggml_status};
use ggml_backend::implement::{BackendImpl, EventImpl};
use ggml_backend::transfer::{Rows, read_rows, write_rows};
use ggml_backend::{Backend, Event, Status, debug, error};
use rustc_hash::FxHashMap;

use super::buffer::{Location, address_on};
use super::card::Card;
use super::lock;
use super::stream::{FenceOf, Stream};
use crate::driver::{Error, Fence, Gpu, Memory, Place, Queue, Result, Spot};
use crate::lower::{Addresses, Target, has_work};

/// A model whose experts are on the host has a few graphs for each layer.
const MOST_RECORDINGS: usize = 1024;
/// The words of all their keys, which bounds the memory that large graphs take.
const MOST_KEY_WORDS: usize = 1 << 20;

struct Recordings<G: Gpu> {
    by_key: FxHashMap<Vec<u64>, <G::Queue as Queue<G>>::Recording>,
    key_words: usize,
    /// They all use it.
    scratch: Option<G::Memory>,
}

pub struct Runner<G: Gpu> {
    card: &'static Card<G>,
    target: Target,
    stream: Arc<Mutex<Stream<G>>>,
    recordings: Mutex<Recordings<G>>,
}

impl<G: Gpu> Runner<G> {
    pub fn new(card: &'static Card<G>, target: Target) -> Result<Self> {
        let recordings = Recordings { by_key: FxHashMap::default(), key_words: 0, scratch: None };
        Ok(Self { card, target, stream: card.new_stream()?, recordings: recordings.into() })
    }

    /// Gives the stream work, which follows all that buffers have been told to do.
    fn queue<T>(&self, work: impl FnOnce(&mut Stream<G>) -> Result<T>) -> Result<T> {
        let written = lock(&self.card.transfers).mark()?;
        let mut stream = lock(&self.stream);
        stream.wait(written)?;
        work(&mut stream)
    }

    /// All that the launches of some nodes depend on. A uid vouches for everything but the addresses.
    fn key(&self, graph: Graph, nodes: &[Tensor]) -> Vec<u64> {
        let mut key = vec![graph.uid()];
        for &node in nodes.iter().filter(|node| has_work(node)) {
            for tensor in node.sources().chain([node]) {
                key.push(address_on(self.card, tensor).unwrap_or(0));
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

    fn prepare(
        &self,
        graph: Graph,
        nodes: &[Tensor],
        recordings: &mut Recordings<G>,
    ) -> Result<<G::Queue as Queue<G>>::Recording> {
        let card = self.card;
        let plan = loop {
            let (scratch, room) =
                recordings.scratch.as_ref().map_or((0, 0), |memory| (memory.address(), memory.size()));
            let addresses =
                Addresses { of_tensor: &|tensor| address_on(card, tensor), grids: card.grids.address(), scratch };
            let plan = self.target.plan(graph, nodes, &addresses).map_err(|node| {
                Error::Other(format!(
                    "{} of {node:?} is not supported, or an operand is elsewhere",
                    node.op_name().to_string_lossy()
                ))
            })?;
            if plan.scratch_bytes <= room {
                break plan;
            }
            self.forget(recordings)?;
            recordings.scratch = None;
            recordings.scratch = Some(card.gpu.allocate(plan.scratch_bytes.next_multiple_of(4 << 20), Place::Device)?);
        };
        let (launches, barriers) = (plan.waves.iter().map(Vec::len).sum::<usize>(), plan.waves.len().saturating_sub(1));
        if launches > 8 {
            debug!(
                "{}: {launches} launches and {barriers} barriers for {} nodes",
                card.name.to_string_lossy(),
                nodes.len()
            );
        }
        let waves = card.with_pipelines(&plan.waves)?;
        lock(&self.stream).queue().record(&waves)
    }

    fn run(&self, graph: Graph, nodes: &[Tensor]) -> Result {
        let (key, mut recordings) = (self.key(graph, nodes), lock(&self.recordings));
        if key.len() == 1 {
            return Ok(());
        }
        if !recordings.by_key.contains_key(&key) {
            if recordings.by_key.len() >= MOST_RECORDINGS || recordings.key_words >= MOST_KEY_WORDS {
                self.forget(&mut recordings)?;
            }
            let recording = self.prepare(graph, nodes, &mut recordings)?;
            recordings.key_words += key.len();
            recordings.by_key.insert(key.clone(), recording);
        }
        self.queue(|stream| stream.queue().run(&recordings.by_key[&key]))
    }

    /// Computes a graph and waits for it. A failure is the caller's to log.
    pub fn run_to_the_end(&self, graph: Graph) -> Result {
        let outcome = self.run(graph, graph.nodes()).and_then(|()| lock(&self.stream).synchronize());
        if let Err(Error::Lost(_)) = outcome {
            self.card.fail_quietly();
        }
        outcome
    }

    fn location(&self, tensor: Tensor) -> Option<Location<G>> {
        Location::of(tensor).filter(|location| ptr::eq(location.card, self.card))
    }
}

/// Gives a driver the queue of a back end, if that is one of its own.
pub fn with_queue<G: Gpu, T>(backend: Option<Backend>, action: impl FnOnce(&mut G::Queue) -> T) -> Option<T> {
    Some(action(lock(&backend?.downcast::<Runner<G>>()?.stream).queue()))
}

impl<G: Gpu> BackendImpl for Runner<G> {
    fn name(&self) -> &CStr {
        &self.card.name
    }

    fn compute(&self, graph: Graph) -> Status {
        let sleeps = |node: &Tensor| node.op() == ggml_op::SLEEP && has_work(node);
        if self.card.has_failed() {
            return Err(ggml_status::FAILED);
        }
        let outcome = graph.nodes().split_inclusive(sleeps).try_for_each(|nodes| {
            self.run(graph, nodes)?;
            if let Some(sleep) = nodes.last().filter(|node| sleeps(node)) {
                lock(&self.stream).synchronize()?;
                thread::sleep(Duration::from_micros(sleep.param::<i32>(0).max(0) as u64));
            }
            Ok(())
        });
        outcome.map_err(|cause| {
            match cause {
                Error::Aborted => return ggml_status::ABORTED,
                Error::Lost(_) => self.card.fail(&cause),
                _ => error!("{} cannot compute a graph: {cause}", self.card.name.to_string_lossy()),
            }
            if matches!(cause, Error::OutOfMemory) { ggml_status::ALLOC_FAILED } else { ggml_status::FAILED }
        })
    }

    fn synchronize(&self) {
        lock(&self.stream).synchronize().unwrap_or_else(|cause| self.card.fail(&cause));
    }

    fn has_failed(&self) -> bool {
        self.card.has_failed()
    }

    unsafe fn write_async(&self, tensor: Tensor, offset: usize, bytes: *const [u8]) {
        let Some(to) = self.location(tensor).filter(|_| !bytes.is_empty()) else {
            self.synchronize();
            // SAFETY: the caller's promise.
            return unsafe { write_rows(tensor, bytes.cast(), Rows::one(offset, bytes.len())) };
        };
        self.card.attempt(|| {
            self.queue(|stream| match self.card.find_pinned(bytes) {
                Some((memory, from)) => {
                    stream.queue().copy(Spot { memory: &memory, offset: from }, to.spot(offset), bytes.len())
                }
                // SAFETY: the caller's promise.
                None => stream.upload(to.spot(offset), unsafe { &*bytes }),
            })
        });
    }

    unsafe fn read_async(&self, tensor: Tensor, offset: usize, bytes: *mut [u8]) {
        let Some(from) = self.location(tensor).filter(|_| !bytes.is_empty()) else {
            self.synchronize();
            // SAFETY: the caller's promise.
            return unsafe { read_rows(tensor, bytes.cast(), Rows::one(offset, bytes.len())) };
        };
        let outcome = self.card.attempt(|| {
            self.queue(|stream| match self.card.find_pinned(bytes) {
                Some((memory, to)) => {
                    stream.queue().copy(from.spot(offset), Spot { memory: &memory, offset: to }, bytes.len())
                }
                // SAFETY: the caller's promise.
                None => stream.download(from.spot(offset), unsafe { &mut *bytes }),
            })
        });
        if outcome.is_none() {
            // SAFETY: the caller's promise. As floats these bytes are NaN.
            unsafe { (*bytes).fill(0xff) };
        }
    }

    fn copy_async(&self, from: Backend, src: Tensor, dst: Tensor) -> bool {
        let Some(sender) = from.downcast::<Self>() else { return false };
        // What a failed card holds must be read as NaN, and not copied.
        if !sender.card.gpu.reaches(self.card.gpu) || sender.card.has_failed() {
            return false;
        }
        let (Some(source), Some(target)) = (sender.location(src), self.location(dst)) else { return false };
        // The sender copies, so that its later work cannot overwrite the source too soon.
        self.card.attempt(|| {
            let is_free = self.queue(Stream::mark)?;
            let has_arrived = sender.queue(|stream| {
                stream.wait(is_free)?;
                if src.n_bytes() > 0 {
                    stream.queue().copy(source.spot(0), target.spot(0), src.n_bytes())?;
                }
                stream.mark()
            })?;
            lock(&self.stream).wait(has_arrived)
        });
        true
    }

    fn record(&self, event: Event) {
        match event.downcast::<Marker<G>>() {
            Some(marker) => {
                *lock(&marker.0) =
                    self.card.attempt(|| self.queue(Stream::mark)).flatten().map(|fence| (self.card, fence))
            }
            None => self.synchronize(),
        }
    }

    fn wait(&self, event: Event) {
        match event.downcast::<Marker<G>>().and_then(|marker| lock(&marker.0).clone()) {
            Some((card, fence)) if card.gpu.reaches(self.card.gpu) && !card.has_failed() => {
                self.card.attempt(|| lock(&self.stream).wait(Some(fence)));
            }
            _ => event.synchronize(),
        }
    }

    fn optimize(&self, graph: Graph, keep: &mut dyn FnMut(Tensor, Tensor)) {
        self.target.protect_fusions(graph, keep);
    }
}

impl<G: Gpu> Drop for Runner<G> {
    fn drop(&mut self) {
        self.synchronize();
    }
}

/// An event: the fence that was last recorded, if work was pending then.
pub struct Marker<G: Gpu>(pub Mutex<Option<(&'static Card<G>, FenceOf<G>)>>);

impl<G: Gpu> EventImpl for Marker<G> {
    fn synchronize(&self) {
        let recorded = lock(&self.0).clone();
        if let Some((card, fence)) = recorded {
            card.attempt(|| fence.wait());
        }
    }
}
