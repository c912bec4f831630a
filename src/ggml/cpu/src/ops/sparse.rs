//! Sparse attention: scoring cells cheaply, and masking all but the best.

use super::math;
use super::node::{Cost, Node};

/// A cell's score is its mask plus the weighted sum of the heads' positive products with its key.
pub fn index_cells(node: &Node) {
    /// Cells that one thread scores at a time.
    const RUN: usize = 64;
    let ([queries, keys, weights, mask], result) = (node.operands(), node.result);
    let ([width, heads, ..], cells) = (queries.ne, result.ne[0]);
    let runs = cells.div_ceil(RUN);
    node.workers.for_each(runs * result.rows(), Cost(2).nanos(RUN * width * heads), |items, scratch| {
        let [scores, spare_key, spare_weights] = scratch.slices([RUN, width, heads]);
        for (first, at @ [token, _, sequence]) in
            items.map(|item| (item % runs * RUN, result.coordinates_of(item / runs)))
        {
            let run = first..cells.min(first + RUN);
            let (scores, weights) = (&mut scores[..run.len()], weights.row(at).floats(spare_weights));
            mask.repeated_row(at).slice(run.clone()).read(scores);
            for (cell, score) in run.clone().zip(&mut *scores).filter(|(_, score)| **score != f32::NEG_INFINITY) {
                let key = keys.row([0, cell, sequence]).floats(spare_key);
                *score += vectorized! {
                    let mut sum = 0.0;
                    for (head, weight) in weights.iter().enumerate() {
                        sum += math::dot(queries.row([head, token, sequence]).plain(), key).max(0.0) * weight;
                    }
                    sum
                };
            }
            // SAFETY: each item has its own run of a row, and the result is never computed in place.
            unsafe { result.row(at).slice(run).write(scores) };
        }
    });
}

/// Keeps a mask's entries for the picked cells and the extra ones. A pick names a cell, or a block of cells if there
/// is a table of them. Picks out of range, and those that scored minus infinity, are none.
pub fn mask_all_but_picked(node: &Node) {
    let ([mask, picks], [scores, blocks, extras]) = (node.operands(), [2, 3, 4].map(|index| node.optional(index)));
    let cells = mask.ne[0];
    let choices = blocks.map(|blocks| blocks.ne[1]).or(scores.map(|scores| scores.ne[0])).unwrap_or(cells);
    let listed = |row: super::view::Row, limit: usize| {
        (0..row.len).filter_map(move |slot| row.integer(slot).try_into().ok().filter(|&index: &usize| index < limit))
    };
    node.fill_rows(Cost::HEAVY, [cells], |at, out, [spare]| {
        let entries = mask.repeated_row(at).floats(spare);
        out.fill(f32::NEG_INFINITY);
        let mut keep = |cell: usize| out[cell] = entries[cell];
        for pick in listed(picks.row(at), choices) {
            if scores.is_none_or(|scores| scores.row(at).float(pick) > f32::NEG_INFINITY) {
                match blocks {
                    Some(blocks) => listed(blocks.row([pick, 0, 0]), cells).for_each(&mut keep),
                    None if pick < cells => keep(pick),
                    None => {}
                }
            }
        }
        extras.iter().flat_map(|extras| listed(extras.row(at), cells)).for_each(keep);
    });
}
