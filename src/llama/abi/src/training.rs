//! Fine-tuning.

use std::ffi::c_void;

use ggml_abi::{CEnum, ggml_opt_get_optimizer_params, ggml_opt_optimizer_type, ggml_tensor};

/// Says whether to train a weight.
pub type llama_opt_param_filter =
    Option<unsafe extern "C" fn(tensor: *const ggml_tensor, userdata: *mut c_void) -> bool>;

/// How to train.
#[repr(C)]
pub struct llama_opt_params {
    /// The tokens of an example. 0 stands for the context's size.
    pub n_ctx_train: u32,
    /// NULL stands for every weight that can be trained.
    pub param_filter: llama_opt_param_filter,
    pub param_filter_ud: *mut c_void,
    /// Gives the learning rate and the like before each step. NULL stands for ggml's defaults.
    pub get_opt_pars: ggml_opt_get_optimizer_params,
    pub get_opt_pars_ud: *mut c_void,
    pub optimizer_type: CEnum<ggml_opt_optimizer_type>,
}
