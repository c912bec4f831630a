//! Tensors that outlive a graph.

use std::fmt;
use std::ptr;
use std::sync::{Arc, OnceLock};

use ggml_abi::{
    CEnum, Tensor as Raw, ggml_backend_buffer_t, ggml_backend_buffer_usage, ggml_status, ggml_tensor, ggml_tensor_flag,
};
use memmap2::{MmapOptions, MmapRaw};

use crate::graph::Arena;
use crate::tensor::padded;
use crate::{BufferType, Device, Element, Error, Result, Type, owned_text, sys};

#[derive(Clone, Debug, PartialEq)]
pub struct TensorSpec {
    pub name: String,
    pub ty: Type,
    pub shape: [usize; 4],
}

impl TensorSpec {
    pub fn new<const N: usize>(name: impl Into<String>, ty: Type, shape: [usize; N]) -> Self {
        Self { name: name.into(), ty, shape: padded(shape) }
    }

    /// `None` if there can be no such tensor.
    pub fn bytes(&self) -> Option<usize> {
        let whole_blocks = self.shape[0].is_multiple_of(self.ty.block_len());
        self.ty.checked_bytes(self.shape).filter(|bytes| whole_blocks && bytes >> 52 == 0)
    }
}

/// The memory behind a [`Storage`].
pub enum Backing {
    /// No buffer. Graphs can be built on the tensors, and not scheduled.
    Unallocated,
    /// no_alloc: a dummy buffer, so that graphs can be measured but not computed.
    NoAlloc(BufferType),
    /// Uninitialized memory, to be filled before it is read.
    Unfilled(BufferType),
    /// Zeros. In plain host memory, a page costs nothing until it is written.
    Zeroed(BufferType),
    /// Read-only memory that the device can use in place, with a location for each tensor.
    Mapped { device: Device, locations: Vec<MappedAt> },
}

/// Where a tensor lies in a mapping. Consecutive tensors in one mapping share a buffer, which spans all of it.
pub struct MappedAt {
    pub map: Arc<MmapRaw>,
    pub offset: usize,
}

struct Shared {
    tensors: Vec<Raw>,
    buffers: Vec<ggml_backend_buffer_t>,
    buffer_type: BufferType,
    bytes: usize,
    writable: bool,
    /// False for `Backing::Unallocated` and `Backing::NoAlloc`.
    is_allocated: bool,
    /// What a backend threw in a write.
    thrown: OnceLock<crate::Exception>,
    /// Declared last, so that they outlast the buffers.
    pages: Option<Arc<MmapRaw>>,
    file_maps: Vec<Arc<MmapRaw>>,
    arena: Arena,
}

// SAFETY: ggml ties neither buffers nor contexts to a thread.
unsafe impl Send for Shared {}
// SAFETY: tensor metadata changes only in `mark_trained` and `supports_with`, which require exclusive use. Tensor data
// is plain bytes that are only copied, and never lent as a reference.
unsafe impl Sync for Shared {}

impl Drop for Shared {
    fn drop(&mut self) {
        for &buffer in &self.buffers {
            // SAFETY: the buffer is ours, and every graph that reads it holds this value.
            unsafe { sys::ggml_backend_buffer_free(buffer) };
        }
    }
}

impl Shared {
    fn keep(&mut self, buffer: ggml_backend_buffer_t) -> Result<ggml_backend_buffer_t> {
        if buffer.is_null() {
            return Err(self.out_of_memory());
        }
        self.buffers.push(buffer);
        Ok(buffer)
    }

    fn out_of_memory(&self) -> Error {
        Error::OutOfMemory { buffer_type: self.buffer_type.to_string(), bytes: self.bytes }
    }

    fn set_dummy_buffer(&mut self) -> Result<()> {
        // SAFETY: the buffer type is valid.
        let buffer = self.keep(unsafe { sys::ggml_backend_buft_alloc_buffer(self.buffer_type.as_ptr(), 0) })?;
        for tensor in &self.tensors {
            // SAFETY: the tensors get no data, which every access checks for.
            unsafe { tensor.set_storage(buffer, ptr::null_mut()) };
        }
        Ok(())
    }

