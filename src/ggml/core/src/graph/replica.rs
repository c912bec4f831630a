//! Copies of a graph together with its tensors.

use std::ptr;

use ggml_abi::{Graph, Tensor, ggml_tensor};
use ggml_backend::{Aliased, Backend, Buffer, transfer};

use super::{capacity, overhead, push_node};
use crate::{Context, TENSOR_OVERHEAD, TensorMap, alloc};

/// Every tensor that the graph leads to.
pub(crate) fn reachable(roots: impl Iterator<Item = Tensor>) -> Vec<Tensor> {
    let mut found = Vec::new();
    let mut seen = rustc_hash::FxHashSet::default();
    found.extend(roots.filter(|&root| seen.insert(root)));
    let mut next = 0;
    while let Some(&tensor) = found.get(next) {
        found.extend(tensor.sources().chain(tensor.view_src()).filter(|&other| seen.insert(other)));
        next += 1;
    }
    found
}

/// Clones tensors, which must include all that they lead to, so that the clones lead to each other.
pub(crate) fn clone_linked(tensors: &[Tensor], store: impl Fn(Tensor) -> Tensor) -> TensorMap<Tensor> {
    let clones: TensorMap<Tensor> = tensors.iter().map(|&tensor| (tensor, store(tensor))).collect();
    for (original, &clone) in &clones {
        let sources = original.src_slots().map(|source| Tensor::ptr_or_null(source.map(|source| clones[&source])));
        // SAFETY: the clone is a new tensor, and the others last as long.
        unsafe {
            (*clone.as_ptr()).src = sources;
            (*clone.as_ptr()).view_src = Tensor::ptr_or_null(original.view_src().map(|owner| clones[&owner]));
        }
    }
    clones
}

/// A graph and its data, copied to another backend to compare the two.
pub struct Replica {
    pub buffer: Aliased<Buffer>,
    /// Holds the graph, and the tensors that own memory.
    pub owners: Aliased<Context>,
    pub views: Aliased<Context>,
    pub graph: Graph,
}

impl Replica {
    /// `None` if there is not enough memory.
    ///
    /// # Safety
    /// Nothing may use the copy's handles, its tensors included, once the owners among its fields are dropped.
    pub unsafe fn new(graph: Graph, backend: Backend) -> Option<Self> {
        let tensors = reachable(graph.nodes().iter().copied());
        let capacity = capacity(graph).max(graph.nodes().len());
        let owners = Context::new(tensors.len() * TENSOR_OVERHEAD + overhead(capacity, false), true)?;
        let views = Context::new(tensors.len() * TENSOR_OVERHEAD, true)?;
        // SAFETY: the contexts go to the caller, who is done with their tensors when it drops them.
        let [owners, views] = [owners, views].map(|context| unsafe { context.aliased() });
        let clones = clone_linked(&tensors, |tensor| {
            let bare =
                ggml_tensor { buffer: ptr::null_mut(), data: ptr::null_mut(), extra: ptr::null_mut(), ..tensor.read() };
            if tensor.view_src().is_some() { views.store(bare, 0) } else { owners.store(bare, 0) }
        });
        // SAFETY: the buffer goes to the caller, together with the tensors in it.
        let buffer = unsafe { alloc::allocate_context(*owners, backend.device().buffer_type()) }?;
        for &original in &tensors {
            match original.view_src() {
                Some(_) => Buffer::place_view(clones[&original]).ok()?,
                None => transfer::copy(original, clones[&original]),
            }
        }
        // The copy has no use counts, so its backend computes each node on its own.
        let copy = owners.graph(capacity, false);
        for node in graph.nodes().iter() {
            push_node(copy, clones[node]);
        }
        Some(Self { buffer, owners, views, graph: copy })
    }

    /// Computes the original on `backends[0]` and the copy on `backends[1]`, and shows both results of some nodes,
    /// with their index, to `compare`.
    ///
    /// With `chosen` nodes the graphs are computed whole. Otherwise they go node by node, until `compare` says false.
    pub fn compare(
        &self,
        original: Graph,
        backends: [Backend; 2],
        chosen: &[Tensor],
        mut compare: impl FnMut(usize, Tensor, Tensor) -> bool,
    ) -> ggml_backend::Status {
        let pairs = original.nodes().iter().copied().zip(self.graph.nodes().iter().copied()).enumerate();
        let mut runs = backends.into_iter().zip([original, self.graph]);
        if !chosen.is_empty() {
            ggml_backend::require!(
                chosen.iter().any(|node| original.nodes().contains(node)),
                "the graph has none of {chosen:?}"
            );
            runs.try_for_each(|(backend, graph)| backend.compute(graph))?;
            for (index, (node, copy)) in pairs.filter(|(_, (node, _))| chosen.contains(node)) {
                compare(index, node, copy);
            }
            return Ok(());
        }
        for (index, (node, copy)) in pairs {
            runs.clone().try_for_each(|(backend, graph)| backend.compute_nodes(graph, index..index + 1))?;
            if !node.op().is_view() && !compare(index, node, copy) {
                break;
            }
        }
        Ok(())
    }
}
