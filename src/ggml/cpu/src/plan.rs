//! Turning a graph into steps, with neighbouring nodes fused where that changes no bit of any result.

use ggml_abi::{Graph, Tensor, ggml_op, ggml_tensor_flag, ggml_type};
use ggml_ops::{Binary, GetRows, Glu, Norm, Op};

use crate::mul_mat::nodes::{self as mul_mat, Sources};
use crate::ops::InPlaceScan;
use crate::system::is_numa;
use crate::{attention, ops, repack};

/// How many steps further on a `mul_mat` with the same activations is looked for.
const LOOKAHEAD: usize = 8;

pub enum Step {
    /// A node for [`ops::compute`].
    Op(Tensor),
    Custom(Tensor),
    FlashAttn(Tensor),
    /// The `MUL_MAT` of values by a softmax.
    UnfusedAttention(Tensor),
    /// `MUL_MAT` or `MUL_MAT_ID` nodes that share their activations.
    MulMats(Vec<Tensor>),
    /// Two such nodes and their `GLU`, which alone is stored.
    MulMatGlu {
        gate: Tensor,
        up: Tensor,
        glu: Tensor,
    },
    /// An `RMS_NORM`, which is not stored, and the `MUL` by its weights.
    RmsNormMul {
        norm: Tensor,
        mul: Tensor,
    },
    InPlaceScan(InPlaceScan),
    /// A node that needs the ordinary layout of a repacked source.
    Unpack(Tensor),
}

impl Step {
    /// The step for a node by itself, unless the CPU cannot compute it.
    pub fn unfused(node: Tensor) -> Option<Self> {
        let step = match &Op::decode(node) {
            Ok(op) if ops::supports(node, op) => Self::Op(node),
            Ok(Op::FlashAttnExt(op)) if attention::supports(node, op) => Self::FlashAttn(node),
            Ok(Op::MulMat(op)) if attention::unfused::supports(node, op) => Self::UnfusedAttention(node),
            Ok(Op::MulMat(_) | Op::MulMatId(_)) if mul_mat::supports(node) => Self::MulMats(vec![node]),
            Err(_) if ops::custom::is_custom(node) => Self::Custom(node),
            _ => return None,
        };
        let needs_unpacking = |source| repack::is_repacked(source) && !reads_panels(node, source);
        Some(if node.sources().any(needs_unpacking) { Self::Unpack(node) } else { step })
    }

    /// The last node whose result the step gives.
    pub fn node(&self) -> Tensor {
        match *self {
            Self::Op(node)
            | Self::Custom(node)
            | Self::FlashAttn(node)
            | Self::UnfusedAttention(node)
            | Self::Unpack(node)
            | Self::MulMatGlu { glu: node, .. }
            | Self::RmsNormMul { mul: node, .. } => node,
            Self::MulMats(ref nodes) => nodes[nodes.len() - 1],
            Self::InPlaceScan(nodes) => nodes.set_rows,
        }
    }

    /// How many nodes the step computes.
    fn n_nodes(&self) -> usize {
        match self {
            Self::MulMats(nodes) => nodes.len(),
            Self::MulMatGlu { .. } => 3,
            Self::RmsNormMul { .. } => 2,
            Self::InPlaceScan(nodes) => nodes.nodes().count(),
            _ => 1,
        }
    }

    fn single_mul_mat(&self) -> Option<Tensor> {
        match self {
            Self::MulMats(nodes) if nodes.len() == 1 => Some(nodes[0]),
            _ => None,
        }
    }
}

/// Whether a node's operator can read a repacked source as it is: only as weights, or as the table of `GET_ROWS`.
pub fn reads_panels(node: Tensor, source: Tensor) -> bool {
    let matrix = if node.op() == ggml_op::GET_ROWS {
        GetRows::decode(node).ok().map(|op| op.table)
    } else {
        Sources::decode(node).map(|sources| sources.weights)
    };
    let has_no_other_use = node.sources().filter(|&other| other == source).count() == 1;
    matrix == Some(source) && has_no_other_use && repack::is_whole_panels(source)
}

/// The steps of a graph, or the first node that the CPU cannot compute.
pub fn make(graph: Graph, fuses: bool) -> Result<Vec<Step>, Tensor> {
    let has_work =
        |node: &Tensor| !node.op().is_empty() && !node.is_empty() && node.has_flag(ggml_tensor_flag::COMPUTE);
    let nodes = graph.nodes().iter().copied().filter(has_work);
    let mut unfused: Vec<Step> = nodes.map(|node| Step::unfused(node).ok_or(node)).collect::<Result<_, _>>()?;
    if !fuses {
        return Ok(unfused);
    }
    let mut steps = Vec::with_capacity(unfused.len());
    let mut next = 0;
    while next < unfused.len() {
        let rest = &mut unfused[next..];
        let step = fuse_mul_mat_glu(graph, rest)
            .or_else(|| fuse_rms_norm_mul(graph, rest))
            .or_else(|| fuse_scan(graph, rest))
            // Sharing out the rows of several matrices together would give NUMA nodes other rows than they hold.
            .or_else(|| if is_numa() { None } else { fuse_mul_mats(rest) })
            .unwrap_or_else(|| std::mem::replace(&mut rest[0], Step::MulMats(Vec::new())));
        next += step.n_nodes();
        steps.push(step);
    }
    Ok(steps)
}

