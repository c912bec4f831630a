//! Buffer types and buffers.

use std::any::Any;
use std::ffi::{CStr, c_char, c_int};
use std::slice;

use ggml_abi::*;

use super::{context, free_context, is, leak, raw_status};
use crate::exception::{catch_logged, catch_status};
use crate::{Aliased, Buffer, BufferType, Device, Owned, Status, transfer};

pub trait BufferTypeImpl: Any + Send + Sync {
    fn name(&self) -> &CStr;

    /// Returns `Buffer::new(this, size, ..)`, or logs why not. The size is not 0.
    fn alloc(&self, this: BufferType, size: usize) -> Option<Owned<Buffer>>;

    /// Whether the type decides itself where a list of tensors goes, in [`alloc_tensors`](Self::alloc_tensors).
    fn places_tensors(&self) -> bool {
        false
    }

    /// Allocates a buffer for those of the tensors that lack memory, and places them and their views in it.
    ///
    /// # Safety
    /// As for [`Owned::aliased`].
    unsafe fn alloc_tensors(&self, _this: BufferType, _tensors: &[Tensor]) -> Option<Aliased<Buffer>> {
        None
    }

    /// A power of two.
    fn alignment(&self) -> usize;

    /// The size of the largest buffer.
    fn max_size(&self) -> usize {
        usize::MAX
    }

    /// The bytes that a tensor takes in a buffer: at least its bytes.
    fn alloc_size(&self, tensor: Tensor) -> usize {
        tensor.n_bytes()
    }

    /// Whether a tensor's `data` points to its ordinary layout in host memory.
    fn is_host(&self) -> bool {
        false
    }
}

table! { BufferType, BufferTypeImpl, this, ty;
    fn name() -> *const c_char { ty.name().as_ptr() }
    fn alloc(size: usize) -> Option<Buffer> {
        catch_logged("allocate a buffer", || ty.alloc(this, size))?.map(Owned::release)
    }
    fn alloc_tensors(tensors: *const Tensor, count: c_int) -> Option<Buffer> {
        // SAFETY: the interface passes that many tensors.
        let tensors = (count > 0).then(|| unsafe { slice::from_raw_parts(tensors, count as usize) })?;
        // SAFETY: the interface forbids the use of a tensor whose buffer has been freed.
        catch_logged("allocate a buffer", || unsafe { ty.alloc_tensors(this, tensors) })?.map(Aliased::release)
    }
    fn alignment() -> usize { ty.alignment() }
    fn max_size() -> usize { ty.max_size() }
    fn alloc_size(tensor: Tensor) -> usize { ty.alloc_size(tensor) }
    fn is_host() -> bool { ty.is_host() }
}

impl BufferType {
    pub fn new(device: Option<Device>, implementation: impl BufferTypeImpl) -> Self {
        let iface = ggml_backend_buffer_type_i {
            get_name: entry!(name),
            alloc_buffer: entry!(alloc),
            alloc_buffer_n: if implementation.places_tensors() { entry!(alloc_tensors) } else { None },
            get_alignment: entry!(alignment),
            get_max_size: entry!(max_size),
            get_alloc_size: entry!(alloc_size),
            is_host: entry!(is_host),
            ..Default::default()
        };
        let context = context::<dyn BufferTypeImpl>(Box::new(implementation));
        leak!(Self, ggml_backend_buffer_type { iface, device: Device::ptr_or_null(device), context })
    }

    fn is_implemented_here(self) -> bool {
        is(field!(self.iface.get_name), name as _)
    }
}

/// Dropping the value frees the memory. Ranges have been checked to lie within the tensor, and are in bytes of its
/// ordinary layout. The tensor may be a view.
pub trait BufferImpl: Any + Send + Sync {
    /// The address that tensors are placed from: aligned and not null, but a host address only for host memory.
    fn base(&self) -> *mut u8;

    fn write(&self, tensor: Tensor, offset: usize, bytes: &[u8]);

    fn read(&self, tensor: Tensor, offset: usize, bytes: &mut [u8]);

    /// Sets every byte of the buffer.
    fn clear(&self, value: u8);

    fn fill(&self, tensor: Tensor, offset: usize, size: usize, value: u8) {
        transfer::fill_by_writing(offset, size, value, |offset, bytes| self.write(tensor, offset, bytes));
    }

    /// Told of each tensor and view that is placed in the buffer.
    fn init_tensor(&self, _tensor: Tensor) -> Status {
        Ok(())
    }

    /// Copies from any buffer to `dst` in this one without going through the host, or returns false.
    fn copy(&self, _src: Tensor, _dst: Tensor) -> bool {
        false
    }

    /// Forgets the tensors that `init_tensor` was told of.
    fn reset(&self) {}

    /// Waits until every write, fill and copy to the buffer has arrived. It fails if one of those or any read was lost,
    /// and from then on. It is called after each read, so it must be cheap when nothing is under way.
    fn synchronize(&self) -> Status {
        Ok(())
    }
}

table! { Buffer, BufferImpl, this, buffer;
    fn base() -> *mut u8 { buffer.base() }
    fn init_tensor(tensor: Tensor) -> CEnum<ggml_status> {
        raw_status(catch_status("place a tensor", || buffer.init_tensor(tensor)))
    }
    fn fill(tensor: Tensor, value: u8, offset: usize, size: usize) { buffer.fill(tensor, offset, size, value) }
    fn write(tensor: Tensor, data: *const u8, offset: usize, size: usize) {
        // SAFETY: the interface passes `size` bytes.
        buffer.write(tensor, offset, unsafe { slice::from_raw_parts(data, size) })
    }
    fn read(tensor: Tensor, data: *mut u8, offset: usize, size: usize) {
        // SAFETY: the interface passes room for `size` bytes.
        buffer.read(tensor, offset, unsafe { slice::from_raw_parts_mut(data, size) })
    }
    fn copy(src: Tensor, dst: Tensor) -> bool { buffer.copy(src, dst) }
    fn clear(value: u8) { buffer.clear(value) }
    fn reset() { buffer.reset() }
}

extern "C" fn free(this: Buffer) {
    // SAFETY: `new` made the context, and a buffer is freed once.
    unsafe { free_context::<dyn BufferImpl>(field!(this.context)) }
}

impl Buffer {
    pub fn new(ty: BufferType, size: usize, implementation: impl BufferImpl) -> Owned<Self> {
        let iface = ggml_backend_buffer_i {
            free_buffer: entry!(free),
            get_base: entry!(base),
            init_tensor: entry!(init_tensor),
            memset_tensor: entry!(fill),
            set_tensor: entry!(write),
            get_tensor: entry!(read),
            cpy_tensor: entry!(copy),
            clear: entry!(clear),
            reset: entry!(reset),
            ..Default::default()
        };
        // SAFETY: the context is what the functions expect.
        unsafe { Self::from_parts(ty, iface, context::<dyn BufferImpl>(Box::new(implementation)), size) }
    }

    fn is_implemented_here(self) -> bool {
        is(field!(self.iface.get_base), base as _)
    }
}
