//! Operators that shift a tensor within a frame.

use super::node::{Cost, Node};

/// Fills each place of the result from the operand's place that `source(dim, index)` names, or with zero.
fn reindex(node: &Node, source: impl Fn(usize, isize) -> Option<isize> + Sync) {
    let operand = node.operand(0);
    let source = |dim: usize, index: usize| {
        source(dim, index as isize)?.try_into().ok().filter(|&index: &usize| index < operand.ne[dim])
    };
    node.fill_rows(Cost::HEAVY.times(2), [operand.ne[0]], |at, out, [spare]| {
        let [Some(i1), Some(i2), Some(i3)] = [1, 2, 3].map(|dim| source(dim, at[dim - 1])) else {
            return out.fill(0.0);
        };
        let values = operand.row([i1, i2, i3]).floats(spare);
        out.iter_mut().enumerate().for_each(|(index, out)| *out = source(0, index).map_or(0.0, |index| values[index]));
    });
}

/// `index`, brought into `0..len` as on a ring.
fn wrap(index: isize, len: usize) -> Option<isize> {
    if (0..len as isize).contains(&index) { Some(index) } else { index.checked_rem_euclid(len as isize) }
}

pub fn pad(node: &Node) {
    let (margins, is_circular, ne) = (node.params::<i32, 8>(0), node.param::<bool>(8), node.operand(0).ne);
    reindex(node, |dim, index| {
        let index = index - margins[2 * dim] as isize;
        if is_circular { wrap(index, ne[dim]) } else { Some(index) }
    });
}

pub fn pad_by_reflection(node: &Node) {
    let (before, last) = (node.param::<i32>(0) as isize, node.operand(0).ne[0] as isize - 1);
    reindex(node, |dim, index| Some(if dim == 0 { last - (last - (index - before).abs()).abs() } else { index }));
}

pub fn roll(node: &Node) {
    let (shifts, ne) = (node.params::<i32, 4>(0), node.result.ne);
    reindex(node, |dim, index| wrap(index - shifts[dim] as isize, ne[dim]));
}
