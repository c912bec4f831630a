//! The test that plug-ins make before they fuse nodes.

use ggml_abi::ggml_tensor_flag::{COMPUTE, OUTPUT, PARAM};
use ggml_abi::{Graph, Tensor};

use crate::tensor::is_weight;

/// Whether nothing outside `nodes` would notice if only the `outputs` among them were stored.
pub fn can_fuse(graph: Graph, nodes: &[Tensor], outputs: &[Tensor]) -> bool {
    let is_hidden = |position: usize, node: Tensor| {
        let uses = nodes[position + 1..].iter().flat_map(|later| later.sources()).filter(|&source| source == node);
        let is_constant = |owner: Tensor| is_weight(owner) && !owner.has_flag(PARAM);
        !node.has_flag(OUTPUT)
            && uses.count() == graph.use_count(node)
            && node.view_src().is_none_or(|owner| nodes.contains(&owner) || is_constant(owner))
    };
    let can_go = |(position, &node): (usize, &Tensor)| outputs.contains(&node) || is_hidden(position, node);
    nodes.iter().all(|node| node.has_flag(COMPUTE)) && nodes.iter().enumerate().all(can_go)
}
