//! Padding and rolling.

use ggml_abi::Tensor;
use ggml_ops::{Pad, PadReflect1d, Roll};

use super::node::{Cost, Node};

/// Fills each element of the result from the operand's element that `source(dim, index)` names, or with zero.
fn reindex(node: &Node, operand: Tensor, source: impl Fn(usize, isize) -> Option<isize> + Sync) {
    let operand = node.source(operand);
    let source = |dim: usize, index: usize| {
        source(dim, index as isize)?.try_into().ok().filter(|&index: &usize| index < operand.ne[dim])
    };
    node.fill_rows(Cost::HEAVY.times(2), [operand.ne[0]], |at, out, [spare]| {
        let [Some(i1), Some(i2), Some(i3)] = [1, 2, 3].map(|dim| source(dim, at[dim - 1])) else {
            return out.fill(0.0);
        };
        let values = operand.row([i1, i2, i3]).floats(spare);
        for (index, out) in out.iter_mut().enumerate() {
            *out = source(0, index).map_or(0.0, |index| values[index]);
        }
    });
}

/// `index`, brought into `0..len` as on a ring.
fn wrap(index: isize, len: usize) -> Option<isize> {
    if (0..len as isize).contains(&index) { Some(index) } else { index.checked_rem_euclid(len as isize) }
}

pub fn pad(node: &Node, op: &Pad<Tensor>) {
    let ne = op.a.ne();
    reindex(node, op.a, |dim, index| {
        let index = index - op.before(dim) as isize;
        if op.circular { wrap(index, ne[dim]) } else { Some(index) }
    });
}

pub fn pad_reflect_1d(node: &Node, op: &PadReflect1d<Tensor>) {
    let before = op.before as isize;
    let last = op.a.ne()[0] as isize - 1;
    reindex(node, op.a, |dim, index| Some(if dim == 0 { last - (last - (index - before).abs()).abs() } else { index }));
}

pub fn roll(node: &Node, op: &Roll<Tensor>) {
    let shifts = op.shifts;
    let ne = node.result.ne;
    reindex(node, op.a, |dim, index| wrap(index - shifts[dim] as isize, ne[dim]));
}
