//! `ggml-cuda.h`.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::{ptr, slice};

use ggml_abi::{Tensor, ggml_guid, ggml_type};
use ggml_backend::transfer::{Rows, read_rows, write_rows};
use ggml_backend::{Backend, Buffer, BufferType, Device, Owned, Registration};
use ggml_gpu::plugin;

static GUID: ggml_guid = *b"guanaco: CUDA   ";

/// What the caller has had pinned, by its address.
static REGISTERED: Mutex<BTreeMap<usize, Owned<Buffer>>> = Mutex::new(BTreeMap::new());

fn device(index: c_int) -> Option<Device> {
    ggml_backend_cuda_reg().device(index.try_into().ok()?)
}

/// The registration of the CUDA devices. It is empty without NVIDIA's driver or NVRTC.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_cuda_reg() -> Registration {
    static REGISTRATION: LazyLock<Registration> = LazyLock::new(|| {
        plugin::share_log();
        ggml_gpu::registration(c"CUDA", &GUID, crate::adapter::adapters)
    });
    *REGISTRATION
}

/// Starts a backend on a device, or returns NULL.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_cuda_init(device: c_int) -> Option<Backend> {
    self::device(device)?.init(None).map(Owned::release)
}

#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_is_cuda(backend: Option<Backend>) -> bool {
    plugin::has_guid(backend, &GUID)
}

#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_cuda_get_device_count() -> c_int {
    ggml_backend_cuda_reg().device_count() as c_int
}

/// Writes the device's name, cut to fit. It is empty if there is no such device.
///
/// # Safety
/// `description` must have room for `description_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_backend_cuda_get_device_description(
    device: c_int,
    description: *mut c_char,
    description_size: usize,
) {
    // SAFETY: the caller gives room for `description_size` bytes.
    unsafe { plugin::describe(self::device(device), description, description_size) }
}

/// Stores the device's free and total bytes, or zeros if there is no such device.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_cuda_get_device_memory(
    device: c_int,
    free: Option<&mut usize>,
    total: Option<&mut usize>,
) {
    plugin::report_memory(self::device(device), free, total);
}

/// A device's own memory, or NULL if there is no such device.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_cuda_buffer_type(device: c_int) -> Option<BufferType> {
    self::device(device).map(Device::buffer_type)
}

/// Pinned memory, which the first device copies from and to without staging. NULL if there is no device.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_cuda_host_buffer_type() -> Option<BufferType> {
    device(0)?.host_buffer_type()
}

/// Pins the caller's memory for the first device, and says whether it did. It does so only if the variable
/// `GGML_CUDA_REGISTER_HOST` is set.
///
/// # Safety
/// The memory must stay valid until it is unregistered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_backend_cuda_register_host_buffer(buffer: *mut c_void, size: usize) -> bool {
    let Some(first) = device(0) else { return false };
    if !plugin::is_set("GGML_CUDA_REGISTER_HOST") || buffer.is_null() {
        return false;
    }
    let bytes = ptr::slice_from_raw_parts_mut(buffer.cast(), size);
    // SAFETY: the caller keeps the memory valid until it is unregistered, which drops the buffer.
    let Some(pinned) = (unsafe { first.wrap_host_memory(bytes, size) }) else { return false };
    REGISTERED.lock().unwrap_or_else(PoisonError::into_inner).insert(buffer.addr(), pinned);
    true
}

/// Waits for the first device, and unpins memory. It ignores an address that is not registered.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_cuda_unregister_host_buffer(buffer: *mut c_void) {
    REGISTERED.lock().unwrap_or_else(PoisonError::into_inner).remove(&buffer.addr());
}

/// Waits for the backends, and replaces the tensor of each by the sum of all, which the host computes. Returns false
/// and changes nothing unless the tensors are allocated, contiguous, F32 and of one shape, and no device is lost.
///
/// # Safety
/// Each array must have `n_backends` entries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_backend_cuda_allreduce_tensor(
    backends: *mut Option<Backend>,
    tensors: *mut Option<Tensor>,
    n_backends: usize,
) -> bool {
    if backends.is_null() || tensors.is_null() {
        return false;
    }
    // SAFETY: the caller gives `n_backends` entries in each array.
    let members =
        unsafe { slice::from_raw_parts(backends, n_backends).iter().zip(slice::from_raw_parts(tensors, n_backends)) };
    let members: Option<Vec<_>> = members.map(|(&backend, &tensor)| backend.zip(tensor)).collect();
    members.and_then(|members| add_up(&members)).is_some()
}

fn add_up(members: &[(Backend, Tensor)]) -> Option<()> {
    let first = members.first()?.1;
    let fits = |tensor: Tensor| {
        let is_allocated = Buffer::of(tensor).is_some() && !tensor.data().is_null();
        is_allocated && tensor.ty() == ggml_type::F32 && tensor.is_contiguous() && tensor.ne() == first.ne()
    };
    if !members.iter().all(|&(_, tensor)| fits(tensor)) {
        return None;
    }
    let zeros = || {
        let len = first.n_elements();
        let mut values = Vec::new();
        values.try_reserve_exact(len).ok()?;
        values.resize(len, 0f32);
        Some(values)
    };
    let mut sums = zeros()?;
    let mut terms = zeros()?;
    let all = || Rows::one(0, first.n_bytes());
    for &(backend, tensor) in members {
        backend.synchronize();
        // SAFETY: the vector is as long as the tensor.
        unsafe { read_rows(tensor, terms.as_mut_ptr().cast(), all()) };
        if backend.has_failed() {
            return None;
        }
        for (sum, term) in sums.iter_mut().zip(&terms) {
            *sum += term;
        }
    }
    for &(_, tensor) in members {
        // SAFETY: the vector is as long as the tensor.
        unsafe { write_rows(tensor, sums.as_ptr().cast(), all()) };
    }
    Some(())
}
