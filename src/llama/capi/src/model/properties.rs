//! A model's sizes and abilities. Each function answers 0, false or NULL for a NULL model.

use std::ffi::c_char;
use std::ptr;

use ggml_abi::{CEnum, Enumeration};
use llama_abi::{LLAMA_TOKEN_NULL, llama_ftype, llama_rope_type, llama_token};
use llama_models::Swa;

use super::llama_model;
use crate::boundary::write_text;

/// The context size that the model was trained with.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_n_ctx_train(model: Option<&llama_model>) -> i32 {
    model.map_or(0, |model| model.inner.n_ctx_train() as i32)
}

/// The embedding length: the size of the hidden state.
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

/// The number of layers, without the MTP (NextN) ones.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_n_layer(model: Option<&llama_model>) -> i32 {
    model.map_or(0, |model| model.inner.hparams.n_layer as i32)
}

/// The number of MTP (NextN) layers.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_n_layer_nextn(model: Option<&llama_model>) -> i32 {
    model.map_or(0, |model| model.inner.hparams.n_layer_nextn as i32)
}

/// The attention heads of the first layer.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_n_head(model: Option<&llama_model>) -> i32 {
    model.map_or(0, |model| model.inner.hparams.n_head.first().copied().unwrap_or(0) as i32)
}

/// The KV heads of the first layer. Under GQA they are fewer than its attention heads.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_n_head_kv(model: Option<&llama_model>) -> i32 {
    model.map_or(0, |model| model.inner.hparams.n_head_kv.first().copied().unwrap_or(0) as i32)
}

/// The size of the sliding window, or 0 if no layer has SWA.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_n_swa(model: Option<&llama_model>) -> i32 {
    model.map_or(0, |model| model.inner.traits.memory.swa.map_or(0, Swa::size) as i32)
}

/// The kind of RoPE.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_rope_type(model: Option<&llama_model>) -> llama_rope_type {
    model.map_or(llama_rope_type::NONE, |model| {
        model.inner.traits.rope.mode.and_then(llama_rope_type::from_int).unwrap_or(llama_rope_type::NONE)
    })
}

/// RoPE's frequency scale in training.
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

/// Whether the model has a recurrent state in place of a KV cache, as in Mamba and RWKV.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_is_recurrent(model: Option<&llama_model>) -> bool {
    model.is_some_and(|model| model.inner.traits.memory.is_recurrent)
}

/// Whether it has both recurrent layers and attention layers.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_is_hybrid(model: Option<&llama_model>) -> bool {
    model.is_some_and(|model| model.inner.traits.memory.is_hybrid)
}

/// Whether it is a diffusion model, which refines all tokens of a text at once.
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

/// How the model is quantized. If the file does not say, it is inferred and has the flag `LLAMA_FTYPE_GUESSED`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_ftype(model: Option<&llama_model>) -> CEnum<llama_ftype> {
    CEnum::from_raw(model.map_or(0, |model| model.inner.file_type()))
}

/// Writes the architecture, size and quantization, such as `llama 135M Q8_0`, as `snprintf` would.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_desc(model: Option<&llama_model>, buf: *mut c_char, buf_size: usize) -> i32 {
    let text = model.map(|model| model.inner.description());
    // SAFETY: `buf` is null or has `buf_size` bytes.
    unsafe { write_text(text.as_ref().map(String::as_bytes), buf, buf_size) }
}
