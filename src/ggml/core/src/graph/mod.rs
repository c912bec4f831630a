//! Graphs: making, copying and searching them.
//!
//! A graph's tables (use counts, gradients) are indexed by the slots of its hash set, as plug-ins expect.

mod derivatives;
mod expand;
mod fusion;
mod gradients;
mod print;
mod replica;

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use ::ggml_backend::{abort, require};
pub use expand::{expand, expand_without_computing};
pub use fusion::can_fuse;
use ggml_abi::*;
pub use gradients::{accumulator, add_gradients, gradient, reset_gradients};
pub use print::{describe, symbol, to_dot};
pub use replica::Replica;
pub(crate) use replica::{clone_linked, reachable};

use crate::{Context, Object};

/// A `uid` that no graph had before.
pub fn next_uid() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The slots of a hash set for at least this many tensors: the first prime from the next power of two on.
pub fn hash_size(min: usize) -> usize {
    let is_prime = |number: &usize| (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor));
    let first_prime = |from: usize| (from.max(2)..).find(is_prime).expect("primes do not end");
    let above = min.next_power_of_two();
    // The prime after the power of two below may be enough, and saves half of the memory.
    Some(first_prime(above / 2)).filter(|&prime| prime >= min).unwrap_or_else(|| first_prime(above))
}

/// Where a graph's tables lie, in bytes from its start.
struct Tables {
    slots: usize,
    nodes: usize,
    leafs: usize,
    keys: usize,
    gradients: usize,
    accumulators: usize,
    use_counts: usize,
    used: usize,
    end: usize,
}

impl Tables {
    fn new(capacity: usize, with_gradients: bool) -> Self {
        require!(c_int::try_from(capacity).is_ok(), "a graph cannot have {capacity} nodes");
        let slots = hash_size(2 * capacity);
        let pointer = size_of::<Tensor>();
        let gradient_slots = if with_gradients { slots } else { 0 };
        let mut end = size_of::<ggml_cgraph>();
        let mut take = |bytes: usize| {
            end += bytes;
            end - bytes
        };
        Self {
            slots,
            nodes: take(capacity * pointer),
            leafs: take(capacity * pointer),
            keys: take(slots * pointer),
            gradients: take(gradient_slots * pointer),
            accumulators: take(gradient_slots * pointer),
            use_counts: take(slots * 4),
            used: take(slots.div_ceil(32) * 4),
            end: take(0),
        }
    }
}

/// The bytes that a graph takes in a context.
pub fn overhead(capacity: usize, with_gradients: bool) -> usize {
    size_of::<Object>() + Tables::new(capacity, with_gradients).end.next_multiple_of(GGML_MEM_ALIGN)
}

impl Context {
    /// An empty graph with room for `capacity` nodes and as many leafs.
    pub fn graph(self, capacity: usize, with_gradients: bool) -> Graph {
        let tables = Tables::new(capacity, with_gradients);
        let start = self.allocate(ggml_object_type::GRAPH, tables.end);
        let at = |offset| start.wrapping_add(offset);
        let optional = |offset| if with_gradients { at(offset).cast() } else { ptr::null_mut() };
        let raw = ggml_cgraph {
            size: capacity as c_int,
            n_nodes: 0,
            n_leafs: 0,
            nodes: at(tables.nodes).cast(),
            grads: optional(tables.gradients),
            grad_accs: optional(tables.accumulators),
            leafs: at(tables.leafs).cast(),
            use_counts: at(tables.use_counts).cast(),
            visited_hash_set: ggml_hash_set {
                size: tables.slots,
                used: at(tables.used).cast(),
                keys: at(tables.keys).cast(),
            },
            order: ggml_cgraph_eval_order::LEFT_TO_RIGHT.into(),
            uid: 0,
        };
        // SAFETY: the allocation has room for the struct and its tables, and lasts as long as the context.
        let graph = unsafe {
            start.cast::<ggml_cgraph>().write(raw);
            Graph::from_raw(start.cast()).expect("an allocation is not null")
        };
        clear(graph);
        graph
    }

    /// A graph of the same tensors.
    pub fn duplicate_graph(self, graph: Graph, with_gradients: bool) -> Graph {
        let duplicate = self.graph(capacity(graph), with_gradients || has_gradients(graph));
        copy(graph, duplicate);
        duplicate
    }
}

pub fn capacity(graph: Graph) -> usize {
    field!(graph.size) as usize
}

pub fn has_gradients(graph: Graph) -> bool {
    !field!(graph.grads).is_null()
}

pub fn clear(graph: Graph) {
    let set = field!(graph.visited_hash_set);
    // SAFETY: the set has a bit for each slot.
    unsafe { set.used.write_bytes(0, set.size.div_ceil(32)) };
    gradients::forget(graph);
    // SAFETY: a handle's struct is valid, and a graph may be empty.
    unsafe {
        (*graph.as_ptr()).n_nodes = 0;
        (*graph.as_ptr()).n_leafs = 0;
        (*graph.as_ptr()).uid = 0;
    }
}

