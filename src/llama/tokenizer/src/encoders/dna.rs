//! The `hybriddna` tokenizer: BPE for text, and one token for each 6-mer of DNA.

use ggml_gguf::Strings;
use memchr::memmem;

use super::{Bpe, EncodeState, Encoder};
use crate::Token;
use crate::fallible::{FallibleVec, Result};
use crate::tokens::Tokens;
use crate::unicode::decode_lossy;

const OPEN: &str = "<dna>";
const CLOSE: &str = "</dna>";
const BASES_PER_TOKEN: usize = 6;
/// Ends the text of a DNA token, to tell it from an ordinary one with the same letters.
const SUFFIX: &str = "\u{E000}";

pub struct Tags {
    open: Token,
    close: Token,
    invalid: Token,
}

pub struct Dna {
    text: Bpe,
    tags: Tags,
    /// Fills the last token of a stretch.
    padding: char,
    /// Whether stretches without tags are recognised too.
    finds_untagged: bool,
}

fn is_base(byte: &u8) -> bool {
    b"ACGT".contains(byte)
}

impl Dna {
    pub fn tags(tokens: &Tokens) -> Option<Tags> {
        Some(Tags { open: tokens.find(OPEN)?, close: tokens.find(CLOSE)?, invalid: tokens.find("<oov>")? })
    }

    pub fn new(text: Bpe, tags: Tags, tokens: &Tokens, finds_untagged: bool) -> Self {
        let padding = if tokens.find(format!("ANNNNN{SUFFIX}")).is_some() { 'N' } else { 'A' };
        Self { text, tags, padding, finds_untagged }
    }

    /// The tokens' texts without suffix and padding.
    pub fn shown_texts(tokens: &Tokens) -> Strings {
        let shown = |text| {
            let Some(bases) = <[u8]>::strip_suffix(text, SUFFIX.as_bytes()) else { return text };
            bases.iter().rposition(|&base| base != b'N').map_or(bases, |last| &bases[..=last])
        };
        tokens.texts().iter().map(shown).collect()
    }

    fn encode_bases(&self, bases: &[u8], state: &mut EncodeState) -> Result<()> {
        let bases = decode_lossy(bases)?;
        let mut bases = bases.trim().chars().map(|c| c.to_ascii_uppercase()).peekable();
        let mut group = String::new();
        while bases.peek().is_some() {
            group.clear();
            group.extend(bases.by_ref().take(BASES_PER_TOKEN));
            let token = if group.as_bytes().iter().all(is_base) {
                group.extend(std::iter::repeat_n(self.padding, BASES_PER_TOKEN - group.len()));
                group.push_str(SUFFIX);
                state.tokens.find(&group)
            } else {
                None
            };
            state.out.try_push(token.unwrap_or(self.tags.invalid))?;
        }
        Ok(())
    }

    fn encode_untagged(&self, text: &[u8], state: &mut EncodeState) -> Result<()> {
        if !self.finds_untagged {
            return self.text.encode_text(text, state);
        }
        let text = join_groups(text)?;
        let is_code = |byte: &u8| b"ACGTRYSWKMBDHVN".contains(&byte.to_ascii_uppercase());
        let mut start = 0;
        let mut at = 0;
        for run in text.chunk_by(|a, b| is_code(a) == is_code(b)) {
            let ambiguous = run.iter().filter(|byte| !is_base(&byte.to_ascii_uppercase())).count();
            let shortest = if ambiguous == 0 { 6 } else { (5 * ambiguous).max(12) };
            if run.len() >= shortest {
                self.text.encode_text(&text[start..at], state)?;
                state.out.try_push(self.tags.open)?;
                self.encode_bases(run, state)?;
                state.out.try_push(self.tags.close)?;
                start = at + run.len();
            }
            at += run.len();
        }
        self.text.encode_text(&text[start..], state)
    }
}

/// Removes the blanks from DNA that is printed in six or more groups of up to five bases, and twelve bases in all.
fn join_groups(text: &[u8]) -> Result<Vec<u8>> {
    let is_blank = |byte: &u8| matches!(byte, b' ' | b'\t');
    let count = |from: usize, class: fn(&u8) -> bool| text[from..].iter().take_while(|byte| class(byte)).count();
    let mut joined = Vec::new();
    let mut at = 0;
    joined.try_reserve_exact(text.len())?;
    while at < text.len() {
        let mut end = at;
        let mut next = at;
        let mut n_groups = 0;
        let mut n_bases = 0;
        while let len @ 1..=5 = count(next, u8::is_ascii_alphabetic)
            && text[next..next + len].iter().all(is_base)
        {
            end = next + len;
            n_groups += 1;
            n_bases += len;
            next = end + count(end, is_blank);
        }
        end = end.max(at + count(at, u8::is_ascii_alphabetic).max(1));
        let is_dna = n_groups >= 6 && n_bases >= 12;
        joined.extend(text[at..end].iter().filter(|byte| !(is_dna && is_blank(byte))));
        at = end;
    }
    Ok(joined)
}

impl Encoder for Dna {
    fn encode(&self, text: &[u8], mut state: EncodeState) -> Result<()> {
        let mut start = 0;
        for end in memmem::find_iter(text, CLOSE).chain([text.len()]) {
            let stretch = &text[start..end];
            let is_closed = end < text.len();
            match memmem::find(stretch, OPEN.as_bytes()) {
                Some(open) => {
                    self.encode_untagged(&stretch[..open], &mut state)?;
                    state.out.try_push(self.tags.open)?;
                    self.encode_bases(&stretch[open + OPEN.len()..], &mut state)?;
                }
                None if is_closed => self.encode_bases(stretch, &mut state)?,
                None => self.encode_untagged(stretch, &mut state)?,
            }
            state.out.try_extend(is_closed.then_some(self.tags.close))?;
            start = end + CLOSE.len();
        }
        Ok(())
    }
}
