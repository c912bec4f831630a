//! Backends, and the scheduler that allocates and computes graphs on them.

use std::collections::HashSet;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, OnceLock};

use ggml_abi::*;

use crate::callback::{AbortCallback, EvalCallback, Guarded};
use crate::storage::synchronize_buffer;
use crate::weight_copy::{CopyState, Dispatch, dispatch};
use crate::{
    BufferType, Callback, CopyCallback, Device, Element, Error, Exception, Graph, Port, Result, Storage, Stored,
    UnloadedGraph, catch_raised, sys,
};

/// The most backends that one of ggml's schedulers takes.
const MAX_BACKENDS: usize = 16;

/// The threads that the CPU computes a graph with.
#[derive(Clone, Copy)]
pub struct Threads {
    pub n_threads: c_int,
    pool: ggml_threadpool_t,
}

// SAFETY: a pool is tied to no thread.
unsafe impl Send for Threads {}

impl Threads {
    pub fn new(count: c_int) -> Self {
        Self { n_threads: count, pool: ptr::null_mut() }
    }

    /// # Safety
    /// `pool` must be null, or valid while graphs are computed with it.
    pub unsafe fn set_threadpool(&mut self, pool: ggml_threadpool_t) {
        self.pool = pool;
    }
}

type SetThreads = unsafe extern "C" fn(ggml_backend_t, c_int);
type SetPool = unsafe extern "C" fn(ggml_backend_t, ggml_threadpool_t);
type SetAbort = unsafe extern "C" fn(ggml_backend_t, ggml_abort_callback, *mut c_void);
type HasFailed = unsafe extern "C" fn(ggml_backend_t) -> bool;

struct Backend {
    raw: ggml_backend_t,
    device: Device,
    compute_buffer_type: BufferType,
    set_threads: Option<SetThreads>,
    set_pool: Option<SetPool>,
    set_abort: Option<SetAbort>,
    /// Only Guanaco's backends offer it. llama.cpp's end the process when a transfer fails.
    has_failed: Option<HasFailed>,
    is_batch_invariant: bool,
}

impl Drop for Backend {
    fn drop(&mut self) {
        // SAFETY: the backend is ours, and every scheduler that uses it holds it.
        unsafe { sys::ggml_backend_free(self.raw) };
    }
}

/// One backend for each of some devices, in order of priority. The CPU comes last.
pub struct Backends(Arc<SharedBackends>);

struct SharedBackends {
    backends: Vec<Backend>,
    abort: Arc<Guarded<AbortCallback>>,
    /// What a backend threw while it was waited for. Its work is then lost.
    thrown: OnceLock<Exception>,
}

// SAFETY: a backend is tied to no thread.
unsafe impl Send for SharedBackends {}
// SAFETY: only a `&mut Scheduler` gives a backend work, and `Backends::share` requires that schedulers take turns.
unsafe impl Sync for SharedBackends {}

impl Backends {
    /// Initializes a backend for each device. Its compute buffer will be of the buffer type beside it.
    pub fn new(devices: &[(Device, BufferType)]) -> Result<Self> {
        let cpu_last = devices.last().is_some_and(|(last, _)| last.kind() == Some(ggml_backend_dev_type::CPU));
        if !cpu_last || devices.len() > MAX_BACKENDS {
            return Err(Error::NoBackend(format!("a set of {} devices", devices.len())));
        }
        let start = |&(device, compute_buffer_type): &(Device, BufferType)| {
            let registry = device.registry();
            // SAFETY: the device is valid, and those are the types of the four functions.
            unsafe {
                let raw = sys::ggml_backend_dev_init(device.as_ptr(), ptr::null());
                if raw.is_null() {
                    return Err(Error::NoBackend(device.to_string()));
                }
                Ok(Backend {
                    raw,
                    device,
                    compute_buffer_type,
                    set_threads: registry.and_then(|it| it.proc_address(c"ggml_backend_set_n_threads")),
                    set_pool: registry.and_then(|it| it.proc_address(c"ggml_backend_cpu_set_threadpool")),
                    set_abort: registry.and_then(|it| it.proc_address(c"ggml_backend_set_abort_callback")),
                    has_failed: registry.and_then(|it| it.proc_address(c"guanaco_backend_has_failed")),
                    is_batch_invariant: device.is_batch_invariant(),
                })
            }
        };
        let backends = devices.iter().map(start).collect::<Result<_>>()?;
        Ok(Self(Arc::new(SharedBackends { backends, abort: Guarded::new(Callback::NONE), thrown: OnceLock::new() })))
    }