/// Whether a node's result is read by one other node and by nothing else, so that it need not be stored.
fn is_intermediate(graph: Graph, node: Tensor) -> bool {
    graph.use_count(node) == 1 && node.view_src().is_none() && !node.has_flag(ggml_tensor_flag::OUTPUT)
}

pub fn overlap(a: Tensor, b: Tensor) -> bool {
    a.data() < b.data().wrapping_add(b.n_bytes()) && b.data() < a.data().wrapping_add(a.n_bytes())
}

fn fuse_mul_mat_glu(graph: Graph, steps: &[Step]) -> Option<Step> {
    let &[ref first, ref second, Step::Op(glu), ..] = steps else { return None };
    if glu.op() != ggml_op::GLU {
        return None;
    }
    let pair = [first.single_mul_mat()?, second.single_mul_mat()?];
    let Ok(Glu { gate, up: Some(up), .. }) = Glu::decode(glu) else { return None };
    let is_fusable = (pair == [gate, up] || pair == [up, gate])
        && mul_mat::share_activations(gate, up)
        && gate.same_shape(up)
        && glu.same_layout(up)
        && pair.iter().all(|&node| is_intermediate(graph, node) && !overlap(Sources::of(node).weights, glu));
    is_fusable.then_some(Step::MulMatGlu { gate, up, glu })
}

fn fuse_rms_norm_mul(graph: Graph, steps: &[Step]) -> Option<Step> {
    let &[Step::Op(norm), Step::Op(mul), ..] = steps else { return None };
    if norm.op() != ggml_op::RMS_NORM || mul.op() != ggml_op::MUL {
        return None;
    }
    let input = Norm::decode(norm).ok()?.a;
    let Binary { a, b } = Binary::decode(mul).ok()?;
    let weights = if a == norm { b } else { a };
    let is_fusable = (a == norm) != (b == norm)
        && is_intermediate(graph, norm)
        && norm.ty() == ggml_type::F32
        && norm.same_shape(mul)
        && weights.ne()[0] == norm.ne()[0]
        // The allocator may have given the `MUL` memory that the norm's input had.
        && (!overlap(input, mul) || (input.data() == mul.data() && input.same_layout(mul)));
    is_fusable.then_some(Step::RmsNormMul { norm, mul })
}

fn fuse_scan(graph: Graph, steps: &[Step]) -> Option<Step> {
    let nodes = match *steps {
        [Step::Op(get_rows), Step::Op(scan), Step::Op(set_rows), ..] if get_rows.op() == ggml_op::GET_ROWS => {
            InPlaceScan::new(graph, Some(get_rows), scan, set_rows)
        }
        [Step::Op(scan), Step::Op(set_rows), ..] => InPlaceScan::new(graph, None, scan, set_rows),
        _ => None,
    };
    nodes.map(Step::InPlaceScan)
}

/// Joins a `mul_mat` with later ones of the same activations, which it moves to the front of `steps`.
fn fuse_mul_mats(steps: &mut [Step]) -> Option<Step> {
    let mut group = vec![steps[0].single_mul_mat()?];
    for later in 1..steps.len().min(1 + LOOKAHEAD) {
        let Some(node) = steps[later].single_mul_mat().filter(|&node| mul_mat::share_activations(group[0], node))
        else {
            continue;
        };
        let (members, skipped) = steps[..later].split_at(group.len());
        let reads = |reader: Tensor, written: Tensor| reader.sources().any(|source| overlap(source, written));
        let is_apart = |other: &Step| !overlap(other.node(), node) && !reads(node, other.node());
        let can_join = |member: &Step| is_apart(member) && !overlap(Sources::of(member.node()).weights, node);
        let can_skip = |other: &Step| is_apart(other) && !reads(other.node(), node) && !has_side_effects(other.node());
        if members.iter().all(can_join) && skipped.iter().all(can_skip) {
            steps[group.len()..=later].rotate_right(1);
            group.push(node);
        }
    }
    Some(Step::MulMats(group))
}

/// Whether a node may write to more than its result.
fn has_side_effects(node: Tensor) -> bool {
    ops::custom::is_custom(node) || node.op() == ggml_op::OPT_STEP_ADAMW
}
