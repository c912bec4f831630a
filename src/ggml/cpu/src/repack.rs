//! `CPU_REPACK`: the buffer type that stores weights as panels, on huge pages.
//!
//! Panels hold the same bytes as their rows, so offsets and strides keep their meaning from one panel to the next. Only
//! a tensor's last panel is padded.

use std::ffi::CStr;
use std::ops::Range;
use std::slice;
use std::sync::OnceLock;

use ggml_abi::{Tensor, ggml_type};
use ggml_backend::implement::{BufferImpl, BufferTypeImpl};
use ggml_backend::{Buffer, BufferType, Device, Owned, error};
use ggml_simd::{PANEL_ROWS, STEP};
use memmap2::MmapRaw;

use crate::isa::kernels;
use crate::mul_mat::{Format, Upcoming, Weights};
use crate::scratch::map_anonymous;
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
    if is_packable { Format::new(tensor.ty(), kernels()) } else { None }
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

/// Fills `panels`, which has room for whole ones, from rows.
pub fn pack(rows: &Weights, panels: &mut [u8], workers: &Workers) {
    let size = PANEL_ROWS * rows.row_bytes();
    let blocks = rows.len / rows.format.kernels.layout.block_len;
    workers.for_each_chunk(panels, size, size / 4, |index, panel, scratch| {
        let first_row = index * PANEL_ROWS;
        let next = rows.bytes.as_ptr().wrapping_add((first_row + PANEL_ROWS) * rows.stride);
        let mut prefetch = Upcoming::new(next, size).spread_over(rows.len / STEP);
        rows.panel(first_row, 0..blocks, panel, scratch.slices([size])[0], &mut prefetch);
    });
}

/// All rows of a repacked tensor, as one matrix.
///
/// # Safety
/// The tensor must own its memory, and nothing may write to it during `'a`.
unsafe fn all_rows<'a>(owner: Tensor, format: Format) -> Weights<'a> {
    // SAFETY: the buffer gave the tensor this much room.
    let bytes = unsafe { slice::from_raw_parts(owner.data(), RepackBufferType.alloc_size(owner)) };
    Weights { format, bytes, stride: owner.row_bytes(), rows: owner.n_rows(), len: owner.ne()[0], is_packed: true }
}

/// Copies out bytes of the ordinary layout, from `start` on.
fn unpack(panels: &Weights, start: usize, mut bytes: &mut [u8]) {
    let mut spare = vec![0; panels.stride];
    let mut row = start / panels.stride;
    let mut skipped = start % panels.stride;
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
        let memory = map_anonymous(size)
            .inspect_err(|cause| error!("cannot allocate {size} bytes for weights: {cause}"))
            .ok()?;
        Some(Buffer::new(this, size, RepackBuffer { memory: memory.into(), pool: ThreadPool::default() }))
    }

    fn alignment(&self) -> usize {
        64
    }

    fn alloc_size(&self, tensor: Tensor) -> usize {
        match format_of(tensor) {
            Some(_) => tensor.n_rows().next_multiple_of(PANEL_ROWS) * tensor.row_bytes(),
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
        let stride = owner.row_bytes();
        let rows = Weights { format, bytes, stride, rows: bytes.len() / stride, len: owner.ne()[0], is_packed: false };
        // SAFETY: the rows are the tensor's, whose room covers whole panels, and nobody reads what is being set.
        let panels = unsafe {
            slice::from_raw_parts_mut(owner.data().add(start), rows.rows.next_multiple_of(PANEL_ROWS) * stride)
        };
        pack(&rows, panels, &self.pool.workers(usize::MAX));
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
                unpack(&unsafe { all_rows(owner, format) }, panel.start, &mut rows);
                rows[start - panel.start..][..len].copy_from_slice(&rest[..len]);
                self.store(owner, format, panel.start, &rows);
                len
            };
            start += len;
            rest = &rest[len..];
        }
    }

    fn read(&self, tensor: Tensor, offset: usize, bytes: &mut [u8]) {
        // SAFETY: the range lies in the tensor, and nobody writes what is being read.
        unsafe {
            match format_of(tensor.owner()) {
                Some(format) => unpack(&all_rows(tensor.owner(), format), tensor.view_offs() + offset, bytes),
                None => bytes.as_mut_ptr().copy_from(tensor.data().add(offset), bytes.len()),
            }
        }
    }

    fn clear(&self, value: u8) {
        // SAFETY: the mapping has this length, and nobody uses a buffer while it is cleared.
        unsafe { self.base().write_bytes(value, self.memory.len()) }
    }
}