    /// The same backends, for a second scheduler.
    ///
    /// # Safety
    /// No two threads may use schedulers that share backends at the same time.
    pub unsafe fn share(&self) -> Self {
        Self(self.0.clone())
    }

    fn iter(&self) -> impl Iterator<Item = &Backend> {
        self.0.backends.iter()
    }

    /// Fails if a device has lost any work or transfer that has been waited for, and from then on. It does not wait.
    pub fn status(&self) -> Result<()> {
        if let Some(exception) = self.0.thrown.get() {
            return Err(exception.clone().into());
        }
        // SAFETY: the backend is live.
        let has_failed = |backend: &&Backend| backend.has_failed.is_some_and(|ask| unsafe { ask(backend.raw) });
        self.iter().find(has_failed).map_or(Ok(()), |backend| Err(Error::DeviceFailed(backend.device.to_string())))
    }

    /// Whether every device is [batch invariant](Device::is_batch_invariant).
    pub fn are_batch_invariant(&self) -> bool {
        self.iter().all(|backend| backend.is_batch_invariant)
    }

    /// Whether any of the devices can compute a node.
    pub fn supports(&self, node: crate::Tensor<'_>) -> bool {
        node.op().is_empty() || self.iter().any(|backend| backend.device.supports(node))
    }
}

#[derive(Clone, Copy)]
pub struct SchedulerParams {
    /// Lets a device compute a node whose weights are in host memory, if the batch is large enough to repay the upload.
    pub op_offload: bool,
    /// Pipeline parallelism: a graph may start on the first device before the previous one has left the last.
    pub pipelined: bool,
    /// llama.cpp's `cb_eval`, which is shown each node.
    pub eval_callback: Callback<unsafe extern "C" fn(*mut ggml_tensor, bool, *mut c_void) -> bool>,
}

/// How often the compute buffers had to be reallocated, for a graph of the same size as the last or of another.
#[derive(Default)]
pub struct Reallocations {
    pub same_size: AtomicI32,
    pub other_size: AtomicI32,
}

unsafe extern "C" fn count_reallocation(
    _: ggml_backend_sched_t,
    _: *mut ggml_cgraph,
    moved: bool,
    resized: bool,
    counts: *mut c_void,
) {
    // SAFETY: the scheduler that registered this function holds the counts.
    let counts = unsafe { &*counts.cast::<Reallocations>() };
    if !moved {
        if resized { &counts.other_size } else { &counts.same_size }.fetch_add(1, Ordering::Relaxed);
    }
}

/// A `ggml_backend_sched`, which allocates a graph, splits it among backends and computes it.
pub struct Scheduler {
    /// Null until the first graph shows how large it must be.
    pub(crate) raw: ggml_backend_sched_t,
    capacity: usize,
    params: SchedulerParams,
    pub(crate) eval_callback: Arc<Guarded<EvalCallback>>,
    reallocations: Arc<Reallocations>,
    pub(crate) graph: Option<Graph>,
    /// The graph's stored tensors that several nodes read.
    shared_weights: HashSet<Tensor>,
    /// Whether a graph has been started since the last wait.
    is_busy: bool,
    /// Whether the loaded graph is among them, so that a backend may still be reading its inputs.
    are_inputs_in_use: bool,
    /// Storage that unfinished work reads or writes, other than the loaded graph's imports.
    in_flight: Vec<Storage>,
    backends: Backends,
}

