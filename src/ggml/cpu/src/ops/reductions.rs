//! Sums and sorting.

use ggml_abi::{Tensor, ggml_sort_order};
use ggml_ops::{Argmax, Argsort, CountEqual, Cumsum, Mean, Sum, SumRows, TopK};

use super::math;
use super::node::{Cost, Node};
use crate::view::{RowIndex, View};

fn precise_sum(values: &[f32]) -> f64 {
    vectorized! {
        let mut sum = 0.0;
        for run in values.chunks(256) {
            sum += f64::from(math::sum_of(run, |value| value));
        }
        sum
    }
}

/// Adds up a term for each row of `rows`, in an order that does not depend on the threads.
pub fn total_over_rows(node: &Node, rows: &View, term: impl Fn(RowIndex, [&mut [f32]; 2]) -> f64 + Sync) -> f64 {
    const MAX_PARTS: usize = 256;
    let count = rows.n_rows();
    let parts = rows.n_rows().min(MAX_PARTS);
    let mut totals = [0.0; MAX_PARTS];
    let nanos = Cost::LIGHT.nanos(rows.n_elements() / parts.max(1));
    node.workers.for_each_chunk(&mut totals[..parts], 1, nanos, |part, total, scratch| {
        let [first, second] = scratch.slices([rows.ne[0]; 2]);
        total[0] = rows
            .row_indices(count * part / parts..count * (part + 1) / parts)
            .map(|at| term(at, [first, second]))
            .sum();
    });
    totals.iter().sum()
}

pub fn sum(node: &Node, op: &Sum<Tensor>) {
    let rows = node.source(op.a);
    let total = total_over_rows(node, &rows, |at, [spare, _]| precise_sum(rows.row(at).floats(spare)));
    node.fill_rows(Cost::LIGHT, [], |_, out, []| out[0] = total as f32);
}

pub fn count_equal(node: &Node, op: &CountEqual<Tensor>) {
    let [a, b] = node.sources([op.a, op.b]);
    let count = total_over_rows(node, &a, |at, _| {
        (0..a.ne[0]).filter(|&index| a.row(at).integer(index) == b.row(at).integer(index)).count() as f64
    });
    node.fill_elements::<i64, u8, 0>(Cost::LIGHT, [], |_, out, []| out[0] = count as i64);
}

fn divided_sums(node: &Node, rows: View, divisor: usize) {
    node.fill_rows(Cost::LIGHT.times(rows.ne[0]), [rows.ne[0]], |at, out, [spare]| {
        out[0] = precise_sum(rows.row(at).floats(spare)) as f32 / divisor as f32;
    });
}

pub fn sum_rows(node: &Node, op: &SumRows<Tensor>) {
    divided_sums(node, node.source(op.a), 1);
}

pub fn mean(node: &Node, op: &Mean<Tensor>) {
    divided_sums(node, node.source(op.a), op.a.ne()[0]);
}

pub fn cumsum(node: &Node, op: &Cumsum<Tensor>) {
    let rows = node.source(op.a);
    node.fill_rows(Cost::HEAVY.times(2), [], |at, out, []| {
        rows.row(at).read(out);
        for index in 1..out.len() {
            out[index] += out[index - 1];
        }
    });
}

/// Of equal values, the last.
pub fn argmax(node: &Node, op: &Argmax<Tensor>) {
    let rows = node.source(op.a);
    let one_each = node.with_result(|result| result.transpose());
    one_each.fill_elements(Cost::HEAVY.times(rows.ne[0]), [rows.ne[0]], |at, out, [spare]| {
        let values = rows.row(at).floats(spare);
        let highest = vectorized! { math::max(values) };
        out[0] = values.iter().rposition(|&value| value == highest).unwrap_or(0) as i32;
    });
}

/// Fills each row of the result with the first indices of a stable sort.
fn sort_indices(node: &Node, rows: View, order: ggml_sort_order, finish: impl Fn(&mut [i32]) + Sync) {
    let len = rows.ne[0];
    let flip = if order == ggml_sort_order::DESC { u32::MAX } else { 0 };
    let cost = Cost::SCALAR.times(len.div_ceil(node.result.ne[0]).max(4));
    node.fill_elements::<i32, u64, 2>(cost, [len; 2], |at, out, [keys, spare]| {
        let values = rows.row(at).floats(bytemuck::cast_slice_mut(spare));
        for (index, (key, value)) in keys.iter_mut().zip(values).enumerate() {
            // Bits that compare as the floats do. Adding zero makes both zeros one.
            let bits = (value + 0.0).to_bits();
            *key = u64::from(bits ^ ((bits as i32 >> 31) as u32 | 1 << 31) ^ flip) << 32 | index as u64;
        }
        if out.len() < len {
            keys.select_nth_unstable(out.len());
        }
        keys[..out.len()].sort_unstable();
        for (index, &key) in out.iter_mut().zip(keys.iter()) {
            *index = key as i32;
        }
        finish(out);
    });
}

pub fn argsort(node: &Node, op: &Argsort<Tensor>) {
    sort_indices(node, node.source(op.a), op.order, |_| ());
}

/// No order is promised, but a seeded sampler that follows picks by position. So this is llama.cpp's: descending, with
/// the first two exchanged.
pub fn top_k(node: &Node, op: &TopK<Tensor>) {
    sort_indices(node, node.source(op.a), ggml_sort_order::DESC, |indices| {
        indices.swap(0, usize::from(indices.len() > 1))
    });
}
