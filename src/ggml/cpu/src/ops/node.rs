//! A node while it is computed, and the loops that fill its result.

use std::ops::Range;

use bytemuck::Pod;
use ggml_abi::Tensor;

use crate::threads::Workers;
use crate::view::{Row, RowIndex, View};

/// Element-wise work takes rows in pieces of this many values, which stay in the L1 cache. Every block's
/// length divides it.
pub const PIECE: usize = 2048;
/// What it costs to find a row.
const NANOS_PER_ROW: usize = 10;

/// How long a value takes, in sixteenths of a nanosecond.
#[derive(Clone, Copy)]
pub struct Cost(pub usize);

impl Cost {
    /// A few vector instructions.
    pub const LIGHT: Self = Self(3);
    /// An exponential.
    pub const HEAVY: Self = Self(8);
    /// A value at a time.
    pub const SCALAR: Self = Self(64);

    pub fn times(self, count: usize) -> Self {
        Self(self.0.saturating_mul(count))
    }

    pub fn nanos(self, values: usize) -> usize {
        NANOS_PER_ROW + self.0.saturating_mul(values) / 16
    }
}

/// Computes a piece of a result from the same piece of each operand.
pub type Kernel<'a, const N: usize> = &'a (dyn Fn([&[f32]; N], &mut [f32]) + Sync);

#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub tensor: Tensor,
    pub result: View<'a>,
    pub workers: &'a Workers<'a>,
    is_in_place: bool,
}

impl<'a> Node<'a> {
    /// # Safety
    /// The tensor and its operands must be in host memory that no other thread uses during `'a`. Where the result
    /// shares memory with an operand, a row of the result may overlap only the rows that it is computed from.
    pub unsafe fn new(tensor: Tensor, workers: &'a Workers<'a>) -> Self {
        // SAFETY: the caller has promised host memory for `'a`, and the loops stage each row that an operand overlaps.
        let view = |tensor| unsafe { View::new(tensor) };
        let result = view(tensor);
        Self { tensor, result, workers, is_in_place: tensor.sources().any(|source| view(source).overlaps(&result)) }
    }

    /// The same node, with loops over another view of its result.
    pub fn with_result(&self, view: impl FnOnce(&View<'a>) -> View<'a>) -> Self {
        Self { result: view(&self.result), ..*self }
    }

    /// The same node, for loops that also read `other`.
    pub fn also_reading(&self, other: &View) -> Self {
        Self { is_in_place: self.is_in_place || other.overlaps(&self.result), ..*self }
    }

    /// # Panics
    /// If the tensor is not one of the node's sources.
    #[inline]
    pub fn source(&self, tensor: Tensor) -> View<'a> {
        assert!(self.tensor.sources().any(|source| source == tensor));
        // SAFETY: the caller of `new` has promised that the node's sources are in host memory for `'a`.
        unsafe { View::new(tensor) }
    }

    pub fn sources<const N: usize>(&self, tensors: [Tensor; N]) -> [View<'a>; N] {
        tensors.map(|tensor| self.source(tensor))
    }