    fn allocate(&mut self) -> Result<()> {
        let context = self.arena.raw.as_ptr();
        let buffer_type = self.buffer_type.as_ptr();
        // SAFETY: the context holds our tensors and nothing else.
        let buffer = self.keep(unsafe { sys::ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type) })?;
        // SAFETY: the buffer is live. It is smaller than foreseen if it holds only a shard of each tensor.
        self.bytes = unsafe { sys::ggml_backend_buffer_get_size(buffer) };
        Ok(())
    }

    fn allocate_pages(&mut self) -> Result<()> {
        let alignment = self.buffer_type.alignment().max(64);
        let sizes: Vec<usize> = self.tensors.iter().map(|it| it.n_bytes().next_multiple_of(alignment)).collect();
        let total = sizes.iter().fold(0, |sum, &size| usize::saturating_add(sum, size));
        let pages = MmapRaw::from(
            MmapOptions::new().len(total).no_reserve_swap().map_anon().map_err(|_| self.out_of_memory())?,
        );
        let mut address = self.pages.insert(Arc::new(pages)).as_mut_ptr();
        // SAFETY: the pages are aligned and outlast the buffer, and the tensors lie in them one after another.
        unsafe {
            let buffer = self.keep(sys::ggml_backend_cpu_buffer_from_ptr(address.cast(), total))?;
            for (&tensor, size) in self.tensors.iter().zip(sizes) {
                sys::ggml_backend_tensor_alloc(buffer, tensor, address.cast());
                address = address.add(size);
            }
        }
        Ok(())
    }

    fn map(&mut self, device: Device, locations: Vec<MappedAt>) -> Result<()> {
        assert_eq!(locations.len(), self.tensors.len());
        let placed: Vec<(MappedAt, Raw)> = locations.into_iter().zip(self.tensors.iter().copied()).collect();
        self.bytes = 0;
        for cluster in placed.chunk_by(|(a, _), (b, _)| Arc::ptr_eq(&a.map, &b.map)) {
            let map = cluster[0].0.map.clone();
            let fits = |(at, tensor): &(MappedAt, Raw)| at.offset.saturating_add(tensor.n_bytes()) <= map.len();
            assert!(cluster.iter().all(fits), "a tensor lies past the end of the mapping");
            let largest = cluster.iter().map(|(_, tensor)| tensor.n_bytes()).max().unwrap_or(0);
            let base = map.as_mut_ptr();
            let len = map.len();
            self.bytes += len;
            self.file_maps.push(map);
            // SAFETY: the tensors lie in the mapping, which outlasts the buffer.
            unsafe {
                let buffer =
                    self.keep(sys::ggml_backend_dev_buffer_from_host_ptr(device.as_ptr(), base.cast(), len, largest))?;
                for (at, tensor) in cluster {
                    sys::ggml_backend_tensor_alloc(buffer, *tensor, base.add(at.offset).cast());
                }
            }
        }
        Ok(())
    }
}

/// Waits until what was written to a tensor's buffer has arrived. Fails if that, or anything read from it, was lost.
///
/// Only Guanaco's backends offer this. llama.cpp's end the process when a transfer fails.
pub(crate) fn synchronize_buffer(tensor: Raw) -> Result<()> {
    type Synchronize = unsafe extern "C" fn(ggml_backend_buffer_t) -> CEnum<ggml_status>;
    if tensor.data().is_null() {
        return Ok(());
    }
    // SAFETY: a tensor with data has a live buffer, whose type is never freed.
    let buffer_type = unsafe { BufferType::from_raw(sys::ggml_backend_buffer_get_type(tensor.buffer())) };
    let Some(device) = buffer_type.and_then(BufferType::device) else { return Ok(()) };
    // SAFETY: that is the function's type.
    let function =
        device.registry().and_then(|it| unsafe { it.proc_address::<Synchronize>(c"guanaco_buffer_synchronize") });
    // SAFETY: the buffer is live.
    match function.map(|synchronize| unsafe { synchronize(tensor.buffer()) }) {
        Some(status) if status != ggml_status::SUCCESS => Err(Error::DeviceFailed(device.to_string())),
        _ => Ok(()),
    }
}

/// Tensors that were allocated together. Clones share them, and the last one frees them.
#[derive(Clone)]
pub struct Storage(Arc<Shared>);

