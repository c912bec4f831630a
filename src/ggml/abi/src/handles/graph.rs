//! Reading a graph.

use std::ffi::c_int;
use std::slice;

use crate::{Tensor, field, ggml_cgraph, ggml_hash_set, ggml_tensor, handle};

handle! {
    /// A graph. The slices that it lends must be dropped before it is changed.
    pub struct Graph(ggml_cgraph);
}

/// Where a tensor is or would go in a hash set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Taken(usize),
    Free(usize),
    /// The tensor is absent and there is no room for it.
    Full,
}

impl ggml_hash_set {
    /// # Safety
    /// The set's arrays must be valid for its size.
    #[inline]
    pub unsafe fn find(&self, tensor: Tensor) -> Slot {
        let Some(start) = (tensor.as_ptr().addr() >> 4).checked_rem(self.size) else { return Slot::Full };
        for slot in (start..self.size).chain(0..start) {
            // SAFETY: the slot is below the size, and its key is read only if it is used.
            unsafe {
                if self.used.add(slot / 32).read() & (1 << (slot % 32)) == 0 {
                    return Slot::Free(slot);
                }
                if self.keys.add(slot).read() == tensor.as_ptr() {
                    return Slot::Taken(slot);
                }
            }
        }
        Slot::Full
    }
}

impl Graph {
    /// A copy of the whole struct.
    #[inline]
    pub fn read(self) -> ggml_cgraph {
        // SAFETY: a handle's pointer is valid.
        unsafe { self.0.read() }
    }

    /// The tensors to compute, each after its sources.
    #[inline]
    pub fn nodes(&self) -> &[Tensor] {
        self.list(field!(self.nodes), field!(self.n_nodes))
    }

    /// The weights and inputs. A view of a graph has none.
    #[inline]
    pub fn leafs(&self) -> &[Tensor] {
        self.list(field!(self.leafs), field!(self.n_leafs))
    }

    #[inline]
    fn list(&self, tensors: *mut *mut ggml_tensor, len: c_int) -> &[Tensor] {
        if len <= 0 {
            return &[];
        }
        // SAFETY: a valid graph's lists hold `len` valid tensors, and `Tensor` is a transparent pointer.
        unsafe { slice::from_raw_parts(tensors.cast(), len as usize) }
    }

    /// Unless 0, a graph with the same value has the same nodes with the same shapes.
    #[inline]
    pub fn uid(self) -> u64 {
        field!(self.uid)
    }

    /// The tensor's index in the tables of use counts and gradients.
    #[inline]
    pub fn slot(self, tensor: Tensor) -> Option<usize> {
        let set = field!(self.visited_hash_set);
        // SAFETY: a valid graph has a valid set.
        match unsafe { set.find(tensor) } {
            Slot::Taken(slot) => Some(slot),
            Slot::Free(_) | Slot::Full => None,
        }
    }

    /// How often the tensor is a source, in the whole graph if this is a view. 0 if the graph never counted it.
    #[inline]
    pub fn use_count(self, tensor: Tensor) -> usize {
        let counts = field!(self.use_counts);
        if counts.is_null() {
            return 0;
        }
        // SAFETY: a valid graph has a count for each slot of its set.
        self.slot(tensor).map_or(0, |slot| unsafe { counts.add(slot).read() } as usize)
    }

    /// A graph of some of the nodes, which borrows this one's lists.
    pub fn view(self, nodes: std::ops::Range<usize>) -> ggml_cgraph {
        let null = std::ptr::null_mut();
        let graph = self.read();
        let n_nodes = self.nodes()[nodes.clone()].len() as c_int;
        let nodes = graph.nodes.wrapping_add(nodes.start);
        ggml_cgraph { size: 0, n_nodes, n_leafs: 0, nodes, grads: null, grad_accs: null, leafs: null, uid: 0, ..graph }
    }
}
