//! Writing a model in smaller types.

use std::ffi::c_char;
use std::ptr;

use anyhow::{Context, Result};
use ggml_abi::{CEnum, ggml_type};
use ggml_gguf::Value;
use llama::QuantizeParams;
use llama_abi::{llama_ftype, llama_model_quantize_params};
use llama_quantize::{Ftype, Imatrix, Options, Override, Recipe};

use crate::boundary::{array, c_str, guard, known, path, required, terminated};
use crate::overrides::read_kv_overrides;

const NO_TYPE: CEnum<ggml_type> = CEnum::from_raw(ggml_type::COUNT as i32);

pub(crate) fn mix(ftype: CEnum<llama_ftype>) -> Result<Ftype> {
    Ftype::from_code(ftype.raw()).with_context(|| format!("no model can be quantized to file type {ftype:?}"))
}

/// # Safety
/// `tt_overrides` must be null, or a list of C strings that ends with a null one.
pub(crate) unsafe fn recipe(params: &llama_model_quantize_params) -> Result<Recipe> {
    let chosen = |ty: CEnum<ggml_type>| (ty.raw() < NO_TYPE.raw()).then(|| known(ty, "a tensor's type")).transpose();
    let mut overrides = Vec::new();
    // SAFETY: the list ends with a null pattern, and the others are C strings.
    unsafe {
        for entry in terminated(params.tt_overrides, |entry| entry.pattern.is_null()) {
            let pattern = c_str(entry.pattern, "a pattern")?.to_str()?;
            overrides.push(Override::new(pattern, known(entry.r#type, "a tensor's type")?)?);
        }
    }
    Ok(Recipe {
        ftype: (!params.only_copy).then(|| mix(params.ftype)).transpose()?,
        is_pure: params.pure,
        keeps_output: !params.quantize_output_tensor,
        output_tensor_type: chosen(params.output_tensor_type)?,
        token_embedding_type: chosen(params.token_embedding_type)?,
        overrides,
    })
}

/// A number in the 32 bits that metadata usually has, if it fits.
fn narrow(value: Value) -> Value {
    match value {
        Value::F64(number) => Value::F32(number as f32),
        _ => value.to_integer().map(Value::U32).or(value.to_integer().map(Value::I32)).unwrap_or(value),
    }
}

/// # Safety
/// The lists in `params` must end as its fields say.
unsafe fn options(params: &llama_model_quantize_params) -> Result<Options<'_>> {
    let mut importance = Imatrix::default();
    // SAFETY: the list ends with a null name. The others are C strings, each beside `size` floats.
    unsafe {
        for entry in terminated(params.imatrix, |entry| entry.name.is_null()) {
            let name = c_str(entry.name, "a name")?.to_str()?;
            importance.insert(name, array(entry.data, entry.size, "an importance matrix")?);
        }
    }
    // SAFETY: the list is null or ends with -1.
    let pruned_layers = unsafe { terminated(params.prune_layers, |&layer| layer == -1) };
    // SAFETY: the list is null or ends with an empty key.
    let metadata = unsafe { read_kv_overrides(params.kv_overrides) }?;
    Ok(Options {
        imatrix: (!params.imatrix.is_null()).then_some(importance),
        allow_requantize: params.allow_requantize,
        pruned_layers: pruned_layers.iter().map(|&layer| layer as usize).collect(),
        metadata: metadata.into_iter().map(|(key, value)| (key, narrow(value))).collect(),
    })
}

/// A file type in words. `LLAMA_FTYPE_GUESSED` may be added to it.
#[unsafe(no_mangle)]
pub extern "C" fn llama_ftype_name(ftype: CEnum<llama_ftype>) -> *const c_char {
    llama::file_type_name(ftype.raw()).as_ptr()
}

/// Q8_0, on every CPU.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_quantize_default_params() -> llama_model_quantize_params {
    llama_model_quantize_params {
        nthread: 0,
        ftype: llama_ftype::MOSTLY_Q8_0.into(),
        output_tensor_type: NO_TYPE,
        token_embedding_type: NO_TYPE,
        allow_requantize: false,
        quantize_output_tensor: true,
        only_copy: false,
        pure: false,
        keep_split: false,
        dry_run: false,
        imatrix: ptr::null(),
        kv_overrides: ptr::null(),
        tt_overrides: ptr::null(),
        prune_layers: ptr::null(),
        max_buf_size: usize::try_from(8u64 << 30).unwrap_or(usize::MAX),
    }
}

/// Writes a quantized copy of a model, and returns 0, or 1 on failure. A file appears only when it is whole.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_quantize(
    fname_inp: *const c_char,
    fname_out: *const c_char,
    params: Option<&llama_model_quantize_params>,
) -> u32 {
    guard(1, || {
        let params = required(params, "params")?;
        let settings = QuantizeParams {
            // SAFETY: the lists in `params` end as its fields say.
            recipe: unsafe { recipe(params) }?,
            // SAFETY: the lists in `params` end as its fields say.
            options: unsafe { options(params) }?,
            n_threads: params.nthread.max(0) as usize,
            max_buf_size: params.max_buf_size,
            keep_split: params.keep_split,
        };
        // SAFETY: the path is null or a C string.
        let input = unsafe { path(fname_inp) }?;
        // SAFETY: the path is null or a C string.
        let output = if params.dry_run { None } else { Some(unsafe { path(fname_out) }?) };
        llama::quantize(input, output, &settings)?;
        Ok(0)
    })
}
