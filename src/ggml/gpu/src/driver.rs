//! What a backend must do with its API.

use std::ffi::CString;
use std::time::Duration;

use crate::lower::Lowering;
use crate::problem::Problem;
use crate::{KernelFile, Launch, Source};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("out of memory")]
    OutOfMemory,
    /// The device cannot be used again.
    #[error("the device is lost ({0})")]
    Lost(String),
    /// The system has ended queued work, as a watchdog does. Its results are lost, but no other memory is harmed.
    #[error("the system has stopped its work ({0})")]
    Interrupted(String),
    #[error("its abort callback asked to stop")]
    Aborted,
    #[error("{0}")]
    Other(String),
}

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// The limits that lowering chooses kernels and their sizes by.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The threads of a subgroup, or warp: a power of two from 4 to 128.
    pub subgroup: usize,
    /// The most threads in a group: at least 128.
    pub threads: usize,
    /// The most static shared memory of a group: at least 32 KiB.
    pub shared_bytes: usize,
    /// The most dynamic shared memory of a group whose kernel has no static shared memory. 0 if the driver has none.
    pub dynamic_shared_bytes: usize,
    /// The most groups along one side of a launch's grid.
    pub groups: usize,
    /// The groups that can run side by side, roughly.
    pub cores: usize,
    /// M, N and K of the tensor cores' f16 multiplication, if the prelude has one. Each is 8 or 16.
    pub tensor_cores: Option<[usize; 3]>,
    /// Whether the prelude has `mma_int8` too.
    pub has_int8_tensor_cores: bool,
}

pub struct Properties {
    pub description: CString,
    /// Names the versions of the driver and of the compiler. When it changes, the device is tested again.
    pub driver: String,
    pub pci_address: Option<CString>,
    /// Whether its memory is the host's.
    pub is_integrated: bool,
    /// Whether [`Gpu::import`] takes a mapped file, and computing from one is as fast as from a copy.
    pub maps_files: bool,
    pub max_allocation: usize,
    pub limits: Limits,
}

/// A device that has not been opened. Every program lists these, so that must be cheap.
pub trait Adapter: Send + Sync + 'static {
    type Gpu: Gpu;

    fn properties(&self) -> &Properties;

    /// Free and total bytes.
    fn memory(&self) -> (usize, usize);

    /// Called once at most.
    fn open(&self) -> Result<Self::Gpu>;

    /// Whether programs are given a host buffer type. libllama puts the CPU's weights in one, and does not repack them.
    fn offers_pinned_memory(&self) -> bool {
        true
    }

    /// The kernels that the driver has for this device, beside the shared ones.
    fn driver_kernels(&self) -> Option<&dyn DriverKernels> {
        None
    }
}

/// A driver's own kernels. The tuner lets a variant take a problem once it has agreed with the shared kernels on the
/// device. The driver's queue must have [`Queue::run_timed`].
///
/// For batch invariance, a variant for decode must give a token the same bits in every batch. All those for mul_mat
/// must also give the same bits as each other, and what is fused to them the same as the shared kernels.
pub trait DriverKernels: Sync {
    /// The files that its calls name and include. When one changes, the device is tuned again.
    fn files(&self) -> &'static [KernelFile];

    /// The size of the device's last cache, which the tuner empties before it times a variant.
    fn cache_bytes(&self) -> usize;

    /// The names of the variants that can take a problem, the one that is likely to be fastest first.
    fn variants(&self, problem: &Problem, limits: &Limits, is_invariant: bool) -> Vec<String>;

    /// Pushes the launches of one of those variants.
    fn lower(&self, lowering: &mut Lowering, problem: &Problem, variant: &str) -> Option<()>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    Device,
    /// Pinned host memory, which the device can copy from and to by itself.
    Host,
}

/// An open device. It lasts as long as the process.
pub trait Gpu: Sized + Send + Sync + 'static {
    type Memory: Memory;
    type Pipeline: Send + Sync;
    type Queue: Queue<Self>;

    /// The size is a multiple of 16, and not 0.
    fn allocate(&'static self, size: usize, kind: MemoryKind) -> Result<Self::Memory>;

    /// Lets kernels use the caller's memory. The result may start before it, at a page's start.
    ///
    /// # Safety
    /// The memory stays valid until the result is dropped.
    unsafe fn import(&'static self, memory: *mut [u8]) -> Result<Self::Memory>;

    /// Called from several threads at once.
    fn compile(&'static self, source: &Source) -> Result<Self::Pipeline>;

    fn queue(&'static self) -> Result<Self::Queue>;

    /// Whether this device's queues can copy to the other's memory, and each can wait for the other's fences.
    fn reaches(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

/// Dropping it frees it. Whoever gives a [`Queue`] work on it promises to keep it until that work is done.
pub trait Memory: Send + Sync + 'static {
    /// The device address of the first byte. It is not 0.
    fn address(&self) -> u64;

    /// The host address of the first byte, if the host can read and write there.
    fn host(&self) -> Option<*mut u8>;

    /// Whether the host reads it past its caches, which is far slower than having the device copy it out.
    fn is_uncached(&self) -> bool {
        false
    }

    fn size(&self) -> usize;
}

/// A position in some memory.
pub struct MemoryPtr<'a, M> {
    pub memory: &'a M,
    pub offset: usize,
}

/// A launch with its compiled kernel.
pub struct CompiledLaunch<'a, P: 'static> {
    pub launch: &'a Launch,
    pub pipeline: &'static P,
}

/// Launches that may run concurrently, and in any order.
pub type ConcurrentSet<'a, P> = Vec<CompiledLaunch<'a, P>>;

/// Work that is done in the order in which it is given. It need not start before the next `run` or `mark`.
pub trait Queue<G: Gpu>: Send + 'static {
    type Recording: Send;
    type Fence: Fence;

    /// Prepares launches to be run any number of times. Each set sees all that those before it wrote.
    fn record(&mut self, sets: &[ConcurrentSet<G::Pipeline>]) -> Result<Self::Recording>;

    /// # Safety
    /// The recording must be this queue's. It, the queue, and all memory that its launches address must last until a
    /// fence behind the work has been passed.
    unsafe fn run(&mut self, recording: &Self::Recording) -> Result;

    /// Runs a recording, waits for it, and tells how long it took on the device. Only the tuner calls it.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn run_timed(&mut self, _recording: &Self::Recording) -> Result<Duration> {
        Err(Error::Other("the driver cannot time its work".into()))
    }

    /// # Safety
    /// Both ranges must lie in their memory. That and the queue must last until a fence behind the copy has been
    /// passed.
    unsafe fn copy(&mut self, from: MemoryPtr<G::Memory>, to: MemoryPtr<G::Memory>, len: usize) -> Result;

    /// # Safety
    /// The memory and the queue must last until a fence behind the work has been passed.
    unsafe fn fill(&mut self, memory: &G::Memory, value: u8) -> Result;

    /// Starts all work so far, and gives a fence behind it.
    fn mark(&mut self) -> Result<Self::Fence>;

    /// Holds later work back until the fence has been passed.
    fn wait(&mut self, fence: &Self::Fence) -> Result;
}

pub trait Fence: Clone + Send + Sync + 'static {
    /// Returns when the fence has been passed, and the host sees all that was written before it.
    fn wait(&self) -> Result;
}
