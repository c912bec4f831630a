//! Buffers in plain host memory.
//!
//! Their `context` is the memory's address: plug-ins wrap pinned memory with [`wrap`], replace `free_buffer`, and
//! expect to find it there.

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};
use std::sync::LazyLock;

use ggml_abi::{TENSOR_ALIGNMENT, Tensor, ggml_backend_buffer_i, ggml_backend_buffer_t, ggml_tensor};

use crate::implement::BufferTypeImpl;
use crate::{Buffer, BufferType, Owned, error, require};

/// A cache line, and the widest vector.
const ALIGNMENT: usize = 64;

const HUGE_PAGE: usize = 2 << 20;

/// Uninitialised memory, aligned to 64 bytes. `None` for no bytes, or more than there are.
///
/// Large blocks ask for transparent huge pages. No page is touched.
pub fn allocate(size: usize) -> Option<NonNull<u8>> {
    let alignment = if size >= HUGE_PAGE { HUGE_PAGE } else { ALIGNMENT };
    if size == 0 {
        return None;
    }
    let memory = ggml_os::allocate(size, alignment)?;
    #[cfg(target_os = "linux")]
    if size >= HUGE_PAGE {
        // SAFETY: the range is ours, and this advice does not change its contents.
        unsafe { libc::madvise(memory.as_ptr(), size - size % HUGE_PAGE, libc::MADV_HUGEPAGE) };
    }
    Some(memory.cast())
}

/// # Safety
/// The memory must come from [`allocate`], or be null, and not be used again.
pub unsafe fn deallocate(memory: *mut u8, _size: usize) {
    // SAFETY: the memory is from `allocate` or null, and the caller is done with it.
    unsafe { ggml_os::deallocate(memory.cast()) }
}

struct HostMemory(&'static CStr);

impl BufferTypeImpl for HostMemory {
    fn name(&self) -> &CStr {
        self.0
    }

    fn alloc(&self, this: BufferType, size: usize) -> Option<Owned<Buffer>> {
        let Some(memory) = allocate(size) else {
            error!("not enough memory for a buffer of {size} bytes");
            return None;
        };
        let iface = ggml_backend_buffer_i { free_buffer: Some(free), clear: Some(clear_lazily), ..functions() };
        // SAFETY: the context is `size` bytes from `allocate`.
        Some(unsafe { Buffer::from_parts(this, iface, memory.as_ptr().cast(), size) })
    }

    fn alignment(&self) -> usize {
        TENSOR_ALIGNMENT
    }

    fn is_host(&self) -> bool {
        true
    }
}

/// Ordinary memory, which belongs to no device.
pub fn buffer_type() -> BufferType {
    static TYPE: LazyLock<BufferType> = LazyLock::new(|| BufferType::new(None, HostMemory(c"CPU")));
    *TYPE
}

/// A buffer over the caller's memory, such as a mapped file.
///
/// # Safety
/// The memory must stay valid while the buffer is in use.
pub unsafe fn wrap(memory: *mut [u8]) -> Owned<Buffer> {
    static TYPE: LazyLock<BufferType> = LazyLock::new(|| BufferType::new(None, HostMemory(c"CPU_Mapped")));
    require!(
        memory.addr().is_multiple_of(TENSOR_ALIGNMENT),
        "a buffer's memory must be aligned to {TENSOR_ALIGNMENT} bytes"
    );
    // SAFETY: the context is the memory's address, and nothing frees it.
    unsafe { Buffer::from_parts(*TYPE, functions(), memory.cast(), memory.len()) }
}

fn functions() -> ggml_backend_buffer_i {
    ggml_backend_buffer_i {
        get_base: Some(base),
        memset_tensor: Some(fill),
        set_tensor: Some(write),
        get_tensor: Some(read),
        cpy_tensor: Some(copy),
        clear: Some(clear),
        ..Default::default()
    }
}

unsafe extern "C" fn free(buffer: ggml_backend_buffer_t) {
    // SAFETY: only `alloc` installs this function, and a buffer is freed once.
    unsafe { deallocate((*buffer).context.cast(), (*buffer).size) }
}

unsafe extern "C" fn base(buffer: ggml_backend_buffer_t) -> *mut c_void {
    // SAFETY: the interface passes a valid buffer.
    unsafe { (*buffer).context }
}

unsafe extern "C" fn clear(buffer: ggml_backend_buffer_t, value: u8) {
    // SAFETY: the context is the buffer's memory.
    unsafe { (*buffer).context.write_bytes(value, (*buffer).size) }
}

/// Zeroes whole pages by giving them back, so that a cache takes memory only as it fills.
unsafe extern "C" fn clear_lazily(buffer: ggml_backend_buffer_t, value: u8) {
    // SAFETY: the context is the buffer's memory, which `allocate` made private, anonymous and aligned to its pages.
    unsafe {
        let memory = (*buffer).context;
        let size = (*buffer).size;
        #[cfg(target_os = "linux")]
        let done = Some(size - size % HUGE_PAGE)
            .filter(|&pages| value == 0 && pages > 0 && libc::madvise(memory, pages, libc::MADV_DONTNEED) == 0)
            .unwrap_or(0);
        #[cfg(not(target_os = "linux"))]
        let done = 0;
        memory.add(done).write_bytes(value, size - done);
    }
}

unsafe extern "C" fn fill(_: ggml_backend_buffer_t, tensor: *mut ggml_tensor, value: u8, offset: usize, size: usize) {
    // SAFETY: the interface passes a range of a tensor in this buffer.
    unsafe { (*tensor).data.add(offset).write_bytes(value, size) }
}

unsafe extern "C" fn write(
    _: ggml_backend_buffer_t,
    tensor: *mut ggml_tensor,
    data: *const c_void,
    offset: usize,
    size: usize,
) {
    // SAFETY: as in `fill`, and `data` has `size` bytes.
    unsafe { ptr::copy(data, (*tensor).data.add(offset), size) }
}

unsafe extern "C" fn read(
    _: ggml_backend_buffer_t,
    tensor: *const ggml_tensor,
    data: *mut c_void,
    offset: usize,
    size: usize,
) {
    // SAFETY: as in `write`.
    unsafe { ptr::copy((*tensor).data.add(offset), data, size) }
}

unsafe extern "C" fn copy(_: ggml_backend_buffer_t, src: *const ggml_tensor, dst: *mut ggml_tensor) -> bool {
    // SAFETY: the interface passes valid tensors of one layout, `dst` in this buffer.
    unsafe {
        let src = Tensor::from_raw(src).filter(|&src| Buffer::of(src).is_some_and(Buffer::is_host));
        src.inspect(|src| ptr::copy(src.data(), (*dst).data.cast(), src.n_bytes())).is_some()
    }
}
