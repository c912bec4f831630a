//! The ways to load a model. Each returns NULL if it fails, after one log line that names the cause.

use std::ffi::{c_char, c_void};

use anyhow::{Context, Result, ensure};
use ggml_abi::{ggml_log_level, ggml_tensor, gguf_context};
use ggml_client::{MayThrow, Registry, catch, sys};
use ggml_gguf::Header;
use libc::FILE;
use llama_runtime::{Cancelled, Mapping, Model, ModelFile};

use super::params::llama_model_params;
use super::stream::with_stream;
use super::{llama_model, llama_model_free};
use crate::boundary::{Handle, array, call_back, guard, path, required};
use crate::logging;
use crate::types::llama_model_kv_override;
use crate::vocab::llama_vocab;

/// Fills one tensor of a model that has no file, as with `ggml_backend_tensor_set`.
pub type llama_model_set_tensor_data_t = Option<unsafe extern "C" fn(tensor: *mut ggml_tensor, userdata: *mut c_void)>;

/// # Safety
/// The pointers in `params` must be as its fields say.
pub(crate) unsafe fn load(
    mut file: ModelFile,
    params: &llama_model_params,
    has_file: bool,
) -> Result<Handle<llama_model>> {
    Registry::load_if_empty();
    // SAFETY: as required above.
    let (mut settings, overrides) =
        unsafe { (params.convert()?, llama_model_kv_override::read_all(params.kv_overrides)?) };
    if !has_file {
        (settings.mapping, settings.devices.repack) = (Mapping::Never, false);
    }
    file.apply_overrides(overrides)?;
    let vocab = llama_vocab::load(&file.header)?;

    let mut dots = 0;
    let mut progress = |share: f32| match params.progress_callback {
        // SAFETY: the caller gave this function with this pointer.
        Some(callback) => call_back(|| unsafe { callback.may_throw()(share, params.progress_callback_user_data) }),
        None => {
            let due = (100.0 * share) as usize;
            if due > dots {
                logging::write(ggml_log_level::CONT, if due < 100 { "." } else { ".\n" });
            }
            dots = due;
            true
        }
    };
    match Model::load(file, vocab.n_tokens(), &settings, &mut progress) {
        Err(error) if error.is::<Cancelled>() => {
            log::info!("llama: {error}");
            Ok(Handle::NULL)
        }
        loaded => llama_model::export(loaded?, vocab),
    }
}

/// Loads a GGUF file. For a split model, name the first, as in `NAME-00001-of-00003.gguf`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_load_from_file(
    path_model: *const c_char,
    params: llama_model_params,
) -> Handle<llama_model> {
    // SAFETY: the caller's promise.
    guard(Handle::NULL, || unsafe { load(ModelFile::open(path(path_model)?)?, &params, true) })
}

/// Loads the GGUF that starts at the position of an open file. The file may be closed afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_load_from_file_ptr(
    file: *mut FILE,
    params: llama_model_params,
) -> Handle<llama_model> {
    // SAFETY: the caller's promise.
    guard(Handle::NULL, || unsafe { with_stream(file, |file| load(file, &params, true)) })
}

/// Loads a split model from files of any names, given in order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_load_from_splits(
    paths: *mut *const c_char,
    n_paths: usize,
    params: llama_model_params,
) -> Handle<llama_model> {
    // SAFETY: the caller's promise.
    guard(Handle::NULL, || unsafe {
        let paths =
            array(paths, n_paths, "the list of paths")?.iter().map(|&it| path(it)).collect::<Result<Vec<_>>>()?;
        load(ModelFile::open_splits(&paths)?, &params, true)
    })
}

/// Makes a model from metadata alone, and lets `set_tensor_data` fill each weight. A weight is F32, unless the
/// metadata lists a tensor of its name with another type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_init_from_user(
    metadata: *mut gguf_context,
    set_tensor_data: llama_model_set_tensor_data_t,
    set_tensor_data_ud: *mut c_void,
    params: llama_model_params,
) -> Handle<llama_model> {
    guard(Handle::NULL, || {
        ensure!(!metadata.is_null(), "the metadata is NULL");
        let fill = required(set_tensor_data, "set_tensor_data")?.may_throw();
        // SAFETY: the caller's promise, and the buffer has the size that ggml asked for.
        unsafe {
            let mut bytes = vec![0u8; sys::gguf_get_meta_size(metadata)];
            sys::gguf_get_meta_data(metadata, bytes.as_mut_ptr().cast());
            let model = load(ModelFile::from_header(Header::parse(&bytes).context("the metadata")?), &params, false)?;
            let weights = model.get().map(|model| model.inner.weights()).unwrap_or_default();
            for weight in weights.iter().filter(|weight| weight.has_data()) {
                catch(|| fill(weight.as_ptr(), set_tensor_data_ud)).inspect_err(|_| llama_model_free(model))?;
            }
            Ok(model)
        }
    })
}
