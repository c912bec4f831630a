//! Cutting an assigned graph into runs of nodes on one backend, and planning the copies between them.

use std::cell::UnsafeCell;
use std::fmt::Write;
use std::ops::Range;

use ::ggml_backend::{Buffer, debug};
use ggml_abi::ggml_tensor_flag::{COMPUTE, INPUT, OUTPUT};
use ggml_abi::*;
use rustc_hash::FxHashMap;

use super::SchedBackend;
use super::assign::Assignment;
use crate::TensorMap;
use crate::alloc::Lifetimes;
use crate::graph::next_uid;
use crate::tensor::is_weight;

/// A tensor that a split reads but its backend cannot reach.
pub struct Input {
    pub source: Tensor,
    pub source_backend_id: usize,
    pub copy: Tensor,
    /// False if only nodes that are not computed read it. It still has its place, so that the layout stays the same.
    pub is_needed: bool,
    /// It is read from its device before the split before this one starts, so that both can run at once.
    pub is_prefetched: bool,
}

pub struct Split {
    pub backend_id: usize,
    nodes: Range<usize>,
    /// Indices into the plan's inputs.
    pub inputs: Range<usize>,
    /// Backends get a pointer to it, and may write through that.
    view: UnsafeCell<ggml_cgraph>,
}

impl Split {
    pub fn graph(&self) -> Graph {
        // SAFETY: the view is valid while its graph is, and the handle is used only while the split is borrowed.
        unsafe { Graph::from_raw(self.view.get()) }.expect("a field is not null")
    }
}

/// The structs of copied tensors. They are reused but never freed, since graphs go on pointing to them.
#[derive(Default)]
struct Copies {
    #[expect(clippy::vec_box, reason = "their addresses must not change")]
    structs: Vec<Box<UnsafeCell<ggml_tensor>>>,
    n_used: usize,
}

impl Copies {
    fn make(&mut self, source: Tensor, backend: &SchedBackend, number: usize) -> Tensor {
        let blank = ggml_tensor { nb: source.nb(), ..ggml_tensor::new(source.ty(), source.ne()) };
        match self.structs.get_mut(self.n_used) {
            Some(old) => *old.get_mut() = blank,
            None => self.structs.push(Box::new(blank.into())),
        }
        self.n_used += 1;
        // SAFETY: the box stays as long as the scheduler.
        let copy = unsafe { Tensor::from_raw(self.structs[self.n_used - 1].get()) }.expect("a box is not null");
        // Tools look for this form to find the tensor that was copied.
        let mut name = Name::new(backend.handle.name().to_bytes()).with(b"#").with(source.name().as_bytes());
        write!(name, "#{number}").expect("a name takes any text");
        copy.set_name(name);
        copy
    }
}

#[derive(Default)]
pub struct Plan {
    pub splits: Vec<Split>,
    pub inputs: Vec<Input>,
    /// Which of the pipeline's copies of the inputs this graph uses.
    pub copy_number: usize,
    pub lifetimes: Lifetimes,
    /// A measure of the graph, to tell a graph of another form from one that has merely grown.
    pub size: usize,
    copies: Copies,
    /// The input for each source and backend.
    input_indices: FxHashMap<(Tensor, usize), usize>,
    /// Each node whose source was replaced by a copy, with that source's index and the source.
    rewired: Vec<(Tensor, usize, Tensor)>,
}

impl Plan {
    pub fn clear(&mut self) {
        self.splits.clear();
        self.inputs.clear();
        self.lifetimes.clear();
        self.copies.n_used = 0;
        self.input_indices.clear();
        self.rewired.clear();
    }

    /// Gives the nodes their own sources back. The graph must still exist.
    pub fn restore_sources(&mut self) {
        for (node, index, source) in self.rewired.drain(..) {
            node.set_src(index, Some(source));
        }
    }

    pub fn build(
        &mut self,
        graph: Graph,
        backends: &[SchedBackend],
        assignment: &Assignment,
        n_copies: usize,
        copy_number: usize,
    ) {
        self.copy_number = copy_number;
        if backends.len() == 1 {
            self.start_split(graph, 0, 0);
        } else {
            self.cut(graph, backends, assignment);
        }
        self.size = graph.nodes().len().max(graph.leafs().len()) + self.inputs.len();

        // What each node keeps alive at its backend's wish.
        let mut kept: TensorMap<Vec<Tensor>> = TensorMap::default();
        for index in 0..self.splits.len() {
            let end = self.splits.get(index + 1).map_or(graph.nodes().len(), |next| next.nodes.start);
            let split = &mut self.splits[index];
            split.nodes.end = end;
            *split.view.get_mut() = graph.view(split.nodes.clone());
            backends[split.backend_id]
                .handle
                .optimize(split.graph(), |tensor, until| kept.entry(until).or_default().push(tensor));
            split.view.get_mut().uid = next_uid();
        }
        self.choose_prefetches(backends);
        self.record_lifetimes(graph, backends, assignment, n_copies, &kept);
        if std::env::var_os("GGML_SCHED_DEBUG").is_some_and(|level| level != "0") {
            self.log(backends);
        }
    }

    fn start_split(&mut self, graph: Graph, backend_id: usize, first_node: usize) {
        let inputs = self.inputs.len()..self.inputs.len();
        self.splits.push(Split { backend_id, nodes: first_node..first_node, inputs, view: graph.view(0..0).into() });
    }

