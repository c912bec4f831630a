//! Builds a vocabulary from a model's metadata.

use ggml_gguf::Value;

use crate::cache::WordCache;
use crate::detokenize::{Escaping, TextOptions};
use crate::encoders::{Bpe, Dna, Encoder, Plamo, Rwkv, Spm, TestHash, Ugm, Wpm};
use crate::metadata::{Metadata, missing};
use crate::normalize::Normalizer;
use crate::pre::{Alphabet, PreFlags, PreTokenizer};
use crate::tokens::Tokens;
use crate::{Error, SpecialTokens, Token, Vocab, VocabType};

impl Vocab {
    /// `lookup` gives the value of a key.
    pub fn load<'a>(lookup: &'a dyn Fn(&str) -> Option<&'a Value>) -> Result<Self, Error> {
        let metadata = Metadata(lookup);
        let model = metadata.string("model")?.ok_or_else(|| missing("model"))?;
        let n_token_types = metadata.read("token_type_count", "a count", Value::to_integer)?.unwrap_or(0);
        let (vocab_type, special) = defaults(model)?;
        if vocab_type == VocabType::None {
            let size = lookup(&format!("{}.vocab_size", metadata.general("architecture")));
            let len = size.and_then(Value::to_integer::<Token>).map_or(0, |len| len.max(0) as usize);
            return Ok(Self { len, n_token_types, ..Self::default() });
        }

        let tokens = Tokens::load(metadata)?;
        let mut vocab = Self { vocab_type, special, len: tokens.len(), tokens, n_token_types, ..Self::default() };
        let pre = (vocab_type == VocabType::Bpe).then(|| find_pre_tokenizer(metadata, model)).transpose()?;
        vocab.read_settings(metadata, pre)?;
        vocab.normalizer = Normalizer::load(metadata)?;
        vocab.encoder = Some(vocab.build_encoder(metadata, model, pre)?);
        if model == "hybriddna" {
            vocab.shown_texts = Some(Dna::shown_texts(&vocab.tokens));
        }
        vocab.special.newline = vocab.find_newline().or(vocab.special.pad);
        Ok(vocab)
    }

    fn read_settings(&mut self, metadata: Metadata, pre: Option<&PreTokenizer>) -> Result<(), Error> {
        let has = |wanted| pre.is_some_and(|pre| pre.flags.contains(wanted));
        let is_spm = self.vocab_type == VocabType::Spm;
        let is_wpm = self.vocab_type == VocabType::Wpm;
        if has(PreFlags::NO_DEFAULT_BOS) {
            self.special.bos = None;
        }
        let more_eog = if has(PreFlags::ROLE_TOKENS_ARE_EOG) { "<|user|> <|observation|>" } else { "" };
        self.special.load(metadata, &mut self.tokens, more_eog)?;

        self.add_bos =
            metadata.flag("add_bos_token", is_spm || is_wpm || has(PreFlags::ADD_BOS))? || has(PreFlags::FORCE_BOS);
        self.add_eos = metadata.flag("add_eos_token", self.vocab_type == VocabType::Ugm)?;
        self.add_sep = metadata.flag("add_sep_token", is_wpm || has(PreFlags::ADD_SEP))?;
        let suppressed = metadata.read("suppress_tokens", "an array of i32", Value::as_slice::<Token>)?;
        self.suppressed = suppressed.unwrap_or_default().iter().copied().filter(|&id| self.contains(id)).collect();

        let prepend_first =
            metadata.read("metaspace.prepend_scheme", "'never' or 'first'", |value| match value.as_str()? {
                "first" => Some(pre.is_some()),
                "never" => Some(false),
                "always" if pre.is_none() => Some(false),
                _ => None,
            })?;
        self.text_options = TextOptions {
            escaping: match (self.vocab_type, pre.map(|pre| pre.alphabet)) {
                (VocabType::Rwkv, _) => Escaping::Python,
                (VocabType::Test, _) => Escaping::Number,
                (VocabType::Plamo2 | VocabType::Plamo3, _) => Escaping::Literal,
                (_, Some(Alphabet::Bytes | Alphabet::Characters)) => Escaping::Gpt2,
                (_, Some(Alphabet::Folded)) => Escaping::Literal,
                _ => Escaping::EscapedSpaces,
            },
            add_space_prefix: metadata.flag("add_space_prefix", is_spm)?,
            prepend_first: prepend_first.unwrap_or(false),
            clean_spaces: metadata.flag("clean_spaces", is_wpm || has(PreFlags::CLEAN_SPACES))?,
        };
        Ok(())
    }

    fn build_encoder(
        &self,
        metadata: Metadata,
        model: &str,
        pre: Option<&'static PreTokenizer>,
    ) -> Result<Box<dyn Encoder>, Error> {
        let tokens = &self.tokens;
        if let Some(pre) = pre {
            let bpe = Bpe::load(metadata, model, pre, self.text_options.prepend_first)?;
            return Ok(match Dna::tags(tokens) {
                Some(tags) if model == "hybriddna" => {
                    Box::new(Dna::new(bpe, tags, tokens, metadata.flag("dna_auto_tags", false)?))
                }
                _ => Box::new(bpe),
            });
        }
        let add_space_prefix = self.text_options.add_space_prefix && !self.normalizer.adds_space_prefix();
        Ok(match self.vocab_type {
            // llama.cpp has byte fallback only under this type, where it merges the pieces of a unigram model greedily.
            VocabType::Spm if metadata.flag("guanaco.unigram", false)? => {
                Box::new(Ugm::load(metadata, tokens, add_space_prefix)?)
            }
            VocabType::Spm => Box::new(Spm::new(tokens, add_space_prefix)),
            VocabType::Wpm => Box::new(Wpm::load(metadata, tokens, &self.normalizer)?),
            VocabType::Ugm => Box::new(Ugm::load(metadata, tokens, add_space_prefix)?),
            VocabType::Rwkv => Box::new(Rwkv::new(self.pieces()?)?),
            VocabType::Plamo2 | VocabType::Plamo3 => {
                Box::new(Plamo::new(tokens, self.vocab_type == VocabType::Plamo3)?)
            }
            VocabType::Test => Box::new(TestHash),
            VocabType::None | VocabType::Bpe => return Err(Error::NoTokenizer),
        })
    }

    fn find_newline(&self) -> Option<Token> {
        match self.vocab_type {
            VocabType::Spm => self.tokens.find_byte(b'\n').or_else(|| self.find("\n")),
            _ => {
                let mut tokens = Vec::new();
                self.encoder
                    .as_ref()?
                    .encode(b"\n", self.encode_state(false, &mut WordCache::default(), &mut tokens))
                    .ok()?;
                tokens.first().copied()
            }
        }
    }
}

