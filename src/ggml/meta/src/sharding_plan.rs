//! How to compute one node from its sources as they are sharded.

use std::rc::Rc;

use ggml_abi::{Tensor, ggml_op, ggml_type};
use ggml_ops::Op;

use crate::buffer::Owner;
use crate::rules::{self, Need};
use crate::sharding::{Run, Runs, Sharding, Shards};

/// A tensor's sharding, and each device's part of it.
#[derive(Clone)]
pub struct Distributed {
    pub sharding: Sharding,
    pub parts: Rc<[Option<Tensor>]>,
}

impl Distributed {
    fn shards(&self) -> Option<&Shards> {
        if let Sharding::Sharded(shards) = &self.sharding { Some(shards) } else { None }
    }

    fn is_mirrored(&self) -> bool {
        self.sharding == Sharding::Mirrored
    }
}

/// One of a node's sources.
pub struct Source {
    /// Its index in the node's `src`.
    pub slot: usize,
    pub tensor: Tensor,
    pub distributed: Distributed,
}

fn look_up(sources: &[Source], tensor: Tensor) -> Option<&Distributed> {
    sources.iter().find(|source| source.tensor == tensor).map(|source| &source.distributed)
}

/// Has each device read only its shard of a mirrored source.
#[derive(Clone)]
pub struct Cut {
    pub axis: usize,
    pub runs: Runs,
}

/// How the devices share the work of one node.
pub struct ShardingPlan {
    /// Of the result.
    pub sharding: Sharding,
    /// For each source.
    pub cuts: Vec<Option<Cut>>,
}

impl ShardingPlan {
    /// `given` is how the result must be sharded, if it lies in another tensor's memory.
    pub fn find(node: Tensor, sources: &[Source], given: Option<&Distributed>, n_devices: usize) -> Option<Self> {
        let uncut = |sharding: Sharding| Self { sharding, cuts: vec![None; sources.len()] };
        let fits = |plan: &Self| match given {
            Some(given) => given.sharding == plan.sharding,
            None => node.is_contiguous() || !matches!(plan.sharding, Sharding::Sharded(_)),
        };
        let mut tensors = sources.iter().map(|source| &source.distributed).chain(given);
        let Some(first) = tensors.find(|tensor| !tensor.is_mirrored()) else { return Some(uncut(Sharding::Mirrored)) };
        if let Sharding::Partial(_) = first.sharding {
            let is_possible = stays_partial(node, sources, &first.sharding, given.is_some());
            return is_possible.then(|| uncut(first.sharding.clone())).filter(fits);
        }
        let op = Op::decode(node).ok()?;
        let along_axes = (0..4).filter_map(|axis| Self::along(axis, node, &op, sources, given));
        special_sharding(node, &op, sources, n_devices).map(uncut).into_iter().chain(along_axes).find(fits)
    }

    /// Computes a node in shards along `axis`, if its sources allow that.
    fn along(
        axis: usize,
        node: Tensor,
        op: &Op<Tensor>,
        sources: &[Source],
        given: Option<&Distributed>,
    ) -> Option<Self> {
        let len = node.ne()[axis];
        let needs: Vec<Need> =
            sources.iter().map(|source| rules::need(node, op, axis, source.tensor)).collect::<Option<_>>()?;
        let served = |(need, source): (&Need, &Source)| need.serves(source.distributed.shards()?, len);
        let of_result = || given?.shards().map(|shards| shards.runs.clone());
        let runs = needs.iter().zip(sources).find_map(served).or_else(of_result)?;

        let mut cuts = Vec::new();
        for (need, source) in needs.iter().zip(sources) {
            cuts.push(match source.distributed.sharding {
                Sharding::Sharded(_) if served((need, source))? == runs => None,
                Sharding::Sharded(_) | Sharding::Partial(_) => return None,
                Sharding::Mirrored => match need.axis() {
                    Some(axis) if source.tensor.ne()[axis] > 1 => Some(cut(node, source.tensor, *need, &runs, len)?),
                    _ => None,
                },
            });
        }
        Some(Self { sharding: Sharding::along(axis, runs), cuts })
    }
}

/// The cut of a mirrored source that matches the runs of a result of length `len`, if there is one.
fn cut(node: Tensor, source: Tensor, need: Need, runs: &Runs, len: usize) -> Option<Cut> {
    let axis = need.axis()?;
    let source_len = source.ne()[axis];
    // The allocator may have put the result over this source, but a device's parts of the two lie apart.
    if source.data() == node.data() || (source_len != len && !matches!(need, Need::Grouped(_))) {
        return None;
    }
    let runs = runs.scaled(source_len)?;
    let unit = if axis == 0 { source.ty().block_len() } else { 1 };
    let is_one_piece = |run: Run| runs.start_of(run.device).is_some() && run.len.is_multiple_of(unit);
    let is_possible = runs.iter().all(is_one_piece);
    is_possible.then_some(Cut { axis, runs })
}

/// Whether a node's result can be the same partial sum as its first source that is not mirrored.
fn stays_partial(node: Tensor, sources: &[Source], partial: &Sharding, has_given_sharding: bool) -> bool {
    let is_residual =
        |source: &Source| source.distributed.is_mirrored() && !Owner::of(source.tensor).is_some_and(Owner::is_fixed);
    let is_add = node.op() == ggml_op::ADD;
    // One device can do anything alone. But the next layer needs its input everywhere, so that is not left on one.
    let is_alone = partial.only_device().is_some()
        && sources.iter().all(|source| source.distributed.sharding == *partial || source.distributed.is_mirrored())
        && !(is_add && !has_given_sharding && sources.iter().any(is_residual));
    let is_mirrored = |tensor| look_up(sources, tensor).is_none_or(Distributed::is_mirrored);
    let is_linear = Op::decode(node).is_ok_and(|op| rules::is_linear(node, &op, is_mirrored));
    let is_sum =
        is_add && node.ty() == ggml_type::F32 && sources.iter().all(|source| source.distributed.sharding == *partial);
    is_alone || is_linear || is_sum
}

/// The result's sharding, for the operators that do more than keep their sources' shards along one axis.
fn special_sharding(node: Tensor, op: &Op<Tensor>, sources: &[Source], n_devices: usize) -> Option<Sharding> {
    let shards_of = |tensor| look_up(sources, tensor)?.shards();
    // With the rows of both operands sharded alike, each device gets one term of every dot product.
    let row_parallel = |weights, activations| {
        let shards = shards_of(weights)?;
        let devices = shards.runs.iter().fold(0, |devices, run| devices | 1 << run.device);
        (shards.axis == 0 && shards_of(activations)? == shards).then_some(Sharding::Partial(devices))
    };
    match op {
        Op::MulMat(op) => row_parallel(op.weights, op.activations),
        Op::MulMatId(op) if look_up(sources, op.ids)?.is_mirrored() => row_parallel(op.experts, op.activations),
        Op::GatedDeltaNet(op) => rules::gated_delta_net(node, op, shards_of),
        _ => {
            let source = rules::copied_source(op).filter(|source| !source.same_shape(node))?;
            rules::reshaped(shards_of(source)?, source.ne(), node.ne(), n_devices)
        }
    }
}
