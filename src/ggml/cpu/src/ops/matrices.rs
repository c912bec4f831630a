//! Linear algebra beside the ordinary product.

use ggml_abi::{ggml_tri_type, ggml_type};

use super::copy::copy;
use super::math;
use super::node::{Cost, Node};
use super::view::{Row, View};
use crate::machine::kernels;
use crate::matmul::{self, Format, Operands, Part, Weights};
use crate::scratch::Scratch;
use crate::threads::Workers;

/// The most memory that the tokens of one product take.
const MOST_TOKEN_BYTES: usize = 8 << 20;

/// Multiplies contiguous rows of `len` weights by `count` tokens. `read(token, values)` gives a token, and
/// `target(token)` the place for its results.
///
/// # Safety
/// The targets must lie apart from each other and from all that is read, and nothing else may be using them.
pub unsafe fn multiply(
    weights: Row,
    len: usize,
    count: usize,
    read: impl Fn(usize, &mut [f32]) + Sync,
    target: impl Fn(usize) -> Row + Sync,
    workers: &Workers,
) {
    struct Batch<'a> {
        first: usize,
        read: &'a (dyn Fn(usize, &mut [f32]) + Sync),
        target: &'a (dyn Fn(usize) -> Row + Sync),
    }
    impl Operands for Batch<'_> {
        fn read<'a>(&'a self, token: usize, spare: &'a mut [f32]) -> &'a [f32] {
            (self.read)(self.first + token, spare);
            spare
        }

        fn write(&self, _: usize, token: usize, first_row: usize, results: &[f32]) {
            // SAFETY: each result is written once, to a place that the caller of `multiply` keeps apart.
            unsafe { (self.target)(self.first + token).slice(first_row..first_row + results.len()).write(results) }
        }
    }
    let format = Format::new(weights.ty, kernels()).expect("the weights' type can be multiplied");
    let (stride, rows) = (weights.ty.row_bytes(len), weights.len / len);
    let weights = Weights { format, bytes: weights.bytes(), stride, rows, len, is_packed: false };
    let at_once = MOST_TOKEN_BYTES.div_ceil(4 * len);
    for first in (0..count).step_by(at_once) {
        let part = Part { weights, gates: None, is_exact: false, tokens: 0..at_once.min(count - first) };
        matmul::multiply(&[part], &Batch { first, read: &read, target: &target }, workers);
    }
}

/// A contiguous `f32` copy of a view, in `memory`, which must outlive it.
///
/// # Safety
/// `memory` must not be used or dropped while the copy is.
pub unsafe fn copied(source: View, memory: &mut Scratch, workers: &Workers) -> View {
    // SAFETY: the memory is the copy's alone, by the caller's promise.
    unsafe {
        let target = View::of_floats(memory.slices([source.len()])[0], source.ne);
        copy(source, target, workers);
        target
    }
}

/// The sum of the outer products of the operands' rows, which is the product of their transposes.
pub fn outer_product(node: &Node) {
    let ([mut left, right], result) = (node.operands(), node.result);
    if left.ne[1] == 0 {
        return node.fill_rows(Cost::LIGHT, [], |_, out, []| out.fill(0.0));
    }
    let (mut decoded, mut transposed) = (Scratch::default(), Scratch::default());
    // SAFETY: both memories are left alone until the function returns.
    let left = unsafe {
        if left.ty != ggml_type::F32 {
            left = copied(left, &mut decoded, node.workers);
        }
        copied(left.permuted([1, 0, 2, 3]), &mut transposed, node.workers)
    };
    let (right, [len, rows, n2, n3], [_, count, m2, m3]) = (right.permuted([1, 0, 2, 3]), left.ne, result.ne);
    for (i2, i3) in (0..m3).flat_map(|i3| (0..m2).map(move |i2| (i2, i3))) {
        let weights = left.part([0, 0, i2 / (m2 / n2), i3 / (m3 / n3)], [len, rows, 1, 1]).flat();
        let read = |token, values: &mut [f32]| right.row([token, i2, i3]).read(values);
        // SAFETY: each token has its own row of the result, which is never computed in place.
        unsafe { multiply(weights, len, count, read, |token| result.row([token, i2, i3]), node.workers) };
    }
}

/// The product with a normalized Hadamard matrix, by the fast transform.
pub fn hadamard(node: &Node) {
    let tokens = node.operand(1);
    let len = tokens.ne[0];
    node.fill_rows(Cost::HEAVY.times(2), [len], |at, out, [spare]| {
        let (mut from, mut to) = if len.ilog2().is_multiple_of(2) { (out, &mut **spare) } else { (&mut **spare, out) };
        tokens.row(at).read(from);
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

pub fn triangle(node: &Node) {
    let (matrix, kept) = (node.operand(0), node.tensor.enum_param(0).expect("the part is known"));
    node.fill_rows(Cost::LIGHT, [], |at @ [line, ..], out, []| {
        matrix.row(at).read(out);
        let (diagonal, after) = (line.min(out.len()), (line + 1).min(out.len()));
        match kept {
            ggml_tri_type::LOWER => out[diagonal..].fill(0.0),
            ggml_tri_type::LOWER_DIAG => out[after..].fill(0.0),
            ggml_tri_type::UPPER => out[..after].fill(0.0),
            ggml_tri_type::UPPER_DIAG => out[..diagonal].fill(0.0),
        }
    });
}

pub fn diagonal(node: &Node) {
    let values = node.operand(0);
    node.fill_rows(Cost::LIGHT, [], |[line, i2, i3], out, []| {
        out.fill(0.0);
        out[line] = values.row([0, i2, i3]).float(line);
    });
}

/// Solves `A X = B` for a lower triangular `A`, by forward substitution on whole lines of `X`.
pub fn solve_triangular(node: &Node) {
    let ([matrix, sides], [columns, lines, n2, n3]) = (node.operands(), node.result.ne);
    let solutions = node.with_result(|result| result.reshaped([columns * lines, 1, n2, n3]));
    solutions.fill_rows(Cost(lines), [lines], |[_, i2, i3], out, [spare]| {
        for line in 0..lines {
            let factors = matrix.row([line, i2, i3]).floats(spare);
            let (solved, unknown) = out[..(line + 1) * columns].split_at_mut(line * columns);
            sides.row([line, i2, i3]).read(unknown);
            vectorized! {
                for (solved, factor) in solved.chunks_exact(columns).zip(factors) {
                    math::add_scaled(unknown, -factor, solved);
                }
                unknown.iter_mut().for_each(#[inline(always)] |value| *value /= factors[line]);
            }
        }
    });
}
