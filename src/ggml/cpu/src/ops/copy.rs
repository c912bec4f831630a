//! Operators that copy elements, and at most convert their type.

use ggml_abi::{Layout, Tensor, ggml_type};
use ggml_ops::{Acc, Concat, GetRows, Region, Repeat, Set, SetRows, WinPart, WinUnpart};
use ggml_simd::{Strided, TRANSPOSED};

use super::math;
use super::node::{Cost, Node, PIECE};
use crate::isa::kernels;
use crate::repack;
use crate::threads::Workers;
use crate::view::View;

/// Rows with gaps are copied in tiles of this many rows and columns, so that each cache line is fetched once.
const TILE: [usize; 2] = [TRANSPOSED, 64];
/// Finding a row costs as much as copying this many elements one by one.
const SHORT_ROW: usize = 8;

/// Copies elements in their order, between any shapes, strides and types.
///
/// # Safety
/// Nothing else may be using the target, and it must be the source or lie apart from it.
pub unsafe fn copy<'a>(mut source: View<'a>, mut target: View<'a>, workers: &Workers) {
    assert_eq!(source.n_elements(), target.n_elements());
    if source.is_empty() || source.is_same(&target) {
        return;
    }
    let takes_shape = |view: &View, ne: [usize; 4]| view.is_contiguous() && ne[0].is_multiple_of(view.ty.block_len());
    if source.is_contiguous() && target.is_contiguous() {
        [source, target] = [source, target].map(|view| view.reshaped([view.n_elements(), 1, 1, 1]));
    } else if takes_shape(&target, source.ne) {
        target = target.reshaped(source.ne);
    } else if takes_shape(&source, target.ne) {
        source = source.reshaped(target.ne);
    }
    if source.ne != target.ne {
        return workers.for_each(source.n_rows(), Cost::SCALAR.nanos(source.ne[0]), |rows, scratch| {
            let [spare] = scratch.slices([source.ne[0]]);
            let mut next = rows.start * source.ne[0];
            while next < rows.end * source.ne[0] {
                let rest =
                    |view: &View<'a>| view.row(view.row_index(next / view.ne[0])).slice(next % view.ne[0]..view.ne[0]);
                let from = rest(&source);
                let to = rest(&target);
                let len = from.len.min(to.len);
                // SAFETY: each element is in one thread's rows, and the caller keeps the source apart.
                unsafe { to.slice(0..len).assign(from.slice(0..len), spare) };
                next += len;
            }
        });
    }

    let has_blocks = source.ty.is_quantized() || target.ty.is_quantized();
    let [len, n1, ..] = source.ne;
    let has_short_rows = len < SHORT_ROW && n1 > len;
    if !has_blocks && (has_short_rows || is_transposed(&target) && n1 >= SHORT_ROW) {
        [source, target] = [source, target].map(|view| view.transpose());
    }

    let [len, n1, n2, n3] = source.ne;
    let has_gaps = [source, target].iter().any(|view| view.row([0; 3]).has_gaps());
    let [height, width] = match (has_gaps && !has_blocks, n1 < SHORT_ROW) {
        (true, false) => TILE,
        (true, true) => [n1, PIECE / SHORT_ROW],
        (false, _) => [1, 4 * PIECE],
    };
    let has_kernel = source.ty == ggml_type::F32 && is_transposed(&source) && [height, width] == TILE;
    let n_across = len.div_ceil(width);
    let n_down = n1.div_ceil(height);
    let cost = if has_gaps || target.ty != source.ty { Cost::HEAVY.times(2) } else { Cost::LIGHT };
    workers.for_each(n_across * n_down * n2 * n3, cost.nanos(height * len.min(width)), |tiles, scratch| {
        let [spare] = scratch.slices([height * width]);
        for tile in tiles {
            // A transposed source is read along its columns.
            let in_matrix = tile % (n_across * n_down);
            let [column, row] = if has_kernel {
                [in_matrix / n_down, in_matrix % n_down]
            } else {
                [in_matrix % n_across, in_matrix / n_across]
            };
            let matrix = tile / (n_across * n_down);
            let columns = column * width..len.min((column + 1) * width);
            let rows = row * height..n1.min((row + 1) * height);
            let [i2, i3] = [matrix % n2, matrix / n2];
            let to = |i1| target.row([i1, i2, i3]).slice(columns.clone());
            if has_kernel && rows.len() == TRANSPOSED && columns.len().is_multiple_of(TRANSPOSED) {
                let bytes = &source.bytes_from([rows.start, i2, i3])[columns.start * source.nb[0]..];
                let staged = &mut spare[..TRANSPOSED * columns.len()];
                (kernels().transpose)(Strided { bytes, stride: source.nb[0] }, staged);
                for (i1, values) in rows.zip(staged.chunks_exact(columns.len())) {
                    // SAFETY: each tile is handed out once, and the caller keeps the source apart.
                    unsafe { to(i1).write(values) };
                }
                continue;
            }
            for i1 in rows {
                // SAFETY: each tile is handed out once, and the caller keeps the source apart.
                unsafe { to(i1).assign(source.row([i1, i2, i3]).slice(columns.clone()), spare) };
            }
        }
    });
}

