//! Running batches through a model, forward or with gradients, and taking a step every so many.

use ::ggml_backend::{Aliased, abort, require};
use ggml_abi::ggml_opt_build_type::{FORWARD, GRAD, OPT};
use ggml_abi::*;

use super::state::{State, Storage, out_of_memory};
use super::{Dataset, Loss, Outcome};
use crate::{Context, Scheduler, TENSOR_OVERHEAD, graph, tensor};

pub struct Settings {
    pub loss: ggml_opt_loss_type,
    /// The most that a batch will be asked to do.
    pub depth: ggml_opt_build_type,
    /// The batches whose gradients add up for one step.
    pub period: usize,
    pub optimizer: ggml_opt_optimizer_type,
    /// Asked before each step.
    pub schedule: Box<dyn Fn() -> ggml_opt_optimizer_params>,
}

/// A model's forward pass. Examples lie along dimension 1 of its inputs and outputs.
#[derive(Clone, Copy)]
pub struct Model {
    /// Has room for the backward pass.
    pub context: Context,
    pub graph: Graph,
    pub inputs: Tensor,
    pub outputs: Tensor,
}

/// The batch between `allocate` and `evaluate`.
#[derive(Clone, Copy, PartialEq)]
struct Batch {
    depth: ggml_opt_build_type,
    graph: Graph,
}

pub struct Trainer<'a> {
    scheduler: &'a Scheduler,
    settings: Settings,
    state: State,
    model: Option<Model>,
    loss: Option<Loss>,
    /// The graphs with gradients, and with the step too.
    backward: [Option<Graph>; 2],
    /// For a model whose graph never changes: the memory of its loss, which outlasts each allocation.
    fixed: Option<Storage>,
    /// For such a model: the clone of a graph that the scheduler has allocated.
    allocated: Option<(Batch, Aliased<Context>)>,
    ready: Option<Batch>,
    /// The batches whose gradients wait for the next step.
    n_accumulated: usize,
    /// Whether the accumulated gradients have been used. They stay readable until the next batch.
    has_stepped: bool,
    seed: u64,
}

impl<'a> Trainer<'a> {
    /// With a `fixed` model, whose inputs have memory, all graphs are built now. Otherwise each batch brings its own.
    ///
    /// # Safety
    /// The tensors that the trainer makes, and the graphs that it adds them to, must not be used after it is dropped.
    pub unsafe fn new(scheduler: &'a Scheduler, settings: Settings, fixed: Option<Model>) -> Self {
        require!(settings.period > 0, "a step needs at least one batch");
        let memory = scheduler.backends().next().expect("a scheduler has a backend").device().buffer_type();
        let uses_gradients_at_once = settings.depth == OPT && settings.period == 1 && fixed.is_some();
        let accumulates = settings.depth != FORWARD && !uses_gradients_at_once;
        let mut trainer = Self {
            state: State::new(settings.optimizer, memory, accumulates, settings.depth == OPT),
            scheduler,
            settings,
            model: fixed,
            loss: None,
            backward: [None; 2],
            fixed: None,
            allocated: None,
            ready: None,
            n_accumulated: 0,
            has_stepped: false,
            seed: 0,
        };
        if let Some(model) = fixed {
            require!(!model.inputs.data().is_null(), "the inputs of a fixed model must have memory");
            trainer.fixed = Some(Storage::new(memory, Loss::MAX_TENSORS, |context| trainer.add_loss(model, context)).0);
            trainer.add_backward(model, trainer.settings.depth);
        }
        trainer
    }

    pub fn is_fixed(&self) -> bool {
        self.fixed.is_some()
    }

    pub fn model(&self) -> Option<Model> {
        self.model
    }

    pub fn loss(&self) -> Option<Loss> {
        self.loss
    }

    pub fn optimizer(&self) -> ggml_opt_optimizer_type {
        self.settings.optimizer
    }

    /// Where a parameter's gradient adds up, unless each batch takes a step with its own.
    pub fn accumulator(&self, node: Tensor) -> Option<Tensor> {
        self.state.accumulator(node)
    }

    /// Forgets the accumulated gradients and, if `optimizer`, the optimizer's moments.
    pub fn reset(&mut self, optimizer: bool) {
        self.state.clear_gradients();
        if optimizer {
            self.state.clear_optimizer();
        }
    }

