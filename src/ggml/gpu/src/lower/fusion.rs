//! Finding nodes that one kernel can compute together, without storing what passes between them.

use std::collections::VecDeque;

use ggml_abi::{Graph, Tensor, ggml_op, ggml_tensor_flag, ggml_type};
use ggml_ops::{AddId, Op, Rope, SetRows};

use super::epilogue::is_elementwise;
use super::projections::Projections;
use super::rope::Direction;
use super::topk_moe::TopkMoe;
use super::{Addresses, Lowering, Target, mul_mat, require};
use crate::problem::Problem;
use crate::view::overlap;

/// It bounds a kernel's parameters, and still adds up eight experts and a residual.
pub const MAX_CHAIN_LEN: usize = 9;
/// How many nodes after a key's RoPE its write to the KV cache is looked for.
const LOOKAHEAD: usize = 6;

enum Kind {
    /// Element-wise nodes, perhaps after one of another sort.
    Chain,
    /// A chain after the gate and up mul_mat of a feed-forward block, which read the same activations.
    GateAndUp,
    /// `ROPE` and `SET_ROWS`.
    RopeToKvCache,
    TopkMoe(TopkMoe),
    /// For the tuner, as is the next.
    Projections(Projections),
    /// One node that may be a [`Problem`].
    Tuned,
}

/// Nodes that are lowered together.
pub struct Step {
    kind: Kind,
    /// In the graph's order. The last is stored.
    pub nodes: Vec<Tensor>,
}

/// A tensor that a step reads from memory.
pub struct Input {
    pub tensor: Tensor,
    reader: Tensor,
}

/// The source of a reshape, view, permute or transpose.
fn viewed(tensor: Tensor) -> Option<Tensor> {
    if tensor.op().is_view() { tensor.sources().next() } else { None }
}

/// The node that a tensor is a view of, or itself.
pub fn origin(mut tensor: Tensor) -> Tensor {
    while let Some(source) = viewed(tensor) {
        tensor = source;
    }
    tensor
}

/// Whether a tensor has all the elements of a node, in the same order.
pub fn is_reshape_of(tensor: Tensor, node: Tensor) -> bool {
    origin(tensor) == node && tensor.n_elements() == node.n_elements() && tensor.is_contiguous() && node.is_contiguous()
}

/// Whether a node's kernel ends in `emit`, at the node's own coordinates.
fn takes_epilogue(node: Tensor) -> bool {
    use ggml_op::*;
    is_elementwise(node)
        || matches!(node.op(), MUL_MAT | MUL_MAT_ID | NORM | RMS_NORM | L2_NORM | GROUP_NORM | SSM_CONV)
}

impl Step {
    pub fn alone(node: Tensor) -> Self {
        Self { kind: Kind::Chain, nodes: vec![node] }
    }

    /// The steps for a driver's kernels that could start with the first node, the best first.
    pub(super) fn tuned_candidates(graph: Graph, nodes: &[Tensor], target: &Target) -> Vec<Self> {
        if target.driver_kernels.is_none() {
            return Vec::new();
        }
        if matches!(nodes[0].op(), ggml_op::FLASH_ATTN_EXT | ggml_op::GATED_DELTA_NET) {
            return vec![Self { kind: Kind::Tuned, nodes: vec![nodes[0]] }];
        }
        let step = |found: Projections| Self { nodes: found.nodes.clone(), kind: Kind::Projections(found) };
        Projections::find(nodes).into_iter().map(step).filter(|step| step.hides_intermediates(graph)).collect()
    }

    /// The steps that could start with the first node, the best first. The last is that node alone.
    pub(super) fn candidates(graph: Graph, nodes: &[Tensor], target: &Target) -> Vec<Self> {
        let mut candidates = Vec::new();
        if let Some(routing) = TopkMoe::find(nodes) {
            candidates.push(Self { nodes: nodes[..routing.n_nodes].into(), kind: Kind::TopkMoe(routing) });
        }
        candidates.extend(rope_to_kv_cache(nodes));
        if matches!(*nodes, [a, b, _, ..] if mul_mat::can_pair(a, b, target)) {
            for len in (3..=chain_len(nodes, 2)).rev() {
                candidates.push(Self { kind: Kind::GateAndUp, nodes: nodes[..len].into() });
            }
        }
        if takes_epilogue(nodes[0]) {
            for len in (2..=chain_len(nodes, 1)).rev() {
                candidates.push(Self { kind: Kind::Chain, nodes: nodes[..len].into() });
            }
        }
        candidates.retain(|step| step.hides_intermediates(graph));
        candidates.push(Self::alone(nodes[0]));
        candidates
    }

    fn stored(&self) -> Vec<Tensor> {
        let last = self.nodes.last().copied().into_iter();
        match &self.kind {
            Kind::TopkMoe(routing) => last.chain([routing.argsort]).collect(),
            Kind::Projections(projections) => projections.stored().collect(),
            _ => last.collect(),
        }
    }

    pub fn inputs(&self) -> impl Iterator<Item = Input> {
        let all = self.nodes.iter().flat_map(|&reader| reader.sources().map(move |tensor| Input { tensor, reader }));
        all.filter(|input| !self.nodes.contains(&origin(input.tensor)))
    }