/// Whether a view's columns are contiguous, and its rows are not.
fn is_transposed(view: &View) -> bool {
    view.nb[1] == view.ty.block_bytes() && view.row([0; 3]).has_gaps()
}

impl Node<'_> {
    /// Copies an operand to the result.
    fn copy_from(&self, source: View) {
        // SAFETY: the node has its result alone, and an operand that is copied is the result or lies apart.
        unsafe { copy(source, self.result, self.workers) }
    }
}

/// `DUP`, `CONT` and `CPY`.
pub fn dup(node: &Node, source: Tensor) {
    node.copy_from(node.source(source));
}

pub fn concat(node: &Node, op: &Concat<Tensor>) {
    let mut start = [0; 4];
    for part in node.sources([op.a, op.b]) {
        node.with_result(|result| result.part(start, part.ne)).copy_from(part);
        start[op.dim] += part.ne[op.dim];
    }
}

/// Copies `whole` to the result, and gives the node whose result is the region of it that `part` goes to.
fn copy_and_select<'a>(node: &Node<'a>, whole: Tensor, part: Tensor, region: Region) -> Node<'a> {
    node.copy_from(node.source(whole));
    let layout = region.layout_of(Layout { ty: node.result.ty, ..part.layout() });
    node.with_result(|result| result.region(layout, region.offset))
}

pub fn set(node: &Node, op: &Set<Tensor>) {
    copy_and_select(node, op.whole, op.part, op.region).copy_from(node.source(op.part));
}

pub fn acc(node: &Node, op: &Acc<Tensor>) {
    let region = copy_and_select(node, op.whole, op.part, op.region);
    region.also_reading(&region.result).map(
        Cost::LIGHT,
        [region.result, node.source(op.part)],
        &|[sums, terms], out| {
            out.copy_from_slice(sums);
            math::add_scaled(out, 1.0, terms);
        },
    );
}

pub fn repeat(node: &Node, op: &Repeat<Tensor>) {
    let tile = node.source(op.a);
    let len = tile.ne[0];
    let [row_len, n1, n2, n3] = node.result.ne;
    let columns =
        |first: usize, len: usize| node.with_result(|result| result.part([first, 0, 0, 0], [len, n1, n2, n3]));
    if len == 1 {
        return node.gather_rows(|at| tile.broadcast_row(at).stretched(row_len));
    }
    columns(0, len).gather_rows(|at| tile.broadcast_row(at));
    // What is filled so far is copied beside itself, so a short tile takes few passes.
    let mut filled = len;
    while filled < row_len {
        let more = filled.min(row_len - filled);
        columns(filled, more).copy_from(columns(0, more).result);
        filled += more;
    }
}

pub fn get_rows(node: &Node, op: &GetRows<Tensor>) {
    let [table, ids] = node.sources([op.table, op.ids]);
    let chosen = |[slot, i2, i3]: [usize; 3]| [ids.row([i2, i3, 0]).index(slot, table.ne[1]), i2, i3];
    if !repack::is_repacked(op.table) {
        return node.gather_rows(|at| table.row(chosen(at)));
    }
    node.fill_rows(Cost::HEAVY.times(2), [table.ne[0]], |at, out, [spare]| {
        let [row, i2, i3] = chosen(at);
        // SAFETY: nothing writes to weights while a graph runs.
        let matrix = unsafe { crate::mul_mat::nodes::weights(op.table, [i2, i3]) };
        crate::convert::to_floats(table.ty, matrix.row(row, bytemuck::cast_slice_mut(spare)), out);
    });
}

/// Two ids that name one row leave it with either value, or with parts of both.
pub fn set_rows(node: &Node, op: &SetRows<Tensor>) {
    let [rows, ids] = node.sources([op.rows, op.ids]);
    let table = node.result;
    let cost = if table.ty.is_quantized() { Cost::HEAVY.times(4) } else { Cost::LIGHT };
    node.workers.for_each(rows.n_rows(), cost.nanos(rows.ne[0]), |range, scratch| {
        let [spare] = scratch.slices([rows.ne[0]]);
        for at @ [slot, i2, i3] in rows.row_indices(range) {
            let row = ids.broadcast_row([i2, i3, 0]).index(slot, table.ne[1]);
            // SAFETY: the operator requires that ids differ, so each row is written by one thread, and nothing reads
            // the table meanwhile.
            unsafe { table.row([row, i2, i3]).assign(rows.row(at), spare) };
        }
    });
}

/// Cuts an image of `[channels, width, height]` into square windows, padded with zeros.
pub fn win_part(node: &Node, op: &WinPart<Tensor>) {
    let image = node.source(op.image);
    let WinPart { n_across, side, .. } = *op;
    node.fill_rows(Cost::LIGHT, [], |[x, y, window], out, []| {
        let x = window % n_across * side + x;
        let y = window / n_across * side + y;
        if x < image.ne[1] && y < image.ne[2] { image.row([x, y, 0]).read(out) } else { out.fill(0.0) }
    });
}

pub fn win_unpart(node: &Node, op: &WinUnpart<Tensor>) {
    let windows = node.source(op.windows);
    let side = op.side;
    let n_across = node.result.ne[1].div_ceil(side);
    node.gather_rows(|[x, y, _]| windows.row([x % side, y % side, y / side * n_across + x / side]));
}