// SAFETY: ggml ties a scheduler to no thread.
unsafe impl Send for Scheduler {}

impl Scheduler {
    pub fn new(backends: Backends, params: SchedulerParams) -> Self {
        Self {
            raw: ptr::null_mut(),
            capacity: 0,
            params,
            eval_callback: Guarded::new(params.eval_callback),
            reallocations: Arc::default(),
            graph: None,
            shared_weights: HashSet::new(),
            is_busy: false,
            are_inputs_in_use: false,
            in_flight: Vec::new(),
            backends,
        }
    }

    pub fn is_pipelined(&self) -> bool {
        self.params.pipelined
    }

    /// Prepares the loaded graph for reuse with new inputs. Returns false if that would stall pipeline parallelism,
    /// where only a newly loaded graph gets the next copy of the inputs.
    pub fn reuse_graph(&mut self) -> bool {
        let would_stall = self.params.pipelined && self.is_busy;
        if !would_stall {
            self.synchronize();
        }
        !would_stall
    }

    fn keep(&mut self, storage: &Storage) {
        if !self.in_flight.contains(storage) {
            self.in_flight.push(storage.clone());
        }
    }

    pub fn backends(&self) -> &Backends {
        &self.backends
    }

    pub fn reallocations(&self) -> &Reallocations {
        &self.reallocations
    }

    pub fn graph(&self) -> Option<&Graph> {
        self.graph.as_ref()
    }

    /// Makes sure that ggml's scheduler can take a graph of so many tensors.
    pub(crate) fn make_room(&mut self, n_tensors: usize) {
        if n_tensors < self.capacity && !self.raw.is_null() {
            return;
        }
        self.synchronize();
        self.capacity = (n_tensors + n_tensors / 2).max(GGML_DEFAULT_GRAPH_SIZE);
        let backends: Vec<_> = self.backends.iter().map(|it| it.raw).collect();
        let buffer_types: Vec<_> = self.backends.iter().map(|it| it.compute_buffer_type.as_ptr()).collect();
        let SchedulerParams { op_offload, pipelined, .. } = self.params;
        let (eval_callback, eval_data) = self.eval_callback.trampoline();
        // SAFETY: the old scheduler is idle. The backends, the eval callback and the counts outlast the new one.
        unsafe {
            sys::ggml_backend_sched_free(std::mem::take(&mut self.raw));
            let count = backends.len() as c_int;
            self.raw = sys::ggml_backend_sched_new(
                backends.as_ptr(),
                buffer_types.as_ptr(),
                count,
                self.capacity,
                pipelined,
                op_offload,
            );
            sys::ggml_backend_sched_set_eval_callback(self.raw, eval_callback, eval_data);
            let counts = Arc::as_ptr(&self.reallocations).cast_mut().cast();
            sys::ggml_backend_sched_set_realloc_callback(self.raw, Some(count_reallocation), counts);
        }
    }

    /// Lets go of the loaded graph. Work that is under way keeps what it reads.
    fn take_graph(&mut self) -> Option<Graph> {
        let graph = self.graph.take()?;
        if self.params.pipelined {
            for storage in graph.imported.borrow().iter() {
                self.keep(storage);
            }
        } else {
            self.synchronize();
        }
        Some(graph)
    }

    /// Gives back the loaded graph as it was built, if it was [loaded for that](Self::load_reloadable).
    pub fn unload(&mut self) -> Option<UnloadedGraph> {
        self.take_graph()?.restored().map(UnloadedGraph)
    }

    /// Drops the previous graph, and assigns this one's pinned nodes to their backends.
    fn begin(&mut self, graph: &Graph) {
        self.take_graph();
        self.are_inputs_in_use = false;
        self.make_room(graph.n_tensors());
        // SAFETY: the scheduler is live.
        unsafe { sys::ggml_backend_sched_reset(self.raw) };
        for &(node, device) in graph.pins.borrow().iter() {
            if let Some(backend) = self.backends.iter().find(|backend| backend.device == device) {
                // SAFETY: the node is live, and the backend is one of the scheduler's.
                unsafe { sys::ggml_backend_sched_set_tensor_backend(self.raw, node, backend.raw) };
            }
        }
    }

