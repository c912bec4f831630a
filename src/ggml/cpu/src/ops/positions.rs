//! `ARANGE`, and position embeddings other than RoPE.

use ggml_abi::Tensor;
use ggml_ops::{AddRelPos, Arange, GetRelPos, TimestepEmbedding};

use super::math;
use super::node::{Cost, Node};

pub fn arange(node: &Node, op: &Arange) {
    let Arange { start, step, .. } = *op;
    node.fill_rows(Cost::LIGHT, [], |_, out, []| {
        for (index, out) in out.iter_mut().enumerate() {
            *out = start + step * index as f32;
        }
    });
}

/// Cosines and then sines of each timestep, at frequencies that fall from 1 towards `1 / max_period`.
pub fn timestep_embedding(node: &Node, op: &TimestepEmbedding<Tensor>) {
    let timesteps = node.source(op.timesteps).row([0; 3]);
    let half = op.dim / 2;
    node.fill_rows(Cost::SCALAR, [], |[index, ..], out, []| {
        out[2 * half..].fill(0.0);
        for pair in 0..half {
            let frequency = (-(op.max_period as f32).ln() * pair as f32 / half as f32).exp();
            (out[half + pair], out[pair]) = (timesteps.float(index) * frequency).sin_cos();
        }
    });
}

/// For each key and query along one side of an image, the table's row for their distance.
pub fn get_rel_pos(node: &Node, op: &GetRelPos<Tensor>) {
    let table = node.source(op.table);
    let last = node.result.ne[1] - 1;
    node.gather_rows(|[key, query, _]| table.row([last - key + query, 0, 0]));
}

/// Adds to a query's scores over a square of keys one term for each column and one for each row.
pub fn add_rel_pos(node: &Node, op: &AddRelPos<Tensor>) {
    let [scores, by_column, by_row] = node.sources([op.scores, op.columns, op.rows]);
    let side = by_column.ne[0];
    node.fill_rows(Cost::HEAVY, [side; 2], |at @ [query, head, _], out, [columns, lines]| {
        scores.row(at).read(out);
        let terms_at = by_column.row_index(head * scores.ne[1] + query);
        let columns = by_column.row(terms_at).floats(columns);
        for (line, term) in out.chunks_exact_mut(side).zip(by_row.row(terms_at).floats(lines)) {
            for score in line.iter_mut() {
                *score += term;
            }
            math::add_scaled(line, 1.0, columns);
        }
    });
}
