//! Adding a tensor to a graph, after all that it is computed from.

use std::fmt::Write;

use ggml_abi::ggml_tensor_flag::{COMPUTE, PARAM};
use ggml_abi::*;

use super::{add_uses, insert, push_leaf, push_node};

/// Adds the tensor and whatever it needs that the graph lacks, and marks all of those to be computed.
pub fn expand(graph: Graph, tensor: Tensor) {
    walk(graph, tensor, true);
}

/// Gives the same tensors their places in the graph. They are computed only if something that is computed needs them.
pub fn expand_without_computing(graph: Graph, tensor: Tensor) {
    walk(graph, tensor, false);
}

/// A tensor whose sources are being visited.
struct Visit {
    tensor: Tensor,
    /// Otherwise it is in the graph already, and only its sources' flags are in question.
    is_new: bool,
    n_seen: usize,
}

/// Depth first, on a stack of its own: a chain of nodes can be deeper than a thread's stack.
fn walk(graph: Graph, root: Tensor, compute: bool) {
    let backwards = field!(graph.order) == ggml_cgraph_eval_order::RIGHT_TO_LEFT;
    let needs_flag = |tensor: Tensor| compute && !tensor.has_flag(COMPUTE) && field!(tensor.op) != ggml_op::NONE;
    let start = |tensor: Tensor, is_new| {
        if needs_flag(tensor) {
            tensor.add_flag(COMPUTE);
        }
        Visit { tensor, is_new, n_seen: 0 }
    };

    let mut stack = Vec::with_capacity(64);
    stack.push(start(root, insert(graph, root).1));
    while let Some(visit) = stack.last_mut() {
        let source = |position| visit.tensor.src(if backwards { GGML_MAX_SRC - 1 - position } else { position });
        let Some((position, source)) =
            (visit.n_seen..GGML_MAX_SRC).find_map(|position| Some((position, source(position)?)))
        else {
            if visit.is_new {
                append(graph, visit.tensor);
            }
            stack.pop();
            continue;
        };
        visit.n_seen = position + 1;
        if visit.is_new || needs_flag(source) {
            let (slot, is_new) = insert(graph, source);
            add_uses(graph, slot, visit.is_new.into());
            if is_new || needs_flag(source) {
                stack.push(start(source, is_new));
            }
        }
    }
}

fn append(graph: Graph, tensor: Tensor) {
    let is_leaf = field!(tensor.op) == ggml_op::NONE && !tensor.has_flag(PARAM);
    if field!(tensor.name)[0] == 0 {
        let (kind, index) = if is_leaf { (b"leaf_", graph.leafs().len()) } else { (b"node_", graph.nodes().len()) };
        let mut name = Name::new(kind);
        write!(name, "{index}").expect("a name takes any text");
        tensor.set_name(name);
    }
    if is_leaf { push_leaf(graph, tensor) } else { push_node(graph, tensor) }
}
