//! Finding nodes that one kernel can compute together, without storing what passes between them.

use std::collections::VecDeque;

use ggml_abi::{Graph, Tensor, ggml_op, ggml_sort_order, ggml_tensor_flag, ggml_type, ggml_unary_op};

use super::formula::is_elementwise;
use super::sorting::Routing;
use super::{Addresses, Lowering, Target, products};
use crate::view::overlap;

/// It bounds a kernel's parameters, and still adds up eight experts and a residual.
const LONGEST_CHAIN: usize = 9;
/// How many nodes after a key's rotation its write to the cache is looked for.
const LOOKAHEAD: usize = 6;

enum Kind {
    /// Element-wise nodes, perhaps after one of another sort.
    Chain,
    /// A chain after two products of the same tokens.
    Gated,
    /// `ROPE` and `SET_ROWS`.
    RopeToCache,
    Routing(Routing),
}

pub struct Step {
    kind: Kind,
    /// In the graph's order. The last is stored.
    pub nodes: Vec<Tensor>,
}

/// The node that a tensor is a view of, or itself.
fn origin(mut tensor: Tensor) -> Tensor {
    while let Some(source) = tensor.src(0).filter(|_| tensor.op().is_view()) {
        tensor = source;
    }
    tensor
}

/// Whether a tensor has all the elements of a node, in the same order.
fn is_reshaped(tensor: Option<Tensor>, node: Tensor) -> bool {
    tensor.is_some_and(|tensor| {
        origin(tensor) == node
            && tensor.n_elements() == node.n_elements()
            && [tensor, node].iter().all(|tensor| tensor.is_contiguous())
    })
}

/// Whether a node's kernel ends in `emit`, at the node's own coordinates.
fn takes_formula(node: Tensor) -> bool {
    use ggml_op::*;
    is_elementwise(node)
        || matches!(node.op(), MUL_MAT | MUL_MAT_ID | NORM | RMS_NORM | L2_NORM | GROUP_NORM | SSM_CONV)
}

impl Step {
    pub fn alone(node: Tensor) -> Self {
        Self { kind: Kind::Chain, nodes: vec![node] }
    }

    /// The steps that could start with the first node, the best first. The last is that node alone.
    pub fn choices(graph: Graph, nodes: &[Tensor], target: &Target) -> Vec<Self> {
        let mut choices: Vec<_> = routing(nodes).into_iter().chain(rope_to_cache(nodes)).collect();
        if matches!(*nodes, [a, b, _, ..] if products::can_pair(a, b, target)) {
            choices.extend(
                (3..=chain_len(nodes, 2)).rev().map(|len| Self { kind: Kind::Gated, nodes: nodes[..len].into() }),
            );
        }
        if takes_formula(nodes[0]) {
            choices.extend(
                (2..=chain_len(nodes, 1)).rev().map(|len| Self { kind: Kind::Chain, nodes: nodes[..len].into() }),
            );
        }
        choices.retain(|step| step.is_sealed(graph));
        choices.push(Self::alone(nodes[0]));
        choices
    }

    fn stored(&self) -> impl Iterator<Item = Tensor> + Clone {
        let ranking = if let Kind::Routing(routing) = &self.kind { Some(routing.ranking) } else { None };
        self.nodes.last().copied().into_iter().chain(ranking)
    }

    /// What the step reads from memory, each with the node that does so.
    pub fn inputs(&self) -> impl Iterator<Item = (Tensor, Tensor)> {
        let all = self.nodes.iter().flat_map(|&node| node.sources().map(move |source| (node, source)));
        all.filter(|&(_, source)| !self.nodes.contains(&origin(source)))
    }