impl Storage {
    pub fn new(specs: &[TensorSpec], backing: Backing) -> Result<Self> {
        let arena = Arena::new(specs.len(), 0)?;
        let describe = |spec: &TensorSpec| {
            let TensorSpec { name, ty, shape } = spec;
            spec.bytes().ok_or_else(|| Error::Operands(format!("there can be no tensor '{name}' {ty}{shape:?}")))?;
            let ne = shape.map(|len| len as i64);
            // SAFETY: the arena has room, and `ne` has four entries.
            let tensor = unsafe { sys::ggml_new_tensor(arena.raw.as_ptr(), *ty, 4, ne.as_ptr()) };
            tensor.set_name(name);
            Ok(tensor)
        };
        let tensors = specs.iter().map(describe).collect::<Result<Vec<Raw>>>()?;
        let buffer_type = match backing {
            Backing::Unallocated => BufferType::cpu(),
            Backing::NoAlloc(it) | Backing::Unfilled(it) | Backing::Zeroed(it) => it,
            Backing::Mapped { device, .. } => device.buffer_type(),
        };
        // SAFETY: both pointers are valid.
        let bytes =
            unsafe { sys::ggml_backend_alloc_ctx_tensors_from_buft_size(arena.raw.as_ptr(), buffer_type.as_ptr()) };
        let writable = matches!(backing, Backing::Unfilled(_) | Backing::Zeroed(_));
        let needs_clearing = matches!(backing, Backing::Zeroed(it) if it != BufferType::cpu());
        let mut shared = Shared {
            tensors,
            buffers: Vec::new(),
            buffer_type,
            bytes,
            writable,
            is_allocated: !matches!(backing, Backing::Unallocated | Backing::NoAlloc(_)),
            thrown: OnceLock::new(),
            pages: None,
            file_maps: Vec::new(),
            arena,
        };
        match backing {
            Backing::Unallocated => {}
            Backing::NoAlloc(_) => shared.set_dummy_buffer()?,
            _ if bytes == 0 => shared.set_dummy_buffer()?,
            Backing::Zeroed(_) if !needs_clearing => shared.allocate_pages()?,
            Backing::Unfilled(_) | Backing::Zeroed(_) => shared.allocate()?,
            Backing::Mapped { device, locations } => shared.map(device, locations)?,
        }
        let storage = Self(Arc::new(shared));
        if needs_clearing {
            storage.clear();
        }
        Ok(storage)
    }

    /// One tensor in a storage of its own.
    pub fn single(spec: TensorSpec, backing: Backing) -> Result<Stored> {
        let storage = Self::new(&[spec], backing)?;
        Ok(Stored { raw: storage.0.tensors[0], storage })
    }

    /// In the order of their specs.
    pub fn tensors(&self) -> impl Iterator<Item = Stored> + '_ {
        self.0.tensors.iter().map(|&raw| Stored { raw, storage: self.clone() })
    }

    pub fn buffer_type(&self) -> BufferType {
        self.0.buffer_type
    }

    pub fn bytes(&self) -> usize {
        self.0.bytes
    }

    pub(crate) fn is_allocated(&self) -> bool {
        self.0.is_allocated
    }

    /// The buffer's name, as logs give it.
    pub fn buffer_name(&self) -> String {
        let name = match self.0.buffers.first() {
            // SAFETY: the buffer is live, and its name is a C string.
            Some(&buffer) if !self.0.writable => unsafe { owned_text(sys::ggml_backend_buffer_name(buffer)) },
            _ => None,
        };
        name.unwrap_or_else(|| self.0.buffer_type.to_string())
    }

    /// Runs a write, which has no result. If the backend throws, the tensors are invalid from then on.
    pub(crate) fn writing(&self, write: impl FnOnce()) {
        if let Err(exception) = crate::catch_raised(write) {
            self.0.thrown.get_or_init(|| exception);
        }
    }

    /// Fails if a write has thrown. It does not wait.
    pub fn status(&self) -> Result<()> {
        self.0.thrown.get().map_or(Ok(()), |exception| Err(exception.clone().into()))
    }

    /// Waits until all that was written or copied to the tensors has arrived. Fails if their device has lost any of it.
    pub fn synchronize(&self) -> Result<()> {
        self.status()?;
        self.0.tensors.chunk_by(|a, b| a.buffer() == b.buffer()).try_for_each(|run| synchronize_buffer(run[0]))
    }

    /// Sets the buffers' usage to weights, so that schedulers compute where these tensors are.
    pub fn mark_as_weights(&self) {
        for &buffer in &self.0.buffers {
            // SAFETY: the buffer is live.
            unsafe { sys::ggml_backend_buffer_set_usage(buffer, ggml_backend_buffer_usage::WEIGHTS) };
        }
    }

    /// Fills writable tensors with zeros. Where it can, it does so by giving their pages back.
    pub fn clear(&self) {
        if !self.0.writable {
            return;
        }
        #[cfg(target_os = "linux")]
        if let Some(pages) = &self.0.pages {
            // SAFETY: the pages are private and anonymous, so they read as zeros afterwards. No reference leads there.
            if unsafe { pages.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) }.is_ok() {
                return;
            }
        }
        for &buffer in &self.0.buffers {
            // SAFETY: the buffer is live and writable.
            unsafe {
                if sys::ggml_backend_buffer_get_size(buffer) > 0 {
                    self.writing(|| sys::ggml_backend_buffer_clear(buffer, 0));
                }
            }
        }
    }
}

