//! Training with `ggml_opt`: a graph's parameters learn to predict a class for each row of its output.

use std::collections::HashSet;
use std::ffi::c_void;
use std::sync::Arc;

use ggml_abi::*;

use crate::callback::{GetOptPars, Guarded};
use crate::graph::Arena;
use crate::{Callback, Error, Glu, Graph, Op, Port, Result, Scheduler, Tensor, Type, Unary, sys};

handle! {
    /// Training examples that C code has made.
    pub struct Dataset(ggml_opt_dataset);
}

impl Dataset {
    pub fn n_examples(self) -> usize {
        // SAFETY: `Dataset::from_raw` requires a dataset that outlives the handle.
        unsafe { sys::ggml_opt_dataset_ndata(self.as_ptr()) as usize }
    }

    /// An example's values and labels, provided that both are `len` integers.
    pub fn integers(self, index: usize, len: usize) -> Option<[Vec<i32>; 2]> {
        let dataset = self.as_ptr();
        // SAFETY: `Dataset::from_raw` requires a dataset that outlives the handle.
        let tensors = unsafe { [sys::ggml_opt_dataset_data(dataset)?, sys::ggml_opt_dataset_labels(dataset)?] };
        if index >= self.n_examples() || tensors.into_iter().any(|it| it.ty() != Type::I32 || it.ne()[0] != len) {
            return None;
        }
        let mut values = vec![0; len];
        let mut labels = vec![0; len];
        let to_values = values.as_mut_ptr().cast();
        let to_labels = labels.as_mut_ptr().cast();
        // SAFETY: the example exists, and each vector holds one.
        unsafe { sys::ggml_opt_dataset_get_batch_host(dataset, to_values, 4 * len, to_labels, index as i64) };
        Some([values, labels])
    }
}

pub struct OptimizerParams {
    pub kind: ggml_opt_optimizer_type,
    /// The batches whose gradients are summed for one step.
    pub opt_period: i32,
    /// Gives the learning rate and the like before each step. With none, ggml's defaults apply.
    pub get_opt_pars: Callback<unsafe extern "C" fn(*mut c_void) -> ggml_opt_optimizer_params>,
    /// Room for the forward graph's tensors. Each graph must be built with [`Optimizer::graph_capacity`].
    pub n_tensors: usize,
}

/// Whether ggml can take a gradient back through a node.
fn has_gradient(node: Tensor<'_>) -> bool {
    match node.op() {
        Op::MUL_MAT => node.sources().all(|source| source.ty() == Type::F32),
        Op::UNARY => {
            matches!(node.raw.unary_op(), Some(Unary::RELU | Unary::SILU | Unary::SIGMOID | Unary::EXP | Unary::NEG))
        }
        Op::GLU => node.raw.glu_op() == Some(Glu::SWIGLU),
        Op::NONE | Op::ADD | Op::SUB | Op::MUL | Op::DIV | Op::SQR | Op::SQRT | Op::LOG | Op::SCALE => true,
        Op::SUM_ROWS | Op::REPEAT | Op::RMS_NORM | Op::SOFT_MAX | Op::ROPE | Op::GET_ROWS | Op::SET_ROWS => true,
        Op::CPY | Op::CONT | Op::RESHAPE | Op::VIEW | Op::PERMUTE | Op::TRANSPOSE => true,
        _ => false,
    }
}

/// ggml aborts on a graph with nothing to train, or with a node that it cannot differentiate.
fn check_gradients(graph: &Graph) -> Result<()> {
    let mut reached = HashSet::new();
    for node in graph.nodes().filter(|node| node.ty() != Type::I32) {
        if node.is_trained() || node.sources().any(|source| reached.contains(&source.as_ptr())) {
            if !has_gradient(node) {
                let sources: Vec<_> = node.sources().collect();
                return Err(Error::Unsupported(format!("the gradient of {:?} of {sources:?}", node.op())));
            }
            reached.insert(node.as_ptr());
        }
    }
    if reached.is_empty() { Err(Error::Operands("no trained weight affects the logits".into())) } else { Ok(()) }
}

/// Minimises cross-entropy. Every graph that it is given must have the same nodes.
pub struct Optimizer {
    raw: ggml_opt_context_t,
    capacity: usize,
    /// The backward pass of the loaded graph.
    backward: Option<Arena>,
    scheduler: Scheduler,
    get_opt_pars: Arc<Guarded<GetOptPars>>,
    /// Set while ggml has a step open. If an exception leaves it so, ggml would abort on the next.
    is_in_step: bool,
}

