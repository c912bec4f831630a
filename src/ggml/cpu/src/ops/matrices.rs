//! Linear algebra other than the ordinary `mul_mat`.

use ggml_abi::{Tensor, ggml_tri_type, ggml_type};
use ggml_ops::{Diag, MulMat, OutProd, SolveTri, Tri};

use super::copy::copy;
use super::math;
use super::node::{Cost, Node};
use crate::isa::kernels;
use crate::mul_mat::{self, Format, Operands, Part, Weights};
use crate::scratch::Scratch;
use crate::threads::Workers;
use crate::view::{Row, View};

/// The most memory that the activation rows of one `mul_mat` take.
const MAX_ACTIVATION_BYTES: usize = 8 << 20;

/// Multiplies contiguous rows of `len` weights by `count` activation rows. `read(activation, values)` gives an
/// activation row, and `target(activation)` the row for its results.
///
/// # Safety
/// The targets must lie apart from each other and from all that is read, and nothing else may be using them.
pub unsafe fn multiply<'t>(
    weights: Row,
    len: usize,
    count: usize,
    read: impl Fn(usize, &mut [f32]) + Sync,
    target: impl Fn(usize) -> Row<'t> + Sync,
    workers: &Workers,
) {
    struct Batch<'a, 't> {
        first: usize,
        read: &'a (dyn Fn(usize, &mut [f32]) + Sync),
        target: &'a (dyn Fn(usize) -> Row<'t> + Sync),
    }
    impl Operands for Batch<'_, '_> {
        fn read<'a>(&'a self, activation: usize, spare: &'a mut [f32]) -> &'a [f32] {
            (self.read)(self.first + activation, spare);
            spare
        }

        fn write(&self, _: usize, activation: usize, first_row: usize, results: &[f32]) {
            // SAFETY: each result is written once, to a row that the caller of `multiply` keeps apart.
            unsafe { (self.target)(self.first + activation).slice(first_row..first_row + results.len()).write(results) }
        }
    }
    let format = Format::new(weights.ty, kernels()).expect("the weights' type can be multiplied");
    let stride = weights.ty.row_bytes(len);
    let rows = weights.len / len;
    let weights = Weights { format, bytes: weights.bytes(), stride, rows, len, is_packed: false };
    let at_once = MAX_ACTIVATION_BYTES.div_ceil(4 * len);
    for first in (0..count).step_by(at_once) {
        let part = Part { weights, gates: None, is_exact: false, activations: 0..at_once.min(count - first) };
        mul_mat::multiply(&[part], &Batch { first, read: &read, target: &target }, workers);
    }
}

/// A contiguous `f32` copy of a view, in `memory`.
pub fn copied<'a>(source: View, memory: &'a mut Scratch, workers: &Workers) -> View<'a> {
    let [values] = memory.slices([source.n_elements()]);
    let target = View::of_floats(values, source.ne);
    // SAFETY: the target borrows its memory exclusively, so nothing else uses it and the source lies apart.
    unsafe { copy(source, target, workers) };
    target
}

/// The sum of the outer products of the operands' rows, which is the `mul_mat` of their transposes.
pub fn out_prod(node: &Node, op: &OutProd<Tensor>) {
    let [mut left, right] = node.sources([op.a, op.b]);
    let result = node.result;
    if left.ne[1] == 0 {
        return node.fill_rows(Cost::LIGHT, [], |_, out, []| out.fill(0.0));
    }
    let mut decoded = Scratch::default();
    let mut transposed = Scratch::default();
    if left.ty != ggml_type::F32 {
        left = copied(left, &mut decoded, node.workers);
    }
    let left = copied(left.transpose(), &mut transposed, node.workers);
    let right = right.transpose();
    let [len, rows, n2, n3] = left.ne;
    let [_, count, m2, m3] = result.ne;
    for (i2, i3) in (0..m3).flat_map(|i3| (0..m2).map(move |i2| (i2, i3))) {
        let weights = left.part([0, 0, i2 / (m2 / n2), i3 / (m3 / n3)], [len, rows, 1, 1]).flat();
        let read = |activation, values: &mut [f32]| right.row([activation, i2, i3]).read(values);
        // SAFETY: each activation row has its own row of the result, which is never computed in place.
        unsafe { multiply(weights, len, count, read, |activation| result.row([activation, i2, i3]), node.workers) };
    }
}

/// A `MUL_MAT` whose weights are a normalized Hadamard matrix, by the fast Walsh-Hadamard transform.
pub fn hadamard(node: &Node, op: &MulMat<Tensor>) {
    let activations = node.source(op.activations);
    let len = activations.ne[0];
    node.fill_rows(Cost::HEAVY.times(2), [len], |at, out, [spare]| {
        let (mut from, mut to) = if len.ilog2().is_multiple_of(2) { (out, &mut **spare) } else { (&mut **spare, out) };
        activations.row(at).read(from);
        vectorized! {
            math::scale(from, 1.0 / (len as f32).sqrt());
            // In this form every stage has the same long loop: neighbours go to the two halves.
            for _ in 0..len.ilog2() {
                let (sums, differences) = to.split_at_mut(len / 2);
                for ((sum, difference), [a, b]) in sums.iter_mut().zip(differences).zip(from.as_chunks().0) {
                    (*sum, *difference) = (a + b, a - b);
                }
                std::mem::swap(&mut from, &mut to);
            }
        }
    });
}

pub fn tri(node: &Node, op: &Tri<Tensor>) {
    let matrix = node.source(op.a);
    let kept = op.kept;
    node.fill_rows(Cost::LIGHT, [], |at @ [row, ..], out, []| {
        matrix.row(at).read(out);
        let diagonal = row.min(out.len());
        let after = (row + 1).min(out.len());
        match kept {
            ggml_tri_type::LOWER => out[diagonal..].fill(0.0),
            ggml_tri_type::LOWER_DIAG => out[after..].fill(0.0),
            ggml_tri_type::UPPER => out[..after].fill(0.0),
            ggml_tri_type::UPPER_DIAG => out[..diagonal].fill(0.0),
        }
    });
}

pub fn diag(node: &Node, op: &Diag<Tensor>) {
    let values = node.source(op.a);
    node.fill_rows(Cost::LIGHT, [], |[row, i2, i3], out, []| {
        out.fill(0.0);
        out[row] = values.row([0, i2, i3]).float(row);
    });
}

/// Solves `A X = B` for a lower triangular `A`, by forward substitution on whole rows of `X`.
pub fn solve_tri(node: &Node, op: &SolveTri<Tensor>) {
    let [matrix, right_side] = node.sources([op.a, op.b]);
    let [columns, n_rows, n2, n3] = node.result.ne;
    let solutions = node.with_result(|result| result.reshaped([columns * n_rows, 1, n2, n3]));
    solutions.fill_rows(Cost(n_rows), [n_rows], |[_, i2, i3], out, [spare]| {
        for row in 0..n_rows {
            let factors = matrix.row([row, i2, i3]).floats(spare);
            let (solved, unknown) = out[..(row + 1) * columns].split_at_mut(row * columns);
            right_side.row([row, i2, i3]).read(unknown);
            vectorized! {
                for (solved, factor) in solved.chunks_exact(columns).zip(factors) {
                    math::add_scaled(unknown, -factor, solved);
                }
                for value in unknown.iter_mut() {
                    *value /= factors[row];
                }
            }
        }
    });
}