    /// ggml aborts on a node that no backend takes.
    fn check(&self, graph: &Graph) -> Result<()> {
        let Some(node) = graph.nodes().find(|&node| !self.backends.supports(node)) else { return Ok(()) };
        Err(Error::Unsupported(format!("{:?} of {:?}", node.op(), node.sources().collect::<Vec<_>>())))
    }

    /// Allocates compute buffers for graphs as large as this one. The graph is consumed, since ggml may point its nodes
    /// at tensors that the scheduler later frees.
    pub fn reserve(&mut self, graph: Graph) -> Result<()> {
        self.check(&graph)?;
        self.begin(&graph);
        // SAFETY: both are live, and the scheduler keeps nothing of the graph once it is reset.
        let reserved = unsafe {
            let reserved = sys::ggml_backend_sched_reserve(self.raw, graph.raw);
            sys::ggml_backend_sched_reset(self.raw);
            reserved
        };
        if reserved { Ok(()) } else { Err(Error::NoComputeBuffers) }
    }

    /// The bytes of each buffer type that [`reserve`](Self::reserve) would allocate.
    pub fn measure(&mut self, graph: Graph) -> Result<Vec<(BufferType, usize)>> {
        self.check(&graph)?;
        self.begin(&graph);
        let mut sizes = [0; MAX_BACKENDS];
        // SAFETY: the scheduler and the graph are live, there is a size for each backend, and the scheduler keeps
        // nothing of the graph once it is reset.
        unsafe {
            sys::ggml_backend_sched_reserve_size(self.raw, graph.raw, sizes.as_mut_ptr());
            sys::ggml_backend_sched_reset(self.raw);
        }
        Ok(self.backends.iter().map(|backend| backend.compute_buffer_type).zip(sizes).collect())
    }

    /// The bytes of each buffer type that are allocated.
    pub fn buffer_sizes(&self) -> Vec<(BufferType, usize)> {
        if self.raw.is_null() {
            return Vec::new();
        }
        // SAFETY: the scheduler is live, and the backend is one of its own.
        let size = |backend: &Backend| unsafe { sys::ggml_backend_sched_get_buffer_size(self.raw, backend.raw) };
        self.backends.iter().map(|it| (it.compute_buffer_type, size(it))).collect()
    }

    /// The number of splits of the last graph: runs of nodes on one backend.
    pub fn n_splits(&self) -> c_int {
        // SAFETY: the scheduler is live.
        if self.raw.is_null() { 0 } else { unsafe { sys::ggml_backend_sched_get_n_splits(self.raw) } }
    }

    /// Allocates a graph. It can then be filled and computed any number of times, until another takes its place.
    pub fn load(&mut self, graph: Graph) -> Result<()> {
        if !graph.imported.borrow().iter().all(Storage::is_allocated) {
            return Err(Error::Operands("the graph reads tensors that have no data".into()));
        }
        self.check(&graph)?;
        self.allocate(graph)
    }

    /// [`load`](Self::load), with a copy of the graph that lets [`unload`](Self::unload) give it back.
    pub fn load_reloadable(&mut self, mut graph: Graph) -> Result<()> {
        graph.save_as_built();
        self.load(graph)
    }

    /// [`load`](Self::load), for a graph that this scheduler has held before. Its ports are still valid.
    pub fn reload(&mut self, graph: UnloadedGraph) -> Result<()> {
        self.allocate(graph.0)
    }

