//! From when to when each tensor of a computation needs its memory.

use ggml_abi::ggml_tensor_flag::{INPUT, OUTPUT};
use ggml_abi::{Graph, Tensor};

use super::can_compute_in_place;
use crate::TensorMap;

/// A step of the computation. Inputs are there from step 0.
pub(super) type Time = u32;

/// The end of what stays for the caller.
pub(super) const FOREVER: Time = Time::MAX;

#[derive(Clone, Copy)]
pub(super) struct Lifetime {
    pub tensor: Tensor,
    /// The index of the buffer type that it is to lie in.
    pub buffer_id: usize,
    /// False for a view, and for a tensor that has memory already.
    pub needs_memory: bool,
    pub first: Time,
    pub last: Time,
    /// The index of the tensor that owns its memory.
    owner: usize,
}

/// Is told of a computation step by step. It can be cleared and used again without allocating.
#[derive(Default)]
pub struct Lifetimes {
    /// Owners come before their views.
    pub(super) tensors: Vec<Lifetime>,
    indices: TensorMap<usize>,
    now: Time,
}

impl Lifetimes {
    pub fn clear(&mut self) {
        self.tensors.clear();
        self.indices.clear();
        self.now = 0;
    }

    /// Describes a graph, given the index of the buffer type for each node and for each leaf.
    pub fn record_graph(
        &mut self,
        graph: Graph,
        node_buffer_id: impl Fn(usize) -> usize,
        leaf_buffer_id: impl Fn(usize) -> usize,
    ) {
        self.clear();
        for (index, &leaf) in graph.leafs().iter().enumerate() {
            self.create(leaf, leaf_buffer_id(index));
        }
        for (index, &node) in graph.nodes().iter().enumerate() {
            self.compute(node, node_buffer_id(index));
        }
        self.finish();
    }

    pub fn contains(&self, tensor: Tensor) -> bool {
        self.indices.contains_key(&tensor)
    }

    /// Starts the next step. Tensors that are alive in the same step never share memory by chance.
    pub fn step(&mut self) {
        self.now += 1;
    }

    /// The tensor needs its memory from this step on. If nothing reads it, it stays for the caller.
    pub fn create(&mut self, tensor: Tensor, buffer_id: usize) {
        self.index(tensor, buffer_id);
    }

    /// The tensor is read in this step.
    pub fn read(&mut self, tensor: Tensor, buffer_id: usize) {
        let index = self.index(tensor, buffer_id);
        self.tensors[index].last = self.now;
    }

    /// A step that computes a node from its sources.
    pub fn compute(&mut self, node: Tensor, buffer_id: usize) {
        self.step();
        for source in node.sources().filter(|&source| source != node) {
            self.read(source, buffer_id);
        }
        self.create(node, buffer_id);
    }

    /// Must follow the last step.
    pub fn finish(&mut self) {
        for index in 0..self.tensors.len() {
            let Lifetime { tensor, owner, last, .. } = self.tensors[index];
            let last = if tensor.has_flag(OUTPUT) { FOREVER } else { last };
            self.tensors[owner].last = self.tensors[owner].last.max(last);
        }
    }

    #[inline]
    fn index(&mut self, tensor: Tensor, buffer_id: usize) -> usize {
        self.indices.get(&tensor).copied().unwrap_or_else(|| self.add(tensor, buffer_id))
    }

    fn add(&mut self, tensor: Tensor, buffer_id: usize) -> usize {
        let owner = tensor.view_src().map(|owner| self.index(owner, buffer_id));
        let index = self.tensors.len();
        self.tensors.push(Lifetime {
            tensor,
            buffer_id,
            needs_memory: owner.is_none() && tensor.data().is_null() && tensor.buffer().is_null(),
            // A parameter is a node too, but the caller fills it like an input.
            first: if tensor.has_flag(INPUT) || tensor.has_flag(ggml_abi::ggml_tensor_flag::PARAM) {
                0
            } else {
                self.now
            },
            last: FOREVER,
            owner: owner.unwrap_or(index),
        });
        self.indices.insert(tensor, index);
        index
    }

    /// The sources that end with a node's step, and that it may therefore overwrite as it goes.
    pub(super) fn spent_sources(&self, index: usize) -> impl Iterator<Item = usize> {
        let Lifetime { tensor: node, first, .. } = self.tensors[index];
        let is_read_once = move |source| node.sources().filter(|other| other.owner() == source).count() == 1;
        let candidates = can_compute_in_place(node.op()).then(|| node.sources()).into_iter().flatten();
        candidates
            .filter(move |&source| source.view_src().is_none() && source.same_layout(node) && is_read_once(source))
            .filter_map(|source| self.indices.get(&source).copied())
            .filter(move |&source| self.tensors[source].needs_memory && self.tensors[source].last == first)
    }
}
