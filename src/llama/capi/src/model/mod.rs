//! Models.

pub(crate) mod load;
pub(crate) mod metadata;
mod params;
mod properties;
mod splits;
pub(crate) mod stream;

use std::ffi::{CString, c_char};
use std::ptr;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use llama::Model;

use crate::adapters::llama_adapter_lora;
use crate::boundary::{Handle, guard, path, required};
use crate::vocab::llama_vocab;

/// A model's weights and vocabulary. Any number of threads and contexts may share one.
pub struct llama_model {
    pub(crate) inner: Model,
    vocab: llama_vocab,
    class_labels: Vec<CString>,
    pub(crate) decision_labels: Vec<CString>,
    /// Those that have not been freed.
    pub(crate) adapters: Mutex<Vec<Arc<llama_adapter_lora>>>,
}

impl llama_model {
    /// Gives a model to C. Its contexts hold it too, so it may be freed before them.
    pub(crate) fn export(model: Model) -> Result<Handle<Self>> {
        let c_strings =
            |texts: &[String]| texts.iter().map(|it| CString::new(it.as_str()).unwrap_or_default()).collect();
        let model = Self {
            class_labels: c_strings(&model.hparams.class_labels),
            decision_labels: c_strings(&model.keys().list("decision.labels")?.unwrap_or_default()),
            vocab: llama_vocab(model.vocab().clone()),
            inner: model,
            adapters: Mutex::default(),
        };
        // SAFETY: the count that is given up here keeps the model alive until `llama_model_free`.
        Ok(unsafe { Handle::from_raw(Arc::into_raw(Arc::new(model))) })
    }

    pub(crate) fn share(model: Handle<Self>) -> Result<Arc<Self>> {
        required(model.get(), "the model")?;
        // SAFETY: every model comes from `export`, and a handle's is live.
        unsafe {
            Arc::increment_strong_count(model.as_ptr());
            Ok(Arc::from_raw(model.as_ptr()))
        }
    }
}

/// Frees a model and its adapters, once its contexts have been freed too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_free(model: Handle<llama_model>) {
    if model.get().is_some() {
        // SAFETY: the caller gives back the count that `export` gave out.
        drop(unsafe { Arc::from_raw(model.as_ptr()) });
    }
}

/// The vocabulary, which the model owns.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_get_vocab(model: Option<&llama_model>) -> *const llama_vocab {
    model.map_or(ptr::null(), |model| &model.vocab)
}

/// Writes a model as one GGUF file. If that fails, the cause is logged and any old file stays whole.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_save_to_file(model: Option<&llama_model>, path_model: *const c_char) {
    // SAFETY: the path is a C string.
    guard((), || required(model, "the model")?.inner.save(unsafe { path(path_model) }?));
}
