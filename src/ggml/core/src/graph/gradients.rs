//! Reverse-mode differentiation: extends a graph by the nodes that compute its gradients.

use ::ggml_backend::require;
use ggml_abi::ggml_tensor_flag::{LOSS, PARAM};
use ggml_abi::*;
use rustc_hash::FxHashSet;

use super::derivatives::{Term, derivative, is_constant_in};
use super::{expand, has_gradients};
use crate::build::Target;
use crate::{Context, tensor};

fn entry(graph: Graph, table: *mut *mut ggml_tensor, tensor: Tensor) -> Option<Tensor> {
    if table.is_null() {
        return None;
    }
    let slot = graph.slot(tensor)?;
    // SAFETY: both tables have an entry for each slot, which is null or valid.
    unsafe { Tensor::from_raw(table.add(slot).read()) }
}

/// The gradient of the loss by this tensor.
pub fn gradient(graph: Graph, tensor: Tensor) -> Option<Tensor> {
    entry(graph, field!(graph.grads), tensor)
}

/// The tensor in which that gradient adds up from one computation to the next.
pub fn accumulator(graph: Graph, tensor: Tensor) -> Option<Tensor> {
    entry(graph, field!(graph.grad_accs), tensor)
}

pub(super) fn set(graph: Graph, tensor: Tensor, gradient: Tensor, accumulator: Option<Tensor>) {
    assert!(has_gradients(graph), "the graph has no tables for gradients");
    let slot = graph.slot(tensor).expect("the tensor is in the graph");
    let raw = graph.read();
    // SAFETY: both tables have an entry for each slot.
    unsafe {
        raw.grads.add(slot).write(gradient.as_ptr());
        raw.grad_accs.add(slot).write(Tensor::ptr_or_null(accumulator));
    }
}

pub(super) fn forget(graph: Graph) {
    let raw = graph.read();
    for table in [raw.grads, raw.grad_accs].into_iter().filter(|table| !table.is_null()) {
        // SAFETY: as in `set`.
        unsafe { table.write_bytes(0, raw.visited_hash_set.size) }
    }
}

/// Appends the backward pass from the losses to the parameters. `accumulators` says, by a node's index, where its
/// gradient adds up, if anywhere. A loss always has such a place.
pub fn add_gradients(context: Context, graph: Graph, accumulators: impl Fn(usize) -> Option<Tensor>) {
    require!(has_gradients(graph), "the graph was made without room for gradients");
    let forward = graph.nodes().to_vec();
    require!(forward.iter().any(|node| node.has_flag(PARAM)), "the graph has no tensor marked with ggml_set_param");
    require!(forward.iter().any(|node| node.has_flag(LOSS)), "the graph has no tensor marked with ggml_set_loss");
    forget(graph);

    let mut varying = FxHashSet::default();
    for (index, &node) in forward.iter().enumerate().filter(|(_, node)| node.ty() != ggml_type::I32) {
        let is_marked = node.has_flag(PARAM) || node.has_flag(LOSS);
        if !is_marked && varying_sources(node, &varying).next().is_none() {
            continue;
        }
        require!(
            node.view_src().is_none() || node.op().is_view() || matches!(node.op(), ggml_op::CPY | ggml_op::SET_ROWS),
            "{node:?} is computed in place, which loses what its gradient needs"
        );
        varying.insert(node);
        let for_loss = || node.has_flag(LOSS).then(|| context.tensor(ggml_type::F32, node.ne()));
        if let Some(accumulator) = accumulators(index).or_else(for_loss) {
            set(graph, node, accumulator, Some(accumulator));
        }
    }

    for &node in forward.iter().rev() {
        let Some(incoming) = gradient(graph, node) else { continue };
        for (index, source) in varying_sources(node, &varying) {
            add_term(context, graph, source, derivative(context, node, index, incoming));
        }
    }
}

/// The sources through which the parameters change a node, with their indices.
fn varying_sources(node: Tensor, varying: &FxHashSet<Tensor>) -> impl Iterator<Item = (usize, Tensor)> {
    let sources = node.src_slots().into_iter().enumerate().filter_map(|(index, source)| Some((index, source?)));
    sources.filter(move |(index, source)| varying.contains(source) && !is_constant_in(node, *index))
}

fn add_term(context: Context, graph: Graph, source: Tensor, term: Term) {
    let source = if let Term::Within { of, .. } = term { of } else { source };
    let so_far = gradient(graph, source);
    let accumulator = accumulator(graph, source);
    let target = if accumulator.is_some() { Target::InPlace } else { Target::New };
    let sum = match (so_far, term) {
        (None, Term::Plus(value)) => value,
        (None, Term::Minus(value)) => context.unary(ggml_unary_op::NEG, value, Target::New),
        (None, Term::Within { region, value, .. }) => {
            context.acc(context.fill(source, 0.0, Target::New), value, region, Target::New)
        }
        (Some(sum), Term::Plus(value)) => context.binary(ggml_op::ADD, sum, value, target),
        (Some(sum), Term::Minus(value)) => context.binary(ggml_op::SUB, sum, value, target),
        (Some(sum), Term::Within { region, value, .. }) => {
            let sum = if sum.is_contiguous() { sum } else { context.cont(sum, sum.ne()) };
            context.acc(sum, value, region, target)
        }
    };
    require!(sum.same_shape(source), "the gradient {sum:?} does not have the shape of {source:?}");
    sum.set_name(Name::new(b"grad for ").with(source.name().as_bytes()));
    expand(graph, sum);
    set(graph, source, sum, accumulator);
}

/// Starts anew: the gradients of losses become 1, and all other accumulators and the optimizer's moments 0.
pub fn reset_gradients(graph: Graph) {
    require!(has_gradients(graph), "the graph was made without room for gradients");
    for &node in graph.nodes() {
        if node.op() == ggml_op::OPT_STEP_ADAMW {
            for tensor in node.src_slots()[2..4].iter().flatten().copied() {
                tensor::zero(tensor);
            }
        }
        match accumulator(graph, node) {
            Some(accumulator) if node.has_flag(LOSS) => tensor::write(accumulator, &1f32.to_ne_bytes()),
            Some(accumulator) => tensor::zero(accumulator),
            None => {}
        }
    }
}
