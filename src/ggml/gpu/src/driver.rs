//! What a back end must do with its API.

use std::ffi::CString;

use crate::{Launch, Source};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("out of memory")]
    OutOfMemory,
    /// The device cannot be used again.
    #[error("the device is lost ({0})")]
    Lost(String),
    #[error("its abort callback asked to stop")]
    Aborted,
    #[error("{0}")]
    Other(String),
}

pub type Result<T = ()> = std::result::Result<T, Error>;

/// What kernels are shaped by.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The threads that run in step: a power of two from 4 to 128.
    pub subgroup: usize,
    /// In a group: at least 256.
    pub threads: usize,
    /// For a group: at least 32 KiB.
    pub shared_bytes: usize,
    /// Along one side of a launch's grid.
    pub groups: usize,
    /// The groups that can run side by side, roughly.
    pub cores: usize,
    /// M, N and K of the matrix unit's products of halves, if the prelude has one. Each is 8 or 16.
    pub matrix: Option<[usize; 3]>,
    /// Whether the prelude has `multiply_bytes` too.
    pub multiplies_bytes: bool,
}

pub struct Facts {
    pub description: CString,
    /// Names the versions of the driver and of the compiler. When it changes, the device is tested again.
    pub driver: String,
    pub pci_address: Option<CString>,
    /// Whether its memory is the host's.
    pub is_integrated: bool,
    /// Whether [`Gpu::import`] takes a mapped file, and computing from one is as fast as from a copy.
    pub maps_files: bool,
    pub largest_allocation: usize,
    pub limits: Limits,
}

/// A device that has not been opened. Every program lists these, so that must be cheap.
pub trait Adapter: Send + Sync + 'static {
    type Gpu: Gpu;

    fn facts(&self) -> &Facts;

    /// Free and total bytes.
    fn memory(&self) -> (usize, usize);

    /// Called once at most.
    fn open(&self) -> Result<Self::Gpu>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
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
    fn allocate(&'static self, size: usize, place: Place) -> Result<Self::Memory>;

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

/// Dropping it frees it. No queued work uses it then.
pub trait Memory: Send + Sync + 'static {
    /// What kernels know the first byte by. It is not 0.
    fn address(&self) -> u64;

    /// What the host knows the first byte by, if it can read and write there.
    fn host(&self) -> Option<*mut u8>;

    fn size(&self) -> usize;
}

/// A byte of some memory.
pub struct Spot<'a, M> {
    pub memory: &'a M,
    pub offset: usize,
}

/// Launches that may run together, each with its compiled kernel.
pub type Wave<'a, P> = Vec<(&'a Launch, &'static P)>;

/// Work that is done in the order in which it is given. It need not start before the next `run` or `mark`. A queue is
/// idle when it is dropped.
pub trait Queue<G: Gpu>: Send + 'static {
    /// It is dropped only after it has run.
    type Recording: Send;
    type Fence: Fence;

    /// Prepares waves to be run any number of times. Each sees all that those before it wrote.
    fn record(&mut self, waves: &[Wave<G::Pipeline>]) -> Result<Self::Recording>;

    fn run(&mut self, recording: &Self::Recording) -> Result;

    fn copy(&mut self, from: Spot<G::Memory>, to: Spot<G::Memory>, len: usize) -> Result;

    fn fill(&mut self, memory: &G::Memory, value: u8) -> Result;

    /// Starts all work so far, and gives a fence behind it.
    fn mark(&mut self) -> Result<Self::Fence>;

    /// Holds later work back until the fence has been passed.
    fn wait(&mut self, fence: &Self::Fence) -> Result;
}

pub trait Fence: Clone + Send + Sync + 'static {
    /// Returns when it has been passed, and the host sees all that was written before it.
    fn wait(&self) -> Result;
}
