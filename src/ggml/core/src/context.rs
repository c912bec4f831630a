//! Arenas of tensors and graphs.

use std::fmt;
use std::ptr::{self, NonNull};

use ::ggml_backend::{Free, Owned, abort, error, host, require};
use ggml_abi::*;

/// The bytes that a tensor takes in a context, without its data.
pub const TENSOR_OVERHEAD: usize = size_of::<Object>() + size_of::<ggml_tensor>();

/// What precedes each allocation in a context. C knows it as `ggml_object`.
#[repr(C, align(16))]
#[derive(Clone, Copy)]
pub struct Object {
    /// Where the allocation starts in the context's memory.
    offset: usize,
    size: usize,
    kind: ggml_object_type,
}

impl fmt::Display for Object {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} of {} bytes at {}", self.kind, self.size, self.offset)
    }
}

/// What C knows as `ggml_context`.
pub struct Arena {
    memory: *mut u8,
    size: usize,
    used: usize,
    owns_memory: bool,
    no_alloc: bool,
}

handle! {
    /// A block of memory that is filled with tensors and graphs, and emptied all at once.
    pub struct Context(Arena);
}

impl Context {
    /// With `no_alloc`, tensors get no data here. `None` if there is not enough memory.
    pub fn new(size: usize, no_alloc: bool) -> Option<Owned<Self>> {
        let padded = size.max(1).checked_next_multiple_of(GGML_MEM_ALIGN);
        let Some((memory, size)) = padded.and_then(|size| Some((host::allocate(size)?.as_ptr(), size))) else {
            error!("not enough memory for a context of {size} bytes");
            return None;
        };
        Some(Self::own(Arena { memory, size, used: 0, owns_memory: true, no_alloc }))
    }

    /// # Safety
    /// The memory must be left to the context for as long as it and its tensors are in use.
    pub unsafe fn in_memory(memory: *mut u8, size: usize, no_alloc: bool) -> Owned<Self> {
        require!(
            memory.addr().is_multiple_of(GGML_MEM_ALIGN),
            "a context's memory must be aligned to {GGML_MEM_ALIGN}"
        );
        Self::own(Arena { memory, size, used: 0, owns_memory: false, no_alloc })
    }

    fn own(arena: Arena) -> Owned<Self> {
        // SAFETY: nobody else knows of the box.
        unsafe { Owned::new(Self(NonNull::from(Box::leak(Box::new(arena))))) }
    }

    /// Forgets all tensors and graphs.
    ///
    /// # Safety
    /// None of them may be used again.
    pub unsafe fn reset(self) {
        // SAFETY: a handle's struct is valid, and the caller is done with the objects.
        unsafe { (*self.as_ptr()).used = 0 };
    }

    pub fn memory(self) -> *mut u8 {
        field!(self.memory)
    }

    pub fn size(self) -> usize {
        field!(self.size)
    }

    pub fn used(self) -> usize {
        field!(self.used)
    }

    pub fn no_alloc(self) -> bool {
        field!(self.no_alloc)
    }

    pub fn set_no_alloc(self, no_alloc: bool) {
        // SAFETY: a handle's struct is valid, and so is any value of this field.
        unsafe { (*self.as_ptr()).no_alloc = no_alloc };
    }

    /// Uninitialised memory that lasts as long as the context's tensors.
    #[inline]
    pub fn allocate(self, kind: ggml_object_type, size: usize) -> *mut u8 {
        let start = self.used();
        let capacity = self.size();
        let offset = start + size_of::<Object>();
        let fits = |size: &usize| offset.checked_add(*size).is_some_and(|end| end <= capacity);
        let Some(size) = size.checked_next_multiple_of(GGML_MEM_ALIGN).filter(fits) else {
            abort!("the context is full: {start} of its {capacity} bytes are in use, and a {kind:?} needs {size}")
        };
        // SAFETY: a handle's struct is valid, and the new object is written next.
        unsafe { (*self.as_ptr()).used = offset + size };
        // SAFETY: the object and its allocation lie in the context's memory, at multiples of its alignment.
        unsafe {
            self.memory().add(start).cast::<Object>().write(Object { offset, size, kind });
            self.memory().add(offset)
        }
    }

