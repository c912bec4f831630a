//! Training contexts.

use ggml_core::opt::{Model, Outcome, Settings, Trainer};
use ggml_core::{Scheduler, graph};

use crate::prelude::*;

/// A learning rate of 0.001 and no weight decay; for AdamW, betas of 0.9 and 0.999 and an epsilon of 1e-8.
#[export]
pub extern "C" fn ggml_opt_get_default_optimizer_params(_userdata: *mut c_void) -> ggml_opt_optimizer_params {
    ggml_opt_optimizer_params {
        adamw: ggml_opt_adamw_params { alpha: 1e-3, beta1: 0.9, beta2: 0.999, eps: 1e-8, wd: 0.0 },
        sgd: ggml_opt_sgd_params { alpha: 1e-3, wd: 0.0 },
    }
}

/// The settings that `userdata` points to.
#[export]
pub unsafe extern "C" fn ggml_opt_get_constant_optimizer_params(userdata: *mut c_void) -> ggml_opt_optimizer_params {
    // SAFETY: the header demands that `userdata` point to settings.
    unsafe { array(userdata.cast(), 1)[0] }
}

/// Settings for a step of AdamW after each batch, with a new graph for each.
#[export]
pub extern "C-unwind" fn ggml_opt_default_params(
    backend_sched: ggml_backend_sched_t,
    loss_type: CEnum<ggml_opt_loss_type>,
) -> ggml_opt_params {
    ggml_opt_params {
        backend_sched,
        ctx_compute: ptr::null_mut(),
        inputs: ptr::null_mut(),
        outputs: ptr::null_mut(),
        loss_type,
        build_type: ggml_opt_build_type::OPT.into(),
        opt_period: 1,
        get_opt_pars: Some(ggml_opt_get_default_optimizer_params),
        get_opt_pars_ud: ptr::null_mut(),
        optimizer: ggml_opt_optimizer_type::ADAMW.into(),
    }
}

/// A training context. All that the settings point to must outlive it. Examples lie along dimension 1 of the model's
/// inputs and outputs.
#[export]
pub unsafe extern "C-unwind" fn ggml_opt_init(params: ggml_opt_params) -> Box<Trainer<'static>> {
    // SAFETY: the header demands that all these pointers be null or outlive the training context.
    let (scheduler, context, inputs, outputs) = unsafe {
        (
            params.backend_sched.cast::<Scheduler>().as_ref(),
            Context::from_raw(params.ctx_compute.cast()),
            Tensor::from_raw(params.inputs),
            Tensor::from_raw(params.outputs),
        )
    };
    let (Some(scheduler), Some(schedule)) = (scheduler, params.get_opt_pars) else {
        abort!("training needs a scheduler and the optimizer's settings")
    };
    let fixed = match (context, inputs, outputs) {
        (None, None, None) => None,
        (Some(context), Some(inputs), Some(outputs)) => {
            let graph = context.graph(GGML_DEFAULT_GRAPH_SIZE, true);
            graph::expand(graph, outputs);
            Some(Model { context, graph, inputs, outputs })
        }
        _ => abort!("ctx_compute, inputs and outputs must be given together"),
    };
    let settings = Settings {
        loss: known(params.loss_type),
        depth: known(params.build_type),
        period: size(params.opt_period),
        optimizer: known(params.optimizer),
        // SAFETY: the caller vouches for its callback.
        schedule: Box::new(move || unsafe { schedule.may_throw()(params.get_opt_pars_ud) }),
    };
    // SAFETY: the header forbids the use of the training context's tensors once it is freed.
    Box::new(unsafe { Trainer::new(scheduler, settings, fixed) })
}

/// Frees a training context and its tensors.
#[export]
pub extern "C-unwind" fn ggml_opt_free(opt_ctx: Option<Box<Trainer>>) {
    drop(opt_ctx);
}

/// Forgets the accumulated gradients and, if `optimizer`, the optimizer's moments.
#[export]
pub extern "C-unwind" fn ggml_opt_reset(mut opt_ctx: Arg<&mut Trainer>, optimizer: bool) {
    opt_ctx.reset(optimizer);
}

