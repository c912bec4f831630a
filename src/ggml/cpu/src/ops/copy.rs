//! Operators that move elements about, and at most convert them.

use super::math;
use super::node::{Cost, Node, PIECE};
use super::view::View;
use crate::repack;
use crate::threads::Workers;

/// Rows with gaps are copied in tiles of this many rows and columns, so that each cache line is fetched once.
const TILE: [usize; 2] = [16, 64];

/// Copies elements in their order, between any shapes, strides and types.
///
/// # Safety
/// Nothing else may be using the target, and it must be the source or lie apart from it.
pub unsafe fn copy(mut source: View, mut target: View, workers: &Workers) {
    assert_eq!(source.len(), target.len());
    if source.len() == 0 || source.is_same(&target) {
        return;
    }
    let takes_shape = |view: &View, ne: [usize; 4]| view.is_contiguous() && ne[0].is_multiple_of(view.ty.block_len());
    if source.is_contiguous() && target.is_contiguous() {
        [source, target] = [source, target].map(|view| view.reshaped([view.len(), 1, 1, 1]));
    } else if takes_shape(&target, source.ne) {
        target = target.reshaped(source.ne);
    } else if takes_shape(&source, target.ne) {
        source = source.reshaped(target.ne);
    }
    if source.ne != target.ne {
        return workers.for_each(source.rows(), Cost::SCALAR.nanos(source.ne[0]), |rows, scratch| {
            let [spare] = scratch.slices([source.ne[0]]);
            let mut next = rows.start * source.ne[0];
            while next < rows.end * source.ne[0] {
                let rest =
                    |view: &View| view.row(view.coordinates_of(next / view.ne[0])).slice(next % view.ne[0]..view.ne[0]);
                let (from, to) = (rest(&source), rest(&target));
                let len = from.len.min(to.len);
                // SAFETY: each element is in one thread's rows, and the caller keeps the source apart.
                unsafe { to.slice(0..len).assign(from.slice(0..len), spare) };
                next += len;
            }
        });
    }

    let has_gaps = [source, target].iter().any(|view| view.row([0; 3]).has_gaps());
    let is_tiled = has_gaps && !source.ty.is_quantized() && !target.ty.is_quantized();
    let ([height, width], [len, ..]) = (if is_tiled { TILE } else { [1, 4 * PIECE] }, source.ne);
    let (across, rows) = (len.div_ceil(width), source.rows());
    let cost = if has_gaps || target.ty != source.ty { Cost::HEAVY.times(2) } else { Cost::LIGHT };
    workers.for_each(rows.div_ceil(height) * across, cost.nanos(height * len.min(width)), |tiles, scratch| {
        let [spare] = scratch.slices([width]);
        for (row, column) in tiles.map(|tile| (tile / across * height, tile % across * width)) {
            let columns = column..len.min(column + width);
            for at in source.coordinates(row..rows.min(row + height)) {
                // SAFETY: each tile is handed out once, and the caller keeps the source apart.
                unsafe { target.row(at).slice(columns.clone()).assign(source.row(at).slice(columns.clone()), spare) };
            }
        }
    });
}

impl Node<'_> {
    /// Copies an operand to the result.
    fn take(&self, source: View) {
        // SAFETY: the node has its result alone, and an operand that is copied is the result or lies apart.
        unsafe { copy(source, self.result, self.workers) }
    }
}

pub fn duplicate(node: &Node) {
    node.take(node.operand(0));
}

pub fn concatenate(node: &Node) {
    let ([first, second], dim) = (node.operands(), node.param::<usize>(0));
    let mut start = [0; 4];
    for part in [first, second] {
        node.with_result(|result| result.part(start, part.ne)).take(part);
        start[dim] += part.ne[dim];
    }
}

/// Copies the first operand, and gives the node whose result is the place of the second in it.
fn window<'a>(node: &Node<'a>) -> Node<'a> {
    node.take(node.operand(0));
    let [b1, b2, b3, offset] = node.params(0);
    node.with_result(|result| result.window(offset, node.operand(1).ne, [result.nb[0], b1, b2, b3]))
}

pub fn set(node: &Node) {
    window(node).take(node.operand(1));
}

pub fn accumulate(node: &Node) {
    let window = window(node);
    window.also_reading(&window.result).map(Cost::LIGHT, [window.result, node.operand(1)], &|[sums, terms], out| {
        out.copy_from_slice(sums);
        math::add_scaled(out, 1.0, terms);
    });
}

pub fn repeat(node: &Node) {
    let tile = node.operand(0);
    let (len, [wide, n1, n2, n3]) = (tile.ne[0], node.result.ne);
    let columns =
        |first: usize, len: usize| node.with_result(|result| result.part([first, 0, 0, 0], [len, n1, n2, n3]));
    if len == 1 {
        return node.gather_rows(|at| tile.repeated_row(at).stretched(wide));
    }
    columns(0, len).gather_rows(|at| tile.repeated_row(at));
    // What is filled so far is copied beside itself, so a short tile takes few passes.
    let mut filled = len;
    while filled < wide {
        let more = filled.min(wide - filled);
        columns(filled, more).take(columns(0, more).result);
        filled += more;
    }
}

pub fn get_rows(node: &Node) {
    let ([table, ids], tensor) = (node.operands(), node.tensor.src(0).expect("there is a table"));
    let chosen = |[slot, i2, i3]: [usize; 3]| [ids.row([i2, i3, 0]).index(slot, table.ne[1]), i2, i3];
    if !repack::is_repacked(tensor) {
        return node.gather_rows(|at| table.row(chosen(at)));
    }
    node.fill_rows(Cost::HEAVY.times(2), [table.ne[0]], |at, out, [spare]| {
        let [row, i2, i3] = chosen(at);
        // SAFETY: nothing writes to weights while a graph runs.
        let matrix = unsafe { crate::matmul::nodes::weights(tensor, [i2, i3]) };
        crate::convert::to_floats(table.ty, matrix.row(row, bytemuck::cast_slice_mut(spare)), out);
    });
}

/// Two ids that name one row leave it with either value, or with parts of both.
pub fn set_rows(node: &Node) {
    let ([rows, ids], table) = (node.operands(), node.result);
    let cost = if table.ty.is_quantized() { Cost::HEAVY.times(4) } else { Cost::LIGHT };
    node.workers.for_each(rows.rows(), cost.nanos(rows.ne[0]), |range, scratch| {
        let [spare] = scratch.slices([rows.ne[0]]);
        for at @ [slot, i2, i3] in rows.coordinates(range) {
            let row = ids.repeated_row([i2, i3, 0]).index(slot, table.ne[1]);
            // SAFETY: the operator requires that ids differ, so each row is written by one thread, and nothing reads
            // the table meanwhile.
            unsafe { table.row([row, i2, i3]).assign(rows.row(at), spare) };
        }
    });
}

/// Cuts an image of `[channels, width, height]` into square windows, padded with zeros.
pub fn partition_windows(node: &Node) {
    let (image, [across, _, side]) = (node.operand(0), node.params::<usize, 3>(0));
    node.fill_rows(Cost::LIGHT, [], |[x, y, window], out, []| {
        let (x, y) = (window % across * side + x, window / across * side + y);
        if x < image.ne[1] && y < image.ne[2] { image.row([x, y, 0]).read(out) } else { out.fill(0.0) }
    });
}

pub fn join_windows(node: &Node) {
    let (windows, side) = (node.operand(0), node.param::<usize>(0));
    let across = node.result.ne[1].div_ceil(side);
    node.gather_rows(|[x, y, _]| windows.row([x % side, y % side, y / side * across + x / side]));
}