    /// Whether nothing outside the step can see the results that it does not store.
    fn hides_intermediates(&self, graph: Graph) -> bool {
        let stored = self.stored();
        let is_intermediate = |node: Tensor| self.nodes.contains(&node) && !stored.contains(&node);
        let mut uses: Vec<Tensor> = Vec::new();
        for mut source in self.nodes.iter().flat_map(|node| node.sources()) {
            if !is_intermediate(origin(source)) {
                continue;
            }
            // A view uses its own source once, however often it is used itself.
            while !uses.contains(&source)
                && let Some(viewed) = viewed(source)
            {
                uses.push(source);
                source = viewed;
            }
            uses.push(source);
        }
        let mut intermediates = self.nodes.iter().copied().filter(|&node| is_intermediate(node));
        intermediates.all(|node| uses.contains(&node) && is_intermediate(node.owner()) && node.ty() == ggml_type::F32)
            && uses.iter().all(|&tensor| {
                graph.use_count(tensor) == uses.iter().filter(|&&used| used == tensor).count()
                    && !tensor.has_flag(ggml_tensor_flag::OUTPUT)
            })
    }

    /// The allocator may have given a result the memory of what an earlier node of the step reads. That is harmless
    /// only if the kernel works in place: it reads each element for the result at the same coordinates.
    pub(super) fn is_safe(&self, addresses: &Addresses) -> bool {
        let works_in_place = |node: Tensor| {
            is_elementwise(node) || matches!(node.op(), ggml_op::NORM | ggml_op::RMS_NORM | ggml_op::L2_NORM)
        };
        let preserves = |result: Tensor, input: Input| {
            let written = addresses.view(result)?;
            let read = addresses.view(input.tensor)?;
            let is_in_place = match &self.kind {
                Kind::Chain | Kind::GateAndUp => works_in_place(input.reader),
                Kind::RopeToKvCache => input.reader == result,
                Kind::Projections(projections) => {
                    projections.works_in_place(input.reader, result)
                        || (input.reader == result && result.op() == ggml_op::SET_ROWS)
                }
                Kind::TopkMoe(_) | Kind::Tuned => false,
            };
            Some(!overlap(&written.bytes(), &read.bytes()) || (is_in_place && written == read))
        };
        self.nodes.len() == 1
            || self.stored().into_iter().all(|result| self.inputs().all(|input| preserves(result, input) == Some(true)))
    }

    pub fn remove_from(&self, rest: &mut VecDeque<Tensor>) {
        for node in &self.nodes {
            if let Some(index) = rest.iter().position(|other| other == node) {
                rest.remove(index);
            }
        }
    }

    pub(super) fn lower(&self, lowering: &mut Lowering) -> Option<()> {
        let (&first, rest) = self.nodes.split_first()?;
        match &self.kind {
            Kind::Chain if is_elementwise(first) => {
                lowering.epilogue_only(&lowering.epilogue(&self.nodes, None, None)?)
            }
            Kind::Chain => {
                lowering.shared_kernel(Op::decode(first).ok()?, &lowering.epilogue(rest, Some(first), None)?)
            }
            Kind::GateAndUp => {
                let (&second, chain) = rest.split_first()?;
                let output = lowering.epilogue(chain, Some(second), Some(first))?;
                lowering.mul_mat(Op::decode(second).ok()?, Some(Op::decode(first).ok()?), &output)
            }
            Kind::RopeToKvCache => {
                let ids = lowering.view(SetRows::decode(rest[0]).ok()?.ids)?;
                let op = lowering.rope_views(Rope::decode(first).ok()?)?;
                lowering.rope(op, Direction::Forward, lowering.view(rest[0])?, Some(ids))
            }
            Kind::TopkMoe(routing) => lowering.topk_moe(routing, *rest.last()?),
            Kind::Projections(projections) => lowering.tuned(&Problem::MulMat(projections.problem(lowering)?)),
            Kind::Tuned => lowering.tuned(&lowering.problem_of(first)?),
        }
    }
}

/// How many nodes form a chain whose first `n_heads` are computed by a kernel. Each later one uses only the one before.
fn chain_len(nodes: &[Tensor], n_heads: usize) -> usize {
    let continues = |&index: &usize| {
        let node = nodes[index];
        let in_registers = if index == n_heads { &nodes[..n_heads] } else { &nodes[index - 1..index] };
        let is_from_chain = |source: &Tensor| nodes[..index].contains(&origin(*source));
        // ADD_ID reads these at other coordinates.
        let gathers_from_chain = || AddId::decode(node).is_ok_and(|op| [op.table, op.ids].iter().any(is_from_chain));
        is_elementwise(node)
            && node.same_shape(in_registers[0])
            && in_registers.iter().all(|&value| node.sources().any(|source| source == value))
            && node.sources().filter(is_from_chain).all(|source| in_registers.contains(&source))
            && !(node.op() == ggml_op::ADD_ID && gathers_from_chain())
    };
    n_heads + (n_heads..nodes.len().min(MAX_CHAIN_LEN)).take_while(continues).count()
}

fn rope_to_kv_cache(nodes: &[Tensor]) -> Option<Step> {
    let (&rope, later) = nodes.split_first()?;
    require(rope.op() == ggml_op::ROPE)?;
    let stores_rope = |&node: &Tensor| matches!(Op::decode(node), Ok(Op::SetRows(op)) if is_reshape_of(op.rows, rope));
    let n_skipped = later.iter().take(LOOKAHEAD).position(stores_rope)?;
    let store = later[n_skipped];
    let SetRows { rows, ids, .. } = SetRows::decode(store).ok()?;
    let [head_dim, n_head, n_tokens, n_seqs] = rope.ne();
    require(rows.ne() == [head_dim * n_head, n_tokens, 1, 1] && n_seqs == 1 && !store.ty().is_quantized())?;
    // The store moves ahead of the skipped nodes.
    let is_unrelated = |node: &Tensor| {
        node.owner() != ids.owner() && node.sources().chain([*node]).all(|used| used.owner() != store.owner())
    };
    require(later[..n_skipped].iter().all(is_unrelated))?;
    Some(Step { kind: Kind::RopeToKvCache, nodes: vec![rope, store] })
}
