//! Pre-tokenizers: how each family of BPE vocabularies splits text into words before merging.

mod rules;
mod scripts;
mod stages;
mod table;
#[cfg(test)]
mod tests;

use stages::{Emit, Stage};

/// What the merges of a vocabulary start from.
#[derive(Clone, Copy, PartialEq)]
pub enum Alphabet {
    /// Byte-level BPE, as in GPT-2.
    Bytes,
    Characters,
    /// Characters, with U+2581 for the space.
    EscapedSpaces,
    /// Lowercase characters, with one space for any run of white space. Those not in the vocabulary are unknown.
    Folded,
}

bitflags::bitflags! {
    /// What else the name of a pre-tokenizer says about the model.
    #[derive(Clone, Copy)]
    pub struct PreFlags: u16 {
        /// Decoded text loses the spaces before punctuation.
        const CLEAN_SPACES = 1;
        /// A word that is a token is taken whole, whatever the merges would make of it.
        const IGNORE_MERGES = 1 << 1;
        /// The same, for runs of newlines only.
        const IGNORE_MERGES_OF_NEWLINES = 1 << 2;
        /// BOS is added, unless the file says otherwise.
        const ADD_BOS = 1 << 3;
        /// The same, whatever the file says.
        const FORCE_BOS = 1 << 4;
        const NO_DEFAULT_BOS = 1 << 5;
        const ADD_SEP = 1 << 6;
        /// The token that names the next role is an EOG (end of generation) token.
        const ROLE_TOKENS_ARE_EOG = 1 << 7;
        /// A zero-width non-joiner after `[` or `<` only keeps text from looking like a control token.
        const ESCAPED_BRACKETS = 1 << 8;
        const KEEPS_CASE = 1 << 9;
        /// Each line starts with an escaped space.
        const MARKED_LINES = 1 << 10;
    }
}

pub struct PreTokenizer {
    /// Values of `tokenizer.ggml.pre`, divided by spaces.
    names: &'static str,
    /// Each splits the words of the one before.
    stages: &'static [Stage],
    pub alphabet: Alphabet,
    pub flags: PreFlags,
}

impl PreTokenizer {
    pub fn named(name: &str) -> Option<&'static Self> {
        table::ALL.iter().find(|pre| pre.names.split(' ').any(|its| its == name))
    }

    pub fn split<'a>(&self, text: &'a str, emit: Emit<'_, 'a>) {
        split_in_stages(self.stages, text, emit);
    }
}

fn split_in_stages<'a>(stages: &[Stage], text: &'a str, emit: Emit<'_, 'a>) {
    match stages {
        [] => emit(text),
        [last] => last(text, emit),
        [first, later @ ..] => first(text, &mut |word| split_in_stages(later, word, emit)),
    }
}

/// The values that `tokenizer.ggml.pre` may have.
pub fn pre_tokenizer_names() -> impl Iterator<Item = &'static str> {
    table::ALL.iter().flat_map(|pre| pre.names.split(' '))
}