    /// A contiguous tensor, with data unless the context is `no_alloc`.
    #[inline]
    pub fn tensor(self, ty: ggml_type, ne: [usize; 4]) -> Tensor {
        let bytes = checked_bytes(ty, ne);
        self.store(ggml_tensor::new(ty, ne), if self.no_alloc() { 0 } else { bytes })
    }

    /// A tensor whose layout has no gaps, and a size that has been checked.
    #[inline]
    pub(crate) fn tensor_with_layout(self, layout: Layout) -> Tensor {
        let tensor = ggml_tensor { nb: layout.nb, ..ggml_tensor::new(layout.ty, layout.ne) };
        self.store(tensor, if self.no_alloc() { 0 } else { checked_bytes(layout.ty, layout.ne) })
    }

    /// A contiguous tensor of the same type and shape.
    #[inline]
    pub fn tensor_like(self, model: Tensor) -> Tensor {
        self.tensor(model.ty(), model.ne())
    }

    /// A tensor in the memory of `of`, `offset` bytes after its start.
    #[inline]
    pub fn alias(self, of: Tensor, ne: [usize; 4], nb: [usize; 4], offset: usize) -> Tensor {
        checked_bytes(of.ty(), ne);
        let owner = of.owner();
        let view_offs = offset.saturating_add(if of == owner { 0 } else { of.view_offs() });
        let data = if owner.data().is_null() { ptr::null_mut() } else { owner.data().wrapping_add(view_offs).cast() };
        let view = ggml_tensor { nb, view_src: owner.as_ptr(), view_offs, data, ..ggml_tensor::new(of.ty(), ne) };
        let view = self.store(view, 0);
        require!(
            view.is_empty() || view.n_bytes().saturating_add(view_offs) <= owner.n_bytes(),
            "a view of shape {ne:?} and strides {nb:?} at byte {view_offs} does not fit in {owner:?}"
        );
        view
    }

    /// Stores a tensor's struct, followed by `data_bytes` for its data.
    #[inline]
    pub(crate) fn store(self, tensor: ggml_tensor, data_bytes: usize) -> Tensor {
        let place =
            self.allocate(ggml_object_type::TENSOR, size_of::<ggml_tensor>() + data_bytes).cast::<ggml_tensor>();
        // SAFETY: the place has room for both, and lasts as long as the context.
        unsafe {
            place.write(tensor);
            if data_bytes > 0 {
                (*place).data = place.add(1).cast();
            }
            Tensor::from_raw(place).unwrap_unchecked()
        }
    }

    fn objects_from(self, start: usize) -> impl Iterator<Item = Object> {
        // SAFETY: objects follow each other without gaps up to `used`.
        let at =
            move |start| (start < self.used()).then(|| unsafe { self.memory().add(start).cast::<Object>().read() });
        std::iter::successors(at(start), move |object| at(object.offset + object.size))
    }

    fn tensors_from(self, start: usize) -> impl Iterator<Item = Tensor> {
        let objects = self.objects_from(start).filter(|object| object.kind == ggml_object_type::TENSOR);
        // SAFETY: such an object holds a tensor.
        objects.filter_map(move |object| unsafe { Tensor::from_raw(self.memory().add(object.offset).cast()) })
    }

    pub fn objects(self) -> impl Iterator<Item = Object> {
        self.objects_from(0)
    }

    /// The tensors, in the order in which they were made.
    pub fn tensors(self) -> impl Iterator<Item = Tensor> {
        self.tensors_from(0)
    }

    pub fn tensor_after(self, tensor: Tensor) -> Option<Tensor> {
        let offset = tensor.as_ptr().addr().wrapping_sub(self.memory().addr());
        require!((size_of::<Object>()..self.used()).contains(&offset), "{tensor:?} is not in this context");
        self.tensors_from(offset - size_of::<Object>()).nth(1)
    }
}

impl Free for Context {
    unsafe fn free(self) {
        // SAFETY: `own` made the box, `new` the memory, and the caller is done with both.
        unsafe {
            let arena = Box::from_raw(self.as_ptr());
            if arena.owns_memory {
                host::deallocate(arena.memory, arena.size);
            }
        }
    }
}

#[inline]
fn checked_bytes(ty: ggml_type, ne: [usize; 4]) -> usize {
    ty.checked_bytes(ne)
        .unwrap_or_else(|| abort!("no tensor of {ty} can have the shape {:?}", ne.map(|len| len as i64)))
}