    /// Whether nothing outside the step can see the results that it does not store.
    fn is_sealed(&self, graph: Graph) -> bool {
        let is_hidden = |node: Tensor| self.nodes.contains(&node) && self.stored().all(|stored| stored != node);
        let mut uses: Vec<Tensor> = Vec::new();
        for mut source in self.nodes.iter().flat_map(|node| node.sources()).filter(|&source| is_hidden(origin(source)))
        {
            // A view uses its own source once, however often it is used itself.
            while let Some(viewed) = source.src(0).filter(|_| source.op().is_view() && !uses.contains(&source)) {
                uses.push(std::mem::replace(&mut source, viewed));
            }
            uses.push(source);
        }
        let mut hidden = self.nodes.iter().copied().filter(|&node| is_hidden(node));
        hidden.all(|node| uses.contains(&node) && is_hidden(node.owner()) && node.ty() == ggml_type::F32)
            && uses.iter().all(|&tensor| {
                graph.use_count(tensor) == uses.iter().filter(|&&used| used == tensor).count()
                    && !tensor.has_flag(ggml_tensor_flag::OUTPUT)
            })
    }

    /// The allocator may have given a result the memory of what an earlier node of the step reads. That is harmless
    /// only if each value is read for the place that it lies in.
    pub fn is_safe(&self, addresses: &Addresses) -> bool {
        let reads_in_place = |node: Tensor| {
            is_elementwise(node) || matches!(node.op(), ggml_op::NORM | ggml_op::RMS_NORM | ggml_op::L2_NORM)
        };
        let is_spared = |result: Tensor, (reader, input): (Tensor, Tensor)| {
            let (written, read) = (addresses.view(result)?, addresses.view(input)?);
            let is_in_place = match self.kind {
                Kind::Chain | Kind::Gated => reads_in_place(reader),
                Kind::RopeToCache => reader == result,
                Kind::Routing(_) => false,
            };
            Some(!overlap(&written.bytes(), &read.bytes()) || (is_in_place && written == read))
        };
        self.nodes.len() == 1
            || self.stored().all(|result| self.inputs().all(|input| is_spared(result, input) == Some(true)))
    }

    pub fn remove_from(&self, rest: &mut VecDeque<Tensor>) {
        for node in &self.nodes {
            rest.iter().position(|other| other == node).and_then(|index| rest.remove(index));
        }
    }

    pub(super) fn lower(&self, lowering: &mut Lowering) -> Option<()> {
        let (first, rest) = self.nodes.split_first()?;
        match &self.kind {
            Kind::Chain if is_elementwise(*first) => lowering.evaluate(&lowering.formula(&self.nodes, None, None)?),
            Kind::Chain => lowering.node(*first, &lowering.formula(rest, Some(*first), None)?),
            Kind::Gated => {
                let output = lowering.formula(&rest[1..], Some(rest[0]), Some(*first))?;
                lowering.product(rest[0], first.src(0), &output)
            }
            Kind::RopeToCache => lowering.rope(*first, lowering.view(rest[0])?, rest[0].src(1)),
            Kind::Routing(routing) => lowering.route(routing, *rest.last()?),
        }
    }
}

/// How many nodes form a chain whose first `heads` are computed by a kernel. Each later one uses only the one before.
fn chain_len(nodes: &[Tensor], heads: usize) -> usize {
    let continues = |&index: &usize| {
        let (node, known) = (nodes[index], if index == heads { &nodes[..heads] } else { &nodes[index - 1..index] });
        let from_chain = |source: &Tensor| nodes[..index].contains(&origin(*source));
        is_elementwise(node)
            && node.same_shape(known[0])
            && known.iter().all(|&value| node.sources().any(|source| source == value))
            && node.sources().filter(from_chain).all(|source| known.contains(&source))
            && (node.op() != ggml_op::ADD_ID || !node.sources().skip(1).any(|source| from_chain(&source)))
    };
    heads + (heads..nodes.len().min(LONGEST_CHAIN)).take_while(continues).count()
}

