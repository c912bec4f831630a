//! The CPU's registration and device.

use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::{LazyLock, OnceLock};

use ggml_abi::{Tensor, ggml_backend_dev_caps, ggml_backend_dev_type, ggml_backend_feature};
use ggml_backend::implement::{DeviceImpl, RegistrationImpl};
use ggml_backend::{Backend, Buffer, BufferType, Device, Owned, Registration, host};
use ggml_simd::PANEL_ROWS;

use crate::plan::{self, Step};
use crate::{backend, features, repack, system};

pub fn registration() -> Registration {
    static REGISTRATION: LazyLock<Registration> = LazyLock::new(|| Registration::new(CpuRegistration(OnceLock::new())));
    *REGISTRATION
}

struct CpuRegistration(OnceLock<[Device; 1]>);

impl RegistrationImpl for CpuRegistration {
    fn name(&self) -> &CStr {
        c"CPU"
    }

    fn devices(&self, this: Registration) -> &[Device] {
        self.0.get_or_init(|| [Device::new(this, CpuDevice { description: OnceLock::new() })])
    }

    fn procedure(&self, name: &CStr) -> *mut c_void {
        match name.to_bytes() {
            b"ggml_backend_set_n_threads" => backend::set_n_threads as _,
            b"ggml_backend_set_abort_callback" => backend::set_abort_callback as _,
            b"ggml_backend_cpu_set_use_ref" => backend::set_use_ref as _,
            b"ggml_backend_cpu_set_threadpool" => backend::set_threadpool as _,
            b"ggml_threadpool_new" => backend::new_pool as _,
            b"ggml_threadpool_free" => backend::free_pool as _,
            b"ggml_backend_cpu_numa_init" => system::numa_init as _,
            b"ggml_backend_cpu_is_numa" => system::is_numa as _,
            b"ggml_backend_dev_get_extra_bufts" => extra_buffer_types as _,
            b"ggml_backend_get_features" => feature_list as _,
            b"guanaco_repack_row_chunk" => repack_row_chunk as _,
            b"guanaco_dev_is_batch_invariant" => is_batch_invariant as _,
            _ => ptr::null_mut(),
        }
    }
}

extern "C" fn extra_buffer_types(device: Device) -> *const Option<BufferType> {
    static LIST: OnceLock<[Option<BufferType>; 2]> = OnceLock::new();
    LIST.get_or_init(|| [Some(repack::buffer_type(device)), None]).as_ptr()
}

extern "C" fn feature_list(_: Registration) -> *const ggml_backend_feature {
    struct List(Vec<ggml_backend_feature>);
    // SAFETY: the pointers are to constant strings.
    unsafe impl Send for List {}
    // SAFETY: nothing writes to the list or to the constant strings.
    unsafe impl Sync for List {}
    static LIST: LazyLock<List> = LazyLock::new(|| {
        let names = features::in_use().chain([c"REPACK"]);
        let present = names.map(|name| ggml_backend_feature { name: name.as_ptr(), value: c"1".as_ptr() });
        List(present.chain([ggml_backend_feature { name: ptr::null(), value: ptr::null() }]).collect())
    });
    LIST.0.as_ptr()
}

/// A repacked tensor may be set in pieces, and that is fastest in multiples of this many rows.
extern "C" fn repack_row_chunk() -> i64 {
    PANEL_ROWS as i64
}

extern "C" fn is_batch_invariant(_: Device) -> bool {
    true
}

struct CpuDevice {
    description: OnceLock<CString>,
}

impl DeviceImpl for CpuDevice {
    fn name(&self) -> &CStr {
        c"CPU"
    }

    fn description(&self) -> &CStr {
        self.description
            .get_or_init(|| system::processor_name().and_then(|name| CString::new(name).ok()).unwrap_or(c"CPU".into()))
    }

    fn memory(&self) -> (usize, usize) {
        let memory = ggml_os::host_memory();
        (memory.free, memory.total)
    }

    fn kind(&self) -> ggml_backend_dev_type {
        ggml_backend_dev_type::CPU
    }

    fn capabilities(&self) -> ggml_backend_dev_caps {
        ggml_backend_dev_caps { buffer_from_host_ptr: true, mmap_support: true, ..Default::default() }
    }

    fn init(&self, this: Device, _params: Option<&CStr>) -> Option<Owned<Backend>> {
        Some(backend::new(this))
    }

    fn buffer_type(&self, _this: Device) -> BufferType {
        host::buffer_type()
    }

    /// Loaders ask with a weight that has no memory yet, to learn whether to repack it. One that has been repacked
    /// serves for anything.
    fn supports(&self, node: Tensor) -> bool {
        let is_usable = |source: Tensor| {
            !repack::holds(source)
                || !source.data().is_null()
                || (repack::is_repacked(source) && plan::reads_panels(node, source))
        };
        node.op().is_empty() || (Step::unfused(node).is_some() && node.sources().all(is_usable))
    }

    fn can_use(&self, this: Device, memory: BufferType) -> bool {
        memory.is_host() || memory == repack::buffer_type(this)
    }

    unsafe fn wrap_host_memory(&self, memory: *mut [u8], _max_tensor_size: usize) -> Option<Owned<Buffer>> {
        // SAFETY: the caller has promised that the memory outlives the buffer.
        Some(unsafe { host::wrap(memory) })
    }
}
