//! Fine-tuning.

use std::ffi::c_void;
use std::sync::Arc;

use anyhow::{Context, ensure};
use ggml_abi::{ggml_opt_dataset_t, ggml_opt_epoch_callback, ggml_opt_result_t, ggml_tensor};
use ggml_client::{Callback, Dataset, MayThrow, Stored, time_us};
use llama_abi::llama_opt_params;
use llama_runtime::TrainingParams;

use crate::boundary::{Handle, call_back, guard, known, required};
use crate::context::{llama_context, locked};
use crate::model::llama_model;

/// The filter that trains every weight.
#[unsafe(no_mangle)]
pub extern "C" fn llama_opt_param_filter_all(_tensor: *const ggml_tensor, _userdata: *mut c_void) -> bool {
    true
}

/// Sets a context up to train its model's F32 weights, the token embeddings aside. The model must have been loaded with
/// `LLAMA_LOAD_MODE_NONE`, and no other thread may use it. If this fails, so does `llama_opt_epoch`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_opt_init(
    lctx: Handle<llama_context>,
    model: Handle<llama_model>,
    lopt_params: llama_opt_params,
) {
    let llama_opt_params { n_ctx_train, param_filter, param_filter_ud, get_opt_pars, get_opt_pars_ud, optimizer_type } =
        lopt_params;
    guard((), || {
        ensure!(
            Arc::as_ptr(&required(lctx.get(), "the context")?.model) == model.as_ptr(),
            "the model is not the context's"
        );
        let example_len = n_ctx_train as usize;
        let kind = known(optimizer_type, "optimizer_type")?;
        // SAFETY: the caller gave each function with its pointer, and promises to leave the model to this thread.
        unsafe {
            let filter = &|weight: &Stored| {
                param_filter.is_none_or(|filter| call_back(|| filter.may_throw()(weight.as_ptr(), param_filter_ud)))
            };
            let schedule = Callback::new(get_opt_pars, get_opt_pars_ud);
            locked(lctx.get(), |runtime| {
                runtime.start_training(&TrainingParams { example_len, filter, kind, schedule })
            })
        }
    });
}

/// Trains on the examples before `idata_split`, and measures the loss on the others. An example is a row of tokens,
/// and its labels are the tokens that follow each. The callbacks, which may be NULL, are called after each step.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_opt_epoch(
    lctx: Handle<llama_context>,
    dataset: ggml_opt_dataset_t,
    result_train: ggml_opt_result_t,
    result_eval: ggml_opt_result_t,
    idata_split: i64,
    callback_train: ggml_opt_epoch_callback,
    callback_eval: ggml_opt_epoch_callback,
) {
    guard((), || {
        // SAFETY: the dataset is null or live.
        let examples = required(unsafe { Dataset::from_raw(dataset) }, "the dataset")?;
        let count = examples.n_examples();
        locked(lctx.get(), |context| {
            let [example_len, n_steps] = context.training_sizes()?;
            let split = usize::try_from(idata_split).ok().filter(|&split| split <= count);
            let split = split.with_context(|| format!("{count} examples cannot be split at {idata_split}"))?;
            for (train, indices, result, callback) in
                [(true, 0..split, result_train, callback_train), (false, split..count, result_eval, callback_eval)]
            {
                let started = time_us();
                let total = (indices.len() * n_steps) as i64;
                let mut done = 0;
                let mut report = |optimizer| {
                    done += 1;
                    if let Some(callback) = callback.map(MayThrow::may_throw) {
                        // SAFETY: the caller's function gets the caller's own objects, and the live optimizer.
                        call_back(|| unsafe { callback(train, optimizer, dataset, result, done, total, started) });
                    }
                };
                for index in indices {
                    let example = examples.integers(index, example_len);
                    let example = example
                        .with_context(|| format!("an example and its labels must each be {example_len} tokens"))?;
                    // SAFETY: `result` is null or live.
                    unsafe { context.train(&example, train, result, &mut report) }?;
                }
            }
            Ok(())
        })
    });
}
