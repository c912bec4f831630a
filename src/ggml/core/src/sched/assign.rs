//! Choosing a back end, or lane, for each tensor. Lower lanes are preferred, and the last is the CPU.

use ggml_abi::{Graph, Tensor, ggml_op, ggml_tensor_flag};
use ggml_backend::Buffer;

use super::Lane;
use crate::TensorMap;
use crate::tensor::is_weight;

#[derive(Default)]
pub struct Assignment(TensorMap<usize>);

impl Assignment {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn get(&self, tensor: Tensor) -> Option<usize> {
        self.0.get(&tensor).copied()
    }

    pub fn set(&mut self, tensor: Tensor, lane: usize) {
        self.0.insert(tensor, lane);
    }

    /// A view without a lane of its own has that of its owner.
    pub fn get_or_owners(&self, tensor: Tensor) -> Option<usize> {
        self.get(tensor).or_else(|| self.get(tensor.view_src()?))
    }

    /// Whether a lane can read the tensor where it lies, or is going to lie.
    pub fn is_reachable(&self, tensor: Tensor, lanes: &[Lane], lane: usize) -> bool {
        let planned = || self.get_or_owners(tensor).map(|lane| lanes[lane].memory);
        Buffer::of(tensor).map(Buffer::buffer_type).or_else(planned).is_some_and(|memory| lanes[lane].can_use(memory))
    }

    /// Assigns what the caller has not. The error is a tensor that no lane can compute.
    pub fn complete(&mut self, graph: Graph, lanes: &[Lane], offload: bool) -> Result<(), Tensor> {
        for &tensor in graph.leafs().iter().chain(graph.nodes()) {
            if self.get(tensor).is_none() {
                self.0.extend(anchor(tensor, lanes, offload)?.map(|lane| (tensor, lane)));
            }
        }

        // The devices spread first, so that the CPU gets only what lies between its own anchors.
        let work = || graph.nodes().iter().copied().filter(|node| !node.op().is_view());
        for spreading in [&lanes[..lanes.len() - 1], lanes] {
            self.spread(work(), spreading);
            self.spread(work().rev(), spreading);
        }

        for node in work() {
            let lane = match self.get(node) {
                Some(lane) => self.better_in_same_memory(node, lanes, lane).unwrap_or(lane),
                None => self.nearest_to_sources(node, lanes).ok_or(node)?,
            };
            self.set(node, lane);
        }

        // What is left has no work of its own, and goes where it is first needed.
        for node in work() {
            let lane = self.0[&node];
            node.sources().for_each(|source| _ = self.0.entry(source.owner()).or_insert(lane));
        }
        for &tensor in graph.leafs().iter().chain(graph.nodes()) {
            let lane = *self.0.entry(tensor.owner()).or_insert(lanes.len() - 1);
            self.0.entry(tensor).or_insert(lane);
        }
        Ok(())
    }

    /// Gives each node the lane of the one before it, if that is among `lanes` and supports it.
    fn spread(&mut self, nodes: impl Iterator<Item = Tensor>, lanes: &[Lane]) {
        let mut current = None;
        for node in nodes {
            match (self.get(node), current) {
                (Some(lane), _) => current = (lane < lanes.len()).then_some(lane),
                (None, Some(lane)) if lanes[lane].supports(node) => self.set(node, lane),
                (None, _) => {}
            }
        }
    }

    /// An accelerator that works in the same memory takes over what it supports, as that needs no copies.
    fn better_in_same_memory(&self, node: Tensor, lanes: &[Lane], current: usize) -> Option<usize> {
        (0..current).find(|&lane| {
            lanes[lane].memory == lanes[current].memory
                && lanes[lane].supports(node)
                && node.sources().all(|source| self.is_reachable(source, lanes, lane))
        })
    }

    /// The lane that supports the node and needs the fewest copies for it.
    fn nearest_to_sources(&self, node: Tensor, lanes: &[Lane]) -> Option<usize> {
        let copies = |lane: &usize| node.sources().filter(|&source| !self.is_reachable(source, lanes, *lane)).count();
        (0..lanes.len()).filter(|&lane| lanes[lane].supports(node)).min_by_key(copies)
    }
}

/// The lane that a tensor's own memory, its role as an input, or its weights tie it to.
fn anchor(tensor: Tensor, lanes: &[Lane], offload: bool) -> Result<Option<usize>, Tensor> {
    let cpu = lanes.len() - 1;
    let working_in =
        |buffer: Buffer| lanes.iter().position(|lane| lane.can_use(buffer.buffer_type()) && lane.supports(tensor));
    if let Some(buffer) = Buffer::of(tensor) {
        return working_in(buffer).map(Some).ok_or(tensor);
    }
    if tensor.has_flag(ggml_tensor_flag::INPUT) {
        return Ok(Some(cpu));
    }
    // Frequency factors and attention sinks are too small to decide anything.
    if matches!(tensor.op(), ggml_op::ROPE | ggml_op::FLASH_ATTN_EXT) {
        return Ok(None);
    }
    let Some(weights) = tensor.sources().find(|&source| is_weight(source)).and_then(Buffer::of) else {
        return Ok(None);
    };
    let home = working_in(weights);
    let wants = |lane: &Lane| lane.supports(tensor) && lane.backend.device().wants_offload(tensor);
    let may_leave = offload && home == Some(cpu) && weights.is_host();
    Ok(may_leave.then(|| lanes[..cpu].iter().position(wants)).flatten().or(home))
}
