//! A model's vocabulary.

use std::ffi::c_char;
use std::ptr;
use std::sync::Arc;

use anyhow::Result;
use ggml_abi::CEnum;
use llama_abi::{LLAMA_TOKEN_NULL, llama_token, llama_token_attr, llama_vocab_type};
use llama_tokenizer::{Attributes, Error, SpecialTokens, Vocab, VocabType};

use crate::boundary::{guard, required};

/// The tokens of a model, and its tokenizer. Any number of threads may use it at once.
pub struct llama_vocab(pub(crate) Arc<Vocab>);

pub(crate) fn open(vocab: Option<&llama_vocab>) -> Result<&Arc<Vocab>> {
    Ok(&required(vocab, "the vocabulary")?.0)
}

/// The vocabulary, if it has this token.
fn open_at(vocab: Option<&llama_vocab>, token: llama_token) -> Result<&Arc<Vocab>> {
    Ok(Some(open(vocab)?).filter(|vocab| vocab.contains(token)).ok_or(Error::NoSuchToken(token))?)
}

fn role(vocab: Option<&llama_vocab>, pick: fn(&SpecialTokens) -> Option<llama_token>) -> llama_token {
    vocab.and_then(|vocab| pick(&vocab.0.special)).unwrap_or(LLAMA_TOKEN_NULL)
}

/// The vocabulary's family.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_type(vocab: Option<&llama_vocab>) -> llama_vocab_type {
    match vocab.map_or(VocabType::None, |vocab| vocab.0.vocab_type()) {
        VocabType::None => llama_vocab_type::NONE,
        VocabType::Spm => llama_vocab_type::SPM,
        VocabType::Bpe => llama_vocab_type::BPE,
        VocabType::Wpm => llama_vocab_type::WPM,
        VocabType::Ugm => llama_vocab_type::UGM,
        VocabType::Rwkv => llama_vocab_type::RWKV,
        VocabType::Plamo2 => llama_vocab_type::PLAMO2,
        VocabType::Test => llama_vocab_type::TEST,
        VocabType::Plamo3 => llama_vocab_type::PLAMO3,
    }
}

/// How many tokens there are, which is also the length of a row of logits.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_n_tokens(vocab: Option<&llama_vocab>) -> i32 {
    guard(0, || Ok(open(vocab)?.len().try_into()?))
}

/// The token as the file writes it, or "" if there is no such token. `llama_token_to_piece` gives its real text.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_get_text(vocab: Option<&llama_vocab>, token: llama_token) -> *const c_char {
    guard(c"", || Ok(open_at(vocab, token)?.text(token).unwrap_or_default())).as_ptr()
}

/// The token's score in a SentencePiece vocabulary, and otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_get_score(vocab: Option<&llama_vocab>, token: llama_token) -> f32 {
    guard(0.0, || Ok(open_at(vocab, token)?.score(token)))
}

/// The token's flags, or none if there is no such token.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_get_attr(vocab: Option<&llama_vocab>, token: llama_token) -> CEnum<llama_token_attr> {
    CEnum::from_raw(guard(0, || Ok(open_at(vocab, token)?.attributes(token).bits().into())))
}

/// Whether this is an end-of-generation (EOG) token. A model may have several such.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_is_eog(vocab: Option<&llama_vocab>, token: llama_token) -> bool {
    vocab.is_some_and(|vocab| vocab.0.is_eog(token))
}

/// Whether it is a control token, which is a marker rather than text.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_is_control(vocab: Option<&llama_vocab>, token: llama_token) -> bool {
    vocab.is_some_and(|vocab| vocab.0.attributes(token).contains(Attributes::CONTROL))
}

/// The tokens that the model must never generate. Their number goes to `n_suppress_tokens`, unless that is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_get_suppress_tokens(
    vocab: Option<&llama_vocab>,
    n_suppress_tokens: Option<&mut i32>,
) -> *const llama_token {
    let tokens = vocab.map_or(&[][..], |vocab| &vocab.0.suppressed);
    if let Some(count) = n_suppress_tokens {
        *count = tokens.len() as i32;
    }
    tokens.first().map_or(ptr::null(), |_| tokens.as_ptr())
}

/// Whether the model expects a text to start with `llama_vocab_bos`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_get_add_bos(vocab: Option<&llama_vocab>) -> bool {
    vocab.is_some_and(|vocab| vocab.0.add_bos)
}

/// Whether the model expects a text to end with `llama_vocab_eos`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_get_add_eos(vocab: Option<&llama_vocab>) -> bool {
    vocab.is_some_and(|vocab| vocab.0.add_eos)
}

/// Whether the model expects `llama_vocab_sep` between the texts of a pair.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_get_add_sep(vocab: Option<&llama_vocab>) -> bool {
    vocab.is_some_and(|vocab| vocab.0.add_sep)
}

/// The BOS token, which begins a text. This and the like give `LLAMA_TOKEN_NULL` if the model has no such token.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_bos(vocab: Option<&llama_vocab>) -> llama_token {
    role(vocab, |roles| roles.bos)
}

/// The EOS token, which ends a text.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_eos(vocab: Option<&llama_vocab>) -> llama_token {
    role(vocab, |roles| roles.eos)
}

/// The EOT token, which ends a turn of a conversation.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_eot(vocab: Option<&llama_vocab>) -> llama_token {
    role(vocab, |roles| roles.eot)
}

/// The token between the two texts of a pair.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_sep(vocab: Option<&llama_vocab>) -> llama_token {
    role(vocab, |roles| roles.sep)
}

/// The token for a line feed.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_nl(vocab: Option<&llama_vocab>) -> llama_token {
    role(vocab, |roles| roles.newline)
}

/// The padding token.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_pad(vocab: Option<&llama_vocab>) -> llama_token {
    role(vocab, |roles| roles.pad)
}

/// The token that a masked language model fills in.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_mask(vocab: Option<&llama_vocab>) -> llama_token {
    role(vocab, |roles| roles.mask)
}

/// For fill-in-the-middle (FIM): introduces the text before the gap.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_fim_pre(vocab: Option<&llama_vocab>) -> llama_token {
    role(vocab, |roles| roles.fim_pre)
}

/// For fill-in-the-middle (FIM): introduces the text after the gap.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_fim_suf(vocab: Option<&llama_vocab>) -> llama_token {
    role(vocab, |roles| roles.fim_suf)
}

/// For fill-in-the-middle (FIM): introduces the gap's text.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_fim_mid(vocab: Option<&llama_vocab>) -> llama_token {
    role(vocab, |roles| roles.fim_mid)
}

/// For fill-in-the-middle (FIM): padding.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_fim_pad(vocab: Option<&llama_vocab>) -> llama_token {
    role(vocab, |roles| roles.fim_pad)
}

/// For fill-in-the-middle (FIM): introduces the name of the repository.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_fim_rep(vocab: Option<&llama_vocab>) -> llama_token {
    role(vocab, |roles| roles.fim_rep)
}

/// For fill-in-the-middle (FIM): separates files.
#[unsafe(no_mangle)]
pub extern "C" fn llama_vocab_fim_sep(vocab: Option<&llama_vocab>) -> llama_token {
    role(vocab, |roles| roles.fim_sep)
}
