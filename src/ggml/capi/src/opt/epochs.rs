//! Whole passes over a dataset.

use std::io::Write;

use ggml_core::opt::{Dataset, Outcome, Trainer};

use super::trainer::{ggml_opt_default_params, ggml_opt_init};
use crate::base::system::ggml_time_us;
use crate::prelude::*;

/// Trains a static model on the first `idata_split` examples (all, if that is negative), and evaluates it on the rest.
/// The results and callbacks may be NULL.
#[export]
pub unsafe extern "C-unwind" fn ggml_opt_epoch(
    opt_ctx: ggml_opt_context_t,
    dataset: ggml_opt_dataset_t,
    result_train: ggml_opt_result_t,
    result_eval: ggml_opt_result_t,
    idata_split: i64,
    callback_train: ggml_opt_epoch_callback,
    callback_eval: ggml_opt_epoch_callback,
) {
    // The callbacks get these pointers too, so no reference lasts across a call to one.
    let trainer = opt_ctx.cast::<Trainer>();
    let examples = dataset.cast::<Dataset>();
    require!(!trainer.is_null() && !examples.is_null(), "an epoch needs a training context and a dataset");
    // SAFETY: both are valid.
    let [n_training, n_batches] = unsafe {
        let all = (*examples).n_examples();
        [idata_split.try_into().unwrap_or(all), all].map(|count| count / (*trainer).batch_len(&*examples, count))
    };
    for (train, batches, result, callback) in [
        (true, 0..n_training, result_train, callback_train),
        (false, n_training..n_batches, result_eval, callback_eval),
    ] {
        let start = ggml_time_us();
        let count = batches.len() as i64;
        for (index, done) in batches.zip(1..) {
            // SAFETY: as above, the result is null or valid, and the caller vouches for its callback.
            unsafe {
                (*trainer).run_batch(&*examples, index, train, result.cast::<Outcome>().as_mut());
                callback.inspect(|callback| callback.may_throw()(train, opt_ctx, dataset, result, done, count, start));
            }
        }
    }
}

fn clock(microseconds: i64) -> String {
    let seconds = microseconds / 1_000_000;
    format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

/// A callback for `ggml_opt_epoch` that shows the progress on stderr.
#[export]
pub unsafe extern "C" fn ggml_opt_epoch_callback_progress_bar(
    train: bool,
    _opt_ctx: ggml_opt_context_t,
    _dataset: ggml_opt_dataset_t,
    result: ggml_opt_result_t,
    ibatch: i64,
    ibatch_max: i64,
    t_start_us: i64,
) {
    const WIDTH: usize = 20;
    let part = if train { "training" } else { "checking" };
    let spent = ggml_time_us() - t_start_us;
    let bar = "#".repeat((ibatch * WIDTH as i64 / ibatch_max.max(1)).clamp(0, WIDTH as i64) as usize);
    // SAFETY: the result is null or valid.
    let figures = unsafe { result.cast::<Outcome>().as_ref() }.map_or(String::new(), |result| {
        let loss = result.loss();
        let accuracy = result.accuracy().value;
        let accuracy = if accuracy.is_nan() { String::new() } else { format!(", {:.2}% right", 100.0 * accuracy) };
        format!(", loss {:.5} ± {:.5}{accuracy}", loss.value, loss.error)
    });
    let left = spent / ibatch.max(1) * (ibatch_max - ibatch);
    let end = if ibatch == ibatch_max { '\n' } else { '\r' };
    let _ = write!(
        std::io::stderr(),
        "{part} [{bar:WIDTH$}] {ibatch}/{ibatch_max}{figures}, {} spent, {} left {end}",
        clock(spent),
        clock(left)
    );
}

/// Trains a model for `nepoch` epochs, with a step after each `nbatch_logical` examples, and keeps the share
/// `val_split` of them for evaluation. `inputs` must have memory, and its rows are one batch. `get_opt_pars` gets a
/// pointer to the epoch's number, an `int64_t` from 1.
#[export]
pub unsafe extern "C-unwind" fn ggml_opt_fit(
    backend_sched: ggml_backend_sched_t,
    ctx_compute: Arg<Context>,
    inputs: Arg<Tensor>,
    outputs: Arg<Tensor>,
    mut dataset: Arg<&mut Dataset>,
    loss_type: CEnum<ggml_opt_loss_type>,
    optimizer: CEnum<ggml_opt_optimizer_type>,
    get_opt_pars: ggml_opt_get_optimizer_params,
    nepoch: i64,
    nbatch_logical: i64,
    val_split: f32,
    silent: bool,
) {
    let n_examples = dataset.n_examples();
    let step_len = size(nbatch_logical);
    let batch_len = inputs.ne()[1];
    require!(
        n_examples.is_multiple_of(step_len) && step_len.is_multiple_of(batch_len),
        "{n_examples} examples, steps of {step_len} and batches of {batch_len} do not divide each other"
    );
    require!((0.0..1.0).contains(&val_split), "{val_split} of the examples cannot be kept for evaluation");
    let n_training = ((1.0 - val_split) * (n_examples / step_len) as f32) as usize * step_len;
    let epoch = std::cell::Cell::new(1);
    let params = ggml_opt_params {
        ctx_compute: ctx_compute.as_ptr().cast(),
        inputs: inputs.as_ptr(),
        outputs: outputs.as_ptr(),
        opt_period: (step_len / batch_len) as i32,
        get_opt_pars,
        get_opt_pars_ud: epoch.as_ptr().cast(),
        optimizer,
        ..ggml_opt_default_params(backend_sched, loss_type)
    };
    // SAFETY: all that the settings point to lasts for this call.
    let mut trainer = unsafe { ggml_opt_init(params) };
    // The order matters only among several steps.
    if step_len < n_examples {
        trainer.shuffle(&mut dataset, None);
    }
    let progress: ggml_opt_epoch_callback = (!silent).then_some(ggml_opt_epoch_callback_progress_bar);
    for number in 1..=nepoch {
        epoch.set(number);
        if step_len < n_training {
            trainer.shuffle(&mut dataset, Some(n_training));
        }
        if !silent {
            let _ = writeln!(std::io::stderr(), "epoch {number} of {nepoch}");
        }
        let mut outcomes: [Outcome; 2] = Default::default();
        let [training, checking] = outcomes.each_mut().map(|outcome| ptr::from_mut(outcome).cast());
        // SAFETY: each pointer is to the type that its name stands for.
        unsafe {
            ggml_opt_epoch(
                (&raw mut *trainer).cast(),
                (&raw mut **dataset).cast(),
                training,
                checking,
                n_training as i64,
                progress,
                progress,
            )
        };
    }
}
