//! Graphs.

use std::fs::File;
use std::io::BufWriter;

use ::ggml_backend::info;
use ggml_core::graph;

use crate::prelude::*;

/// An empty graph with room for `GGML_DEFAULT_GRAPH_SIZE` nodes, without gradients.
#[export]
pub extern "C-unwind" fn ggml_new_graph(ctx: Arg<Context>) -> Graph {
    ctx.graph(GGML_DEFAULT_GRAPH_SIZE, false)
}

/// An empty graph with room for `size` nodes and as many leafs, and for their gradients if `grads`.
#[export]
pub extern "C-unwind" fn ggml_new_graph_custom(ctx: Arg<Context>, size: usize, grads: bool) -> Graph {
    ctx.graph(size, grads)
}

/// The bytes that `ggml_new_graph` takes in a context.
#[export]
pub extern "C-unwind" fn ggml_graph_overhead() -> usize {
    graph::overhead(GGML_DEFAULT_GRAPH_SIZE, false)
}

/// The bytes that `ggml_new_graph_custom` takes in a context.
#[export]
pub extern "C-unwind" fn ggml_graph_overhead_custom(size: usize, grads: bool) -> usize {
    graph::overhead(size, grads)
}

/// Adds a tensor to the graph, after whatever it needs that the graph lacks.
#[export]
pub extern "C-unwind" fn ggml_build_forward_expand(cgraph: Arg<Graph>, tensor: Arg<Tensor>) {
    graph::expand(*cgraph, *tensor);
}

/// Like `ggml_build_forward_expand`, but the nodes are computed only once a node that is computed needs them.
#[export]
pub extern "C-unwind" fn ggml_build_forward_order(cgraph: Arg<Graph>, tensor: Arg<Tensor>) {
    graph::expand_without_computing(*cgraph, *tensor);
}

/// Adds several alternatives, of which only number `idx` is computed and returned. The graph has the same form
/// whichever that is.
#[export]
pub unsafe extern "C-unwind" fn ggml_build_forward_select(
    cgraph: Arg<Graph>,
    tensors: *mut *mut ggml_tensor,
    n_tensors: c_int,
    idx: c_int,
) -> Tensor {
    // SAFETY: the array holds that many tensors.
    let (tensors, chosen): (Vec<Tensor>, _) = (unsafe { handles(tensors, size(n_tensors)) }, size(idx));
    require!(chosen < tensors.len(), "there is no alternative {idx} among {n_tensors}");
    for (index, &tensor) in tensors.iter().enumerate() {
        if index == chosen { graph::expand(*cgraph, tensor) } else { graph::expand_without_computing(*cgraph, tensor) }
    }
    tensors[chosen]
}

/// Appends the nodes that compute the gradient of the losses with respect to each parameter. `grad_accs` is NULL, or
/// has for each node NULL or a tensor in which its gradient adds up over computations.
#[export]
pub unsafe extern "C-unwind" fn ggml_build_backward_expand(
    ctx: Arg<Context>,
    cgraph: Arg<Graph>,
    grad_accs: *mut *mut ggml_tensor,
) {
    // SAFETY: the array has an entry for each node.
    let accumulators = unsafe {
        array(grad_accs.cast::<Option<Tensor>>(), if grad_accs.is_null() { 0 } else { cgraph.nodes().len() })
    };
    graph::add_gradients(*ctx, *cgraph, |index| accumulators.get(index).copied().flatten());
}

/// A new graph of the same tensors.
#[export]
pub extern "C-unwind" fn ggml_graph_dup(ctx: Arg<Context>, cgraph: Arg<Graph>, force_grads: bool) -> Graph {
    ctx.duplicate_graph(*cgraph, force_grads)
}

/// Makes `dst` a graph of the tensors of `src`.
#[export]
pub extern "C-unwind" fn ggml_graph_cpy(src: Arg<Graph>, dst: Arg<Graph>) {
    graph::copy(*src, *dst);
}

/// Sets the gradients of losses to 1, and other accumulated gradients and the optimizer's moments to 0.
#[export]
pub extern "C-unwind" fn ggml_graph_reset(cgraph: Option<Graph>) {
    if let Some(cgraph) = cgraph {
        graph::reset_gradients(cgraph);
    }
}

/// Empties a graph.
#[export]
pub extern "C-unwind" fn ggml_graph_clear(cgraph: Arg<Graph>) {
    graph::clear(*cgraph);
}

/// How many nodes it has room for.
#[export]
pub extern "C-unwind" fn ggml_graph_size(cgraph: Arg<Graph>) -> c_int {
    graph::capacity(*cgraph) as c_int
}

/// How many nodes it has.
#[export]
pub extern "C-unwind" fn ggml_graph_n_nodes(cgraph: Arg<Graph>) -> c_int {
    cgraph.nodes().len() as c_int
}

/// Node number `i`. -1 is the last.
#[export]
pub extern "C-unwind" fn ggml_graph_node(cgraph: Arg<Graph>, i: c_int) -> Tensor {
    graph::node(*cgraph, i as isize)
}

/// The array of nodes.
#[export]
pub extern "C-unwind" fn ggml_graph_nodes(cgraph: Arg<Graph>) -> *mut *mut ggml_tensor {
    cgraph.read().nodes
}

/// Appends one node, without its sources.
#[export]
pub extern "C-unwind" fn ggml_graph_add_node(cgraph: Arg<Graph>, tensor: Arg<Tensor>) {
    graph::push_node(*cgraph, *tensor);
}

/// The leaf or node of this name, or NULL.
#[export]
pub extern "C-unwind" fn ggml_graph_get_tensor(cgraph: ConstArg<Graph>, name: Arg<Text>) -> Option<Tensor> {
    graph::find(*cgraph, name.bytes())
}

/// The gradient of the losses with respect to `node`, or NULL.
#[export]
pub extern "C-unwind" fn ggml_graph_get_grad(cgraph: ConstArg<Graph>, node: ConstArg<Tensor>) -> Option<Tensor> {
    graph::gradient(*cgraph, *node)
}

/// The tensor in which that gradient adds up, or NULL.
#[export]
pub extern "C-unwind" fn ggml_graph_get_grad_acc(cgraph: ConstArg<Graph>, node: ConstArg<Tensor>) -> Option<Tensor> {
    graph::accumulator(*cgraph, *node)
}

/// Logs each leaf and node.
#[export]
pub extern "C-unwind" fn ggml_graph_print(cgraph: ConstArg<Graph>) {
    for line in graph::describe(*cgraph).iter() {
        info!("{line}");
    }
}

/// Writes the graph `gb` to a file for Graphviz. Unless `cgraph` is NULL, nodes that it lacks are drawn as the backward
/// pass.
#[export]
pub extern "C-unwind" fn ggml_graph_dump_dot(gb: ConstArg<Graph>, cgraph: ConstOption<Graph>, filename: Arg<Text>) {
    if let Err(error) = File::create(filename.path()).and_then(|file| graph::to_dot(*gb, cgraph, BufWriter::new(file)))
    {
        error!("cannot write {}: {error}", filename.path().display());
    }
}