    fn allocate(&mut self, graph: Graph) -> Result<()> {
        self.begin(&graph);
        self.shared_weights.clear();
        if self.backends.iter().count() > 1 {
            let mut seen = HashSet::new();
            let stored = graph.nodes().flat_map(|node| node.raw.sources()).filter(|it| !it.buffer().is_null());
            self.shared_weights.extend(stored.filter(|&source| !seen.insert(source)));
        }
        // SAFETY: both are live, and the graph is kept.
        if !unsafe { sys::ggml_backend_sched_alloc_graph(self.raw, graph.raw) } {
            return Err(Error::NoComputeBuffers);
        }
        self.graph = Some(graph);
        Ok(())
    }

    /// The tensor behind a port of the loaded graph, unless the graph never uses it.
    fn allocated(&self, port: Port) -> Option<Tensor> {
        let tensor = self.graph.as_ref().expect("a graph is loaded").tensor(port).raw;
        (!tensor.data().is_null() && !tensor.is_empty()).then_some(tensor)
    }

    /// Lets `write` set every element of an input. If the graph may still be running, this waits for it first.
    pub fn fill<T: Element>(&mut self, input: Port, write: impl FnOnce(&mut [T])) {
        let Some(tensor) = self.allocated(input) else { return };
        assert!(tensor.ty() == T::TYPE && tensor.has_flag(ggml_tensor_flag::INPUT));
        if self.are_inputs_in_use {
            self.synchronize();
        }
        // SAFETY: an input is contiguous, its type is `T`, and its graph is not running. Any bits make a `T`.
        unsafe {
            if sys::ggml_backend_buffer_is_host(tensor.buffer()) {
                return write(std::slice::from_raw_parts_mut(tensor.data().cast(), tensor.n_elements()));
            }
            let mut staging = vec![T::default(); tensor.n_elements()];
            write(&mut staging);
            sys::ggml_backend_tensor_set(tensor, staging.as_ptr().cast(), 0, tensor.n_bytes());
        }
    }

    pub fn set_threads(&mut self, threads: Threads) {
        for backend in self.backends.iter() {
            // SAFETY: the backend is live, the count is in ggml's range, and `set_threadpool` requires that the thread
            // pool is null or live.
            unsafe {
                if let Some(set_pool) = backend.set_pool {
                    set_pool(backend.raw, threads.pool);
                }
                let count = if threads.n_threads > 0 { threads.n_threads } else { GGML_DEFAULT_N_THREADS };
                if let Some(set_threads) = backend.set_threads {
                    set_threads(backend.raw, count.min(GGML_MAX_N_THREADS as c_int));
                }
            }
        }
    }

    /// Backends call it between nodes, and stop if it returns true.
    pub fn set_abort_callback(&mut self, callback: Callback<unsafe extern "C" fn(*mut c_void) -> bool>) {
        self.backends.0.abort.replace(callback);
        let (function, data) = self.backends.0.abort.trampoline();
        for backend in self.backends.iter() {
            if let Some(set_abort) = backend.set_abort {
                // SAFETY: the backend is live, and what `data` points to is dropped after it.
                unsafe { set_abort(backend.raw, function, data) };
            }
        }
    }

    /// How often the abort callback has been called since it was [set](Self::set_abort_callback).
    pub fn n_abort_polls(&self) -> usize {
        self.backends.0.abort.n_calls()
    }

    /// Calls the abort callback up to `n_polls` times, and fails as a graph would if it asks to stop or throws.
    pub fn poll_abort_callback(&mut self, n_polls: usize) -> Result<()> {
        let abort = &self.backends.0.abort;
        let (function, data) = abort.trampoline();
        // SAFETY: the trampoline gets its own pointer, whose target is live.
        let should_stop = function.is_some_and(|function| (0..n_polls).any(|_| unsafe { function(data) }));
        abort.check()?;
        if should_stop { Err(Error::Aborted) } else { Ok(()) }
    }

    /// Starts the loaded graph. A device may still be at work when this returns. An exception from the eval callback,
    /// which leaves the results whole, is kept for the next [`compute_with`](Self::compute_with).
    pub fn compute(&mut self) -> Result<()> {
        self.start(&mut |_| Ok(false))
    }

