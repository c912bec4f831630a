//! `CPU_REPACK`: the buffer type that stores weights as panels, on huge pages.
//!
//! A tensor's offsets and strides stay those of its ordinary layout. Only its last panel is padded.

use std::ffi::CStr;
use std::hint::black_box;
use std::ops::Range;
use std::ptr;
use std::sync::OnceLock;

use ggml_abi::{Tensor, ggml_type};
use ggml_backend::implement::{BufferImpl, BufferTypeImpl};
use ggml_backend::{Buffer, BufferType, Device, Owned, error};
use ggml_simd::{PANEL_ROWS, STEP, STREAMS};
use memmap2::{MmapMut, MmapRaw};

use crate::isa::kernels;
use crate::mul_mat::{Format, Upcoming, Weights};
use crate::scratch::map_anonymous;
use crate::system::is_numa;
use crate::threads::{ThreadPool, Workers};

static TYPE: OnceLock<BufferType> = OnceLock::new();

pub fn buffer_type(device: Device) -> BufferType {
    *TYPE.get_or_init(|| BufferType::new(Some(device), RepackBufferType))
}

pub fn holds(tensor: Tensor) -> bool {
    Buffer::of(tensor).is_some_and(|buffer| Some(&buffer.buffer_type()) == TYPE.get())
}

/// The format in whose panels a tensor would be stored. The others lie in the buffer as they are: F32 among them,
/// since that is what training changes in place.
pub fn format_of(tensor: Tensor) -> Option<Format> {
    let [len, rows, ..] = tensor.ne();
    let fits = len.is_multiple_of(STEP) && (rows.is_multiple_of(PANEL_ROWS) || tensor.is_matrix());
    let is_packable = fits && tensor.ty() != ggml_type::F32 && tensor.is_contiguous() && !tensor.is_empty();
    if is_packable { Some(Format::new(tensor.ty(), kernels())?.repacked(kernels())) } else { None }
}

pub fn is_repacked(tensor: Tensor) -> bool {
    holds(tensor) && format_of(tensor.owner()).is_some()
}

/// Whether each matrix of a repacked tensor, or of a view of one, is whole rows that start a panel.
pub fn is_whole_panels(tensor: Tensor) -> bool {
    let owner = tensor.owner();
    let ne = tensor.ne();
    let nb = tensor.nb();
    let starts_a_panel = |offset: usize| offset.is_multiple_of(PANEL_ROWS * owner.row_bytes());
    (tensor.ty(), ne[0], nb[0], nb[1]) == (owner.ty(), owner.ne()[0], owner.nb()[0], owner.row_bytes())
        && starts_a_panel(tensor.view_offs())
        && (2..4).all(|dim| ne[dim] == 1 || starts_a_panel(nb[dim]))
}

/// Fills `panels`, which has room for whole ones in the repacked `format`, from contiguous rows of `len` weights.
pub fn pack(format: Format, rows: &[u8], len: usize, panels: &mut [u8], workers: &Workers) {
    let row_bytes = format.ty.row_bytes(len);
    let stride = format.row_bytes(len);
    let size = PANEL_ROWS * stride;
    let blocks = len / format.kernels.layout.block_len;
    workers.for_each_chunk(panels, size, size / 4, |index, panel, scratch| {
        let [expanded, padded] = scratch.slices([size; 2]);
        let mut bytes = &rows[index * PANEL_ROWS * row_bytes..rows.len().min((index + 1) * PANEL_ROWS * row_bytes)];
        let n_rows = bytes.len() / row_bytes;
        let mut prefetch = Upcoming::new(bytes.as_ptr_range().end, bytes.len()).spread_over(len / STEP);
        if let Some(expansion) = format.expansion {
            (expansion.expand)(bytes, expanded);
            bytes = expanded;
        }
        let weights = Weights { format, bytes, stride, rows: n_rows, len, is_packed: false };
        weights.panel(0, 0..blocks, panel, padded, &mut prefetch);
    });
}

/// Where some rows of a repacked tensor lie. The first starts a panel, `offset` bytes into the ordinary layout.
fn memory_of(owner: Tensor, format: Format, offset: usize, rows: usize) -> *mut [u8] {
    let stride = format.row_bytes(owner.ne()[0]);
    let start = owner.data().wrapping_add(offset / owner.row_bytes() * stride);
    ptr::slice_from_raw_parts_mut(start, rows.next_multiple_of(PANEL_ROWS) * stride)
}

/// Some rows of a repacked tensor as a matrix, from `offset` bytes into its ordinary layout.
///
/// # Safety
/// The tensor must own its memory, and nothing may write to it during `'a`. The rows must be the tensor's, and the first
/// must start a panel.
pub unsafe fn panels<'a>(owner: Tensor, offset: usize, rows: usize) -> Weights<'a> {
    let format = format_of(owner).expect("the tensor is repacked");
    let len = owner.ne()[0];
    // SAFETY: the buffer gave the tensor room for whole panels.
    let bytes = unsafe { &*memory_of(owner, format, offset, rows) };
    Weights { format, bytes, stride: format.row_bytes(len), rows, len, is_packed: true }
}

