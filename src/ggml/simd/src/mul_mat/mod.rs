//! The kernels of `mul_mat`: a matrix of weights times rows of activations.
//!
//! A few rows of activations, as in decode, are multiplied straight from panels, since that is bound by memory. In
//! prefill, two panels are unpacked into a *tile*, which fits the L1 cache and no longer depends on the format, and the
//! tile is multiplied by every activation row. Both ways do the same arithmetic for each output.

pub mod direct;
pub mod float;
pub mod integer;
pub mod streamed;
pub mod super_block;

use streamed::{PanelSums, Panels};

use crate::formats::Codebook;
use crate::panel::{BlockLayout, PANEL_ROWS};
use crate::prefetch::Prefetch;
use crate::vectors::Vectors;

/// Kernels walk a row this many weights at a time.
pub const STEP: usize = 32;
pub const TILE_ROWS: usize = 2 * PANEL_ROWS;

/// Rows that start `stride` bytes apart.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    pub bytes: &'a [u8],
    pub stride: usize,
}

pub struct StridedMut<'a> {
    pub bytes: &'a mut [u8],
    pub stride: usize,
}

/// How an activation row is quantized to int8.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Quantization {
    /// Values that share a scale, which takes the largest of them to 127.
    pub len: usize,
    /// If less than `len`, each part of this length has its own scale: the least multiple of the shared one, divided by
    /// [`Self::MAX_MULTIPLIER`], that has room for its values.
    pub part_len: usize,
    /// Whether the sums of values 0 and 1, of 2 and 3, and so on count as values in choosing a scale.
    pub bounds_pairs: bool,
}

impl Quantization {
    /// The values stay floats.
    pub const NONE: Self = Self { len: 0, part_len: 0, bounds_pairs: false };
    pub const MAX_MULTIPLIER: u32 = 256;
}

pub type RowKernel = fn(rows: Strided, len: usize, activations: Strided, count: usize, sums: StridedMut, &mut Prefetch);

/// The kernels of one weight format on one instruction set. Sums are `f32`, and every kernel adds to them, so a row
/// may be multiplied in pieces with no change to the result.
#[derive(Clone, Copy)]
pub struct MulMatKernels {
    pub layout: BlockLayout,
    /// Bytes that one step of a prepared activation row takes.
    pub activation_step_bytes: usize,
    /// Bytes that one step of a tile takes.
    pub tile_step_bytes: usize,
    pub quantization: Quantization,
    /// Formats with the same number can share prepared activation rows.
    pub activation_format: u32,
    /// Converts whole steps and blocks of an activation row to what the other kernels read.
    pub prepare: fn(activation: &[f32], prepared: &mut [u8]),
    /// Fills a panel, or a run of its blocks, from sixteen rows.
    pub pack: fn(rows: Strided, panel: &mut [u8], &mut Prefetch),
    /// Multiplies by one activation row for each entry of `sums`, of which there are at most [`Self::max_streamed`].
    pub multiply_panels: fn(Panels, activations: Strided, sums: &mut [PanelSums]),
    /// Up to this many activation rows, `multiply_panels` is faster than a tile.
    pub max_streamed: usize,
    /// Fills the first (0) or second (1) half of a tile's rows. The prefetch advances once for each step.
    pub unpack: fn(panel: &[u8], &Codebook, tile: &mut [u8], half: usize, &mut Prefetch),
    /// Adds to [`TILE_ROWS`] sums for each of `count` activation rows. The prefetch advances [`Self::prefetch_steps`]
    /// times.
    pub multiply_tile: fn(tile: &[u8], activations: Strided, count: usize, sums: StridedMut, &mut Prefetch),
    /// Activation rows that `multiply_tile` holds in registers.
    pub activations_per_pass: usize,
    passes_per_tile: usize,
}

impl MulMatKernels {
    /// How often multiplying `steps` steps of a tile by `count` activation rows advances the prefetch.
    pub fn prefetch_steps(&self, steps: usize, count: usize) -> usize {
        steps * count.div_ceil(self.activations_per_pass) * self.passes_per_tile
    }
}

/// Splits `$count` activation rows into the fewest runs of at most `$most` (up to 8), of even length so that none is
/// left with too few accumulators to hide latency, and runs `$body` for each with its length as a constant.
macro_rules! for_each_run {
    ($first:ident, $length:ident in $count:expr, $most:expr => $body:expr) => {
        for_each_run!(@lengths $first, $length, $count, $most, $body, 1 2 3 4 5 6 7 8)
    };
    (@lengths $first:ident, $length:ident, $count:expr, $most:expr, $body:expr, $($value:literal)+) => {{
        let mut $first = 0;
        while $first < $count {
            let left = $count - $first;
            let length = if left >= 2 * $most { $most } else if left > $most { left.div_ceil(2) } else { left };
            $(if const { $value <= $most } && length == $value {
                const $length: usize = $value;
                $body;
            })+
            $first += length;
        }
    }};
}
use for_each_run;

/// The first `len` bytes of `T` rows.
#[inline(always)]
fn rows<'a, const T: usize>(rows: Strided<'a>, first: usize, len: usize) -> [&'a [u8]; T] {
    let mut all = [&rows.bytes[..0]; T];
    for t in 0..T {
        all[t] = &rows.bytes[(first + t) * rows.stride..][..len];
    }
    all
}

/// The sums of `T` activation rows with two vectors of rows, held in registers while a kernel runs.
struct Sums<S: Vectors, const T: usize>([[S::Float; 2]; T]);

impl<S: Vectors, const T: usize> Sums<S, T> {
    #[inline(always)]
    fn load(s: S, bytes: &[u8], stride: usize) -> Self {
        let mut sums = [[s.splat_float(0.0); 2]; T];
        for t in 0..T {
            let row = &bytes[t * stride..][..2 * S::BYTES];
            sums[t] = [s.load_float(row), s.load_float(&row[S::BYTES..])];
        }
        Self(sums)
    }

    #[inline(always)]
    fn store(self, s: S, bytes: &mut [u8], stride: usize) {
        for t in 0..T {
            let row = &mut bytes[t * stride..][..2 * S::BYTES];
            s.store_float(self.0[t][0], row);
            s.store_float(self.0[t][1], &mut row[S::BYTES..]);
        }
    }
}
