//! Operators that make values out of positions.

use super::math;
use super::node::{Cost, Node};

pub fn range(node: &Node) {
    let [start, _, step]: [f32; 3] = node.params(0);
    node.fill_rows(Cost::LIGHT, [], |_, out, []| {
        out.iter_mut().enumerate().for_each(|(index, out)| *out = start + step * index as f32);
    });
}

/// Cosines and then sines of each time, at frequencies that fall from 1 towards one over the longest period.
pub fn embed_timesteps(node: &Node) {
    let (times, [width, longest]) = (node.operand(0).row([0; 3]), node.params::<usize, 2>(0));
    let half = width / 2;
    node.fill_rows(Cost::SCALAR, [], |[index, ..], out, []| {
        out[2 * half..].fill(0.0);
        for pair in 0..half {
            let frequency = (-(longest as f32).ln() * pair as f32 / half as f32).exp();
            (out[half + pair], out[pair]) = (times.float(index) * frequency).sin_cos();
        }
    });
}

/// For each key and query along one side of an image, the table's row for their distance.
pub fn get_relative(node: &Node) {
    let (table, last) = (node.operand(0), node.result.ne[1] - 1);
    node.gather_rows(|[key, query, _]| table.row([last - key + query, 0, 0]));
}

/// Adds to a query's scores over a square of keys one term for each column and one for each line.
pub fn add_relative(node: &Node) {
    let [scores, by_column, by_line] = node.operands();
    let side = by_column.ne[0];
    node.fill_rows(Cost::HEAVY, [side; 2], |at @ [query, head, _], out, [columns, lines]| {
        scores.row(at).read(out);
        let place = by_column.coordinates_of(head * scores.ne[1] + query);
        let columns = by_column.row(place).floats(columns);
        for (line, term) in out.chunks_exact_mut(side).zip(by_line.row(place).floats(lines)) {
            line.iter_mut().for_each(|score| *score += term);
            math::add_scaled(line, 1.0, columns);
        }
    });
}
