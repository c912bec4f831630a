//! Finding the devices, and a compiler for each.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::OnceLock;

use ggml_backend::{debug, warn};
use ggml_gpu::driver::{Adapter, DriverKernels, Error, Limits, Properties, Result};

use crate::api::CUdevice_attribute::*;
use crate::api::*;
use crate::context::{Context, check, output};
use crate::cublas_lt::LazyCublasLt;
use crate::device::Device;
use crate::libraries::NVRTC;
use crate::nvrtc::{Nvrtc, Target};
use crate::tuned::TunedKernels;

/// `GGML_CUDA_MAX_DEVICES`.
const MAX_DEVICES: c_int = 16;
/// The major versions of NVRTC that the kernels are written for, the preferred one first.
const VERSIONS: [c_int; 2] = [13, 12];
/// The compute capabilities that brought `dp4a`, the tensor cores' `mma`, and `cp.async`.
const WITH_DP4A: c_int = 61;
const WITH_MMA: c_int = 75;
const WITH_ASYNC_COPIES: c_int = 80;
/// The oldest compute capability that NVRTC 13 compiles for.
const OLDEST_FOR_13: c_int = 75;
/// Words in the names of the cards with TU116 or TU117. These have `mma`, but no tensor cores to make it fast.
const WITHOUT_TENSOR_CORES: [&str; 12] =
    ["1630", "1650", "1660", "MX450", "MX550", "T400", "T500", "T550", "T600", "T1000", "T1200", "T2000"];
/// Covers the static shared memory of `entry.h` and of a fused norm, which counts against the limit of dynamic shared memory.
const ENTRY_SHARED_BYTES: usize = 256;

pub struct PhysicalDevice {
    pub handle: CUdevice,
    pub compiler: &'static Nvrtc,
    pub target: Target,
    pub cublas_lt: &'static LazyCublasLt,
    tuned_kernels: Option<TunedKernels>,
    properties: Properties,
    /// It takes time and device memory, so it waits until it is needed.
    context: OnceLock<Result<Context>>,
}

/// The devices that kernels can run on. The driver itself heeds `CUDA_VISIBLE_DEVICES`.
pub fn adapters() -> Vec<PhysicalDevice> {
    if !has_driver() {
        debug!("CUDA is absent: there is no NVIDIA driver");
        return Vec::new();
    }
    find().inspect_err(|cause| warn!("CUDA is not used: {cause}")).unwrap_or_default()
}

fn find() -> Result<Vec<PhysicalDevice>> {
    // SAFETY: the driver is loaded, every version has these functions, and those that take a pointer store to it.
    let (driver, count) = unsafe {
        match cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => {
                debug!("CUDA is absent: the driver shows no device");
                return Ok(Vec::new());
            }
            code => check(code)?,
        }
        (output(|version| cuDriverGetVersion(version))? / 1000, output(|count| cuDeviceGetCount(count))?)
    };
    // A driver does not load the code of a later major version.
    let majors: Vec<_> = VERSIONS.into_iter().filter(|&major| major <= driver).collect();
    let Some(&newest) = majors.first() else {
        return Err(Error::Other(format!("the driver has CUDA {driver}: install one with CUDA 12 or later")));
    };
    let load = |&major: &c_int| {
        let found = NVRTC.search_paths(major).into_iter().filter_map(|path| Nvrtc::load(&path).ok());
        found.into_iter().find(|compiler| compiler.version[0] == major)
    };
    let compilers = majors.iter().filter_map(load).collect::<Vec<_>>().leak();
    if compilers.is_empty() {
        let is_old = |index| capability_of(index).is_ok_and(|it| (WITH_DP4A..OLDEST_FOR_13).contains(&it));
        let major = if (0..count).any(is_old) { 12 } else { newest };
        return Err(Error::Other(format!("NVRTC is missing: {}", how_to_install(major))));
    }
    let device = |index| {
        PhysicalDevice::new(index, compilers).inspect_err(|cause| warn!("CUDA device {index} is not used: {cause}"))
    };
    Ok((0..count.min(MAX_DEVICES)).filter_map(|index| device(index).ok()).collect())
}

