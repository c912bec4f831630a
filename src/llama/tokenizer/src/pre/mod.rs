//! Pre-tokenizers: how each family of byte-pair vocabularies splits text into words before merging.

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
    /// Bytes, as GPT-2 spells them.
    Bytes,
    Characters,
    /// Characters, with a mark for the space.
    MarkedSpaces,
    /// Lowercase characters, with one space for any run of white space. Those not in the vocabulary are unknown.
    Folded,
}

bitflags::bitflags! {
    /// What else the name of a pre-tokenizer says about the model.
    #[derive(Clone, Copy)]
    pub struct Trait: u16 {
        /// Decoded text loses the spaces before punctuation.
        const TIDY = 1;
        /// A word that is a token is taken whole, whatever the merges would make of it.
        const WHOLE_WORDS = 1 << 1;
        /// The same, for runs of newlines only.
        const WHOLE_NEWLINES = 1 << 2;
        /// A text starts with a beginning-of-text token, unless the file says otherwise.
        const BOS = 1 << 3;
        /// The same, whatever the file says.
        const ALWAYS_BOS = 1 << 4;
        const NO_DEFAULT_BOS = 1 << 5;
        const SEPARATOR = 1 << 6;
        /// The token that names the next speaker ends a generation.
        const SPEAKERS_END_TURNS = 1 << 7;
        /// A zero-width non-joiner after `[` or `<` only keeps text from looking like a control token.
        const ESCAPED_BRACKETS = 1 << 8;
        const KEEPS_CASE = 1 << 9;
        /// Each line starts with a space mark.
        const MARKED_LINES = 1 << 10;
    }
}

pub struct PreTokenizer {
    /// Values of `tokenizer.ggml.pre`, divided by spaces.
    names: &'static str,
    /// Each splits the words of the one before.
    stages: &'static [Stage],
    pub alphabet: Alphabet,
    pub traits: Trait,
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
