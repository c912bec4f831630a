//! Rebuilding a client's graph.

use std::io;

use ::ggml_backend::{Device, Owned};
use ggml_abi::ggml_op::*;
use ggml_abi::*;
use ggml_core::{Context, TENSOR_OVERHEAD, graph};
use rustc_hash::{FxHashMap, FxHashSet};

use super::memory::Memory;
use crate::protocol::{Description, invalid};

pub struct StoredGraph {
    pub graph: Graph,
    /// The handles of the buffers that it uses.
    pub buffers: FxHashSet<u64>,
    _context: Owned<Context>,
}

/// How many sources an operator cannot do without. `None` for one that a client may not ask for.
fn required_sources(op: ggml_op) -> Option<usize> {
    Some(match op {
        // These would call an address of the client's choice.
        MAP_CUSTOM1 | MAP_CUSTOM2 | MAP_CUSTOM3 | CUSTOM => return None,
        NONE | ARANGE => 0,
        ADD | ACC | SUB | MUL | DIV | COUNT_EQUAL | CONCAT | SILU_BACK | SIGMOID_BACK | RMS_NORM_BACK
        | SOFT_MAX_BACK => 2,
        MUL_MAT | OUT_PROD | SET | CPY | GET_ROWS | GET_ROWS_BACK | SET_ROWS | ROPE | ROPE_BACK | SOLVE_TRI
        | SSM_CONV => 2,
        CONV_TRANSPOSE_1D | CONV_TRANSPOSE_2D | CONV_2D | CONV_3D | CONV_2D_DW | IM2COL | IM2COL_BACK | IM2COL_3D => 2,
        POOL_2D_BACK | DSV4_HC_PRE | TOP_K_MASK | CROSS_ENTROPY_LOSS => 2,
        ADD_ID | MUL_MAT_ID | FLASH_ATTN_EXT | ADD_REL_POS | DSV4_HC_COMB | DSV4_HC_POST => 3,
        CROSS_ENTROPY_LOSS_BACK | OPT_STEP_SGD => 3,
        LIGHTNING_INDEXER | FLASH_ATTN_BACK => 4,
        GATED_LINEAR_ATTN | OPT_STEP_ADAMW => 5,
        RWKV_WKV6 | GATED_DELTA_NET => 6,
        SSM_SCAN | RWKV_WKV7 => 7,
        _ => 1,
    })
}

/// Checks that a node is whole enough to be shown to a back end.
pub fn check_operands(node: Tensor) -> io::Result<()> {
    match required_sources(node.op()) {
        Some(count) if (0..count).all(|index| node.src(index).is_some()) => Ok(()),
        Some(_) => Err(invalid(format!("{node:?} lacks a source"))),
        None => Err(invalid(format!("{node:?} has a custom operator"))),
    }
}

fn check_work(node: Tensor, device: Device) -> io::Result<()> {
    let is_usable = |tensor: Tensor| {
        let in_reach =
            ::ggml_backend::Buffer::recorded_in(tensor).is_some_and(|buffer| device.can_use(buffer.buffer_type()));
        tensor.is_empty() || (in_reach && tensor.ne()[0].is_multiple_of(tensor.ty().block_len()))
    };
    if !node.sources().chain([node]).all(is_usable) {
        return Err(invalid(format!("{node:?} needs a tensor that is not in the device's memory")));
    }
    if !node.is_empty() && !device.supports(node) {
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
                // Back ends find a view's memory through its owner.
                let is_inside = owner.data().wrapping_add(view_offs as usize) == tensor.data();
                if owners_owner != 0
                    || owner.buffer() != tensor.buffer()
                    || !(is_inside || tensor.is_empty() || tensor.buffer().is_null())
                {
                    return Err(invalid(format!("{tensor:?} is not a view of {owner:?}")));
                }
                field!(tensor.view_src = owner.as_ptr());
                field!(tensor.view_offs = view_offs as usize);
            }
            check_operands(tensor)?;
        }

        let graph = context.graph(n_nodes, false);
        for id in ids.as_chunks().0 {
            let (node, description) = find(u64::from_ne_bytes(*id))?;
            if node.has_flag(ggml_tensor_flag::COMPUTE) && !node.op().is_empty() {
                check_work(node, device)?;
            }
            graph::push_counted_node(graph, node, description.use_count.max(0) as usize);
        }
        field!(graph.uid = graph::next_uid());
        Ok(Self {
            graph,
            buffers: descriptions.iter().map(|description| description.buffer).collect(),
            _context: context,
        })
    }
}