// SAFETY: ggml ties an optimizer to no thread.
unsafe impl Send for Optimizer {}

impl Optimizer {
    pub fn new(mut scheduler: Scheduler, params: &OptimizerParams) -> Self {
        // ggml adds the backward pass to a copy of the graph, which is no larger than the original.
        let capacity = 8 * params.n_tensors;
        scheduler.make_room(capacity);
        let get_opt_pars = Guarded::new(params.get_opt_pars);
        // SAFETY: the scheduler is kept, and never replaced, since no graph is larger than `capacity`.
        let raw = unsafe {
            let mut settings = sys::ggml_opt_default_params(scheduler.raw, ggml_opt_loss_type::CROSS_ENTROPY);
            settings.opt_period = params.opt_period.max(1);
            settings.optimizer = params.kind.into();
            if let (function @ Some(_), data) = get_opt_pars.trampoline() {
                settings.get_opt_pars = function;
                settings.get_opt_pars_ud = data;
            }
            sys::ggml_opt_init(settings)
        };
        Self { raw, capacity, backward: None, scheduler, get_opt_pars, is_in_step: false }
    }

    pub fn graph_capacity(&self) -> usize {
        self.capacity
    }

    pub fn as_ptr(&self) -> ggml_opt_context_t {
        self.raw
    }

    /// Measures the loss of a graph whose `logits` should predict `labels`, and learns from it if `train` is set.
    /// `fill` sets the graph's inputs.
    ///
    /// # Safety
    /// `result` must be null or a live `ggml_opt_result`, and `fill` must do nothing to the scheduler but fill inputs.
    pub unsafe fn step(
        &mut self,
        graph: Graph,
        logits: Port,
        labels: &[i32],
        train: bool,
        result: ggml_opt_result_t,
        fill: impl FnOnce(&mut Scheduler),
    ) -> Result<()> {
        if self.is_in_step {
            return Err(Error::Operands("an earlier step failed on its device, so training cannot go on".into()));
        }
        let output = graph.tensor(logits).raw;
        let [classes, rows, ..] = output.ne();
        if labels.len() != rows || labels.iter().any(|&label| usize::try_from(label).map_or(true, |it| it >= classes)) {
            return Err(Error::Operands(format!("{rows} labels below {classes} are needed")));
        }
        check_gradients(&graph)?;
        let arena = Arena::new(2 * self.capacity, 2 * sys::ggml_graph_overhead_custom(self.capacity, true))?;
        let input = graph.nodes().flat_map(|node| node.raw.sources()).find(|it| it.has_flag(ggml_tensor_flag::INPUT));
        self.is_in_step = true;
        // SAFETY: the graph and the arena are kept until the next step.
        let targets = unsafe {
            sys::ggml_opt_prepare_alloc(self.raw, arena.raw.as_ptr(), graph.raw, input.unwrap_or(output), output);
            sys::ggml_opt_alloc(self.raw, train);
            sys::ggml_opt_labels(self.raw)
        };
        self.backward = Some(arena);
        self.scheduler.graph = Some(graph);
        let targets = targets.filter(|it| !it.data().is_null()).ok_or(Error::NoComputeBuffers)?;
        fill(&mut self.scheduler);
        let mut row = vec![0.0f32; classes];
        for (index, &label) in labels.iter().enumerate() {
            row[label as usize] = 1.0;
            // SAFETY: the targets are F32 in the shape of the logits.
            unsafe { sys::ggml_backend_tensor_set(targets, row.as_ptr().cast(), 4 * classes * index, 4 * classes) };
            row[label as usize] = 0.0;
        }
        // SAFETY: the graph is allocated and filled, and the caller promises that `result` is null or live.
        unsafe { sys::ggml_opt_eval(self.raw, result) };
        self.is_in_step = false;
        self.get_opt_pars.check().and(self.scheduler.eval_callback.check())?;
        self.scheduler.backends().status()
    }
}

impl Drop for Optimizer {
    fn drop(&mut self) {
        // SAFETY: the optimizer is ours.
        unsafe { sys::ggml_opt_free(self.raw) };
    }
}
