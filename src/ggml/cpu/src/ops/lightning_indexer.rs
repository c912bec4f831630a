//! Sparse attention: the indexer scores KV cells cheaply, and all but the top k are masked.

use ggml_abi::Tensor;
use ggml_ops::{LightningIndexer, TopKMask};

use super::math;
use super::node::{Cost, Node};
use crate::view::Row;

/// A cell's score is its mask plus the weighted sum of the ReLU of each head's dot product with its key.
pub fn lightning_indexer(node: &Node, op: &LightningIndexer<Tensor>) {
    /// Cells that one thread scores at a time.
    const RUN: usize = 64;
    let [queries, keys, weights, mask] = node.sources([op.q, op.k, op.weights, op.mask]);
    let result = node.result;
    let [head_dim, n_head, ..] = queries.ne;
    let n_kv = result.ne[0];
    let n_runs = n_kv.div_ceil(RUN);
    node.workers.for_each(n_runs * result.n_rows(), Cost(2).nanos(RUN * head_dim * n_head), |items, scratch| {
        let [scores, spare_key, spare_weights] = scratch.slices([RUN, head_dim, n_head]);
        for item in items {
            let at @ [token, _, seq] = result.row_index(item / n_runs);
            let first = item % n_runs * RUN;
            let run = first..n_kv.min(first + RUN);
            let scores = &mut scores[..run.len()];
            let weights = weights.row(at).floats(spare_weights);
            mask.broadcast_row(at).slice(run.clone()).read(scores);
            for (cell, score) in run.clone().zip(&mut *scores).filter(|(_, score)| **score != f32::NEG_INFINITY) {
                let key = keys.row([0, cell, seq]).floats(spare_key);
                *score += vectorized! {
                    let mut sum = 0.0;
                    for (head, weight) in weights.iter().enumerate() {
                        sum += math::dot(queries.row([head, token, seq]).as_f32(), key).max(0.0) * weight;
                    }
                    sum
                };
            }
            // SAFETY: each item has its own run of a row, and the result is never computed in place.
            unsafe { result.row(at).slice(run).write(scores) };
        }
    });
}

/// Keeps a mask's entries for the top k cells and the extra ones. An index names a cell, or a block of cells if there
/// is a table of them. Indices out of range, and those that scored minus infinity, are ignored.
pub fn top_k_mask(node: &Node, op: &TopKMask<Tensor>) {
    let [mask, top_k] = node.sources([op.mask, op.top_k]);
    let [scores, blocks, extras] = [op.score, op.blocks, op.extra].map(|source| node.optional_source(source));
    let n_kv = mask.ne[0];
    let n_candidates = blocks.map(|blocks| blocks.ne[1]).or(scores.map(|scores| scores.ne[0])).unwrap_or(n_kv);

    node.fill_rows(Cost::HEAVY, [n_kv], |at, out, [spare]| {
        let entries = mask.broadcast_row(at).floats(spare);
        out.fill(f32::NEG_INFINITY);
        let mut keep = |cell: usize| out[cell] = entries[cell];
        for selected in valid_indices(top_k.row(at), n_candidates) {
            if !scores.is_none_or(|scores| scores.row(at).float(selected) > f32::NEG_INFINITY) {
                continue;
            }
            if let Some(blocks) = &blocks {
                for cell in valid_indices(blocks.row([selected, 0, 0]), n_kv) {
                    keep(cell);
                }
            } else if selected < n_kv {
                keep(selected);
            }
        }
        if let Some(extras) = &extras {
            for cell in valid_indices(extras.row(at), n_kv) {
                keep(cell);
            }
        }
    });
}

/// Those of a row's indices that are in `0..limit`.
fn valid_indices(row: Row, limit: usize) -> impl Iterator<Item = usize> {
    (0..row.len).filter_map(move |slot| row.integer(slot).try_into().ok().filter(|&index: &usize| index < limit))
}
