//! A node while it is computed, and the loops that fill its result.

use std::ops::Range;

use bytemuck::Pod;
use ggml_abi::{OpParam, Tensor};

use super::view::{At, Row, View};
use crate::threads::Workers;

/// Element-wise work takes rows in pieces of this many values, which stay in the first-level cache. Every block's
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
    pub result: View,
    pub workers: &'a Workers<'a>,
    is_in_place: bool,
}

impl<'a> Node<'a> {
    /// # Safety
    /// The tensor and its operands must be in host memory that no other thread uses. Where the result shares memory
    /// with an operand, a row of the result may overlap only the rows that it is computed from.
    pub unsafe fn new(tensor: Tensor, workers: &'a Workers<'a>) -> Self {
        // SAFETY: the caller's promise.
        let view = |tensor| unsafe { View::new(tensor) };
        let result = view(tensor);
        Self { tensor, result, workers, is_in_place: tensor.sources().any(|source| view(source).overlaps(&result)) }
    }

    /// The same node, with loops over another view of its result.
    pub fn with_result(&self, view: impl FnOnce(&View) -> View) -> Self {
        Self { result: view(&self.result), ..*self }
    }

    /// The same node, for loops that also read what another one would.
    pub fn also_reading(&self, other: &View) -> Self {
        Self { is_in_place: self.is_in_place || other.overlaps(&self.result), ..*self }
    }

    pub fn optional(&self, index: usize) -> Option<View> {
        // SAFETY: the promise made to `new`.
        self.tensor.src(index).map(|source| unsafe { View::new(source) })
    }

    pub fn operand(&self, index: usize) -> View {
        self.optional(index).unwrap_or_else(|| panic!("operand {index} is missing"))
    }

    pub fn operands<const N: usize>(&self) -> [View; N] {
        std::array::from_fn(|index| self.operand(index))
    }

    pub fn param<T: OpParam>(&self, index: usize) -> T {
        self.tensor.param(index)
    }

    pub fn params<T: OpParam, const N: usize>(&self, first: usize) -> [T; N] {
        self.tensor.params(first)
    }

    /// Has `fill` compute each row of the result, with `N` slices to work in. They hold what the thread's previous
    /// row left in them.
    pub fn fill_rows<const N: usize>(
        &self,
        cost: Cost,
        spare: [usize; N],
        fill: impl Fn(At, &mut [f32], &mut [&mut [f32]; N]) + Sync,
    ) {
        self.fill_runs(cost, spare, |rows, spare| rows.each(|at, values| fill(at, values, spare)));
    }

    /// Like [`Self::fill_rows`], for work that neighbouring rows share.
    pub fn fill_runs<const N: usize>(
        &self,
        cost: Cost,
        spare: [usize; N],
        fill: impl Fn(Run, &mut [&mut [f32]; N]) + Sync,
    ) {
        let (result, is_in_place) = (&self.result, self.is_in_place);
        let padded = spare.map(|len| len.next_multiple_of(16));
        self.workers.for_each(result.rows(), cost.nanos(result.ne[0]), |rows, scratch| {
            let [staging, mut rest] = scratch.slices([result.ne[0], padded.iter().sum()]);
            let mut spare = std::array::from_fn(|index| {
                &mut rest.split_off_mut(..padded[index]).expect("the total covers every slice")[..spare[index]]
            });
            fill(Run { result, rows, staging, is_in_place }, &mut spare);
        });
    }

    /// Has `fill` set each row of a result that shares no memory, as its own element type.
    pub fn fill_elements<T: Pod, S: Pod, const N: usize>(
        &self,
        cost: Cost,
        spare: [usize; N],
        fill: impl Fn(At, &mut [T], &mut [&mut [S]; N]) + Sync,
    ) {
        assert!(!self.is_in_place, "the operator cannot run in place");
        let result = &self.result;
        self.workers.for_each(result.rows(), cost.nanos(result.ne[0]), |rows, scratch| {
            let mut spare = scratch.slices(spare);
            // SAFETY: each row is handed out once, and overlaps no operand.
            result.coordinates(rows).for_each(|at| fill(at, unsafe { result.row(at).elements_mut() }, &mut spare));
        });
    }