    /// Like [`compute`](Self::compute), but `copy_callback` is offered each weight that goes from the host to a device.
    pub fn compute_with(&mut self, copy_callback: &mut CopyCallback<'_>) -> Result<()> {
        let started = self.start(copy_callback);
        self.eval_callback.check()?;
        started
    }

    fn start(&mut self, copy_callback: &mut CopyCallback<'_>) -> Result<()> {
        let graph = self.graph.as_ref().expect("a graph is loaded");
        let copy_state =
            CopyState { shared_weights: &self.shared_weights, in_flight: &mut self.in_flight, indices: None };
        let mut state = Dispatch { copy_state, copy_callback, outcome: Ok(Ok(())) };
        self.is_busy = true;
        self.are_inputs_in_use = true;
        // SAFETY: the graph has its memory, and keeps alive all that it reads. The callback goes before its state does.
        let status = unsafe {
            sys::ggml_backend_sched_set_copy_callback(self.raw, Some(dispatch), (&raw mut state).cast());
            let status = catch_raised(|| sys::ggml_backend_sched_graph_compute_async(self.raw, graph.raw));
            sys::ggml_backend_sched_set_copy_callback(self.raw, None, ptr::null_mut());
            status
        };
        let copied = state.outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.backends.status()?;
        copied?;
        self.backends.0.abort.check()?;
        match status?.get() {
            Some(ggml_status::SUCCESS) => Ok(()),
            Some(ggml_status::ABORTED) => Err(Error::Aborted),
            Some(ggml_status::ALLOC_FAILED) => Err(Error::NoComputeBuffers),
            _ => Err(Error::ComputeFailed),
        }
    }

    /// Starts to copy `bytes` of an output, from byte `from`, to byte `to` of a tensor in host memory.
    /// They are there after [`synchronize`](Self::synchronize), if [`Backends::status`] is then good.
    pub fn download(&mut self, output: Port, from: usize, target: &Stored, to: usize, bytes: usize) {
        let Some(tensor) = self.allocated(output) else { return };
        target.check_range(to, bytes);
        assert!(target.is_writable() && from.saturating_add(bytes) <= tensor.n_bytes());
        let address = target.host_address().expect("the target lies in host memory");
        self.keep(&target.storage);
        // SAFETY: both ranges were checked, and the target is kept until the transfer ends.
        unsafe {
            let backend = sys::ggml_backend_sched_get_tensor_backend(self.raw, tensor);
            sys::ggml_backend_tensor_get_async(backend, tensor, address.add(to).cast(), from, bytes);
        }
    }

    /// Waits for an output and copies it.
    pub fn read<T: Element>(&mut self, output: Port) -> Result<Vec<T>> {
        let Some(tensor) = self.allocated(output) else { return Ok(Vec::new()) };
        assert!(tensor.ty() == T::TYPE);
        self.synchronize();
        self.backends.status()?;
        let mut values = crate::zeros::<T>(tensor.n_elements())?;
        // SAFETY: the vector is no larger than the tensor, and any bits make a `T`.
        unsafe { sys::ggml_backend_tensor_get(tensor, values.as_mut_ptr().cast(), 0, size_of_val(&values[..])) };
        synchronize_buffer(tensor)?;
        Ok(values)
    }

    /// Waits until all work has ended.
    pub fn synchronize(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: the scheduler is live.
            let waited = catch_raised(|| unsafe { sys::ggml_backend_sched_synchronize(self.raw) });
            if let Err(exception) = waited {
                self.backends.0.thrown.get_or_init(|| exception);
            }
        }
        self.in_flight.clear();
        self.is_busy = false;
        self.are_inputs_in_use = false;
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        self.synchronize();
        // SAFETY: the scheduler is ours and idle, or null.
        unsafe { sys::ggml_backend_sched_free(self.raw) };
    }
}
