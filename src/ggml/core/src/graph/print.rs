//! Graphs for people to look at.

use std::ffi::CStr;
use std::io::{self, Write};

use ggml_abi::{Graph, Tensor, ggml_op, ggml_tensor_flag};

use super::gradient;

/// A formula for the operators that have a common one, and else the operator's name.
pub fn symbol(op: ggml_op) -> &'static CStr {
    match op {
        ggml_op::DUP => c"x",
        ggml_op::ADD => c"x+y",
        ggml_op::SUB => c"x-y",
        ggml_op::MUL => c"x*y",
        ggml_op::DIV => c"x/y",
        ggml_op::SQR => c"x^2",
        ggml_op::MUL_MAT => c"X*Y",
        _ => op.c_name(),
    }
}

/// One line for each leaf and each node.
pub fn describe(graph: Graph) -> Vec<String> {
    let leafs = graph.leafs().iter().enumerate().map(|(index, leaf)| format!("leaf {index:4}: {leaf:?}"));
    let nodes = graph.nodes().iter().enumerate().map(|(index, &node)| {
        let sources: Vec<_> = node.sources().map(Tensor::name).collect();
        let remark = if gradient(graph, node).is_some() { ", with a gradient" } else { "" };
        format!("node {index:4}: {node:?} = {}{sources:?}{remark}", node.op_name().to_string_lossy())
    });
    leafs.chain(nodes).collect()
}

/// Writes the graph for Graphviz. Nodes that a `forward` graph lacks are drawn as the backward pass.
pub fn to_dot(graph: Graph, forward: Option<Graph>, mut out: impl Write) -> io::Result<()> {
    let id = |tensor: Tensor| tensor.as_ptr().addr();
    writeln!(out, "digraph ggml {{\n  node [shape=box, style=filled];")?;
    for &tensor in graph.leafs().iter().chain(graph.nodes()) {
        let colour = match tensor.op() {
            _ if tensor.has_flag(ggml_tensor_flag::PARAM) => "gold",
            ggml_op::NONE => "lightgrey",
            _ if forward.is_some_and(|forward| forward.slot(tensor).is_none()) => "lightblue",
            _ => "white",
        };
        let label = format!("{tensor:?}").replace('\\', "\\\\").replace('"', "\\\"");
        writeln!(
            out,
            "  {} [fillcolor={colour}, label=\"{label}\\n{}\"];",
            id(tensor),
            tensor.op_name().to_string_lossy()
        )?;
        for (index, source) in
            tensor.src_slots().into_iter().enumerate().filter_map(|(index, source)| Some((index, source?)))
        {
            writeln!(out, "  {} -> {} [label={index}];", id(source), id(tensor))?;
        }
        if let Some(gradient) = gradient(graph, tensor) {
            writeln!(out, "  {} -> {} [style=dashed, constraint=false];", id(tensor), id(gradient))?;
        }
    }
    writeln!(out, "}}")?;
    out.flush()
}