/// The tensor's slot, and whether it got that only now.
#[inline]
fn insert(graph: Graph, tensor: Tensor) -> (usize, bool) {
    let set = field!(graph.visited_hash_set);
    // SAFETY: a graph's set is valid, and it has a use count for each slot.
    unsafe {
        match set.find(tensor) {
            Slot::Taken(slot) => (slot, false),
            Slot::Free(slot) => {
                *set.used.add(slot / 32) |= 1 << (slot % 32);
                set.keys.add(slot).write(tensor.as_ptr());
                (*graph.as_ptr()).use_counts.add(slot).write(0);
                (slot, true)
            }
            Slot::Full => full(graph),
        }
    }
}

#[inline]
fn add_uses(graph: Graph, slot: usize, count: usize) {
    let counts = field!(graph.use_counts);
    let set = field!(graph.visited_hash_set);
    assert!(slot < set.size);
    // SAFETY: there is a count for each slot.
    unsafe { *counts.add(slot) += count as i32 };
}

#[cold]
fn full(graph: Graph) -> ! {
    abort!("the graph is full: it has room for {} nodes and as many leafs", capacity(graph))
}

#[inline]
fn push(graph: Graph, list: *mut *mut ggml_tensor, len: c_int, tensor: Tensor) -> c_int {
    if len >= field!(graph.size) {
        full(graph);
    }
    // SAFETY: both of a graph's lists have room for its size.
    unsafe { list.add(len as usize).write(tensor.as_ptr()) };
    // SAFETY: a handle's struct is valid, and 0 claims nothing.
    unsafe { (*graph.as_ptr()).uid = 0 };
    len + 1
}

/// Gives a complete graph an identity, by which a backend can reuse what it has prepared for it.
pub fn assign_uid(graph: Graph) {
    // SAFETY: a handle's struct is valid, and no other graph has this number.
    unsafe { (*graph.as_ptr()).uid = next_uid() };
}

/// Appends a node without looking at its sources.
#[inline]
pub fn push_node(graph: Graph, node: Tensor) {
    let len = push(graph, field!(graph.nodes), field!(graph.n_nodes), node);
    // SAFETY: a handle's struct is valid, and `push` has filled the list up to this length.
    unsafe { (*graph.as_ptr()).n_nodes = len };
}

/// [`push_node`] for a part of a graph, with the node's uses in the whole.
pub fn push_counted_node(graph: Graph, node: Tensor, use_count: usize) {
    push_node(graph, node);
    if let (slot, true) = insert(graph, node) {
        add_uses(graph, slot, use_count);
    }
}

#[inline]
fn push_leaf(graph: Graph, leaf: Tensor) {
    let len = push(graph, field!(graph.leafs), field!(graph.n_leafs), leaf);
    // SAFETY: a handle's struct is valid, and `push` has filled the list up to this length.
    unsafe { (*graph.as_ptr()).n_leafs = len };
}

/// Makes `to` a graph of the tensors of `from`.
pub fn copy(from: Graph, to: Graph) {
    if from != to {
        copy_as(from, to, |tensor| tensor);
    }
}

/// [`copy`] with each tensor replaced by its `image`.
pub(crate) fn copy_as(from: Graph, to: Graph, image: impl Fn(Tensor) -> Tensor) {
    require!(has_gradients(to) || !has_gradients(from), "a graph with gradients cannot be copied to one without");
    clear(to);
    // SAFETY: a handle's struct is valid, and so is any value of this field.
    unsafe { (*to.as_ptr()).order = from.read().order };
    for &leaf in from.leafs().iter() {
        push_leaf(to, image(leaf));
    }
    for &node in from.nodes().iter() {
        push_node(to, image(node));
    }
    for &tensor in from.leafs().iter().chain(from.nodes()).filter(|&&tensor| from.slot(tensor).is_some()) {
        if let (slot, true) = insert(to, image(tensor)) {
            add_uses(to, slot, from.use_count(tensor));
        }
        if let Some(gradient) = gradient(from, tensor) {
            gradients::set(to, image(tensor), image(gradient), accumulator(from, tensor).map(&image));
        }
    }
}

/// The first leaf or, failing that, the first node of this name.
pub fn find(graph: Graph, name: &[u8]) -> Option<Tensor> {
    graph.leafs().iter().chain(graph.nodes()).copied().find(|tensor| tensor.name().as_bytes() == name)
}

/// A negative index counts from the end.
pub fn node(graph: Graph, index: isize) -> Tensor {
    let nodes = graph.nodes();
    let position = if index < 0 { nodes.len().wrapping_add_signed(index) } else { index as usize };
    *nodes.get(position).unwrap_or_else(|| abort!("a graph of {} nodes has no node {index}", nodes.len()))
}