impl PartialEq for Storage {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// One tensor of a [`Storage`], which it keeps alive.
#[derive(Clone, PartialEq)]
pub struct Stored {
    pub(crate) raw: Raw,
    pub(crate) storage: Storage,
}

impl Stored {
    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    pub fn name(&self) -> ggml_abi::Name {
        self.raw.name()
    }

    pub fn ty(&self) -> Type {
        self.raw.ty()
    }

    pub fn shape(&self) -> [usize; 4] {
        self.raw.ne()
    }

    pub fn bytes(&self) -> usize {
        self.raw.n_bytes()
    }

    pub fn has_data(&self) -> bool {
        !self.raw.data().is_null()
    }

    pub fn is_writable(&self) -> bool {
        self.storage.0.writable && self.has_data()
    }

    pub fn as_ptr(&self) -> *mut ggml_tensor {
        self.raw.as_ptr()
    }

    /// No other live tensor has the same.
    pub fn id(&self) -> usize {
        self.as_ptr().addr()
    }

    pub fn buffer(&self) -> ggml_backend_buffer_t {
        self.raw.buffer()
    }

    /// Where the elements lie, if that is in host memory.
    pub fn host_address(&self) -> Option<*mut u8> {
        // SAFETY: a tensor with data has a live buffer.
        (self.has_data() && unsafe { sys::ggml_backend_buffer_is_host(self.raw.buffer()) }).then(|| self.raw.data())
    }

    /// Locks the data in RAM (mlock), if it is in the CPU's memory.
    pub fn lock(&self) -> std::io::Result<()> {
        let on_host = self.host_address().is_some() || self.storage.buffer_type().device() == Device::cpu();
        let range = std::ptr::slice_from_raw_parts(self.raw.data().cast(), self.bytes());
        if on_host && self.has_data() { ggml_os::lock(range) } else { Ok(()) }
    }

    /// Lets an optimizer change the tensor.
    ///
    /// # Safety
    /// No other thread may be using the tensor.
    pub unsafe fn mark_trained(&self) {
        assert!(self.is_writable());
        self.raw.add_flag(ggml_tensor_flag::PARAM);
    }

    pub(crate) fn check_range(&self, offset: usize, bytes: usize) {
        let inside = offset.checked_add(bytes).is_some_and(|end| end <= self.bytes());
        assert!(inside && self.has_data(), "{self:?} has no {bytes} bytes at {offset}");
    }

    /// Copies `data` to the tensor, from byte `offset` on. [`Storage::synchronize`] says whether it arrived.
    pub fn write<T: Element>(&self, offset: usize, data: &[T]) {
        if !data.is_empty() {
            self.check_range(offset, size_of_val(data));
            assert!(self.is_writable());
            // SAFETY: both ranges are valid.
            self.storage.writing(|| unsafe {
                sys::ggml_backend_tensor_set(self.raw, data.as_ptr().cast(), offset, size_of_val(data))
            });
        }
    }

    /// Fills `data` from byte `offset` on. The tensor must not lie in one of llama.cpp's extra buffer types.
    pub fn read<T: Element>(&self, offset: usize, data: &mut [T]) -> Result<()> {
        if !data.is_empty() {
            self.check_range(offset, size_of_val(data));
            // SAFETY: both ranges are valid, and any bits make a `T`.
            unsafe { sys::ggml_backend_tensor_get(self.raw, data.as_mut_ptr().cast(), offset, size_of_val(data)) };
        }
        self.storage.status()?;
        synchronize_buffer(self.raw)
    }
}

impl fmt::Debug for Stored {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(formatter)
    }
}
