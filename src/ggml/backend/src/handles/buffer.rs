//! Buffer types and buffers.

use std::ffi::{CStr, c_int, c_void};
use std::fmt;

use ggml_abi::*;

use super::{Aliased, Device, Free, Owned, Status, own, status, text};
use crate::exception::{catch_logged, catch_status};
use crate::implement::entry;
use crate::{abort, require};

handle! {
    /// A buffer type: a kind of memory. It lives as long as its device.
    pub struct BufferType(ggml_backend_buffer_type);
}

impl BufferType {
    pub fn name(&self) -> &CStr {
        text(self, call!(self.get_name()))
    }

    /// `None` for plain host memory.
    pub fn device(self) -> Option<Device> {
        adopt!(Device, field!(self.device))
    }

    /// `None` if there is not enough memory.
    pub fn alloc(self, size: usize) -> Option<Owned<Buffer>> {
        if size == 0 {
            // SAFETY: an empty buffer's functions are never called.
            return Some(unsafe { Buffer::from_parts(self, Default::default(), std::ptr::null_mut(), 0) });
        }
        own(adopt!(Buffer, catch_logged("allocate a buffer", || call!(self.alloc_buffer(size)))?))
    }

    /// Has the buffer type allocate and place several tensors itself. The outer `None` means that it cannot.
    ///
    /// # Safety
    /// As for [`Owned::aliased`].
    pub unsafe fn alloc_buffer_n(self, tensors: &[Tensor]) -> Option<Option<Aliased<Buffer>>> {
        // The function does not write to the list.
        let alloc = || try_call!(self.alloc_buffer_n(tensors.as_ptr().cast_mut().cast(), tensors.len() as c_int));
        let buffer = catch_logged("allocate a buffer", alloc).unwrap_or(Some(std::ptr::null_mut()))?;
        Some(own(adopt!(Buffer, buffer)).map(Aliased))
    }

    /// The bytes that [`alloc_buffer_n`](Self::alloc_buffer_n) would take, if the buffer type says.
    pub fn alloc_size_n(self, tensors: &[Tensor]) -> Option<usize> {
        try_call!(self.get_alloc_size_n(tensors.as_ptr().cast_mut().cast(), tensors.len() as c_int))
    }

    pub fn alignment(self) -> usize {
        call!(self.get_alignment())
    }

    /// The size of the largest buffer.
    pub fn max_size(self) -> usize {
        try_call!(self.get_max_size()).unwrap_or(usize::MAX)
    }

    /// The bytes that a tensor takes in a buffer.
    pub fn alloc_size(self, tensor: Tensor) -> usize {
        try_call!(self.get_alloc_size(tensor.as_ptr())).unwrap_or_else(|| tensor.n_bytes())
    }

    /// Whether a tensor's `data` points to its ordinary layout in host memory.
    pub fn is_host(self) -> bool {
        try_call!(self.is_host()).unwrap_or(false)
    }
}

impl fmt::Display for BufferType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name().to_string_lossy().fmt(formatter)
    }
}

handle! {
    /// A block of memory that holds tensors.
    pub struct Buffer(ggml_backend_buffer);
}

impl Buffer {
    /// # Safety
    /// The functions must keep the interface's promises when given a buffer with this `context` and `size`.
    pub unsafe fn from_parts(
        ty: BufferType,
        iface: ggml_backend_buffer_i,
        context: *mut c_void,
        size: usize,
    ) -> Owned<Self> {
        let usage = ggml_backend_buffer_usage::ANY.into();
        let raw = Box::leak(Box::new(ggml_backend_buffer { iface, buft: ty.as_ptr(), context, size, usage }));
        Owned(Self(raw.into()))
    }

    /// The buffer that holds a tensor's memory, which for a view is that of its owner.
    pub fn of(tensor: Tensor) -> Option<Self> {
        adopt!(Self, tensor.owner().buffer())
    }

    /// The tensor's own `buffer` field, which a view has only once it is initialised.
    pub fn recorded_in(tensor: Tensor) -> Option<Self> {
        adopt!(Self, tensor.buffer())
    }

    pub fn buffer_type(self) -> BufferType {
        adopt!(BufferType, field!(self.buft)).unwrap_or_else(|| abort!("a buffer has no type"))
    }

    pub fn size(self) -> usize {
        field!(self.size)
    }

    pub fn is_host(self) -> bool {
        self.buffer_type().is_host()
    }

