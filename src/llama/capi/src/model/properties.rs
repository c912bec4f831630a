//! A model's sizes and abilities. Each function answers 0, false or NULL for a NULL model.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::ptr;

use ggml_abi::{CEnum, Enumeration, enumeration};
use ggml_gguf::Value;
use llama_models::Swa;

use super::llama_model;
use crate::boundary::write_text;
use crate::types::{LLAMA_TOKEN_NULL, llama_ftype, llama_token};

/// Which elements of a head turn together. The values are those of `GGML_ROPE_TYPE_*`.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_rope_type {
    NONE = -1,
    NORM = 0,
    NEOX = 2,
    MROPE = 8,
    IMROPE = 40,
    VISION = 24,
}

enumeration!(llama_rope_type: NONE NORM NEOX MROPE IMROPE VISION);

/// The positions that the model was trained on.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_n_ctx_train(model: Option<&llama_model>) -> i32 {
    model.map_or(0, |model| model.inner.n_ctx_train() as i32)
}

/// The width of the hidden state.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_n_embd(model: Option<&llama_model>) -> i32 {
    model.map_or(0, |model| model.inner.hparams.n_embd as i32)
}

/// The length of an embedding that a batch may hold in place of a token.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_n_embd_inp(model: Option<&llama_model>) -> i32 {
    model.map_or(0, |model| model.inner.traits.n_embd_inp as i32)
}

/// The length of an embedding that comes out.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_n_embd_out(model: Option<&llama_model>) -> i32 {
    model.map_or(0, |model| model.inner.traits.n_embd_out as i32)
}

/// The layers, without those that predict further tokens.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_n_layer(model: Option<&llama_model>) -> i32 {
    model.map_or(0, |model| model.inner.hparams.n_layer as i32)
}

/// The layers that predict further tokens.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_n_layer_nextn(model: Option<&llama_model>) -> i32 {
    model.map_or(0, |model| model.inner.hparams.n_layer_nextn as i32)
}

/// The attention heads of the first layer.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_n_head(model: Option<&llama_model>) -> i32 {
    model.map_or(0, |model| model.inner.hparams.n_head.first().copied().unwrap_or(0) as i32)
}

/// The heads of keys and values in the first layer.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_n_head_kv(model: Option<&llama_model>) -> i32 {
    model.map_or(0, |model| model.inner.hparams.n_head_kv.first().copied().unwrap_or(0) as i32)
}

/// The size of the attention window, or 0 if no layer has one.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_n_swa(model: Option<&llama_model>) -> i32 {
    model.map_or(0, |model| model.inner.traits.memory.swa.map_or(0, Swa::size) as i32)
}

/// The kind of rotary position embedding.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_rope_type(model: Option<&llama_model>) -> llama_rope_type {
    model.map_or(llama_rope_type::NONE, |model| {
        model.inner.traits.rope.mode.and_then(llama_rope_type::from_int).unwrap_or(llama_rope_type::NONE)
    })
}

/// The factor that positions were multiplied by in training.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_rope_freq_scale_train(model: Option<&llama_model>) -> f32 {
    model.map_or(0.0, |model| model.inner.hparams.rope_freq_scale)
}

/// The scores that a classifier gives each sequence.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_n_cls_out(model: Option<&llama_model>) -> u32 {
    model.map_or(0, |model| model.inner.hparams.n_cls_out() as u32)
}

/// The elements of all tensors.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_n_params(model: Option<&llama_model>) -> u64 {
    model.map_or(0, |model| model.inner.size().0 as u64)
}

/// The bytes of all tensors.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_size(model: Option<&llama_model>) -> u64 {
    model.map_or(0, |model| model.inner.size().1 as u64)
}

/// Whether a batch must be encoded before anything is decoded.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_has_encoder(model: Option<&llama_model>) -> bool {
    model.is_some_and(|model| model.inner.traits.arch.has_encoder)
}

/// Whether batches can be decoded.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_has_decoder(model: Option<&llama_model>) -> bool {
    model.is_some_and(|model| model.inner.traits.arch.has_decoder)
}

/// Whether a sequence is remembered as one state, as in Mamba and RWKV.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_is_recurrent(model: Option<&llama_model>) -> bool {
    model.is_some_and(|model| model.inner.traits.memory.is_recurrent)
}

/// Whether some layers are recurrent and others attend.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_is_hybrid(model: Option<&llama_model>) -> bool {
    model.is_some_and(|model| model.inner.traits.memory.is_hybrid)
}

/// Whether text is made by refining all its tokens at once.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_is_diffusion(model: Option<&llama_model>) -> bool {
    model.is_some_and(|model| model.inner.traits.arch.is_diffusion)
}

/// The token that an encoder-decoder's output starts from, or `LLAMA_TOKEN_NULL`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_decoder_start_token(model: Option<&llama_model>) -> llama_token {
    model.and_then(|model| model.inner.traits.decoder_start).unwrap_or(LLAMA_TOKEN_NULL)
}

/// The name of a classifier's `i`th score, or NULL.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_cls_label(model: Option<&llama_model>, i: u32) -> *const c_char {
    model.and_then(|model| model.class_labels.get(i as usize)).map_or(ptr::null(), |label| label.as_ptr())
}

/// The file type that the commonest type of tensor suggests.
fn guessed_file_type(model: &llama_model) -> i32 {
    let mut counts = BTreeMap::new();
    model
        .inner
        .tensor_specs()
        .iter()
        .for_each(|spec| *counts.entry(spec.ty.to_string().to_uppercase()).or_insert(0) += 1);
    let commonest = counts.into_iter().max_by_key(|&(_, count)| count).map(|(name, _)| name).unwrap_or_default();
    // A mix is named after its type, and the medium one stands for those with several.
    let named =
        |suffix: &&str| llama_ftype::ALL.iter().find(|it| format!("{it:?}") == format!("MOSTLY_{commonest}{suffix}"));
    ["", "_M", "_MOE"].iter().find_map(named).map_or(0, |&it| it as i32) | llama_ftype::GUESSED as i32
}

/// How the model is quantized. If the file does not say, it is inferred and has the flag `LLAMA_FTYPE_GUESSED`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_ftype(model: Option<&llama_model>) -> CEnum<llama_ftype> {
    let stated = |model: &llama_model| model.header().get("general.file_type").and_then(Value::to_integer);
    CEnum::from_raw(model.map_or(0, |model| stated(model).unwrap_or_else(|| guessed_file_type(model))))
}

/// Writes the architecture, size and quantization, such as `llama 135M Q8_0`, as `snprintf` would.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_desc(model: Option<&llama_model>, buf: *mut c_char, buf_size: usize) -> i32 {
    let text = model.map(|model| {
        let millions = model.inner.size().0 as f64 / 1e6;
        let size = if millions < 999.5 { format!("{millions:.0}M") } else { format!("{:.1}B", millions / 1e3) };
        let file_type = crate::quantize::ftype_name(llama_model_ftype(Some(model)).raw()).to_string_lossy();
        format!("{} {size} {file_type}", model.inner.architecture_name)
    });
    // SAFETY: the caller's promise.
    unsafe { write_text(text.as_ref().map(String::as_bytes), buf, buf_size) }
}
