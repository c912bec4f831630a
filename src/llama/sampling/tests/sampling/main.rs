mod grammars;
mod samplers;
mod triggers;

use std::sync::Arc;

use ggml_gguf::{Header, Strings};
use llama_sampling::Token;
use llama_tokenizer::{Vocab, bytes_to_unicode};

const END: Token = 256;

/// Token `n` is byte `n`. Then come the end of text, and these.
fn vocab(more: &[&[u8]]) -> Arc<Vocab> {
    let bytes = Vec::from_iter(0..=255);
    let pieces = bytes.chunks(1).chain([&b"<|endoftext|>"[..]]).chain(more.iter().copied());
    let mut header = Header::default();
    header.set("tokenizer.ggml.model", "gpt2").unwrap();
    header.set("tokenizer.ggml.pre", "llama-bpe").unwrap();
    header.set("tokenizer.ggml.eos_token_id", END).unwrap();
    header.set("tokenizer.ggml.merges", Strings::default()).unwrap();
    header
        .set(
            "tokenizer.ggml.tokens",
            Strings::from_iter(pieces.map(|piece| String::from_iter(bytes_to_unicode(piece)))),
        )
        .unwrap();
    Arc::new(Vocab::load(&|key| header.get(key)).unwrap())
}
