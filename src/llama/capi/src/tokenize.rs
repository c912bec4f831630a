//! Text to tokens and back.

use std::ffi::c_char;

use anyhow::Result;
use llama_abi::llama_token;
use llama_tokenizer::{Error, Specials};

use crate::boundary::{array, array_mut, guard};
use crate::vocab::{llama_vocab, open};

/// Copies all of a result and returns its length, or copies nothing and returns minus its length.
///
/// # Safety
/// `buffer` must be null or have room for `capacity` elements.
unsafe fn deliver<T: Copy>(result: &[T], buffer: *mut T, capacity: i32) -> Result<i32> {
    let len = i32::try_from(result.len())?;
    if len > capacity.max(0) {
        return Ok(-len);
    }
    // SAFETY: the buffer has room for `capacity` elements, which is at least `len`.
    unsafe { array_mut(buffer, len, "the output buffer") }?.copy_from_slice(result);
    Ok(len)
}

/// Turns text into tokens, and returns how many. The text need not be UTF-8, and may be 1 GiB long.
///
/// If more than `n_tokens_max` are needed, it writes none and returns minus their number. On failure it returns
/// `INT32_MIN`. `add_special` adds the tokens that the model expects around a text. `parse_special` recognises
/// control tokens in the text; leave it off for text from an untrusted source.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_tokenize(
    vocab: Option<&llama_vocab>,
    text: *const c_char,
    text_len: i32,
    tokens: *mut llama_token,
    n_tokens_max: i32,
    add_special: bool,
    parse_special: bool,
) -> i32 {
    // SAFETY: `text` has `text_len` bytes, and `tokens` has room for `n_tokens_max`.
    guard(i32::MIN, || unsafe {
        let specials = Specials { add_special, parse_special };
        deliver(&open(vocab)?.tokenize(array(text.cast(), text_len, "the text")?, specials)?, tokens, n_tokens_max)
    })
}

/// Writes the bytes of one token, without NUL, and returns how many. They may be part of a character.
///
/// If more than `length` are needed, it writes none and returns minus their number. Up to `lstrip` leading spaces
/// are left out. A control token has no bytes unless `special`, and a token that does not exist has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_token_to_piece(
    vocab: Option<&llama_vocab>,
    token: llama_token,
    buf: *mut c_char,
    length: i32,
    lstrip: i32,
    special: bool,
) -> i32 {
    guard(0, || {
        let vocab = open(vocab)?;
        vocab.pieces().map_err(Error::from)?;
        let piece = vocab.piece(token, special).ok_or(Error::NoSuchToken(token))?;
        let spaces = piece.iter().take(lstrip.max(0) as usize).take_while(|&&byte| byte == b' ').count();
        // SAFETY: `buf` has room for `length` bytes.
        unsafe { deliver(&piece[spaces..], buf.cast(), length) }
    })
}

/// Turns tokens into text, without NUL, and returns its length.
///
/// If more than `text_len_max` bytes are needed, it writes none and returns minus their number. On failure, as for
/// a token that does not exist, it returns 0. `remove_special` undoes `add_special` of `llama_tokenize`, and
/// `unparse_special` writes control tokens too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_detokenize(
    vocab: Option<&llama_vocab>,
    tokens: *const llama_token,
    n_tokens: i32,
    text: *mut c_char,
    text_len_max: i32,
    remove_special: bool,
    unparse_special: bool,
) -> i32 {
    // SAFETY: `tokens` has `n_tokens` elements, and `text` has room for `text_len_max` bytes.
    guard(0, || unsafe {
        let specials = Specials { add_special: remove_special, parse_special: unparse_special };
        deliver(&open(vocab)?.detokenize(array(tokens, n_tokens, "the tokens")?, specials)?, text.cast(), text_len_max)
    })
}
