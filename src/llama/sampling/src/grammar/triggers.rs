//! What wakes a lazy grammar.

use regress::Regex;

use super::GrammarError;
use crate::Token;

/// A grammar with triggers leaves the text alone until one of them comes.
pub struct Triggers {
    patterns: Vec<Regex>,
    tokens: Vec<Token>,
}

/// Patterns match bytes, since a token may end inside a character. The engine gets each byte as a character.
fn widen(bytes: &[u8]) -> impl Iterator<Item = char> {
    bytes.iter().map(|&byte| char::from(byte))
}

impl Triggers {
    /// The most bytes in a pattern.
    pub const MAX_LEN: usize = 64 << 10;
    /// The most `|` in a pattern. The engine recurses on each, and itself limits only the nesting of groups.
    pub const MAX_BARS: usize = 1000;

    /// The grammar applies from a pattern's first group that is not empty, or else from the start of the match.
    pub fn new(patterns: &[&[u8]], tokens: &[Token]) -> Result<Self, GrammarError> {
        let compile = |&pattern: &&[u8]| {
            if pattern.len() > Self::MAX_LEN || pattern.iter().filter(|&&byte| byte == b'|').count() > Self::MAX_BARS {
                return Err(GrammarError::TriggerTooLong);
            }
            let mut source = String::from_iter(widen(pattern));
            // The anchors hold for every alternative between them.
            if source.starts_with('^') && source.ends_with('$') {
                source = format!("^(?:{source})$");
            }
            Regex::new(&source).map_err(|error| GrammarError::Trigger {
                pattern: String::from_utf8_lossy(pattern).into(),
                cause: error.text,
            })
        };
        Ok(Self { patterns: patterns.iter().map(compile).collect::<Result<_, _>>()?, tokens: tokens.to_vec() })
    }

    fn start_in(&self, text: &str) -> Option<usize> {
        let found = self.patterns.iter().find_map(|pattern| pattern.find(text))?;
        Some(found.captures.iter().flatten().find(|group| !group.is_empty()).unwrap_or(&found.range).start)
    }
}

/// The text that has come while the grammar sleeps.
#[derive(Clone, Default)]
pub struct Backlog {
    text: String,
    /// Each token, with where it ends.
    tokens: Vec<(Token, usize)>,
}

impl Backlog {
    /// If this token wakes the grammar: the tokens that it applies to, with their pieces. The first may be cut.
    pub fn push(&mut self, triggers: &Triggers, token: Token, piece: &[u8]) -> Option<Vec<(Token, Vec<u8>)>> {
        if triggers.tokens.contains(&token) {
            return Some(vec![(token, piece.to_vec())]);
        }
        self.text.extend(widen(piece));
        self.tokens.push((token, self.text.len()));
        let mut start = triggers.start_in(&self.text)?;
        let covered = &self.tokens[self.tokens.partition_point(|&(_, end)| end <= start)..];
        let with_piece = |&(token, end): &(Token, usize)| {
            (token, self.text[std::mem::replace(&mut start, end)..end].chars().map(|c| c as u8).collect())
        };
        Some(covered.iter().map(with_piece).collect())
    }
}
