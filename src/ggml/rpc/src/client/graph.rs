//! Sending a graph.

use ggml_abi::{Graph, Tensor, ggml_op, ggml_status, ggml_tensor_flag};
use ggml_backend::{Status, error};
use rustc_hash::FxHashSet;

use super::buffer::{describe, handle_of, id};
use super::connection::Connection;
use crate::protocol::{Compute, Description, MAX_CACHED_GRAPHS, Recompute};

/// Why the server could not use a tensor.
fn obstacle(tensor: Tensor, connection: &Connection) -> Option<&'static str> {
    let overflows =
        |(len, stride): (usize, usize)| u32::try_from(len).is_err() || (len > 1 && u32::try_from(stride).is_err());
    match () {
        () if tensor.is_empty() => None,
        () if handle_of(tensor, connection).is_none() => Some("it is not in that server's memory"),
        () if tensor.ne().into_iter().zip(tensor.nb()).any(overflows) => Some("the protocol has 32 bits for a stride"),
        () => None,
    }
}

/// The nodes, and what they read. A result of another graph goes as plain data, without what it came from.
fn describe_all(graph: Graph, connection: &Connection) -> Vec<Description> {
    let mut seen = FxHashSet::default();
    let mut tensors: Vec<Tensor> = graph.nodes().iter().copied().filter(|&node| seen.insert(node)).collect();
    let n_nodes = tensors.len();
    let mut descriptions = Vec::new();
    while let Some(&tensor) = tensors.get(descriptions.len()) {
        let mut description = Description { use_count: graph.use_count(tensor) as i32, ..describe(tensor, connection) };
        if descriptions.len() < n_nodes || tensor.op().is_view() {
            tensors.extend(tensor.sources().filter(|&source| seen.insert(source)));
        } else {
            (description.op, description.src) = (ggml_op::NONE as u32, Default::default());
        }
        tensors.extend(tensor.view_src().filter(|&owner| seen.insert(owner)));
        descriptions.push(description);
    }
    descriptions
}

fn encode(graph: Graph, connection: &Connection) -> Result<Vec<u8>, ggml_status> {
    let work = graph.nodes().iter().filter(|node| node.has_flag(ggml_tensor_flag::COMPUTE) && !node.op().is_empty());
    for tensor in work.flat_map(|&node| node.sources().chain([node])) {
        if let Some(obstacle) = obstacle(tensor, connection) {
            error!("cannot compute with {tensor:?} on an RPC server: {obstacle}");
            return Err(ggml_status::FAILED);
        }
    }
    let ids: Vec<u64> = graph.nodes().iter().map(|&node| id(Some(node))).collect();
    let descriptions = describe_all(graph, connection);
    Ok([
        bytemuck::cast_slice(&ids),
        &(descriptions.len() as u32).to_ne_bytes()[..],
        bytemuck::cast_slice(&descriptions),
    ]
    .concat())
}

/// Starts a computation. A graph that the server has seen goes as its `uid` alone.
pub fn send(graph: Graph, connection: &Connection, device: u32) -> Status {
    let uid = graph.uid();
    let n_nodes = graph.nodes().len() as u32;
    let mut devices = connection.graphs().ok_or(ggml_status::FAILED)?;
    let graphs = devices.entry(device).or_default();
    if graphs.get(&uid) == Some(&true) {
        connection.tell(Recompute { device, uid }, &[]);
    } else if n_nodes > 0 {
        connection.tell(Compute { device, uid, n_nodes }, &encode(graph, connection)?);
        if uid != 0 {
            if graphs.len() >= MAX_CACHED_GRAPHS {
                graphs.clear();
            }
            graphs.insert(uid, true);
        }
    }
    if connection.flush() { Ok(()) } else { Err(ggml_status::FAILED) }
}
