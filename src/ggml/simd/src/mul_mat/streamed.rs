//! What the kernels for a few activation rows share. Those are bound by memory, so each block of weights is read once,
//! unpacked in registers and multiplied by every activation row.
//!
//! The loop over the activation rows has no constant length and keeps its sums in memory. So one copy of a kernel serves
//! every batch, and the compiler cannot gather a block's loads ahead of its arithmetic and spill them.

use super::{STEP, Strided};
use crate::formats::Codebook;
use crate::panel::{self, BlockLayout, PANEL_ROWS};
use crate::prefetch::{STREAMS, Streams};
use crate::vectors::Vectors;

/// No instruction set streams the weights for more activation rows.
pub const MAX_STREAMED: usize = 16;

/// One activation row's sums with each row of up to [`STREAMS`] panels.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct PanelSums(pub [[f32; PANEL_ROWS]; STREAMS]);

// SAFETY: it is an array of floats, for which any bits will do.
unsafe impl bytemuck::Zeroable for PanelSums {}
// SAFETY: the same, and the array's size is a multiple of the alignment, so there is no padding.
unsafe impl bytemuck::Pod for PanelSums {}

impl PanelSums {
    pub const ZERO: Self = Self([[0.0; PANEL_ROWS]; STREAMS]);

    /// The sums of one vector of a panel's rows.
    #[inline(always)]
    pub(super) fn vector<S: Vectors>(&mut self, panel: usize, vector: usize) -> &mut [u8] {
        &mut bytemuck::bytes_of_mut(&mut self.0[panel % STREAMS])[vector * S::BYTES..][..S::BYTES]
    }
}

/// Up to [`STREAMS`] panels of weights.
pub struct Panels<'a> {
    pub bytes: &'a [u8],
    /// Bytes from one panel to the next.
    pub gap: usize,
    pub count: usize,
    /// Blocks in a row.
    pub n_blocks: usize,
    /// `None` if the panels are packed already.
    pub unpacked: Option<Unpacked<'a>>,
    pub codebook: &'a Codebook,
    /// What is needed next. As many bytes are prefetched as the panels have.
    pub upcoming: Streams,
}

/// A single panel that lies as ordinary rows, and is packed a block at a time.
pub struct Unpacked<'a> {
    pub row_stride: usize,
    /// Room for one block of a panel, and for two cache lines of each of its rows. Rows of floats must fill a line.
    pub block: &'a mut [u8],
}

/// One block of a panel, for a kernel to multiply.
pub(super) struct PanelBlock<'a> {
    pub bytes: &'a [u8],
    pub panel: usize,
    /// Its place in the row.
    pub index: usize,
    layout: BlockLayout,
    upcoming: Streams,
}

impl PanelBlock<'_> {
    /// Requests one step's share of the upcoming bytes. Each of the panel's vectors passes over every step.
    #[inline(always)]
    pub fn prefetch<S: Vectors>(&self, vector: usize, step: usize) {
        let steps = self.layout.block_len / STEP;
        let len = PANEL_ROWS * self.layout.block_bytes / STREAMS;
        let vectors = PANEL_ROWS / S::LANES;
        self.upcoming.advanced(vector * (len / vectors)).request_part(len / vectors, step, steps);
    }
}

/// Calls `multiply` with each block of each panel. The panels advance side by side.
#[inline(always)]
pub(super) fn for_each_block<S: Vectors>(
    s: S,
    layout: BlockLayout,
    panels: Panels,
    mut multiply: impl FnMut(PanelBlock),
) {
    let Panels { bytes, gap, count, n_blocks, mut unpacked, mut upcoming, .. } = panels;
    let size = PANEL_ROWS * layout.block_bytes;
    for index in 0..n_blocks {
        for panel in 0..count {
            let bytes = match &mut unpacked {
                None => &bytes[panel * gap + index * size..][..size],
                Some(Unpacked { row_stride, block }) => {
                    let rows = &bytes[index * layout.block_bytes..];
                    panel::pack_block(s, layout, rows, *row_stride, &mut block[..size]);
                    &block[..size]
                }
            };
            multiply(PanelBlock { bytes, panel, index, layout, upcoming });
            upcoming = upcoming.advanced(size / STREAMS);
        }
    }
}

/// The same `len` bytes of each activation row. Their bounds are checked once, and not in every loop over them.
#[derive(Clone, Copy)]
pub(super) struct Activations<'a> {
    /// From the first row's bytes to the end of the last row's.
    bytes: &'a [u8],
    stride: usize,
    len: usize,
    count: usize,
}

impl<'a> Activations<'a> {
    #[inline(always)]
    pub fn new(rows: Strided<'a>, count: usize, len: usize) -> Self {
        assert!((1..=MAX_STREAMED).contains(&count) && rows.stride.max(len) <= usize::MAX / MAX_STREAMED);
        Self { bytes: &rows.bytes[..(count - 1) * rows.stride + len], stride: rows.stride, len, count }
    }

    /// `len` bytes from `offset` of each row.
    #[inline(always)]
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: `bytes` holds the first row, and `offset` lies in that.
        Self { bytes: unsafe { self.bytes.get_unchecked(offset..) }, len, ..self }
    }

    /// Calls `body` with each row, and with its entry of `each`.
    #[inline(always)]
    pub fn for_each<T>(self, each: &mut [T], mut body: impl FnMut(&[u8], &mut T)) {
        assert!(each.len() == self.count);
        let mut row = self.bytes.as_ptr();
        for entry in each {
            // SAFETY: `bytes` holds `len` bytes of each of `count` rows, as `new` and `part` have checked.
            body(unsafe { core::slice::from_raw_parts(row, self.len) }, entry);
            row = opaque(row.wrapping_add(self.stride));
        }
    }
}

/// Hides a pointer from the compiler, which would unroll the loop that it is in.
#[inline(always)]
fn opaque(pointer: *const u8) -> *const u8 {
    pointer.with_addr(crate::prefetch::opaque(pointer.addr()))
}
