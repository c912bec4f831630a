//! An open card.

use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::*;
use ggml_backend::debug;
use ggml_gpu::Source;
use ggml_gpu::disk_cache::Entry;
use ggml_gpu::driver::{Error, Gpu, Place, Result};

use crate::adapter::Card;
use crate::context::{Context, Handle, output};
use crate::memory::Allocation;
use crate::nvrtc::{Nvrtc, Target};
use crate::queue::Stream;

const PRELUDE: &str = concat!(
    include_str!("../../../../kernels/cuda/vectors.h"),
    include_str!("../../../../kernels/cuda/instructions.h"),
    include_str!("../../../../kernels/cuda/prelude.h"),
);
const ENTRY: &str = include_str!("../../../../kernels/cuda/entry.h");

pub type Function = Handle<CUfunc_st>;

pub struct Device {
    pub context: Context,
    compiler: &'static Nvrtc,
    target: Target,
}

/// Lets a card and those that were opened before it reach each other's memory. Without that, the driver passes their
/// copies through the host.
fn join_peers(card: CUdevice, context: Context) {
    static OPEN: Mutex<Vec<(CUdevice, Context)>> = Mutex::new(Vec::new());
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    for &other in open.iter() {
        for (from, to) in [((card, context), other), (other, (card, context))] {
            // SAFETY: both contexts are valid.
            if let Err(cause) = from.1.call(|| unsafe { cuCtxEnablePeerAccess(to.1.0, 0) }) {
                debug!("CUDA card {} cannot reach card {}: {cause}", from.0, to.0);
            }
        }
    }
    open.push((card, context));
}

impl Device {
    pub fn open(card: &Card) -> Result<Self> {
        let context = card.context()?;
        // On request, since some mainboards offer it and then lose the data.
        if crate::is_set("GGML_CUDA_P2P") {
            join_peers(card.handle, context);
        }
        Ok(Self { context, compiler: card.compiler, target: card.target })
    }
}

impl Gpu for Device {
    type Memory = Allocation;
    type Pipeline = Function;
    type Queue = Stream;

    fn allocate(&'static self, size: usize, place: Place) -> Result<Allocation> {
        Allocation::new(self.context, size, place)
    }

    unsafe fn import(&'static self, memory: *mut [u8]) -> Result<Allocation> {
        // SAFETY: the caller's promise.
        unsafe { Allocation::register(self.context, memory) }
    }

    fn compile(&'static self, source: &Source) -> Result<Function> {
        let text = source.text(PRELUDE) + ENTRY;
        let image = Entry::new(&format!("NVRTC {:?} {:?}\n{text}", self.compiler.version, self.target))
            .read_or(|| self.compiler.compile(&text, self.target, &[]).map(|(image, _)| image))
            .map_err(|cause| Error::Other(format!("{} does not compile: {cause}", source.file)))?;
        // SAFETY: the image is NVRTC's, and each call stores its result. The module is never unloaded.
        self.context.enter(|| unsafe {
            let module = output(|module| cuModuleLoadData(module, image.as_ptr().cast()))?;
            output(|function| cuModuleGetFunction(function, module, c"entry".as_ptr())).map(Handle)
        })
    }

    fn queue(&'static self) -> Result<Stream> {
        Stream::new(self.context)
    }

    /// All cards share one space of addresses, and a stream can wait for an event of any.
    fn reaches(&self, _: &Self) -> bool {
        true
    }
}
