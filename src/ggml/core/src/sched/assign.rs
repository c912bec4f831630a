//! Choosing a backend for each tensor. Lower ids are preferred, and the last is the CPU.

use ggml_abi::{Graph, Tensor, ggml_op, ggml_tensor_flag};
use ggml_backend::Buffer;

use super::SchedBackend;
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

    pub fn set(&mut self, tensor: Tensor, backend_id: usize) {
        self.0.insert(tensor, backend_id);
    }

    /// A view without a backend of its own has that of its owner.
    pub fn get_or_owners(&self, tensor: Tensor) -> Option<usize> {
        self.get(tensor).or_else(|| self.get(tensor.view_src()?))
    }

    /// Whether a backend can read the tensor where it lies, or is going to lie.
    pub fn is_reachable(&self, tensor: Tensor, backends: &[SchedBackend], backend_id: usize) -> bool {
        let planned = || self.get_or_owners(tensor).map(|backend_id| backends[backend_id].buft);
        Buffer::of(tensor)
            .map(Buffer::buffer_type)
            .or_else(planned)
            .is_some_and(|buft| backends[backend_id].can_use(buft))
    }

    /// Assigns what the caller has not. The error is a tensor that no backend can compute.
    pub fn complete(&mut self, graph: Graph, backends: &[SchedBackend], offload: bool) -> Result<(), Tensor> {
        for &tensor in graph.leafs().iter().chain(graph.nodes()) {
            if self.get(tensor).is_none()
                && let Some(backend_id) = required_backend(tensor, backends, offload)?
            {
                self.set(tensor, backend_id);
            }
        }

        // The devices spread first, so that the CPU gets only what lies between the nodes that are tied to it.
        let work = || graph.nodes().iter().copied().filter(|node| !node.op().is_view());
        for spreading in [&backends[..backends.len() - 1], backends] {
            self.spread(work(), spreading);
            self.spread(work().rev(), spreading);
        }

        for node in work() {
            let backend_id = match self.get(node) {
                Some(backend_id) => self.better_in_same_memory(node, backends, backend_id).unwrap_or(backend_id),
                None => self.nearest_to_sources(node, backends).ok_or(node)?,
            };
            self.set(node, backend_id);
        }

        // What is left has no work of its own, and goes where it is first needed.
        for node in work() {
            let backend_id = self.0[&node];
            for source in node.sources() {
                self.0.entry(source.owner()).or_insert(backend_id);
            }
        }
        for &tensor in graph.leafs().iter().chain(graph.nodes()) {
            let backend_id = *self.0.entry(tensor.owner()).or_insert(backends.len() - 1);
            self.0.entry(tensor).or_insert(backend_id);
        }
        Ok(())
    }

    /// Gives each node the backend of the one before it, if that is among `backends` and supports it.
    fn spread(&mut self, nodes: impl Iterator<Item = Tensor>, backends: &[SchedBackend]) {
        let mut current = None;
        for node in nodes {
            match (self.get(node), current) {
                (Some(backend_id), _) => current = (backend_id < backends.len()).then_some(backend_id),
                (None, Some(backend_id)) if backends[backend_id].supports(node) => self.set(node, backend_id),
                (None, _) => {}
            }
        }
    }

    /// An accelerator that works in the same memory takes over what it supports, as that needs no copies.
    fn better_in_same_memory(&self, node: Tensor, backends: &[SchedBackend], current: usize) -> Option<usize> {
        (0..current).find(|&backend_id| {
            backends[backend_id].buft == backends[current].buft
                && backends[backend_id].supports(node)
                && node.sources().all(|source| self.is_reachable(source, backends, backend_id))
        })
    }

    /// The backend that supports the node and needs the fewest copies for it.
    fn nearest_to_sources(&self, node: Tensor, backends: &[SchedBackend]) -> Option<usize> {
        let copies = |backend_id: &usize| {
            node.sources().filter(|&source| !self.is_reachable(source, backends, *backend_id)).count()
        };
        (0..backends.len()).filter(|&backend_id| backends[backend_id].supports(node)).min_by_key(copies)
    }
}

/// The backend that a tensor's own memory, its role as an input, or its weights tie it to.
fn required_backend(tensor: Tensor, backends: &[SchedBackend], offload: bool) -> Result<Option<usize>, Tensor> {
    let cpu = backends.len() - 1;
    let working_in = |buffer: Buffer| {
        backends.iter().position(|backend| backend.can_use(buffer.buffer_type()) && backend.supports(tensor))
    };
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
    if offload && home == Some(cpu) && weights.is_host() {
        let wants = |backend: &SchedBackend| backend.supports(tensor) && backend.handle.device().wants_offload(tensor);
        return Ok(backends[..cpu].iter().position(wants).or(home));
    }
    Ok(home)
}