/// Has the threads that read a panel in decode write to it first, which puts its pages on their NUMA node. No value
/// changes.
fn touch_as_in_decode(panels: &mut [u8], panel_bytes: usize, workers: &Workers) {
    const PAGE: usize = 4096;
    const NANOS_PER_PAGE: usize = 1000;
    let stream_bytes = (panels.len() / panel_bytes).div_ceil(STREAMS) * panel_bytes;
    for stream in panels.chunks_mut(stream_bytes) {
        workers.for_each_chunk(stream, PAGE, NANOS_PER_PAGE, |_, page, _| page[0] = black_box(page[0]));
    }
}

/// Copies out bytes of the ordinary layout, from `start` on.
fn unpack(panels: &Weights, start: usize, mut bytes: &mut [u8]) {
    let row_bytes = panels.format.ty.row_bytes(panels.len);
    let mut spare = vec![0; row_bytes];
    let mut row = start / row_bytes;
    let mut skipped = start % row_bytes;
    while !bytes.is_empty() {
        let rest = &panels.row(row, &mut spare)[skipped..];
        let (piece, later) = bytes.split_at_mut(rest.len().min(bytes.len()));
        piece.copy_from_slice(&rest[..piece.len()]);
        bytes = later;
        row += 1;
        skipped = 0;
    }
}

struct RepackBufferType;

impl BufferTypeImpl for RepackBufferType {
    fn name(&self) -> &CStr {
        c"CPU_REPACK"
    }

    fn alloc(&self, this: BufferType, size: usize) -> Option<Owned<Buffer>> {
        // A huge page would put the rows of several NUMA nodes on one.
        let memory = if is_numa() { MmapMut::map_anon(size) } else { map_anonymous(size) };
        let memory = memory.inspect_err(|cause| error!("cannot allocate {size} bytes for weights: {cause}")).ok()?;
        Some(Buffer::new(this, size, RepackBuffer { memory: memory.into(), pool: ThreadPool::default() }))
    }

    fn alignment(&self) -> usize {
        64
    }

    fn alloc_size(&self, tensor: Tensor) -> usize {
        match format_of(tensor) {
            Some(format) => tensor.n_rows().next_multiple_of(PANEL_ROWS) * format.row_bytes(tensor.ne()[0]),
            None => tensor.n_bytes(),
        }
    }
}

struct RepackBuffer {
    memory: MmapRaw,
    pool: ThreadPool,
}

impl RepackBuffer {
    /// Replaces the panels that start at `start` with rows of the ordinary layout.
    fn store(&self, owner: Tensor, format: Format, start: usize, bytes: &[u8]) {
        let workers = self.pool.workers(usize::MAX);
        if start == 0 && is_numa() {
            // SAFETY: the tensor has room for whole panels, and nobody uses a tensor while it is set.
            let all = unsafe { &mut *memory_of(owner, format, 0, owner.n_rows()) };
            touch_as_in_decode(all, PANEL_ROWS * format.row_bytes(owner.ne()[0]), &workers);
        }
        // SAFETY: the rows are the tensor's, whose room covers whole panels, and nobody reads what is being set.
        let panels = unsafe { &mut *memory_of(owner, format, start, bytes.len() / owner.row_bytes()) };
        pack(format, bytes, owner.ne()[0], panels, &workers);
    }
}

impl BufferImpl for RepackBuffer {
    fn base(&self) -> *mut u8 {
        self.memory.as_mut_ptr()
    }

    fn write(&self, tensor: Tensor, offset: usize, bytes: &[u8]) {
        let owner = tensor.owner();
        let Some(format) = format_of(owner) else {
            // SAFETY: the range lies in the tensor.
            return unsafe { tensor.data().add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
        };
        let size = PANEL_ROWS * owner.row_bytes();
        let total = owner.n_bytes();
        let mut start = tensor.view_offs() + offset;
        let mut rest = bytes;
        while !rest.is_empty() {
            let panel: Range<usize> = start / size * size..total.min((start / size + 1) * size);
            let len = if start == panel.start && rest.len() >= panel.len() {
                let len = if start + rest.len() == total { rest.len() } else { rest.len() / size * size };
                self.store(owner, format, start, &rest[..len]);
                len
            } else {
                let mut rows = vec![0; panel.len()];
                let len = rest.len().min(panel.end - start);
                // SAFETY: the panels are read before they are written.
                unpack(&unsafe { panels(owner, 0, owner.n_rows()) }, panel.start, &mut rows);
                rows[start - panel.start..][..len].copy_from_slice(&rest[..len]);
                self.store(owner, format, panel.start, &rows);
                len
            };
            start += len;
            rest = &rest[len..];
        }
    }

    fn read(&self, tensor: Tensor, offset: usize, bytes: &mut [u8]) {
        let owner = tensor.owner();
        // SAFETY: the range lies in the tensor, and nobody writes what is being read.
        unsafe {
            match format_of(owner) {
                Some(_) => unpack(&panels(owner, 0, owner.n_rows()), tensor.view_offs() + offset, bytes),
                None => bytes.as_mut_ptr().copy_from(tensor.data().add(offset), bytes.len()),
            }
        }
    }

    fn clear(&self, value: u8) {
        // SAFETY: the mapping has this length, and nobody uses a buffer while it is cleared.
        unsafe { self.base().write_bytes(value, self.memory.len()) }
    }
}
