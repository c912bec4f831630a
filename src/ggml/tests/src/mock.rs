//! A device with memory of its own, which computes on the CPU as late as it may: a missing wait gives a wrong result.

use std::collections::{HashMap, VecDeque};
use std::ffi::CStr;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::time::{Duration, Instant};

use ::ggml_backend::implement::*;
use ::ggml_backend::{Aliased, Backend, Buffer, BufferType, Device, Event, Owned, Registration, Status, host};
use ggml_abi::*;
use ggml_core::{Context, graph};

#[derive(Clone, Copy)]
pub struct Options {
    pub name: &'static CStr,
    pub max_buffer_size: usize,
    /// Allocations beyond this many fail.
    pub n_allocations: usize,
    pub unsupported: &'static [ggml_op],
    /// It asks for a mul_mat of at least this many rows, although their weights are on the host.
    pub offload_rows: usize,
    /// The bytes that queued writes move in a second. They do not hold the host meanwhile.
    pub link_rate: f64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            name: c"Mock",
            max_buffer_size: usize::MAX,
            n_allocations: usize::MAX,
            unsupported: &[],
            offload_rows: usize::MAX,
            link_rate: f64::INFINITY,
        }
    }
}

/// What a device has been asked to do.
#[derive(Default)]
pub struct Record {
    pub allocations: Mutex<Vec<usize>>,
    pub bytes_read: AtomicUsize,
    /// The `uid` of each graph, and 0 for a queued read or write.
    pub queued: Mutex<Vec<u64>>,
    /// A test sets this to have the device report that it has failed.
    pub has_failed: AtomicBool,
}

struct Family;

impl RegistrationImpl for Family {
    fn name(&self) -> &CStr {
        c"Mock"
    }

    fn devices(&self, _: Registration) -> &[Device] {
        &[]
    }
}

pub fn device(options: Options) -> (Device, Arc<Record>) {
    static FAMILY: LazyLock<Registration> = LazyLock::new(|| Registration::new(Family));
    let record = Arc::<Record>::default();
    (Device::new(*FAMILY, Mock { options, record: record.clone(), memory: OnceLock::new() }), record)
}

struct Mock {
    options: Options,
    record: Arc<Record>,
    memory: OnceLock<BufferType>,
}

impl DeviceImpl for Mock {
    fn name(&self) -> &CStr {
        self.options.name
    }

    fn description(&self) -> &CStr {
        c"a simulated device"
    }

    fn memory(&self) -> (usize, usize) {
        (1 << 30, 2 << 30)
    }

    fn kind(&self) -> ggml_backend_dev_type {
        ggml_backend_dev_type::GPU
    }

    fn capabilities(&self) -> ggml_backend_dev_caps {
        ggml_backend_dev_caps { r#async: true, events: true, ..Default::default() }
    }

    fn init(&self, this: Device, _: Option<&CStr>) -> Option<Owned<Backend>> {
        let queue = Arc::new(Queue { cpu: crate::cpu(), work: Mutex::default() });
        let record = self.record.clone();
        let link_rate = self.options.link_rate;
        let link_free = Instant::now().into();
        Some(Backend::new(this, b"the mock backend", MockBackend { queue, record, link_rate, link_free }))
    }

    fn buffer_type(&self, this: Device) -> BufferType {
        *self.memory.get_or_init(|| BufferType::new(Some(this), Memory(self.options, self.record.clone())))
    }

    fn supports(&self, node: Tensor) -> bool {
        !self.options.unsupported.contains(&node.op())
    }

    fn can_use(&self, this: Device, memory: BufferType) -> bool {
        memory.device() == Some(this)
    }

    fn wants_offload(&self, node: Tensor) -> bool {
        match node.op() {
            ggml_op::MUL_MAT => node.ne()[1] >= self.options.offload_rows,
            ggml_op::MUL_MAT_ID => node.ne()[2] >= self.options.offload_rows,
            _ => false,
        }
    }

    fn new_event(&self) -> Option<Box<dyn EventImpl>> {
        Some(Box::new(Mark::default()))
    }
}

struct Memory(Options, Arc<Record>);

impl BufferTypeImpl for Memory {
    fn name(&self) -> &CStr {
        self.0.name
    }

    fn alloc(&self, this: BufferType, size: usize) -> Option<Owned<Buffer>> {
        let mut allocations = self.1.allocations.lock().unwrap();
        if allocations.len() >= self.0.n_allocations {
            return None;
        }
        let block = Block { start: host::allocate(size)?, size, record: self.1.clone() };
        allocations.push(size);
        // What was never written reads as NaN.
        block.clear(0xff);
        Some(Buffer::new(this, size, block))
    }

    fn alignment(&self) -> usize {
        64
    }

