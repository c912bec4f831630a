//! An open device.

use std::ffi::c_int;
use std::sync::{Mutex, OnceLock, PoisonError};

use ggml_backend::debug;
use ggml_gpu::disk_cache::CacheFile;
use ggml_gpu::driver::{Error, Gpu, MemoryKind, Result};
use ggml_gpu::{LaunchAttributes, Source};

use crate::adapter::PhysicalDevice;
use crate::api::*;
use crate::context::{Context, Handle, check, output};
use crate::cublas_lt::{self, LazyCublasLt, Multiplier};
use crate::memory::Allocation;
use crate::nvrtc::{Nvrtc, OPTIONS, Target};
use crate::queue::Stream;

const PRELUDE: &str = concat!(
    include_str!("../../../../kernels/cuda/vectors.h"),
    include_str!("../../../../kernels/cuda/instructions.h"),
    include_str!("../../../../kernels/cuda/prelude.h"),
);
const ENTRY: &str = include_str!("../../../../kernels/cuda/entry.h");

pub type Function = Handle<CUfunc_st>;

pub enum Pipeline {
    Kernel(Function),
    CublasLt(Multiplier),
}

pub struct Device {
    pub context: Context,
    compiler: &'static Nvrtc,
    target: Target,
    cublas_lt: &'static LazyCublasLt,
    multiplier: OnceLock<Result<Multiplier>>,
}

#[derive(Clone, Copy)]
struct Peer {
    device: CUdevice,
    context: Context,
}

/// Lets a device and those that were opened before it reach each other's memory. Without that, the driver passes their
/// copies through the host.
fn join_peers(new: Peer) {
    static OPEN: Mutex<Vec<Peer>> = Mutex::new(Vec::new());
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    for &other in open.iter() {
        for [from, to] in [[new, other], [other, new]] {
            // SAFETY: both are primary contexts, which are never released.
            if let Err(cause) = from.context.call(|| unsafe { cuCtxEnablePeerAccess(to.context.0, 0) }) {
                debug!("CUDA device {} cannot reach device {}: {cause}", from.device, to.device);
            }
        }
    }
    open.push(new);
}

fn function_attributes(attributes: LaunchAttributes) -> Vec<(CUfunction_attribute, c_int)> {
    use CUfunction_attribute::*;
    let mut values = Vec::new();
    // Without this, a launch fails if its static and dynamic shared memory exceed 48 KiB together.
    if attributes.dynamic_shared_bytes > 0 {
        values.push((CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, attributes.dynamic_shared_bytes as c_int));
    }
    if let Some(percent) = attributes.shared_carveout_percent {
        values.push((CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, percent.into()));
    }
    values
}

impl Device {
    pub fn open(device: &PhysicalDevice) -> Result<Self> {
        let context = device.context()?;
        // On request, since some mainboards offer it and then lose the data.
        if ggml_gpu::plugin::is_set("GGML_CUDA_P2P") {
            join_peers(Peer { device: device.handle, context });
        }
        let PhysicalDevice { compiler, target, cublas_lt, .. } = *device;
        Ok(Self { context, compiler, target, cublas_lt, multiplier: OnceLock::new() })
    }

    fn multiplier(&self) -> Result<Multiplier> {
        let library = self.cublas_lt.get().ok_or_else(|| Error::Other("cuBLASLt is missing".into()))?;
        self.multiplier.get_or_init(|| self.context.enter(|| library.multiplier())).clone()
    }
}

impl Gpu for Device {
    type Memory = Allocation;
    type Pipeline = Pipeline;
    type Queue = Stream;

    fn allocate(&'static self, size: usize, kind: MemoryKind) -> Result<Allocation> {
        Allocation::new(self.context, size, kind)
    }

    unsafe fn import(&'static self, memory: *mut [u8]) -> Result<Allocation> {
        // SAFETY: the caller keeps the memory valid until the result is dropped.
        unsafe { Allocation::register(self.context, memory) }
    }

    fn compile(&'static self, source: &Source) -> Result<Pipeline> {
        if source.file == cublas_lt::CALL {
            return self.multiplier().map(Pipeline::CublasLt);
        }
        let text = source.text(PRELUDE) + ENTRY;
        let image = CacheFile::new(&format!("NVRTC {:?} {:?} {OPTIONS:?}\n{text}", self.compiler.version, self.target))
            .read_or(|| self.compiler.compile(&text, self.target, &[]).map(|(image, _)| image))
            .map_err(|cause| Error::Other(format!("{} does not compile: {cause}", source.file)))?;
        // SAFETY: the image is NVRTC's, and each call stores its result. The module is never unloaded.
        self.context.enter(|| unsafe {
            let module = output(|module| cuModuleLoadData(module, image.as_ptr().cast()))?;
            let function = output(|function| cuModuleGetFunction(function, module, c"entry".as_ptr()))?;
            for (attribute, value) in function_attributes(source.attributes) {
                check(cuFuncSetAttribute(function, attribute, value))?;
            }
            Ok(Pipeline::Kernel(Handle(function)))
        })
    }

    fn queue(&'static self) -> Result<Stream> {
        Stream::new(self.context)
    }

    /// All devices share one space of addresses, and a stream can wait for an event of any.
    fn reaches(&self, _: &Self) -> bool {
        true
    }
}