/// The vocabulary type that `tokenizer.ggml.model` names, and the special tokens that hold unless the file says
/// otherwise.
fn defaults(model: &str) -> Result<(VocabType, SpecialTokens), Error> {
    let none = SpecialTokens::default();
    let spm = SpecialTokens { unk: Some(0), bos: Some(1), eos: Some(2), ..SpecialTokens::default() };
    Ok(match model {
        "none" | "no_vocab" => (VocabType::None, none),
        "llama" => (VocabType::Spm, spm),
        "gpt2" | "hybriddna" | "whitespace" => (VocabType::Bpe, SpecialTokens { bos: Some(11), eos: Some(11), ..none }),
        "gemma4" => (VocabType::Bpe, none),
        "bert" => {
            let [padding, unknown, bos, separator, mask] = [0, 100, 101, 102, 103].map(Some);
            (VocabType::Wpm, SpecialTokens { pad: padding, unk: unknown, bos, sep: separator, mask, ..none })
        }
        "t5" => (VocabType::Ugm, SpecialTokens { pad: Some(0), eos: Some(1), unk: Some(2), ..none }),
        "rwkv" => (VocabType::Rwkv, none),
        "plamo2" => (VocabType::Plamo2, SpecialTokens { pad: Some(3), ..spm }),
        "plamo3" => (VocabType::Plamo3, SpecialTokens { pad: Some(3), ..spm }),
        "test" => (VocabType::Test, none),
        _ => return Err(Error::UnknownTokenizer(model.into())),
    })
}

fn find_pre_tokenizer(metadata: Metadata, model: &str) -> Result<&'static PreTokenizer, Error> {
    let name = match metadata.string("pre")? {
        _ if model == "gemma4" => model,
        None | Some("") => {
            log::warn!("the model names no pre-tokenizer, so text may be split wrongly; convert it again");
            "default"
        }
        Some(name) => name,
    };
    PreTokenizer::named(name).ok_or_else(|| Error::UnknownPreTokenizer(name.into()))
}