    /// Sets each row of the result to a row of an operand, converted if need be.
    pub fn gather_rows(&self, source: impl Fn(At) -> Row + Sync) {
        let result = &self.result;
        self.workers.for_each(result.rows(), Cost::LIGHT.nanos(result.ne[0]), |rows, scratch| {
            let [spare] = scratch.slices([result.ne[0]]);
            // SAFETY: each row is handed out once, and rows are moved about only where nothing overlaps.
            result.coordinates(rows).for_each(|at| unsafe { result.row(at).assign(source(at), spare) });
        });
    }

    /// Fills the result element by element. Operands that are smaller repeat.
    pub fn map<const N: usize>(&self, cost: Cost, mut operands: [View; N], kernel: Kernel<N>) {
        let (mut result, is_in_place) = (self.result, self.is_in_place);
        if result.is_contiguous() && operands.iter().all(|operand| operand.ne == result.ne && operand.is_contiguous()) {
            for view in operands.iter_mut().chain([&mut result]) {
                *view = view.reshaped([view.len(), 1, 1, 1]);
            }
        }
        let len = result.ne[0];
        let pieces = len.div_ceil(PIECE);
        self.workers.for_each(result.rows() * pieces, cost.nanos(len.min(PIECE)), |items, scratch| {
            let [staging, spare] = scratch.slices([PIECE, N * PIECE]);
            let rows = items.start / pieces..items.end.div_ceil(pieces);
            for (row, at) in rows.clone().zip(result.coordinates(rows)) {
                for piece in items.start.saturating_sub(row * pieces)..pieces.min(items.end - row * pieces) {
                    let range = piece * PIECE..len.min((piece + 1) * PIECE);
                    let mut spare = spare.chunks_exact_mut(PIECE);
                    let values = std::array::from_fn(|index| {
                        let spare = spare.next().expect("each operand has a piece");
                        repeated(operands[index].repeated_row(at), range.clone(), spare)
                    });
                    // SAFETY: each piece is handed out once, and is staged if an operand overlaps it.
                    unsafe { produce(result.row(at).slice(range), staging, is_in_place, |out| kernel(values, out)) }
                }
            }
        });
    }
}

/// Neighbouring rows of a result, for one thread to fill.
pub struct Run<'a> {
    result: &'a View,
    rows: Range<usize>,
    staging: &'a mut [f32],
    is_in_place: bool,
}

impl Run<'_> {
    #[inline]
    pub fn each(self, mut fill: impl FnMut(At, &mut [f32])) {
        for at in self.result.coordinates(self.rows) {
            // SAFETY: each row is in one run, and is staged if an operand overlaps it.
            unsafe { produce(self.result.row(at), self.staging, self.is_in_place, |values| fill(at, values)) }
        }
    }
}

/// Has `fill` compute a row: where it lies if that can be, and otherwise in `staging`.
///
/// # Safety
/// No other thread may use the row, and `fill` may read it only if `is_in_place`.
#[inline]
unsafe fn produce(row: Row, staging: &mut [f32], is_in_place: bool, fill: impl FnOnce(&mut [f32])) {
    // SAFETY: the caller's promise.
    let direct = if is_in_place { None } else { unsafe { row.try_floats_mut() } };
    let (is_staged, staging) = (direct.is_none(), &mut staging[..row.len]);
    fill(direct.unwrap_or(staging));
    if is_staged {
        // SAFETY: `fill` is done with the row.
        unsafe { row.write(staging) }
    }
}

/// A range of a row that repeats without end.
#[inline]
fn repeated(row: Row, range: Range<usize>, spare: &mut [f32]) -> &[f32] {
    if range.end <= row.len {
        return row.slice(range).floats(spare);
    }
    let spare = &mut spare[..range.len()];
    if row.len == 1 {
        spare.fill(row.float(0));
        return spare;
    }
    let (mut rest, mut start) = (&mut *spare, range.start % row.len);
    while let Some(run) = rest.split_off_mut(..rest.len().min(row.len - start)).filter(|run| !run.is_empty()) {
        row.slice(start..start + run.len()).read(run);
        start = 0;
    }
    spare
}
