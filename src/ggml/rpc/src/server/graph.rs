//! Rebuilding a client's graph.

use std::io;

use ::ggml_backend::{Aliased, Device};
use ggml_abi::*;
use ggml_core::{Context, TENSOR_OVERHEAD, graph};
use rustc_hash::{FxHashMap, FxHashSet};

use super::memory::Memory;
use super::operands::{check_node, is_aligned, may_share_memory};
use crate::protocol::{Description, invalid};

pub struct StoredGraph {
    pub graph: Graph,
    /// The handles of the buffers that it uses.
    pub buffers: FxHashSet<u64>,
    _context: Aliased<Context>,
}

/// With strides of 0, a few bytes can pose as a vast tensor. It may be this large, or as large as its buffer.
const MAX_REPEATED_BYTES: usize = 256 << 20;

fn overlap(a: Tensor, b: Tensor) -> bool {
    let end = |tensor: Tensor| tensor.data().addr() + tensor.n_bytes();
    a.buffer() == b.buffer() && a.data().addr().max(b.data().addr()) < end(a).min(end(b))
}

fn check_work(node: Tensor, device: Device) -> io::Result<()> {
    for tensor in node.sources().chain([node]) {
        let buffer = ::ggml_backend::Buffer::recorded_in(tensor).filter(|it| device.can_use(it.buffer_type()));
        if !tensor.is_empty() && (buffer.is_none() || !is_aligned(tensor)) {
            return Err(invalid(format!("{node:?} needs {tensor:?}, which is not in place in the device's memory")));
        }
        let (ty, [len, rest @ ..]) = (tensor.ty(), tensor.ne().map(|len| len.max(1)));
        let bytes = ty.checked_bytes([len.next_multiple_of(ty.block_len()), rest[0], rest[1], rest[2]]);
        if bytes.is_none_or(|bytes| bytes > MAX_REPEATED_BYTES.max(buffer.map_or(0, |buffer| buffer.size()))) {
            return Err(invalid(format!("{tensor:?} is larger than its memory")));
        }
    }
    check_node(node)?;
    if let Some(source) = node.sources().find(|&source| overlap(node, source) && !may_share_memory(node.op())) {
        return Err(invalid(format!("{:?} cannot write {node:?} over its operand {source:?}", node.op_name())));
    }
    if !device.supports(node) {
        return Err(invalid(format!("{:?} cannot compute {:?} for {node:?}", device.name(), node.op_name())));
    }
    Ok(())
}

impl StoredGraph {
    /// `body` is what follows the request's head.
    pub fn decode(body: &[u8], n_nodes: usize, memory: &Memory, device: Device) -> io::Result<Self> {
        let malformed = || invalid("a graph's counts do not match its length");
        let (ids, rest) = body.split_at_checked(n_nodes * 8).ok_or_else(malformed)?;
        let (count, rest) = rest.split_first_chunk().ok_or_else(malformed)?;
        let descriptions = bytemuck::try_cast_slice::<u8, Description>(rest).ok();
        let descriptions =
            descriptions.filter(|all| all.len() == u32::from_ne_bytes(*count) as usize).ok_or_else(malformed)?;

        let size = descriptions.len() * TENSOR_OVERHEAD + graph::overhead(n_nodes, false);
        let context = Context::new(size, true).ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: the graph is kept with its context, and the session waits for the backends before it drops one.
        let context = unsafe { context.aliased() };
        let mut tensors = FxHashMap::default();
        for description in descriptions {
            if tensors.insert(description.id, (memory.tensor(*context, description)?, description)).is_some() {
                return Err(invalid("two tensors have the same id"));
            }
        }
        let find = |id: u64| tensors.get(&id).copied().ok_or_else(|| invalid(format!("there is no tensor {id:#x}")));
        let link = |id: u64| (id != 0).then(|| find(id)).transpose();
        for &(tensor, &Description { src, view_src, view_offs, .. }) in tensors.values() {
            for (index, id) in src.into_iter().enumerate() {
                tensor.set_src(index, link(id)?.map(|(source, _)| source));
            }
            if let Some((owner, &Description { view_src: owners_owner, .. })) = link(view_src)? {
                // Backends find a view's memory through its owner.
                let is_inside = owner.data().wrapping_add(view_offs as usize) == tensor.data();
                if owners_owner != 0
                    || owner.buffer() != tensor.buffer()
                    || !(is_inside || tensor.is_empty() || tensor.buffer().is_null())
                {
                    return Err(invalid(format!("{tensor:?} is not a view of {owner:?}")));
                }
                // SAFETY: both tensors are in this context, and the view has been checked to lie in its owner.
                unsafe {
                    (*tensor.as_ptr()).view_src = owner.as_ptr();
                    (*tensor.as_ptr()).view_offs = view_offs as usize;
                }
            }
        }

        let graph = context.graph(n_nodes, false);
        let mut idle = Vec::new();
        for id in ids.as_chunks().0 {
            let (node, description) = find(u64::from_ne_bytes(*id))?;
            if !node.op().is_empty() {
                if node.has_flag(ggml_tensor_flag::COMPUTE) && !node.is_empty() {
                    check_work(node, device)?;
                } else {
                    idle.push(node);
                }
            }
            graph::push_counted_node(graph, node, description.use_count.max(0) as usize);
        }
        // A device that fuses nodes may look into those that it has been told to skip.
        for node in idle {
            node.set_op(ggml_op::NONE);
        }
        graph::assign_uid(graph);
        Ok(Self {
            graph,
            buffers: descriptions.iter().map(|description| description.buffer).collect(),
            _context: context,
        })
    }
}
