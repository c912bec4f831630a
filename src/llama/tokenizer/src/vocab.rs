//! The vocabulary, and tokenizing.

use std::ffi::CStr;
use std::sync::{Mutex, OnceLock};

use ggml_gguf::Strings;

use crate::cache::WordCache;
use crate::detokenize::TextOptions;
use crate::encoders::{EncodeState, Encoder};
use crate::fallible::{FallibleVec, get_or_build};
use crate::normalize::Normalizer;
use crate::partition::SpecialFinder;
use crate::tokens::Tokens;
use crate::{Attributes, Error, SpecialTokens, Token, Trie};

/// The longest text that is tokenized in one call. Positions still fit in 32 bits after spaces are escaped.
pub const MAX_TEXT_LEN: usize = 1 << 30;

/// A vocabulary's tokenizer. The values are those of `llama_vocab_type`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum VocabType {
    #[default]
    None,
    Spm,
    Bpe,
    Wpm,
    Ugm,
    Rwkv,
    Plamo2,
    Test,
    Plamo3,
}

/// What to do about special tokens.
#[derive(Clone, Copy, Debug)]
pub struct Specials {
    /// Add BOS, EOS or SEP as the model wants. When detokenizing, this is `remove_special`.
    pub add_special: bool,
    /// Recognise control tokens in the text. When detokenizing, this is `unparse_special`.
    pub parse_special: bool,
}

impl Specials {
    pub const NONE: Self = Self { add_special: false, parse_special: false };
    pub const ALL: Self = Self { add_special: true, parse_special: true };
}

/// A model's tokens and its tokenizer. The default has neither.
#[derive(Default)]
pub struct Vocab {
    pub special: SpecialTokens,
    pub add_bos: bool,
    pub add_eos: bool,
    pub add_sep: bool,
    /// Tokens that the model must never generate.
    pub suppressed: Vec<Token>,
    /// The number of token types (segment embeddings) of a BERT model.
    pub n_token_types: usize,
    pub(crate) vocab_type: VocabType,
    /// A model without a tokenizer has a size all the same.
    pub(crate) len: usize,
    pub(crate) tokens: Tokens,
    /// The tokens' texts for users, where they differ from those that are looked up.
    pub(crate) shown_texts: Option<Strings>,
    pub(crate) normalizer: Normalizer,
    pub(crate) encoder: Option<Box<dyn Encoder>>,
    pub(crate) text_options: TextOptions,
    pub(crate) lazy: Lazy,
}

/// What is built on first use, to keep loading quick.
#[derive(Default)]
pub struct Lazy {
    /// Without and with control tokens.
    finders: [OnceLock<SpecialFinder>; 2],
    words: Mutex<WordCache>,
    pub pieces: OnceLock<Strings>,
    pub piece_trie: OnceLock<Trie>,
}

impl Vocab {
    pub fn vocab_type(&self) -> VocabType {
        self.vocab_type
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn contains(&self, token: Token) -> bool {
        usize::try_from(token).is_ok_and(|index| index < self.len)
    }

    /// The token as the file writes it.
    pub fn text(&self, token: Token) -> Option<&CStr> {
        self.texts().get_c_str(token as usize)
    }

    pub(crate) fn texts(&self) -> &Strings {
        self.shown_texts.as_ref().unwrap_or(self.tokens.texts())
    }

    /// The token that the file writes so.
    pub fn find(&self, text: impl AsRef<[u8]>) -> Option<Token> {
        self.tokens.find(text)
    }

    /// 0 for a token that is not in the vocabulary.
    pub fn score(&self, token: Token) -> f32 {
        self.tokens.score(token)
    }

    /// Empty for a token that is not in the vocabulary.
    pub fn attributes(&self, token: Token) -> Attributes {
        self.tokens.attributes(token)
    }

    /// Whether this is an EOG (end of generation) token.
    pub fn is_eog(&self, token: Token) -> bool {
        self.special.eog.binary_search(&token).is_ok()
    }

    /// The text need not be UTF-8.
    pub fn tokenize(&self, text: &[u8], specials: Specials) -> Result<Vec<Token>, Error> {
        let encoder = self.encoder.as_deref().ok_or(Error::NoTokenizer)?;
        if text.len() > MAX_TEXT_LEN {
            return Err(Error::TooLong(text.len()));
        }
        let (opening, closing) = if specials.add_special { self.added_tokens() } else { (None, None) };
        let mut out = Vec::new();
        out.try_reserve(text.len() / 3 + 16)?;
        out.extend(opening);

        // A thread that finds the cache in use does without, and never waits.
        let mut shared = self.lazy.words.try_lock();
        let mut no_cache = WordCache::default();
        let cache = shared.as_deref_mut().map_or(&mut no_cache, |cache| {
            cache.allocate();
            cache
        });
        let excluded = if specials.parse_special { Attributes::empty() } else { Attributes::HIDDEN };
        let finder = get_or_build(&self.lazy.finders[usize::from(specials.parse_special)], || {
            SpecialFinder::new(&self.tokens, excluded)
        })?;
        let found = finder.find(&self.tokens, text)?;
        let mut start = 0;
        for special in found.iter().map(Some).chain([None]) {
            let end = special.map_or(text.len(), |special| special.start as usize);
            if start < end {
                let normalized = self.normalizer.apply(&text[start..end], start == 0)?;
                encoder.encode(&normalized, self.encode_state(start == 0, cache, &mut out))?;
            }
            if let Some(special) = special {
                out.try_push(special.token)?;
                start = special.end as usize;
            }
        }

        if opening.is_some() && out.get(1).copied() == opening {
            log::warn!("the text starts with a beginning-of-text token, and a second one was added");
        }
        out.try_extend(closing)?;
        Ok(out)
    }

    pub(crate) fn encode_state<'a>(
        &'a self,
        starts_text: bool,
        cache: &'a mut WordCache,
        out: &'a mut Vec<Token>,
    ) -> EncodeState<'a> {
        EncodeState { tokens: &self.tokens, unknown: self.special.unk, starts_text, cache, out }
    }

    /// The special tokens that are added before and after a text.
    fn added_tokens(&self) -> (Option<Token>, Option<Token>) {
        match self.vocab_type {
            VocabType::Wpm => (self.special.bos, self.special.sep),
            VocabType::Rwkv | VocabType::Test => (None, None),
            _ => {
                (if self.add_bos { self.special.bos } else { None }, if self.add_eos { self.special.eos } else { None })
            }
        }
    }
}
