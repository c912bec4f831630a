//! Turning a graph into steps, with neighbouring nodes fused where that changes no bit of any result.

use ggml_abi::{Graph, Tensor, ggml_op, ggml_tensor_flag, ggml_type};

use crate::matmul::nodes as products;
use crate::ops::{self, Operator};
use crate::{attention, repack};

/// How many nodes further on a product with the same tokens is looked for.
const LOOKAHEAD: usize = 8;

pub enum Step {
    Operator(Tensor, Operator),
    Attention(Tensor),
    /// The `MUL_MAT` of values by a softmax.
    UnfusedAttention(Tensor),
    /// Products that share their tokens.
    Products(Vec<Tensor>),
    /// Two products and the `GLU` of them, which alone is stored.
    Gated {
        gates: Tensor,
        products: Tensor,
        glu: Tensor,
    },
    /// An `RMS_NORM`, which is not stored, and the `MUL` by its weights.
    WeightedNorm {
        norm: Tensor,
        product: Tensor,
    },
    /// A node that needs the ordinary layout of a repacked operand.
    Unpacking(Tensor),
}

impl Step {
    /// The step for a node by itself, unless the CPU cannot compute it.
    pub fn alone(node: Tensor) -> Option<Self> {
        let step = match (ops::find(node), node.op()) {
            (Some(operator), _) => Self::Operator(node, operator),
            (None, ggml_op::FLASH_ATTN_EXT) if attention::supports(node) => Self::Attention(node),
            _ if attention::unfused::supports(node) => Self::UnfusedAttention(node),
            _ if products::is_product(node) && products::supports(node) => Self::Products(vec![node]),
            _ => return None,
        };
        let needs_unpacking = |index| node.src(index).is_some_and(repack::is_repacked) && !reads_panels(node, index);
        Some(if (0..ggml_abi::GGML_MAX_SRC).any(needs_unpacking) { Self::Unpacking(node) } else { step })
    }

    /// The last node whose result the step gives.
    pub fn node(&self) -> Tensor {
        match *self {
            Self::Operator(node, _) | Self::Attention(node) | Self::UnfusedAttention(node) | Self::Unpacking(node) => {
                node
            }
            Self::Gated { glu: node, .. } | Self::WeightedNorm { product: node, .. } => node,
            Self::Products(ref nodes) => nodes[nodes.len() - 1],
        }
    }

    fn single_product(&self) -> Option<Tensor> {
        match self {
            Self::Products(nodes) if nodes.len() == 1 => Some(nodes[0]),
            _ => None,
        }
    }
}

/// Whether a node's operator takes this operand as panels.
pub fn reads_panels(node: Tensor, index: usize) -> bool {
    index == 0
        && (products::is_product(node) || node.op() == ggml_op::GET_ROWS)
        && node.src(0).is_some_and(repack::is_whole_panels)
}

/// The steps of a graph, or the first node that the CPU cannot compute.
pub fn make(graph: Graph, fuses: bool) -> Result<Vec<Step>, Tensor> {
    let has_work =
        |node: &Tensor| !node.op().is_empty() && !node.is_empty() && node.has_flag(ggml_tensor_flag::COMPUTE);
    let nodes = graph.nodes().iter().copied().filter(has_work);
    let mut single: Vec<Step> = nodes.map(|node| Step::alone(node).ok_or(node)).collect::<Result<_, _>>()?;
    if !fuses {
        return Ok(single);
    }
    let (mut steps, mut next) = (Vec::with_capacity(single.len()), 0);
    while next < single.len() {
        let rest = &mut single[next..];
        let fused = gated(graph, rest).or_else(|| weighted_norm(graph, rest)).or_else(|| shared_tokens(rest));
        let (step, used) = fused.unwrap_or_else(|| (std::mem::replace(&mut rest[0], Step::Products(Vec::new())), 1));
        steps.push(step);
        next += used;
    }
    Ok(steps)
}

/// Whether nobody but one other node can see a node's result.
fn is_private(graph: Graph, node: Tensor) -> bool {
    graph.use_count(node) == 1 && node.view_src().is_none() && !node.has_flag(ggml_tensor_flag::OUTPUT)
}

fn overlap(a: Tensor, b: Tensor) -> bool {
    a.data() < b.data().wrapping_add(b.n_bytes()) && b.data() < a.data().wrapping_add(a.n_bytes())
}

fn gated(graph: Graph, steps: &[Step]) -> Option<(Step, usize)> {
    let [first, second, Step::Operator(glu, _), ..] = steps else { return None };
    let (pair, [gates, products]) = ([first.single_product()?, second.single_product()?], [glu.src(0)?, glu.src(1)?]);
    let is_fusable = glu.op() == ggml_op::GLU
        && (pair == [gates, products] || pair == [products, gates])
        && products::share_tokens(gates, products)
        && gates.same_shape(products)
        && glu.same_layout(products)
        && pair
            .iter()
            .all(|&node| is_private(graph, node) && node.src(0).is_some_and(|weights| !overlap(weights, *glu)));
    is_fusable.then_some((Step::Gated { gates, products, glu: *glu }, 3))
}

fn weighted_norm(graph: Graph, steps: &[Step]) -> Option<(Step, usize)> {
    let &[Step::Operator(norm, _), Step::Operator(product, _), ..] = steps else { return None };
    if (norm.op(), product.op()) != (ggml_op::RMS_NORM, ggml_op::MUL) {
        return None;
    }
    let (rows, weights) = (norm.src(0)?, product.sources().find(|&source| source != norm)?);
    let is_fusable = product.sources().any(|source| source == norm)
        && is_private(graph, norm)
        && norm.ty() == ggml_type::F32
        && norm.same_shape(product)
        && weights.ne()[0] == norm.ne()[0]
        // The allocator may have given the product memory that the norm's operand had.
        && (!overlap(rows, product) || (rows.data() == product.data() && rows.same_layout(product)));
    is_fusable.then_some((Step::WeightedNorm { norm, product }, 2))
}

/// Joins a product with later ones of the same tokens, which it moves to the front of `steps`.
fn shared_tokens(steps: &mut [Step]) -> Option<(Step, usize)> {
    let mut group = vec![steps[0].single_product()?];
    for later in 1..steps.len().min(1 + LOOKAHEAD) {
        let Some(product) = steps[later].single_product().filter(|&product| products::share_tokens(group[0], product))
        else {
            continue;
        };
        let (members, passed) = steps[..later].split_at(group.len());
        let reads = |reader: Tensor, written: Tensor| reader.sources().any(|source| overlap(source, written));
        let is_apart = |other: &Step| !overlap(other.node(), product) && !reads(product, other.node());
        let spares_weights = |member: &Step| member.node().src(0).is_some_and(|weights| !overlap(weights, product));
        if members.iter().all(|member| is_apart(member) && spares_weights(member))
            && passed
                .iter()
                .all(|other| is_apart(other) && !reads(other.node(), product) && !has_side_effects(other.node()))
        {
            steps[group.len()..=later].rotate_right(1);
            group.push(product);
        }
    }
    let used = group.len();
    Some((Step::Products(group), used))
}

/// Whether a node may write to more than its result.
fn has_side_effects(node: Tensor) -> bool {
    use ggml_op::*;
    matches!(node.op(), MAP_CUSTOM1 | MAP_CUSTOM2 | MAP_CUSTOM3 | CUSTOM | OPT_STEP_ADAMW)
}
