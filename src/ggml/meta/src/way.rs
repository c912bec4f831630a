//! Finding a way to compute one node from its sources as they lie.

use std::rc::Rc;

use ggml_abi::ggml_op::*;
use ggml_abi::{Tensor, ggml_type};

use crate::layout::{Layout, Runs, Slices};
use crate::memory::Owner;
use crate::rules::{self, Need};

/// A tensor's layout, and each device's part of it.
#[derive(Clone)]
pub struct Placed {
    pub layout: Layout,
    pub parts: Rc<[Option<Tensor>]>,
}

impl Placed {
    fn slices(&self) -> Option<&Slices> {
        if let Layout::Sliced(slices) = &self.layout { Some(slices) } else { None }
    }
}

/// A node's sources by their index. The result of a cast is its own second source, which is left out.
pub type Sources = Vec<(usize, Tensor, Placed)>;

/// A way to compute a node: its layout, and for each source the axis along which each device takes a part of it.
pub struct Way {
    pub layout: Layout,
    pub cuts: Vec<Option<(usize, Runs)>>,
}

/// How to compute a node from its sources as they lie. `given` is the node's place, if it lies in another's memory.
pub fn find_way(node: Tensor, sources: &Sources, given: Option<&Placed>, n_devices: usize) -> Option<Way> {
    let uncut = |layout: Layout| Way { layout, cuts: vec![None; sources.len()] };
    let fits = |way: &Way| match given {
        Some(given) => given.layout == way.layout,
        None => node.is_contiguous() || !matches!(way.layout, Layout::Sliced(_)),
    };
    let layouts = || sources.iter().map(|(.., placed)| &placed.layout);
    let first = layouts().chain(given.map(|given| &given.layout)).find(|&layout| *layout != Layout::Mirrored);
    let Some(first) = first else { return Some(uncut(Layout::Mirrored)) };

    if let Layout::Partial(_) = first {
        let is_whole = |layout: &Layout| *layout == Layout::Mirrored;
        let is_residual = |(_, source, placed): &(usize, Tensor, Placed)| {
            is_whole(&placed.layout) && !Owner::of(*source).is_some_and(Owner::is_fixed)
        };
        // One device can do anything alone. But the next layer needs its input everywhere, so that is not left on one.
        let is_alone = first.only_device().is_some()
            && layouts().all(|layout| layout == first || is_whole(layout))
            && !(node.op() == ADD && given.is_none() && sources.iter().any(is_residual));
        let is_linear = (rules::is_linear_in_first(node) || node.op() == ADD_ID) && layouts().skip(1).all(is_whole);
        let is_sum = node.op() == ADD && node.ty() == ggml_type::F32 && layouts().all(|layout| layout == first);
        return (is_alone || is_linear || is_sum).then(|| uncut(first.clone())).filter(fits);
    }

    let slices: Vec<Option<&Slices>> = sources.iter().map(|(.., placed)| placed.slices()).collect();
    let special = match (node.op(), &slices[..]) {
        (MUL_MAT | MUL_MAT_ID, [Some(a), Some(b), ..])
            if a.axis == 0 && a == b && layouts().skip(2).all(|ids| *ids == Layout::Mirrored) =>
        {
            Some(Layout::Partial(a.runs.iter().fold(0, |devices, (device, _)| devices | 1 << device)))
        }
        (DUP | CONT | CPY, [Some(source), ..]) if !sources[0].1.same_shape(node) => {
            rules::reshaped(source, sources[0].1.ne(), node.ne(), n_devices)
        }
        (GATED_DELTA_NET, _) => rules::delta_net(node, &slices),
        _ => None,
    };
    special.map(uncut).into_iter().chain((0..4).filter_map(|axis| slice_along(node, axis, sources, given))).find(fits)
}

/// The way to compute a node in slices along `axis`, if its sources allow that.
fn slice_along(node: Tensor, axis: usize, sources: &Sources, given: Option<&Placed>) -> Option<Way> {
    let len = node.ne()[axis];
    let needs: Vec<Need> = sources.iter().map(|&(index, ..)| rules::need(node, axis, index)).collect::<Option<_>>()?;
    let served = |(need, (.., placed)): (&Need, &(usize, Tensor, Placed))| need.serves(placed.slices()?, len);
    let of_result = || given?.slices().map(|slices| slices.runs.clone());
    let runs = needs.iter().zip(sources).find_map(served).or_else(of_result)?;

    let cut =
        |pair @ (need, (_, source, placed)): (&Need, &(usize, Tensor, Placed))| match (&placed.layout, need.axis()) {
            (Layout::Sliced(_), _) => (served(pair)? == runs).then_some(None),
            (Layout::Partial(_), _) => None,
            (Layout::Mirrored, Some(along)) if (*source).ne()[along] > 1 => {
                let source_len = (*source).ne()[along];
                let runs = runs.scaled(source_len).filter(|_| source_len == len || matches!(need, Need::Grouped(_)))?;
                let unit = if along == 0 { source.ty().block_len() } else { 1 };
                let is_piece =
                    |(device, len): (usize, usize)| runs.start_of(device).is_some() && len.is_multiple_of(unit);
                // The allocator may have put the result over this source, but a device's parts of the two lie apart.
                let is_safe = source.data() != node.data();
                (is_safe && runs.iter().all(is_piece)).then(|| Some((along, runs.clone())))
            }
            (Layout::Mirrored, _) => Some(None),
        };
    let cuts = needs.iter().zip(sources).map(cut).collect::<Option<_>>()?;
    Some(Way { layout: Layout::along(axis, runs), cuts })
}