    /// Null if the buffer is empty or has several parts.
    pub fn base(self) -> *mut u8 {
        let base = if self.size() > 0 { try_call!(self.get_base()) } else { None };
        base.map_or(std::ptr::null_mut(), <*mut c_void>::cast)
    }

    pub fn usage(self) -> CEnum<ggml_backend_buffer_usage> {
        field!(self.usage)
    }

    /// Marks the buffer and, if it has several parts, each of those.
    pub fn set_usage(self, usage: CEnum<ggml_backend_buffer_usage>) {
        // SAFETY: a handle's struct is valid, and any value of this field is.
        unsafe { (*self.as_ptr()).usage = usage };
        for part in self.parts().unwrap_or_default() {
            part.set_usage(usage);
        }
    }

    pub fn clear(self, value: u8) {
        if self.size() > 0 {
            call!(self.clear(value));
        }
    }

    /// Makes the buffer forget the tensors in it.
    pub fn reset(self) {
        try_call!(self.reset());
    }

    /// Tells the buffer of a tensor that lies in it.
    pub fn init_tensor(self, tensor: Tensor) -> Status {
        catch_status("place a tensor", || try_call!(self.init_tensor(tensor.as_ptr())).map_or(Ok(()), status))
    }

    /// Gives a tensor the memory at `offset`.
    pub fn place(self, tensor: Tensor, offset: usize) -> Status {
        require!(
            tensor.buffer().is_null() && tensor.data().is_null() && tensor.view_src().is_none(),
            "{tensor:?} already has memory"
        );
        let end = offset.checked_add(self.buffer_type().alloc_size(tensor));
        require!(
            end.is_some_and(|end| end <= self.size()),
            "{tensor:?} does not fit at byte {offset} of a buffer of {}",
            self.size()
        );
        // SAFETY: the tensor lies within the buffer.
        unsafe { tensor.set_storage(self.as_ptr(), self.base().wrapping_add(offset)) };
        self.init_tensor(tensor)
    }

    /// Points a view at its owner's memory, now that the owner has some.
    pub fn place_view(view: Tensor) -> Status {
        let (Some(owner), Some(buffer)) = (view.view_src(), Self::of(view)) else {
            abort!("{view:?} is not a view of a tensor in a buffer")
        };
        // SAFETY: a view lies within its owner.
        unsafe { view.set_storage(buffer.as_ptr(), owner.data().wrapping_add(view.view_offs())) };
        buffer.init_tensor(view)
    }
}

impl Free for Buffer {
    unsafe fn free(self) {
        catch_logged("free a buffer", || try_call!(self.free_buffer()));
        // SAFETY: every buffer's struct comes from `from_parts`, and the caller is done with it.
        drop(unsafe { Box::from_raw(self.as_ptr()) });
    }
}

/// A buffer of several parts, for more tensors than one buffer of the type can hold.
impl Buffer {
    pub fn from_buffers(parts: Vec<Aliased<Buffer>>) -> Aliased<Self> {
        require!(!parts.is_empty(), "a buffer of several parts needs at least one");
        let ty = parts[0].buffer_type();
        let size = parts.iter().map(|part| part.size()).sum();
        let iface =
            ggml_backend_buffer_i { free_buffer: Some(free_parts), clear: entry!(clear_parts), ..Default::default() };
        // SAFETY: the context is what the two functions expect, and no tensor can be placed without a base.
        Aliased(unsafe { Self::from_parts(ty, iface, Box::into_raw(Box::new(parts)).cast(), size) })
    }

    /// `None` for an ordinary buffer.
    pub fn parts(&self) -> Option<&[Aliased<Buffer>]> {
        let has_parts = std::ptr::fn_addr_eq(field!(self.iface.free_buffer)?, free_parts as unsafe extern "C" fn(_));
        let context = field!(self.context).cast::<Vec<Aliased<Buffer>>>();
        // SAFETY: only `from_buffers` installs that function.
        has_parts.then(|| unsafe { (*context).as_slice() })
    }
}

#[inline(never)]
unsafe extern "C" fn free_parts(buffer: ggml_backend_buffer_t) {
    // SAFETY: `from_buffers` made the context, and a buffer is freed once.
    drop(unsafe { Box::from_raw((*buffer).context.cast::<Vec<Aliased<Buffer>>>()) });
}

unsafe extern "C-unwind" fn clear_parts(buffer: ggml_backend_buffer_t, value: u8) {
    // SAFETY: `from_buffers` made the context.
    let parts = unsafe { &*(*buffer).context.cast::<Vec<Aliased<Buffer>>>() };
    for part in parts {
        part.clear(value);
    }
}