    fn max_size(&self) -> usize {
        self.0.max_buffer_size
    }
}

struct Block {
    start: NonNull<u8>,
    size: usize,
    record: Arc<Record>,
}

// SAFETY: the block owns its memory, and ggml's callers order their uses of it.
unsafe impl Send for Block {}
// SAFETY: as for `Send`.
unsafe impl Sync for Block {}

impl BufferImpl for Block {
    fn base(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    fn write(&self, tensor: Tensor, offset: usize, bytes: &[u8]) {
        // SAFETY: the range has been checked to lie in the tensor.
        unsafe { tensor.data().add(offset).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    fn read(&self, tensor: Tensor, offset: usize, bytes: &mut [u8]) {
        self.record.bytes_read.fetch_add(bytes.len(), Ordering::Relaxed);
        // SAFETY: as in `write`.
        unsafe { tensor.data().add(offset).copy_to(bytes.as_mut_ptr(), bytes.len()) }
    }

    fn clear(&self, value: u8) {
        // SAFETY: that is the block.
        unsafe { self.start.write_bytes(value, self.size) }
    }

    fn synchronize(&self) -> Status {
        if self.record.has_failed.load(Ordering::Relaxed) { Err(ggml_status::FAILED) } else { Ok(()) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it came from `allocate`.
        unsafe { host::deallocate(self.start.as_ptr(), self.size) }
    }
}

type Job = Box<dyn FnOnce(Backend) + Send>;

struct Queue {
    cpu: Aliased<Backend>,
    /// How many jobs are done, and those that wait.
    work: Mutex<(usize, VecDeque<Job>)>,
}

impl Queue {
    fn run_until(&self, count: usize) {
        let (done, jobs) = &mut *self.work.lock().unwrap();
        while let Some(job) = (*done < count).then(|| jobs.pop_front()).flatten() {
            job(*self.cpu);
            *done += 1;
        }
    }
}

struct MockBackend {
    queue: Arc<Queue>,
    record: Arc<Record>,
    link_rate: f64,
    /// When the last queued write will have arrived.
    link_free: Mutex<Instant>,
}

impl MockBackend {
    fn push(&self, uid: u64, job: impl FnOnce(Backend) + Send + 'static) {
        self.record.queued.lock().unwrap().push(uid);
        self.queue.work.lock().unwrap().1.push_back(Box::new(job));
    }
}

/// A graph as it is now. A device takes in the description of its work when the work is queued, and only the data
/// later.
fn snapshot(original: Graph) -> (Graph, Aliased<Context>) {
    let n_nodes = original.nodes().len();
    let n_tensors: usize = original.nodes().iter().map(|node| 1 + node.sources().count()).sum();
    let context = crate::context_of(graph::overhead(n_nodes, false) + n_tensors * ggml_core::TENSOR_OVERHEAD, true);
    let graph = context.graph(n_nodes, false);
    let mut copies = HashMap::new();
    let mut copy_of = |tensor: Tensor| {
        *copies.entry(tensor).or_insert_with(|| {
            let copy = context.tensor(tensor.ty(), tensor.ne());
            let fields = ggml_tensor { src: Default::default(), view_src: ptr::null_mut(), ..tensor.read() };
            // SAFETY: nothing else knows of the copy, and the original's memory lasts until the work is done.
            unsafe { copy.as_ptr().write(fields) };
            copy
        })
    };
    for &node in original.nodes() {
        let copy = copy_of(node);
        for (index, source) in node.src_slots().into_iter().enumerate() {
            copy.set_src(index, source.map(&mut copy_of));
        }
        graph::push_counted_node(graph, copy, original.use_count(node));
    }
    (graph, context)
}

impl BackendImpl for MockBackend {
    fn name(&self) -> &CStr {
        c"Mock"
    }

    fn compute(&self, graph: Graph) -> Status {
        let (copy, context) = snapshot(graph);
        self.push(graph.uid(), move |cpu| {
            cpu.compute(copy).expect("the CPU computes it");
            drop(context);
        });
        Ok(())
    }

    fn synchronize(&self) {
        self.queue.run_until(usize::MAX);
    }

    fn has_failed(&self) -> bool {
        self.record.has_failed.load(Ordering::Relaxed)
    }

    unsafe fn write_async(&self, tensor: Tensor, offset: usize, bytes: *const [u8]) {
        let from = bytes.expose_provenance();
        let to = tensor.data().expose_provenance() + offset;
        let len = bytes.len();
        let mut link_free = self.link_free.lock().unwrap();
        *link_free = Instant::now().max(*link_free) + Duration::from_secs_f64(len as f64 / self.link_rate);
        let arrival = *link_free;
        self.push(0, move |_| {
            // SAFETY: the caller keeps the bytes and the buffer until it has waited.
            unsafe { ptr::with_exposed_provenance_mut::<u8>(to).copy_from(ptr::with_exposed_provenance(from), len) };
            std::thread::sleep(arrival.saturating_duration_since(Instant::now()));
        });
    }

    unsafe fn read_async(&self, tensor: Tensor, offset: usize, bytes: *mut [u8]) {
        let from = tensor.data().expose_provenance() + offset;
        let to = bytes.expose_provenance();
        let len = bytes.len();
        self.record.bytes_read.fetch_add(len, Ordering::Relaxed);
        // SAFETY: the caller keeps the bytes and the buffer until it has waited.
        self.push(0, move |_| unsafe {
            ptr::with_exposed_provenance_mut::<u8>(to).copy_from(ptr::with_exposed_provenance(from), len)
        });
    }

    fn record(&self, event: Event) {
        let (done, jobs) = &*self.queue.work.lock().unwrap();
        *event.downcast::<Mark>().expect("it is ours").0.lock().unwrap() =
            Some((self.queue.clone(), done + jobs.len()));
    }
}

#[derive(Default)]
struct Mark(Mutex<Option<(Arc<Queue>, usize)>>);

impl EventImpl for Mark {
    fn synchronize(&self) {
        if let Some((queue, count)) = &*self.0.lock().unwrap() {
            queue.run_until(*count);
        }
    }
}
