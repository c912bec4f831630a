//! Results.

use ggml_core::opt::{Estimate, Outcome};

use crate::prelude::*;

fn store_both(estimate: Estimate, value: Out<f64>, error: Out<f64>) {
    store(value, estimate.value);
    store(error, estimate.error);
}

/// A result without any batches.
#[export]
pub extern "C-unwind" fn ggml_opt_result_init() -> Box<Outcome> {
    Box::default()
}

/// Frees a result.
#[export]
pub extern "C-unwind" fn ggml_opt_result_free(result: Option<Box<Outcome>>) {
    drop(result);
}

/// Forgets all batches.
#[export]
pub extern "C-unwind" fn ggml_opt_result_reset(mut result: Arg<&mut Outcome>) {
    **result = Outcome::default();
}

/// How many examples it has seen.
#[export]
pub extern "C-unwind" fn ggml_opt_result_ndata(result: Arg<&Outcome>, ndata: Out<i64>) {
    store(ndata, result.n_examples as i64);
}

/// The loss over all batches and, unless `unc` is NULL, its uncertainty.
#[export]
pub extern "C-unwind" fn ggml_opt_result_loss(result: Arg<&Outcome>, loss: Out<f64>, unc: Out<f64>) {
    store_both(result.loss(), loss, unc);
}

/// The share of correct predictions and, unless `unc` is NULL, its uncertainty. NaN unless the loss is the cross
/// entropy.
#[export]
pub extern "C-unwind" fn ggml_opt_result_accuracy(result: Arg<&Outcome>, accuracy: Out<f64>, unc: Out<f64>) {
    store_both(result.accuracy(), accuracy, unc);
}

/// Stores each example's predicted class, if the loss is the cross entropy.
#[export]
pub unsafe extern "C-unwind" fn ggml_opt_result_pred(result: Arg<&Outcome>, pred: *mut i32) {
    // SAFETY: the caller has room for each example.
    unsafe { array_mut(pred, result.predictions.len()) }.copy_from_slice(&result.predictions);
}