    fn cut(&mut self, graph: Graph, backends: &[SchedBackend], assignment: &Assignment) {
        for (position, &node) in graph.nodes().iter().enumerate().filter(|(_, node)| !node.op().is_view()) {
            let backend_id = assignment.get(node).expect("every node is assigned");
            let home_if_remote = |source: Tensor| {
                assignment
                    .get_or_owners(source)
                    .filter(|&home| home != backend_id && !assignment.is_reachable(source, backends, backend_id))
            };
            // Each node that borrows weights gets a split of its own, so that their copies can share memory.
            let borrows_weights = || node.sources().any(|source| is_weight(source) && home_if_remote(source).is_some());
            match self.splits.last() {
                None => self.start_split(graph, backend_id, 0),
                Some(split) if split.backend_id != backend_id || borrows_weights() => {
                    self.start_split(graph, backend_id, position)
                }
                Some(_) => {}
            }
            for (index, source) in node.src_slots().into_iter().enumerate() {
                if let Some((source, home)) = source.and_then(|source| Some((source, home_if_remote(source)?))) {
                    let input = self.input(source, home, backends, backend_id);
                    input.is_needed |= node.has_flag(COMPUTE);
                    node.set_src(index, Some(input.copy));
                    self.rewired.push((node, index, source));
                }
            }
        }
        if self.splits.is_empty() {
            self.start_split(graph, backends.len() - 1, 0);
        }
    }

    /// A source is copied to a backend once, for the first split that needs it there.
    fn input(
        &mut self,
        source: Tensor,
        source_backend_id: usize,
        backends: &[SchedBackend],
        backend_id: usize,
    ) -> &mut Input {
        let index = *self.input_indices.entry((source, backend_id)).or_insert(self.inputs.len());
        if index == self.inputs.len() {
            let copy = self.copies.make(source, &backends[backend_id], self.copy_number);
            self.inputs.push(Input { source, source_backend_id, copy, is_needed: false, is_prefetched: false });
            self.splits.last_mut().expect("an input has a split").inputs.end += 1;
        }
        &mut self.inputs[index]
    }

    /// Marks the results that go from a device to the host and are complete before the device's latest split.
    fn choose_prefetches(&mut self, backends: &[SchedBackend]) {
        for (before, split) in self.splits.iter().zip(self.splits.iter().skip(1)) {
            if backends[before.backend_id].prefetched.is_none() || !backends[split.backend_id].buft.is_host() {
                continue;
            }
            let graph = before.graph();
            for input in &mut self.inputs[split.inputs.clone()] {
                let owner = input.source.owner();
                // Anything else could be written by the copy callback.
                let is_result =
                    Buffer::of(owner).is_none_or(|buffer| buffer.usage() == ggml_backend_buffer_usage::COMPUTE);
                input.is_prefetched = input.source_backend_id == before.backend_id
                    && !owner.has_flag(INPUT)
                    && is_result
                    && !graph.nodes().iter().any(|node| !node.op().is_view() && node.owner() == owner);
            }
        }
    }

    fn record_lifetimes(
        &mut self,
        graph: Graph,
        backends: &[SchedBackend],
        assignment: &Assignment,
        n_copies: usize,
        kept: &TensorMap<Vec<Tensor>>,
    ) {
        let Self { splits, inputs, lifetimes, copies, copy_number, .. } = self;
        let backend_id_of =
            |tensor: Tensor| if backends.len() == 1 { 0 } else { assignment.get(tensor).unwrap_or(backends.len() - 1) };
        if n_copies > 1 {
            // Each computation in the pipeline has its own inputs, whose places nothing else ever takes.
            let from_caller =
                graph.leafs().iter().filter(|leaf| leaf.has_flag(INPUT)).map(|&leaf| (leaf, leaf, backend_id_of(leaf)));
            let between_backends = splits.iter().flat_map(|split| {
                inputs[split.inputs.clone()].iter().map(|input| (input.source, input.copy, split.backend_id))
            });
            for (source, current, backend_id) in from_caller.chain(between_backends) {
                for number in 0..n_copies {
                    let tensor = if number == *copy_number {
                        current
                    } else {
                        copies.make(source, &backends[backend_id], number)
                    };
                    tensor.add_flag(INPUT);
                    tensor.add_flag(OUTPUT);
                    lifetimes.create(tensor, backend_id);
                }
            }
        }
        for &leaf in graph.leafs().iter() {
            lifetimes.create(leaf, backend_id_of(leaf));
        }

        for (index, split) in splits.iter().enumerate() {
            lifetimes.step();
            for input in &inputs[split.inputs.clone()] {
                lifetimes.read(input.source, input.source_backend_id);
                lifetimes.create(input.copy, split.backend_id);
            }
            if let Some(next) = splits.get(index + 1) {
                let prefetched = inputs[next.inputs.clone()].iter().filter(|input| input.is_prefetched);
                for input in prefetched {
                    lifetimes.create(input.copy, next.backend_id);
                }
            }
            for &node in split.graph().nodes() {
                lifetimes.compute(node, backend_id_of(node));
                if let Some(tensors) = kept.get(&node) {
                    lifetimes.step();
                    for &tensor in tensors.iter() {
                        lifetimes.read(tensor, backend_id_of(tensor));
                    }
                }
            }
        }
        lifetimes.finish();
    }

    fn log(&self, backends: &[SchedBackend]) {
        for (index, split) in self.splits.iter().enumerate() {
            let inputs: Vec<_> = self.inputs[split.inputs.clone()].iter().map(|input| input.source).collect();
            debug!(
                "split {index}: nodes {:?} on {}, with copies of {inputs:?}",
                split.nodes, backends[split.backend_id].handle
            );
        }
    }
}