    /// Shuffles the dataset's first `n_examples`, or all. The order is the same in each run of a program.
    pub fn shuffle(&mut self, dataset: &mut Dataset, n_examples: Option<usize>) {
        dataset.shuffle(n_examples, |bound| {
            // SplitMix64.
            self.seed = self.seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
            let mixed = (self.seed ^ (self.seed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            ((mixed ^ (mixed >> 31)) % bound as u64) as usize
        });
    }

    /// Gives the model for the next batch.
    pub fn prepare(&mut self, model: Model) {
        require!(!self.is_fixed(), "this training context has a fixed model");
        (self.model, self.loss) = (Some(model), None);
    }

    fn add_loss(&mut self, model: Model, context: Context) {
        require!(
            !model.graph.nodes().iter().any(|node| node.has_flag(ggml_tensor_flag::LOSS)),
            "the model has a loss already"
        );
        tensor::mark_input(model.inputs);
        tensor::mark_output(model.outputs);
        self.loss = Some(Loss::new(context, model.graph, model.outputs, self.settings.loss, self.settings.period));
    }

    fn add_backward(&mut self, Model { context, graph: forward, .. }: Model, depth: ggml_opt_build_type) {
        self.backward = [None; 2];
        if depth == FORWARD {
            return;
        }
        self.state.admit(forward);
        let with_gradients = context.duplicate_graph(forward, true);
        graph::add_gradients(context, with_gradients, |index| self.state.accumulator(forward.nodes()[index]));
        let with_step = (depth == OPT).then(|| context.duplicate_graph(with_gradients, true)).inspect(|&with_step| {
            for &parameter in forward.nodes().iter().rev().filter(|node| node.has_flag(ggml_tensor_flag::PARAM)) {
                if let Some(gradient) = graph::gradient(with_step, parameter) {
                    graph::expand(with_step, self.state.step(context, parameter, gradient));
                }
            }
        });
        self.backward = [Some(with_gradients), with_step];
    }

    /// Allocates the next batch, so that its inputs and labels can be set.
    pub fn allocate(&mut self, backward: bool) {
        require!(self.ready.is_none(), "the last batch was allocated but not evaluated");
        require!(!backward || self.settings.depth != FORWARD, "this training context was made without gradients");
        let model = match self.model {
            Some(model) if self.is_fixed() || self.loss.is_none() => model,
            _ => abort!("each batch needs its model from ggml_opt_prepare_alloc"),
        };
        if std::mem::take(&mut self.has_stepped) {
            self.state.clear_gradients();
        }
        let takes_step = self.settings.depth == OPT && self.n_accumulated + 1 == self.settings.period;
        let depth = match (backward, takes_step) {
            (false, _) => FORWARD,
            (true, false) => GRAD,
            (true, true) => OPT,
        };
        if !self.is_fixed() {
            self.add_loss(model, model.context);
            self.add_backward(model, depth);
        }
        let graph = if backward { self.backward[usize::from(takes_step)].expect("it was built") } else { model.graph };
        self.ready = Some(match self.allocated {
            Some((batch, _)) if batch.depth == depth => batch,
            _ => self.schedule(Batch { depth, graph }),
        });
    }

    fn schedule(&mut self, mut batch: Batch) -> Batch {
        self.scheduler.reset();
        // A fixed model's graphs share tensors, and allocating one of them would change those for the others.
        if self.is_fixed() {
            let (context, graph) = clone_graph(batch.graph);
            batch.graph = graph;
            self.allocated = Some((batch, context));
        }
        self.scheduler.allocate(batch.graph).unwrap_or_else(|_| out_of_memory());
        batch
    }

    /// Computes the allocated batch, and adds it to `outcome`.
    pub fn evaluate(&mut self, outcome: Option<&mut Outcome>) {
        let (Some(batch), Some(model), Some(loss)) = (self.ready.take(), self.model, self.loss) else {
            abort!("a batch must be allocated before it is evaluated")
        };
        if batch.depth == OPT {
            self.state.begin_step((self.settings.schedule)());
            self.has_stepped = true;
        }
        if let Err(status) = self.scheduler.compute(batch.graph) {
            // `ggml_opt_eval` has no result, and its caller must not take the batch for computed.
            ::ggml_backend::exception::throw(&format!("a training batch ended with {status:?}"));
        }
        if batch.depth != FORWARD {
            self.n_accumulated = (self.n_accumulated + 1) % self.settings.period;
        }
        if let Some(outcome) = outcome {
            let period = (self.settings.loss != ggml_opt_loss_type::SUM).then_some(self.settings.period);
            outcome.record(loss, model.outputs.ne()[1], period);
        }
    }

    /// The examples in a batch of a fixed model, which must divide `n_examples`.
    pub fn batch_len(&self, dataset: &Dataset, n_examples: usize) -> usize {
        let inputs = match self.model {
            Some(model) if self.is_fixed() => model.inputs,
            _ => abort!("an epoch needs a fixed model"),
        };
        let [row_len, batch_len, ..] = inputs.ne();
        require!(
            row_len == dataset.data.ne()[0] && n_examples.is_multiple_of(batch_len),
            "{n_examples} examples of {:?} are not whole batches of {inputs:?}",
            dataset.data
        );
        batch_len
    }

    /// Runs one of a dataset's batches through a fixed model.
    pub fn run_batch(&mut self, dataset: &Dataset, index: usize, backward: bool, outcome: Option<&mut Outcome>) {
        self.allocate(backward);
        let (model, loss) = self.model.zip(self.loss).expect("an allocated batch has both");
        dataset.upload_batch(index, model.inputs, loss.labels);
        self.evaluate(outcome);
    }
}

/// A graph of clones of the tensors, which share the memory of those that have some.
fn clone_graph(original: Graph) -> (Aliased<Context>, Graph) {
    let tensors = graph::reachable(original.leafs().iter().chain(original.nodes()).copied());
    let size = tensors.len() * TENSOR_OVERHEAD + graph::overhead(tensors.len(), true);
    let context = Context::new(size, true).unwrap_or_else(|| out_of_memory());
    // SAFETY: only the scheduler learns of the clones, and it is reset before the trainer replaces them.
    let context = unsafe { context.aliased() };
    let clones = graph::clone_linked(&tensors, |tensor| context.store(tensor.read(), 0));
    let clone = context.graph(tensors.len(), true);
    graph::copy_as(original, clone, |tensor| clones.get(&tensor).copied().unwrap_or(tensor));
    (context, clone)
}