fn how_to_install(major: c_int) -> String {
    let package = if major == 12 { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
    format!("run `pip install {package}`, or install the CUDA {major} toolkit")
}

fn capability_of(index: c_int) -> Result<c_int> {
    // SAFETY: each call stores its answer.
    unsafe {
        let handle = output(|handle| cuDeviceGet(handle, index))?;
        let attribute = |which| output(|value| cuDeviceGetAttribute(value, which, handle));
        Ok(10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }
}

fn has_tensor_cores(capability: c_int, name: &str) -> bool {
    let lacks_them = name.split([' ', '-']).any(|word| WITHOUT_TENSOR_CORES.contains(&word));
    capability > WITH_MMA || (capability == WITH_MMA && !lacks_them)
}

/// The API tells only the version of CUDA, which many releases of the driver share. Linux tells the release.
fn driver_version() -> Result<String> {
    // SAFETY: the driver is loaded, and the call stores its answer.
    let cuda = unsafe { output(|version| cuDriverGetVersion(version)) }?;
    Ok(format!("CUDA {cuda} {}", std::fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default()))
}

fn text(call: impl FnOnce(*mut c_char, c_int) -> CUresult) -> Result<CString> {
    let mut bytes = [0u8; 256];
    check(call(bytes.as_mut_ptr().cast(), bytes.len() as c_int - 1))?;
    Ok(CStr::from_bytes_until_nul(&bytes).unwrap_or_default().into())
}

impl PhysicalDevice {
    fn new(index: c_int, compilers: &'static [Nvrtc]) -> Result<Self> {
        // SAFETY: each call stores its answer, and a text no longer than it is told.
        let (handle, description, address, bytes) = unsafe {
            let handle = output(|handle| cuDeviceGet(handle, index))?;
            let description = text(|name, len| cuDeviceGetName(name, len, handle))?;
            let address = text(|address, len| cuDeviceGetPCIBusId(address, len, handle));
            (handle, description, address, output(|bytes| cuDeviceTotalMem_v2(bytes, handle))?)
        };
        // SAFETY: the call stores its answer.
        let attribute = |which| unsafe { output(|value| cuDeviceGetAttribute(value, which, handle)) };
        let capability = capability_of(index)?;
        let refusal = |why: &str| {
            let name = description.to_string_lossy();
            Error::Other(format!("{name} has compute capability {}.{}, {why}", capability / 10, capability % 10))
        };
        if capability < WITH_DP4A {
            return Err(refusal("and the kernels need 6.1"));
        }
        let chosen = compilers.iter().find_map(|compiler| Some((compiler, compiler.target(capability)?)));
        let (compiler, target) =
            chosen.ok_or_else(|| refusal(&format!("which needs NVRTC 12: {}", how_to_install(12))))?;
        let has_tensor_cores = has_tensor_cores(capability, &description.to_string_lossy());
        let max_shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize;
        let limits = Limits {
            subgroup: 32,
            threads: 1024,
            shared_bytes: 48 << 10,
            dynamic_shared_bytes: max_shared_bytes.saturating_sub(ENTRY_SHARED_BYTES),
            groups: 65535,
            cores: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            tensor_cores: has_tensor_cores.then_some([16; 3]),
            has_int8_tensor_cores: has_tensor_cores && !ggml_gpu::plugin::is_set("GUANACO_CUDA_HALF_TILES"),
        };
        let properties = Properties {
            description,
            driver: format!("{} NVRTC {:?} {target:?}", driver_version()?, compiler.version),
            // In lower case, as Vulkan gives it, so that a device which both offer is seen to be the same.
            pci_address: address.ok().and_then(|address| CString::new(address.to_bytes().to_ascii_lowercase()).ok()),
            is_integrated: attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            maps_files: false,
            max_allocation: bytes,
            limits,
        };
        // A version that compiles for the device also has cuBLASLt's kernels for it.
        let cublas_lt = &*Box::leak(Box::new(LazyCublasLt::new(compiler.version[0])));
        let l2_cache_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize;
        let tuned_kernels = (capability >= WITH_ASYNC_COPIES).then_some(TunedKernels { l2_cache_bytes, cublas_lt });
        Ok(Self { handle, compiler, target, cublas_lt, tuned_kernels, properties, context: OnceLock::new() })
    }

    pub fn context(&self) -> Result<Context> {
        self.context.get_or_init(|| Context::of(self.handle)).clone()
    }
}

impl Adapter for PhysicalDevice {
    type Gpu = Device;

    fn properties(&self) -> &Properties {
        &self.properties
    }

    /// A device that has no room for a context has nothing free.
    fn memory(&self) -> (usize, usize) {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: both pointers are to live locals.
        let asked =
            self.context().and_then(|context| context.call(|| unsafe { cuMemGetInfo_v2(&mut free, &mut total) }));
        match asked {
            // The driver counts the page cache as used, which a model that has just been read fills.
            Ok(()) if self.properties.is_integrated && cfg!(target_os = "linux") => {
                (ggml_os::host_memory().free.min(total), total)
            }
            Ok(()) => (free, total),
            Err(_) => (0, self.properties.max_allocation),
        }
    }

    fn open(&self) -> Result<Device> {
        Device::open(self)
    }

    fn driver_kernels(&self) -> Option<&dyn DriverKernels> {
        self.tuned_kernels.as_ref().map(|kernels| kernels as _)
    }
}
