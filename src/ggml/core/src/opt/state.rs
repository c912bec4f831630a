//! What lasts from one batch to the next: accumulated gradients, the optimizer's moments, and its settings.

use ::ggml_backend::{Aliased, Buffer, BufferType, abort, host, require};
use ggml_abi::ggml_opt_optimizer_type::{ADAMW, SGD};
use ggml_abi::*;

use crate::{Context, TENSOR_OVERHEAD, TensorMap, alloc, tensor};

/// Tensors with memory of their own.
pub struct Storage {
    _buffer: Option<Aliased<Buffer>>,
    _context: Aliased<Context>,
}

impl Storage {
    /// Gives memory, full of zeros, to the tensors that `make` makes.
    pub fn new<T>(memory: BufferType, max_tensors: usize, make: impl FnOnce(Context) -> T) -> (Self, T) {
        let context = Context::new(max_tensors * TENSOR_OVERHEAD, true).unwrap_or_else(|| out_of_memory());
        // SAFETY: a trainer keeps its storage, and `Trainer::new` forbids the use of its tensors after it is dropped.
        let context = unsafe { context.aliased() };
        let made = make(*context);
        // SAFETY: the storage keeps the buffer as long as the context.
        let buffer = unsafe { alloc::allocate_context(*context, memory) };
        match &buffer {
            // Clearing the buffer would give its pages back, which valgrind does not know to be zeroing.
            Some(_) => {
                for tensor in context.tensors() {
                    tensor::zero(tensor);
                }
            }
            None if alloc::context_size(*context, memory) > 0 => out_of_memory(),
            None => {}
        }
        (Self { _buffer: buffer, _context: context }, made)
    }
}

pub fn out_of_memory() -> ! {
    abort!("not enough memory to train")
}

#[derive(Clone, Copy)]
struct Parameter {
    accumulator: Option<Tensor>,
    /// The running means of the gradient and of its square.
    moments: Option<[Tensor; 2]>,
}

pub struct State {
    optimizer: ggml_opt_optimizer_type,
    memory: BufferType,
    accumulates: bool,
    has_moments: bool,
    parameters: TensorMap<Parameter>,
    /// Always 1.
    loss_gradient: Tensor,
    /// The operand of each step.
    settings: Tensor,
    n_steps: i32,
    storage: Vec<Storage>,
}

impl State {
    pub fn new(optimizer: ggml_opt_optimizer_type, memory: BufferType, accumulates: bool, takes_steps: bool) -> Self {
        let vector = |len| move |context: Context| context.tensor(ggml_type::F32, [len, 1, 1, 1]);
        let (on_device, loss_gradient) = Storage::new(memory, 1, vector(1));
        let (on_host, settings) = Storage::new(host::buffer_type(), 1, vector(if optimizer == ADAMW { 7 } else { 2 }));
        tensor::write(loss_gradient, &1f32.to_ne_bytes());
        tensor::mark_input(settings);
        Self {
            optimizer,
            memory,
            accumulates,
            has_moments: takes_steps && optimizer == ADAMW,
            parameters: TensorMap::default(),
            loss_gradient,
            settings,
            n_steps: 0,
            storage: vec![on_device, on_host],
        }
    }

    /// Makes room for the graph's parameters that no earlier graph had.
    pub fn admit(&mut self, graph: Graph) {
        let is_new = |node: &Tensor| node.has_flag(ggml_tensor_flag::PARAM) && !self.parameters.contains_key(node);
        let new: Vec<Tensor> = graph.nodes().iter().copied().filter(is_new).collect();
        if new.is_empty() {
            return;
        }
        let (storage, ()) = Storage::new(self.memory, 3 * new.len(), |context| {
            for parameter in new {
                let like = || context.tensor(ggml_type::F32, parameter.ne());
                let accumulator = self.accumulates.then(like);
                let moments = self.has_moments.then(|| [like(), like()]);
                self.parameters.insert(parameter, Parameter { accumulator, moments });
            }
        });
        self.storage.push(storage);
    }

    pub fn accumulator(&self, node: Tensor) -> Option<Tensor> {
        if node.has_flag(ggml_tensor_flag::LOSS) {
            Some(self.loss_gradient)
        } else {
            self.parameters.get(&node)?.accumulator
        }
    }

    /// The node that updates a parameter.
    pub fn step(&self, context: Context, parameter: Tensor, gradient: Tensor) -> Tensor {
        let step = match self.parameters[&parameter].moments {
            Some(moments) => context.opt_step_adamw(parameter, gradient, moments, self.settings),
            None => context.opt_step_sgd(parameter, gradient, self.settings),
        };
        step.set_name(Name::new(b"step for ").with(parameter.name().as_bytes()));
        step
    }

    /// Stores the settings of the next step.
    pub fn begin_step(&mut self, all: ggml_opt_optimizer_params) {
        self.n_steps = self.n_steps.saturating_add(1);
        let is_share = |value: f32| (0.0..=1.0).contains(&value);
        let values = match self.optimizer {
            ADAMW => {
                let ggml_opt_adamw_params { alpha, beta1, beta2, eps, wd } = all.adamw;
                require!(
                    alpha > 0.0 && eps >= 0.0 && [beta1, beta2, wd].into_iter().all(is_share),
                    "{:?} is out of range",
                    all.adamw
                );
                let unbias = |beta: f32| 1.0 / (1.0 - beta.powf(self.n_steps as f32));
                vec![alpha, beta1, beta2, eps, wd, unbias(beta1), unbias(beta2)]
            }
            SGD => {
                require!(all.sgd.alpha > 0.0 && is_share(all.sgd.wd), "{:?} is out of range", all.sgd);
                vec![all.sgd.alpha, all.sgd.wd]
            }
        };
        tensor::write(self.settings, &values.into_iter().flat_map(f32::to_ne_bytes).collect::<Vec<_>>());
    }

    pub fn clear_gradients(&self) {
        for tensor in self.parameters.values().filter_map(|parameter| parameter.accumulator) {
            tensor::zero(tensor);
        }
    }

    pub fn clear_optimizer(&mut self) {
        for tensor in self.parameters.values().filter_map(|parameter| parameter.moments).flatten() {
            tensor::zero(tensor);
        }
        self.n_steps = 0;
    }
}
