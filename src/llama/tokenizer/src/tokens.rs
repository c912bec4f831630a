//! The table of tokens: text, score and attributes.

use ggml_gguf::{Array, Strings, Value};

use crate::index::{Index, Prefer};
use crate::metadata::{Metadata, missing};
use crate::{Error, Token};

bitflags::bitflags! {
    /// What sort of token it is. The bits are those of `llama_token_attr`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Attributes: u16 {
        const UNKNOWN = 1;
        const UNUSED = 1 << 1;
        const NORMAL = 1 << 2;
        const CONTROL = 1 << 3;
        const USER_DEFINED = 1 << 4;
        const BYTE = 1 << 5;
        /// It strips the white space before it.
        const LSTRIP = 1 << 7;
        /// It strips the white space after it.
        const RSTRIP = 1 << 8;

        /// Read from text, and written to it, only on request.
        const HIDDEN = Self::UNKNOWN.bits() | Self::CONTROL.bits();
        /// Cut out of a text before the rest is encoded.
        const SPECIAL = Self::HIDDEN.bits() | Self::USER_DEFINED.bits();
    }
}

impl Attributes {
    /// From an element of `tokenizer.ggml.token_type`.
    fn from_type(ty: i32) -> Self {
        match ty {
            1 => Self::NORMAL,
            2 => Self::UNKNOWN,
            3 => Self::CONTROL,
            4 => Self::USER_DEFINED,
            5 => Self::UNUSED,
            6 => Self::BYTE,
            _ => Self::empty(),
        }
    }
}

#[derive(Default)]
pub struct Tokens {
    texts: Strings,
    index: Option<Index>,
    /// Empty if the file has none.
    scores: Vec<f32>,
    pub attributes: Vec<Attributes>,
}

impl Tokens {
    pub fn load(metadata: Metadata) -> Result<Self, Error> {
        let texts = metadata.strings("tokens")?.ok_or_else(|| missing("tokens"))?;
        let len = texts.len();
        let scores = metadata.read("scores", "an array with a number for each token", |value| match value {
            Value::Array(Array::I32(scores)) => Some(scores.get(..len)?.iter().map(|&score| score as f32).collect()),
            _ => Some(value.as_slice::<f32>()?.get(..len)?.to_vec()),
        })?;
        let attributes = metadata.read("token_type", "an array with an i32 for each token", |value| {
            Some(value.as_slice::<i32>()?.get(..len)?.iter().copied().map(Attributes::from_type).collect())
        })?;
        let texts = name_empty_tokens(texts);
        let index = Index::new(&texts, Prefer::Last)?;
        if index.n_repeated > 0 {
            log::warn!("{} tokens repeat the text of another; the last of each is used", index.n_repeated);
        }
        let attributes = attributes.unwrap_or_else(|| vec![Attributes::NORMAL; len]);
        Ok(Self { texts, index: Some(index), scores: scores.unwrap_or_default(), attributes })
    }

    pub fn texts(&self) -> &Strings {
        &self.texts
    }

    pub fn len(&self) -> usize {
        self.attributes.len()
    }

    pub fn find(&self, text: impl AsRef<[u8]>) -> Option<Token> {
        self.index.as_ref()?.find(text.as_ref()).map(|index| index as Token)
    }

    /// The token written `<0xXX>`.
    pub fn find_byte(&self, byte: u8) -> Option<Token> {
        let digit = |nibble: u8| b"0123456789ABCDEF"[usize::from(nibble)];
        self.find([b'<', b'0', b'x', digit(byte >> 4), digit(byte & 15), b'>'])
    }

    pub fn text(&self, token: Token) -> &[u8] {
        self.texts().get(token as usize).unwrap_or_default()
    }

    pub fn score(&self, token: Token) -> f32 {
        self.scores.get(token as usize).copied().unwrap_or_default()
    }

    pub fn attributes(&self, token: Token) -> Attributes {
        self.attributes.get(token as usize).copied().unwrap_or_default()
    }

    /// The tokens that have any of these attributes.
    pub fn with(&self, any: Attributes) -> impl Iterator<Item = Token> {
        (0..).zip(&self.attributes).filter(move |(_, its)| its.intersects(any)).map(|(token, _)| token)
    }
}

/// An empty token would match everywhere.
fn name_empty_tokens(texts: &Strings) -> Strings {
    if texts.iter().all(|text| !text.is_empty()) {
        return texts.clone();
    }
    let mut named = Strings::default();
    for (index, text) in texts.iter().enumerate() {
        match text {
            [] => named.push(format!("[EMPTY_{index}]")),
            _ => named.push(text),
        }
    }
    named
}
