//! Finding the devices, and a compiler for each.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::OnceLock;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::*;
use ggml_backend::{debug, warn};
use ggml_gpu::driver::{Adapter, Error, Limits, Properties, Result};

use crate::context::{Context, check, output};
use crate::device::Device;
use crate::nvrtc::{self, Nvrtc, Target};

/// `GGML_CUDA_MAX_DEVICES`.
const MAX_DEVICES: c_int = 16;
/// The major versions of NVRTC that the kernels are written for, the preferred one first.
const VERSIONS: [c_int; 2] = [13, 12];
/// The compute capabilities that brought `dp4a` and the tensor cores' `mma`.
const WITH_DP4A: c_int = 61;
const WITH_MMA: c_int = 75;
/// Covers the static shared memory of `entry.h`, which counts against the limit of dynamic shared memory.
const ENTRY_SHARED_BYTES: usize = 256;

pub struct PhysicalDevice {
    pub handle: CUdevice,
    pub compiler: &'static Nvrtc,
    pub target: Target,
    properties: Properties,
    /// It takes time and device memory, so it waits until it is needed.
    context: OnceLock<Result<Context>>,
}

/// The devices that kernels can run on. The driver itself heeds `CUDA_VISIBLE_DEVICES`.
pub fn adapters() -> Vec<PhysicalDevice> {
    // SAFETY: the system's driver is trusted.
    if !unsafe { is_culib_present() } {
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
        let found = nvrtc::search_paths(major).into_iter().filter_map(|path| Nvrtc::load(&path).ok());
        found.into_iter().find(|compiler| compiler.version[0] == major)
    };
    let compilers = majors.iter().filter_map(load).collect::<Vec<_>>().leak();
    if compilers.is_empty() {
        let package = if newest == 12 { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
        return Err(Error::Other(format!(
            "NVRTC is missing: install the CUDA {newest} toolkit, or run `pip install {package}` and set GUANACO_NVRTC \
             to the path of its libnvrtc.so.{newest}"
        )));
    }
    let device = |index| {
        PhysicalDevice::new(index, compilers).inspect_err(|cause| warn!("CUDA device {index} is not used: {cause}"))
    };
    Ok((0..count.min(MAX_DEVICES)).filter_map(|index| device(index).ok()).collect())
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
        let capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let refusal = |why: &str| {
            let name = description.to_string_lossy();
            Error::Other(format!("{name} has compute capability {}.{}, {why}", capability / 10, capability % 10))
        };
        if capability < WITH_DP4A {
            return Err(refusal("and the kernels need 6.1"));
        }
        let chosen = compilers.iter().find_map(|compiler| Some((compiler, compiler.target(capability)?)));
        let (compiler, target) = chosen.ok_or_else(|| refusal("which needs NVRTC 12"))?;
        let max_shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize;
        let limits = Limits {
            subgroup: 32,
            threads: 1024,
            shared_bytes: 48 << 10,
            dynamic_shared_bytes: max_shared_bytes.saturating_sub(ENTRY_SHARED_BYTES),
            groups: 65535,
            cores: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            tensor_cores: (capability >= WITH_MMA).then_some([16; 3]),
            has_int8_tensor_cores: capability >= WITH_MMA && !ggml_gpu::plugin::is_set("GUANACO_CUDA_HALF_TILES"),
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
        Ok(Self { handle, compiler, target, properties, context: OnceLock::new() })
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
        asked.map_or((0, self.properties.max_allocation), |()| (free, total))
    }

    fn open(&self) -> Result<Device> {
        Device::open(self)
    }
}