/// Whether the model was given once, and not for each batch.
#[export]
pub extern "C-unwind" fn ggml_opt_static_graphs(opt_ctx: Arg<&Trainer>) -> bool {
    opt_ctx.is_fixed()
}

/// The model's inputs. Unless the graphs are static, this and the next five last only for one batch.
#[export]
pub extern "C-unwind" fn ggml_opt_inputs(opt_ctx: Arg<&Trainer>) -> Option<Tensor> {
    Some(opt_ctx.model()?.inputs)
}

/// The model's outputs.
#[export]
pub extern "C-unwind" fn ggml_opt_outputs(opt_ctx: Arg<&Trainer>) -> Option<Tensor> {
    Some(opt_ctx.model()?.outputs)
}

/// What the outputs should be, for the caller to set. NULL if the loss needs none.
#[export]
pub extern "C-unwind" fn ggml_opt_labels(opt_ctx: Arg<&Trainer>) -> Option<Tensor> {
    opt_ctx.loss()?.labels
}

/// The loss.
#[export]
pub extern "C-unwind" fn ggml_opt_loss(opt_ctx: Arg<&Trainer>) -> Option<Tensor> {
    Some(opt_ctx.loss()?.value)
}

/// Each example's likeliest class. NULL unless the loss is the cross entropy.
#[export]
pub extern "C-unwind" fn ggml_opt_pred(opt_ctx: Arg<&Trainer>) -> Option<Tensor> {
    opt_ctx.loss()?.predictions
}

/// How many of those are right. NULL unless the loss is the cross entropy.
#[export]
pub extern "C-unwind" fn ggml_opt_ncorrect(opt_ctx: Arg<&Trainer>) -> Option<Tensor> {
    opt_ctx.loss()?.n_correct
}

/// The tensor in which a parameter's gradient adds up until the next step, or NULL.
#[export]
pub extern "C-unwind" fn ggml_opt_grad_acc(opt_ctx: Arg<&Trainer>, node: Arg<Tensor>) -> Option<Tensor> {
    opt_ctx.accumulator(*node)
}

/// The context's optimizer.
#[export]
pub extern "C-unwind" fn ggml_opt_context_optimizer_type(opt_ctx: Arg<&Trainer>) -> CEnum<ggml_opt_optimizer_type> {
    opt_ctx.optimizer().into()
}

/// `adamw` or `sgd`.
#[export]
pub extern "C-unwind" fn ggml_opt_optimizer_name(optimizer: CEnum<ggml_opt_optimizer_type>) -> *const c_char {
    let name = match optimizer.get() {
        Some(ggml_opt_optimizer_type::ADAMW) => c"adamw",
        Some(ggml_opt_optimizer_type::SGD) => c"sgd",
        None => c"undefined",
    };
    name.as_ptr()
}

/// Gives the model for the next batch, unless the graphs are static. `ctx_compute` needs room for the backward pass and
/// two copies of the graph.
#[export]
pub extern "C-unwind" fn ggml_opt_prepare_alloc(
    mut opt_ctx: Arg<&mut Trainer>,
    ctx_compute: Arg<Context>,
    gf: Arg<Graph>,
    inputs: Arg<Tensor>,
    outputs: Arg<Tensor>,
) {
    opt_ctx.prepare(Model { context: *ctx_compute, graph: *gf, inputs: *inputs, outputs: *outputs });
}

/// Allocates the next batch, with gradients if `backward`. Set its inputs and labels after this.
#[export]
pub extern "C-unwind" fn ggml_opt_alloc(mut opt_ctx: Arg<&mut Trainer>, backward: bool) {
    opt_ctx.allocate(backward);
}

/// Computes the allocated batch, takes a step if one is due, and adds the batch to `result` unless that is NULL.
#[export]
pub extern "C-unwind" fn ggml_opt_eval(mut opt_ctx: Arg<&mut Trainer>, result: Option<&mut Outcome>) {
    opt_ctx.evaluate(result);
}