fn rope_to_cache(nodes: &[Tensor]) -> Option<Step> {
    let (&rope, later) = nodes.split_first().filter(|(node, _)| node.op() == ggml_op::ROPE)?;
    let is_store = |node: &Tensor| node.op() == ggml_op::SET_ROWS && is_reshaped(node.src(0), rope);
    let passed = &later[..later.iter().take(LOOKAHEAD).position(is_store)?];
    let (store, [len, heads, tokens, slices]) = (later[passed.len()], rope.ne());
    let ids = store.src(1)?;
    let is_unrelated = |node: &Tensor| {
        node.owner() != ids.owner() && node.sources().chain([*node]).all(|used| used.owner() != store.owner())
    };
    let fits = store.src(0)?.ne() == [len * heads, tokens, 1, 1] && slices == 1 && !store.ty().is_quantized();
    (fits && passed.iter().all(is_unrelated)).then(|| Step { kind: Kind::RopeToCache, nodes: vec![rope, store] })
}

/// Scores, perhaps plus a preference, are ranked, and the best ones' are gathered and perhaps normalized and scaled.
fn routing(nodes: &[Tensor]) -> Option<Step> {
    use ggml_op::*;
    let mut taken = 0;
    let mut take = |op: ggml_op, fits: &dyn Fn(Tensor) -> bool| {
        let node = nodes.get(taken).copied().filter(|&node| node.op() == op && fits(node))?;
        taken += 1;
        Some(node)
    };
    let is_plain_softmax = |node: Tensor| node.sources().count() == 1 && node.param::<f32>(0) == 1.0;
    let is_sigmoid = |node: Tensor| node.unary_op() == Some(ggml_unary_op::SIGMOID);
    let gating = take(SOFT_MAX, &is_plain_softmax).or_else(|| take(UNARY, &is_sigmoid));
    let logits = nodes[0].src(0).filter(|logits| logits.is_matrix())?;
    let scores = gating.unwrap_or(logits);
    let [count, tokens, ..] = scores.ne();

    let is_preference = |tensor: Tensor| tensor.ne() == [count, 1, 1, 1] && origin(tensor) != scores;
    let preferred = take(ADD, &|node| node.src(0) == Some(scores) && node.src(1).is_some_and(is_preference));
    let merits = preferred.unwrap_or(scores);
    let ranking =
        take(ARGSORT, &|node| node.src(0) == Some(merits) && node.enum_param(0) == Some(ggml_sort_order::DESC))?;
    let gathered = take(GET_ROWS, &|node| {
        let are_scores =
            |table: Tensor| table.ne() == [1, count, tokens, 1] && is_reshaped(Some(table), origin(scores));
        let are_best = |ids: Tensor| {
            origin(ids) == ranking && ids.view_offs() == 0 && ids.nb()[..2] == ranking.nb()[..2] && ids.ne()[0] <= count
        };
        scores.is_contiguous() && node.src(0).is_some_and(are_scores) && node.src(1).is_some_and(are_best)
    })?;

    let used = gathered.ne()[1];
    let by_token = |node: Tensor, weights| {
        is_reshaped(node.src(0), weights) && node.src(0).is_some_and(|rows| rows.ne()[0] == used)
    };
    let softened = take(SOFT_MAX, &|node| is_plain_softmax(node) && by_token(node, gathered));
    let mut weights = softened.unwrap_or(gathered);
    let mut bounds = None;
    if let Some(sums) = take(SUM_ROWS, &|node| by_token(node, weights)) {
        let clamped = take(CLAMP, &|node| node.src(0) == Some(sums));
        weights = take(DIV, &|node| by_token(node, weights) && node.src(1) == Some(clamped.unwrap_or(sums)))?;
        bounds = Some(clamped.map_or([f32::MIN, f32::MAX], |node| node.params(0)));
    }
    let line = take(SCALE, &|node| is_reshaped(node.src(0), weights)).map_or([1.0, 0.0], |node| node.params(0));
    let (preference, is_softened) = (preferred.and_then(|node| node.src(1)), softened.is_some());
    let routing =
        Routing { logits, gating: gating.map(Tensor::op), preference, ranking, used, is_softened, bounds, line };
    Some(Step { kind: Kind::Routing(routing), nodes: nodes[..taken].into() })
}