    pub fn optional_source(&self, tensor: Option<Tensor>) -> Option<View<'a>> {
        tensor.map(|tensor| self.source(tensor))
    }

    /// Has `fill` compute each row of the result, with `N` slices to work in. They hold what the thread's previous
    /// row left in them.
    pub fn fill_rows<const N: usize>(
        &self,
        cost: Cost,
        spare: [usize; N],
        fill: impl Fn(RowIndex, &mut [f32], &mut [&mut [f32]; N]) + Sync,
    ) {
        self.fill_row_ranges(cost, spare, |rows, spare| rows.each(|at, values| fill(at, values, spare)));
    }

    /// Like [`Self::fill_rows`], for work that neighbouring rows share.
    pub fn fill_row_ranges<const N: usize>(
        &self,
        cost: Cost,
        spare: [usize; N],
        fill: impl Fn(RowRange, &mut [&mut [f32]; N]) + Sync,
    ) {
        let result = &self.result;
        let is_in_place = self.is_in_place;
        let padded = spare.map(|len| len.next_multiple_of(16));
        self.workers.for_each(result.n_rows(), cost.nanos(result.ne[0]), |rows, scratch| {
            let [staging, mut rest] = scratch.slices([result.ne[0], padded.iter().sum()]);
            let mut spare = std::array::from_fn(|index| {
                &mut rest.split_off_mut(..padded[index]).expect("the total covers every slice")[..spare[index]]
            });
            fill(RowRange { result, rows, staging, is_in_place }, &mut spare);
        });
    }

    /// Has `fill` set each row of a result that shares no memory, as its own element type.
    pub fn fill_elements<T: Pod, S: Pod, const N: usize>(
        &self,
        cost: Cost,
        spare: [usize; N],
        fill: impl Fn(RowIndex, &mut [T], &mut [&mut [S]; N]) + Sync,
    ) {
        assert!(!self.is_in_place, "the operator cannot run in place");
        let result = &self.result;
        self.workers.for_each(result.n_rows(), cost.nanos(result.ne[0]), |rows, scratch| {
            let mut spare = scratch.slices(spare);
            for at in result.row_indices(rows) {
                // SAFETY: each row is handed out once, and overlaps no operand.
                fill(at, unsafe { result.row(at).elements_mut() }, &mut spare);
            }
        });
    }

    /// Sets each row of the result to a row of an operand, converted if need be.
    pub fn gather_rows(&self, source: impl Fn(RowIndex) -> Row<'a> + Sync) {
        let result = &self.result;
        self.workers.for_each(result.n_rows(), Cost::LIGHT.nanos(result.ne[0]), |rows, scratch| {
            let [spare] = scratch.slices([result.ne[0]]);
            for at in result.row_indices(rows) {
                // SAFETY: each row is handed out once, and rows are moved about only where nothing overlaps.
                unsafe { result.row(at).assign(source(at), spare) };
            }
        });
    }

    /// Fills the result element by element. Smaller operands are broadcast.
    pub fn map<const N: usize>(&self, cost: Cost, mut operands: [View<'a>; N], kernel: Kernel<N>) {
        let mut result = self.result;
        let is_in_place = self.is_in_place;
        if result.is_contiguous() && operands.iter().all(|operand| operand.ne == result.ne && operand.is_contiguous()) {
            for view in operands.iter_mut().chain([&mut result]) {
                *view = view.reshaped([view.n_elements(), 1, 1, 1]);
            }
        }
        if result.ne[0] == 1 {
            for view in operands.iter_mut().chain([&mut result]) {
                *view = view.transpose();
            }
        }
        let len = result.ne[0];
        let pieces = len.div_ceil(PIECE);
        self.workers.for_each(result.n_rows() * pieces, cost.nanos(len.min(PIECE)), |items, scratch| {
            let [staging, spare] = scratch.slices([PIECE, N * PIECE]);
            let rows = items.start / pieces..items.end.div_ceil(pieces);
            for (row, at) in rows.clone().zip(result.row_indices(rows)) {
                for piece in items.start.saturating_sub(row * pieces)..pieces.min(items.end - row * pieces) {
                    let range = piece * PIECE..len.min((piece + 1) * PIECE);
                    let mut spare = spare.chunks_exact_mut(PIECE);
                    let values = std::array::from_fn(|index| {
                        let spare = spare.next().expect("each operand has a piece");
                        broadcast(operands[index].broadcast_row(at), range.clone(), spare)
                    });
                    // SAFETY: each piece is handed out once, and is staged if an operand overlaps it.
                    unsafe { fill_row(result.row(at).slice(range), staging, is_in_place, |out| kernel(values, out)) }
                }
            }
        });
    }
}

/// Neighbouring rows of a result, for one thread to fill.
pub struct RowRange<'a> {
    result: &'a View<'a>,
    rows: Range<usize>,
    staging: &'a mut [f32],
    is_in_place: bool,
}

impl RowRange<'_> {
    #[inline]
    pub fn each(self, mut fill: impl FnMut(RowIndex, &mut [f32])) {
        for at in self.result.row_indices(self.rows) {
            // SAFETY: each row is in one run, and is staged if an operand overlaps it.
            unsafe { fill_row(self.result.row(at), self.staging, self.is_in_place, |values| fill(at, values)) }
        }
    }
}

/// Has `fill` compute a row: where it lies if that can be, and otherwise in `staging`.
///
/// # Safety
/// No other thread may use the row, and `fill` may read it only if `is_in_place`.
#[inline]
unsafe fn fill_row(row: Row, staging: &mut [f32], is_in_place: bool, fill: impl FnOnce(&mut [f32])) {
    // SAFETY: the caller has promised that no other thread uses the row, and that `fill` does not read it.
    let direct = if is_in_place { None } else { unsafe { row.try_floats_mut() } };
    let is_staged = direct.is_none();
    let staging = &mut staging[..row.len];
    fill(direct.unwrap_or(staging));
    if is_staged {
        // SAFETY: `fill` is done with the row.
        unsafe { row.write(staging) }
    }
}

/// A range of a row that is broadcast.
#[inline]
fn broadcast<'a>(row: Row<'a>, range: Range<usize>, spare: &'a mut [f32]) -> &'a [f32] {
    if range.end <= row.len {
        return row.slice(range).floats(spare);
    }
    let spare = &mut spare[..range.len()];
    if row.len == 1 {
        spare.fill(row.float(0));
        return spare;
    }
    let mut rest = &mut *spare;
    let mut start = range.start % row.len;
    while let Some(run) = rest.split_off_mut(..rest.len().min(row.len - start)).filter(|run| !run.is_empty()) {
        row.slice(start..start + run.len()).read(run);
        start = 0;
    }
    spare
}
