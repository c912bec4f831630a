//! An open device, and what its backends and buffers share.

use std::ffi::CString;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use ggml_backend::{error, warn};
use rustc_hash::{FxHashMap, FxHashSet};

use super::lock;
use super::stream::Stream;
use crate::driver::{CompiledLaunch, ConcurrentSet, Error, Gpu, Memory, MemoryKind, MemoryPtr, Result};
use crate::grids::GRIDS;
use crate::{Launch, Source};

pub struct OpenDevice<G: Gpu> {
    pub name: CString,
    pub gpu: &'static G,
    /// For buffers' own reads and writes. A write returns before it is done, so every other stream must follow it.
    pub transfers: Mutex<Stream<G>>,
    /// The grids of the I-quants.
    pub grids: G::Memory,
    streams: Mutex<Vec<Weak<Mutex<Stream<G>>>>>,
    pinned: Mutex<Vec<Weak<G::Memory>>>,
    pipelines: Mutex<FxHashMap<Source, &'static G::Pipeline>>,
    has_failed: AtomicBool,
    /// Whether any failure was more than [`Error::Interrupted`].
    is_beyond_recovery: AtomicBool,
}

impl<G: Gpu> OpenDevice<G> {
    pub fn new(name: CString, gpu: G) -> Result<Self> {
        let gpu: &'static G = Box::leak(Box::new(gpu));
        let grids = gpu.allocate(GRIDS.bytes.len(), MemoryKind::Device)?;
        let mut transfers = Stream::new(gpu)?;
        // SAFETY: the memory has that size. The stream, which waits for its work, is dropped first, here and in `Self`.
        unsafe { transfers.upload(MemoryPtr { memory: &grids, offset: 0 }, &GRIDS.bytes) }?;
        Ok(Self {
            name,
            gpu,
            grids,
            transfers: transfers.into(),
            streams: Mutex::default(),
            pinned: Mutex::default(),
            pipelines: Mutex::default(),
            has_failed: false.into(),
            is_beyond_recovery: false.into(),
        })
    }

    /// For work that has no way to report a failure. Data is lost then, so nothing is computed any more.
    pub fn attempt<T>(&self, work: impl FnOnce() -> Result<T>) -> Option<T> {
        if self.has_failed() {
            return None;
        }
        work().inspect_err(|cause| self.fail(cause)).ok()
    }

    pub fn fail(&self, cause: &Error) {
        if !matches!(cause, Error::Interrupted(_)) {
            self.is_beyond_recovery.store(true, Ordering::SeqCst);
        }
        if !self.has_failed.swap(true, Ordering::SeqCst) {
            error!("{} has failed: {cause}", self.name.to_string_lossy());
        }
    }

    pub fn fail_quietly(&self) {
        self.is_beyond_recovery.store(true, Ordering::SeqCst);
        self.has_failed.store(true, Ordering::SeqCst);
    }

    /// Ends a failure by [`Error::Interrupted`], once no backend is left. Until then a context may hold a KV cache that
    /// the lost work has spoiled. No write of a buffer's own may have been lost, since those may be of weights.
    pub fn recover(&self) {
        if !self.has_failed() {
            return;
        }
        let streams = lock(&self.streams);
        if streams.iter().all(|stream| stream.strong_count() == 0)
            && !self.is_beyond_recovery.load(Ordering::SeqCst)
            && lock(&self.transfers).synchronize().is_ok()
            && self.has_failed.swap(false, Ordering::SeqCst)
        {
            drop(streams);
            warn!("{} is used again, since the backends that had failed are gone", self.name.to_string_lossy());
        }
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::SeqCst)
    }

    /// An error if it has failed.
    pub fn check(&self) -> Result {
        if self.has_failed() { Err(Error::Lost("it has failed before".into())) } else { Ok(()) }
    }

    pub fn new_stream(&self) -> Result<Arc<Mutex<Stream<G>>>> {
        let stream = Arc::new(Mutex::new(Stream::new(self.gpu)?));
        let mut streams = lock(&self.streams);
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(&stream));
        Ok(stream)
    }

    /// Waits for all work, so that memory can be freed.
    pub fn drain(&self) {
        let streams: Vec<_> = lock(&self.streams).iter().filter_map(Weak::upgrade).collect();
        for stream in streams.iter().map(Arc::as_ref).chain([&self.transfers]) {
            lock(stream).synchronize().unwrap_or_else(|cause| self.fail(&cause));
        }
    }

    pub fn note_pinned(&self, memory: &Arc<G::Memory>) {
        let mut pinned = lock(&self.pinned);
        pinned.retain(|memory| memory.strong_count() > 0);
        pinned.push(Arc::downgrade(memory));
    }

    /// The pinned memory that holds these bytes, and their offset in it.
    pub fn find_pinned(&self, bytes: *const [u8]) -> Option<(Arc<G::Memory>, usize)> {
        lock(&self.pinned).iter().filter_map(Weak::upgrade).find_map(|memory| {
            let offset = bytes.addr().checked_sub(memory.host()?.addr())?;
            (offset + bytes.len() <= memory.size()).then_some((memory, offset))
        })
    }

    /// Each launch with its kernel. Those that are new are compiled on every core.
    pub fn with_pipelines<'a>(&self, sets: &'a [Vec<Launch>]) -> Result<Vec<ConcurrentSet<'a, G::Pipeline>>> {
        let mut pipelines = lock(&self.pipelines);
        let sources = sets.iter().flatten().map(|launch| &launch.source);
        let missing: FxHashSet<_> = sources.filter(|source| !pipelines.contains_key(source)).collect();
        let n_workers = thread::available_parallelism().map_or(1, usize::from).min(missing.len()).saturating_sub(1);
        let waiting = Mutex::new(missing.into_iter());
        let compiled = Mutex::new(Vec::new());
        let work = || {
            for source in std::iter::from_fn(|| lock(&waiting).next()) {
                let outcome = self.gpu.compile(source);
                lock(&compiled).push((source, outcome));
            }
        };
        thread::scope(|scope| {
            // Compilers recurse deeply. A thread that cannot start leaves its share to the others.
            for _ in 0..n_workers {
                let _ = thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work);
            }
            work();
        });
        let mut all_compiled = Ok(());
        for (source, outcome) in lock(&compiled).drain(..) {
            match outcome {
                Ok(pipeline) => _ = pipelines.insert(source.clone(), Box::leak(Box::new(pipeline))),
                Err(cause) => all_compiled = Err(cause),
            }
        }
        all_compiled?;
        let with_pipeline = |launch: &'a Launch| CompiledLaunch { launch, pipeline: pipelines[&launch.source] };
        Ok(sets.iter().map(|set| set.iter().map(with_pipeline).collect()).collect())
    }
}
