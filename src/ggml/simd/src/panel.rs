//! Panels: sixteen rows of a matrix, interleaved so that one vector load reads the same field of every row.
//!
//! A panel holds exactly the bytes of its rows. Block by block, each field of the format (a 32-bit word, or a
//! shorter scale) is stored for row 0 to row 15 before the next one, so the field at byte `n` of a block starts at
//! byte `16 * n` of the panel's block. Weights are packed this way once when they are repacked, and a few
//! kilobytes at a time when they are multiplied straight from a mapped file.

use crate::mul_mat::STEP;
use crate::prefetch::{LINE, Prefetch, request_near};
use crate::vectors::Vectors;

pub const PANEL_ROWS: usize = 16;

/// How a format's block divides into fields: `head` bytes, then 32-bit words, then `tail` bytes. The head and the
/// tail are 16-bit fields, or a single byte.
#[derive(Clone, Copy, Debug)]
pub struct BlockLayout {
    /// Weights in a block: a multiple of [`STEP`].
    pub block_len: usize,
    pub block_bytes: usize,
    head: usize,
    tail: usize,
}

impl BlockLayout {
    pub(crate) const fn new(block_len: usize, head: usize, words: usize, tail: usize) -> Self {
        assert!(block_len.is_multiple_of(STEP) && words >= 4 && head <= 4 && tail <= 4);
        Self { block_len, block_bytes: head + 4 * words + tail, head, tail }
    }

    /// Copies row `row` of a panel back out.
    pub fn extract_row(&self, panel: &[u8], row: usize, out: &mut [u8]) {
        let words = self.head..self.block_bytes - self.tail;
        for (block, out) in panel.chunks_exact(PANEL_ROWS * self.block_bytes).zip(out.chunks_mut(self.block_bytes)) {
            let mut offset = 0;
            while offset < self.block_bytes {
                let size = if words.contains(&offset) { 4 } else { self.short_field() };
                out[offset..][..size].copy_from_slice(&block[PANEL_ROWS * offset + row * size..][..size]);
                offset += size;
            }
        }
    }

    const fn short_field(&self) -> usize {
        if self.head == 1 { 1 } else { 2 }
    }
}

/// Fills `panel` from sixteen rows that lie `stride` bytes apart.
#[inline(always)]
pub(crate) fn pack<S: Vectors>(
    s: S,
    layout: BlockLayout,
    rows: &[u8],
    stride: usize,
    panel: &mut [u8],
    prefetch: &mut Prefetch,
) {
    let mut cursor = *prefetch;
    for (index, block) in panel.chunks_exact_mut(PANEL_ROWS * layout.block_bytes).enumerate() {
        cursor.advance(layout.block_len / STEP);
        pack_block(s, layout, &rows[index * layout.block_bytes..], stride, block);
    }
    *prefetch = cursor;
}

/// Fills one block of a panel from the first block of each row.
#[inline(always)]
pub(crate) fn pack_block<S: Vectors>(s: S, layout: BlockLayout, rows: &[u8], stride: usize, block: &mut [u8]) {
    let BlockLayout { block_bytes, head, tail, .. } = layout;
    let words_end = block_bytes - tail;
    assert!(stride <= isize::MAX as usize / PANEL_ROWS && rows.len() >= (PANEL_ROWS - 1) * stride + block_bytes);
    // A vector's rows are finished first: at some strides, all sixteen do not fit one set of the cache.
    for v in 0..PANEL_ROWS / S::LANES {
        let rows_from = |offset: usize, width: usize| {
            let start = v * S::LANES * stride + offset;
            // SAFETY: each row has a whole block, as asserted above, and the callers' words lie in it.
            unsafe { rows.get_unchecked(start..start + (S::LANES - 1) * stride + width) }
        };
        if head > 0 {
            let first = s.load_columns(rows_from(0, 16), stride)[0];
            if head == 1 {
                s.store_i8(s.shift_right_signed(s.shift_left(first, 24), 24), &mut block[v * S::LANES..]);
            }
            for field in 0..head / 2 {
                s.store_u16(s.shift_right(first, 16 * field), &mut block[2 * (PANEL_ROWS * field + v * S::LANES)..]);
            }
        }
        if tail > 0 {
            let last = s.load_columns(rows_from(block_bytes - 16, 16), stride)[3];
            for field in 0..tail / 2 {
                let shorts = &mut block[PANEL_ROWS * (words_end + 2 * field) + 2 * v * S::LANES..];
                s.store_u16(s.shift_right(last, 8 * (4 - tail) + 16 * field), shorts);
            }
        }
        let block = &mut block[v * S::BYTES..];
        // The widest loads that fit, since those take the fewest shuffles.
        let n_lines = (words_end - head) / 64;
        for offset in (0..n_lines).map(|line| head + 64 * line) {
            for row in v * S::LANES..(v + 1) * S::LANES {
                request_near(rows.as_ptr().wrapping_add(row * stride + offset + LINE + block_bytes));
            }
            s.transpose_line(rows_from(offset, 64), stride, &mut block[PANEL_ROWS * offset..], 4 * PANEL_ROWS);
        }
        let mut offset = head + 64 * n_lines;
        if words_end - offset >= 32 {
            let columns = s.load_eight_columns(rows_from(offset, 32), stride);
            for word in 0..8 {
                s.store(columns[word], &mut block[PANEL_ROWS * (offset + 4 * word)..]);
            }
            offset += 32;
        }
        for group in 0..(words_end - offset).div_ceil(16) {
            // The last four words may overlap the four before them.
            let offset = (offset + 16 * group).min(words_end - 16);
            let columns = s.load_columns(rows_from(offset, 16), stride);
            for word in 0..4 {
                s.store(columns[word], &mut block[PANEL_ROWS * (offset + 4 * word)..]);
            }
        }
    }
}

/// One block of as many of a panel's rows as fill a vector. Offsets are bytes of the format's own block.
#[derive(Clone, Copy)]
pub(crate) struct Block<'a, S> {
    s: S,
    bytes: &'a [u8],
    first_row: usize,
}

impl<'a, S: Vectors> Block<'a, S> {
    #[inline(always)]
    pub fn new(s: S, bytes: &'a [u8], vector: usize) -> Self {
        Self { s, bytes, first_row: vector * S::LANES % PANEL_ROWS }
    }

    #[inline(always)]
    fn field(self, offset: usize, size: usize) -> &'a [u8] {
        &self.bytes[PANEL_ROWS * offset..][..PANEL_ROWS * size][self.first_row * size..]
    }

    #[inline(always)]
    pub fn word(self, offset: usize) -> S::Int {
        self.s.load(self.field(offset, 4))
    }

    /// `width` bits of the array of words at `offset`, from bit `from`. They must not straddle two words.
    #[inline(always)]
    pub fn bits(self, offset: usize, from: usize, width: usize) -> S::Int {
        self.s.field(self.word(offset + from / 32 * 4), from % 32, width)
    }

    #[inline(always)]
    pub fn f16(self, offset: usize) -> S::Float {
        self.s.load_f16(self.field(offset, 2))
    }

    #[inline(always)]
    pub fn short(self, offset: usize) -> S::Int {
        self.s.load_u16(self.field(offset, 2))
    }

    #[inline(always)]
    pub fn byte(self, offset: usize) -> S::Int {
        self.s.load_u8(self.field(offset, 1))
    }
}
