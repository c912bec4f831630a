//! The types of `ggml-opt.h`.

use std::ffi::c_void;

use crate::*;

/// Examples and their labels, in shards that can be shuffled.
pub type ggml_opt_dataset_t = *mut ggml_opt_dataset;
/// The graphs and the optimizer's state for training one model.
pub type ggml_opt_context_t = *mut ggml_opt_context;
/// The losses and predictions of the batches seen so far.
pub type ggml_opt_result_t = *mut ggml_opt_result;

/// What training lowers. `MEAN` and `SUM` reduce the outputs of a model that computes its own loss.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_opt_loss_type {
    MEAN,
    SUM,
    CROSS_ENTROPY,
    MEAN_SQUARED_ERROR,
}

crate::enumeration!(ggml_opt_loss_type: MEAN SUM CROSS_ENTROPY MEAN_SQUARED_ERROR);

/// How much of a training step a graph does.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_opt_build_type {
    /// The loss.
    FORWARD = 10,
    /// The gradients too.
    GRAD = 20,
    /// The optimizer's step too.
    OPT = 30,
}

crate::enumeration!(ggml_opt_build_type: FORWARD GRAD OPT);

/// The rule that turns gradients into changes.
/// cbindgen:prefix-with-name
/// cbindgen:enum-trailing-values=[COUNT]
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_opt_optimizer_type {
    ADAMW,
    SGD,
}

crate::enumeration!(ggml_opt_optimizer_type: ADAMW SGD);

/// The settings of AdamW.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_opt_adamw_params {
    /// The learning rate.
    pub alpha: f32,
    /// The decay of the gradient's running mean.
    pub beta1: f32,
    /// The decay of the running mean of its square.
    pub beta2: f32,
    /// Keeps the divisor from 0.
    pub eps: f32,
    /// Weight decay, or 0.
    pub wd: f32,
}

/// The settings of plain gradient descent.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_opt_sgd_params {
    /// The learning rate.
    pub alpha: f32,
    /// Weight decay, or 0.
    pub wd: f32,
}

/// The settings of each optimizer. Only those of the one in use are read.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_opt_optimizer_params {
    pub adamw: ggml_opt_adamw_params,
    pub sgd: ggml_opt_sgd_params,
}

/// Asked for the settings before each step, so that they can follow a schedule.
pub type ggml_opt_get_optimizer_params =
    Option<unsafe extern "C" fn(userdata: *mut c_void) -> ggml_opt_optimizer_params>;

/// The settings of a training context. Start from `ggml_opt_default_params`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_opt_params {
    pub backend_sched: ggml_backend_sched_t,
    /// With `inputs` and `outputs`, a model whose graph never changes. If all three are NULL, each batch brings its graph.
    pub ctx_compute: *mut ggml_context,
    pub inputs: *mut ggml_tensor,
    pub outputs: *mut ggml_tensor,
    pub loss_type: CEnum<ggml_opt_loss_type>,
    pub build_type: CEnum<ggml_opt_build_type>,
    /// Batches whose gradients are added up for one step.
    pub opt_period: i32,
    pub get_opt_pars: ggml_opt_get_optimizer_params,
    pub get_opt_pars_ud: *mut c_void,
    pub optimizer: CEnum<ggml_opt_optimizer_type>,
}

/// Called after batch `ibatch` of `ibatch_max`, in the training or the validation part of an epoch.
pub type ggml_opt_epoch_callback = Option<
    unsafe extern "C" fn(
        train: bool,
        opt_ctx: ggml_opt_context_t,
        dataset: ggml_opt_dataset_t,
        result: ggml_opt_result_t,
        ibatch: i64,
        ibatch_max: i64,
        t_start_us: i64,
    ),
>;
