//! The ways to load a model. Each returns NULL if it fails, after one log line that names the cause.

use std::ffi::{c_char, c_void};

use anyhow::{Context, Result, ensure};
use ggml_abi::{ggml_log_level, gguf_context};
use ggml_client::{MayThrow, Registry, catch, sys};
use ggml_gguf::Header;
use libc::FILE;
use llama::{Cancelled, Model, ModelFile};
use llama_abi::{llama_model_params, llama_model_set_tensor_data_t};

use super::stream::with_stream;
use super::{llama_model, llama_model_free, params};
use crate::boundary::{Handle, array, call_back, guard, path, required};
use crate::logging;
use crate::overrides::read_kv_overrides;

/// # Safety
/// The pointers in `params` must be as its fields say.
unsafe fn load(mut file: ModelFile, params: &llama_model_params) -> Result<Handle<llama_model>> {
    // The length of `tensor_split` depends on the devices.
    Registry::load_if_empty();
    // SAFETY: the lists in `params` end as its fields say.
    let settings = unsafe { params::convert(params) }?;
    // SAFETY: `kv_overrides` is null or ends with an empty key.
    file.apply_overrides(unsafe { read_kv_overrides(params.kv_overrides) }?)?;

    let mut n_dots = 0;
    let mut progress = |share: f32| match params.progress_callback {
        // SAFETY: the caller gave this function with this pointer.
        Some(callback) => call_back(|| unsafe { callback.may_throw()(share, params.progress_callback_user_data) }),
        None => {
            let due = (100.0 * share) as usize;
            if due > n_dots {
                logging::write(ggml_log_level::CONT, if due < 100 { "." } else { ".\n" });
            }
            n_dots = due;
            true
        }
    };
    match Model::from_file(file, &settings, &mut progress) {
        Err(error) if error.is::<Cancelled>() => {
            log::info!("llama: {error}");
            Ok(Handle::NULL)
        }
        loaded => llama_model::export(loaded?),
    }
}

/// Loads a GGUF file. For a split model, name the first, as in `NAME-00001-of-00003.gguf`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_load_from_file(
    path_model: *const c_char,
    params: llama_model_params,
) -> Handle<llama_model> {
    // SAFETY: the path is a C string, and the pointers in `params` are as its fields say.
    guard(Handle::NULL, || unsafe { load(ModelFile::open(path(path_model)?)?, &params) })
}

/// Loads the GGUF that starts at the position of an open file. The file may be closed afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_load_from_file_ptr(
    file: *mut FILE,
    params: llama_model_params,
) -> Handle<llama_model> {
    // SAFETY: the stream is null or open, and the pointers in `params` are as its fields say.
    guard(Handle::NULL, || unsafe { with_stream(file, |file| load(file, &params)) })
}

/// Loads a split model from files of any names, given in order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_load_from_splits(
    paths: *mut *const c_char,
    n_paths: usize,
    params: llama_model_params,
) -> Handle<llama_model> {
    // SAFETY: `paths` has `n_paths` C strings, and the pointers in `params` are as its fields say.
    guard(Handle::NULL, || unsafe {
        let paths =
            array(paths, n_paths, "the list of paths")?.iter().map(|&it| path(it)).collect::<Result<Vec<_>>>()?;
        load(ModelFile::open_splits(&paths)?, &params)
    })
}

/// # Safety
/// The metadata must be null or live.
unsafe fn header_of(metadata: *mut gguf_context) -> Result<Header> {
    ensure!(!metadata.is_null(), "the metadata is NULL");
    // SAFETY: the metadata is live.
    let mut bytes = vec![0u8; unsafe { sys::gguf_get_meta_size(metadata) }];
    // SAFETY: the buffer has the size that ggml asked for.
    unsafe { sys::gguf_get_meta_data(metadata, bytes.as_mut_ptr().cast()) };
    Header::parse(&bytes).context("the metadata")
}

/// A model without data that has just the tensors that the metadata lists.
///
/// # Safety
/// The metadata must be null or live, and the pointers in `params` as its fields say.
pub(crate) unsafe fn describe(metadata: *mut gguf_context, params: llama_model_params) -> Result<Handle<llama_model>> {
    // SAFETY: the caller vouches for both.
    unsafe { load(ModelFile::from_description(header_of(metadata)?), &llama_model_params { no_alloc: true, ..params }) }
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
        let fill = required(set_tensor_data, "set_tensor_data")?.may_throw();
        // SAFETY: the metadata is null or live, and the callback came with its pointer.
        unsafe {
            let model = load(
                ModelFile::from_header(header_of(metadata)?),
                &llama_model_params { use_extra_bufts: false, ..params },
            )?;
            let weights = model.get().map(|model| model.inner.weights()).unwrap_or_default();
            for weight in weights.iter().filter(|weight| weight.has_data()) {
                catch(|| fill(weight.as_ptr(), set_tensor_data_ud)).inspect_err(|_| llama_model_free(model))?;
            }
            Ok(model)
        }
    })
}
