//! Samplers as C sees them: a table of functions and a context.

use std::ffi::{c_char, c_void};

use ggml_abi::{ggml_backend_buffer_type_t, ggml_cgraph, ggml_context, ggml_tensor};

use crate::{llama_seq_id, llama_token};

/// As a seed, asks for a random one.
pub const LLAMA_DEFAULT_SEED: u32 = 0xFFFF_FFFF;

/// A candidate for the next token.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct llama_token_data {
    pub id: llama_token,
    pub logit: f32,
    /// The probability, as of the last sampler that needed it.
    pub p: f32,
}

/// The candidates that samplers narrow down, reweigh and select from.
#[repr(C)]
pub struct llama_token_data_array {
    /// A custom sampler may change this pointer. The built-in ones do not.
    pub data: *mut llama_token_data,
    pub size: usize,
    /// An index into `data`, or -1.
    pub selected: i64,
    /// Whether logits descend.
    pub sorted: bool,
}

/// A sampler's own data.
pub type llama_sampler_context_t = *mut c_void;

/// What one sampler hands to the next inside a graph. All but `logits` may be NULL.
#[repr(C)]
pub struct llama_sampler_data {
    pub logits: *mut ggml_tensor,
    pub probs: *mut ggml_tensor,
    /// The selected token.
    pub sampled: *mut ggml_tensor,
    /// The token of each logit. Without it, that is the logit's index.
    pub candidates: *mut ggml_tensor,
}

/// The functions of a kind of sampler. Only `apply` is required, and `clone` and `free` if there is a context.
#[repr(C)]
pub struct llama_sampler_i {
    pub name: Option<unsafe extern "C-unwind" fn(smpl: *const llama_sampler) -> *const c_char>,
    pub accept: Option<unsafe extern "C-unwind" fn(smpl: *mut llama_sampler, token: llama_token)>,
    pub apply: Option<unsafe extern "C-unwind" fn(smpl: *mut llama_sampler, cur_p: *mut llama_token_data_array)>,
    pub reset: Option<unsafe extern "C-unwind" fn(smpl: *mut llama_sampler)>,
    pub clone: Option<unsafe extern "C-unwind" fn(smpl: *const llama_sampler) -> *mut llama_sampler>,
    /// Frees the context only.
    pub free: Option<unsafe extern "C-unwind" fn(smpl: *mut llama_sampler)>,
    /// Says whether the sampler can run on the backend of this buffer type, with so many outputs of one sequence.
    pub backend_init: Option<
        unsafe extern "C-unwind" fn(
            smpl: *mut llama_sampler,
            buft: ggml_backend_buffer_type_t,
            n_outputs_max_per_seq: u32,
        ) -> bool,
    >,
    /// Adds nodes that take note of the selected token.
    pub backend_accept: Option<
        unsafe extern "C-unwind" fn(
            smpl: *mut llama_sampler,
            ctx: *mut ggml_context,
            gf: *mut ggml_cgraph,
            selected_token: *mut ggml_tensor,
        ),
    >,
    /// Adds the sampler's nodes for one output.
    pub backend_apply: Option<
        unsafe extern "C-unwind" fn(
            smpl: *mut llama_sampler,
            ctx: *mut ggml_context,
            gf: *mut ggml_cgraph,
            data: *mut llama_sampler_data,
        ),
    >,
    /// Fills the sampler's input tensors before each run of the graph.
    pub backend_set_input: Option<unsafe extern "C-unwind" fn(smpl: *mut llama_sampler)>,
    /// Forgets the tensors of a graph that is about to be replaced.
    pub backend_reset: Option<unsafe extern "C-unwind" fn(smpl: *mut llama_sampler)>,
    /// Copies what has been learnt from the text, but leaves `dst` its own tensors.
    pub copy_state: Option<unsafe extern "C-unwind" fn(src: *const llama_sampler, dst: *mut llama_sampler)>,
}

/// One step from logits to a token, or a chain of such steps. Only one thread may use it at a time.
#[repr(C)]
pub struct llama_sampler {
    pub iface: *mut llama_sampler_i,
    pub ctx: llama_sampler_context_t,
}

/// How to make a chain.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct llama_sampler_chain_params {
    /// Do not measure the time spent.
    pub no_perf: bool,
}

/// What a chain has done since it was made, or since `llama_perf_sampler_reset`.
#[repr(C)]
#[derive(Default)]
pub struct llama_perf_sampler_data {
    pub t_sample_ms: f64,
    /// Tokens accepted.
    pub n_sample: i32,
}

/// What to add to one token's logit.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct llama_logit_bias {
    pub token: llama_token,
    pub bias: f32,
}

/// The most sequence breakers that `llama_sampler_init_dry` uses.
pub const LLAMA_DRY_MAX_SEQ_BREAKERS: i32 = 64;

/// A backend sampler chain for one sequence.
#[repr(C)]
pub struct llama_sampler_seq_config {
    pub seq_id: llama_seq_id,
    pub sampler: *mut llama_sampler,
}
