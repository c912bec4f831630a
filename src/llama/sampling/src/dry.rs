//! DRY, "don't repeat yourself": discourages the token that would lengthen a repetition of earlier text.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use indexmap::IndexSet;
use llama_tokenizer::{Specials, Vocab};

use crate::{Candidates, Sampler, Token};

/// DRY's sequence breakers: token sequences that a repetition does not reach across, by their first token.
#[derive(Default)]
pub struct SequenceBreakers(HashMap<Token, Vec<Vec<Token>>>);

impl SequenceBreakers {
    /// More texts than this are ignored.
    pub const MAX_TEXTS: usize = 64;
    const MAX_BYTES: usize = 40;
    const MAX_TAIL: usize = 20;

    pub fn add(&mut self, first: Token, tail: &[Token]) {
        let tails = self.0.entry(first).or_default();
        if !tails.iter().any(|known| known == tail) {
            tails.push(tail.to_vec());
        }
    }

    /// Finds every way in which each text can start inside a token.
    pub fn from_texts<'a>(
        vocab: &Vocab,
        texts: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<Self, llama_tokenizer::Error> {
        let clipped =
            texts.into_iter().filter(|text| !text.is_empty()).map(|text| &text[..text.len().min(Self::MAX_BYTES)]);
        let mut texts: IndexSet<&[u8]> = clipped.collect();
        if texts.len() > Self::MAX_TEXTS {
            log::warn!("only the first {} of {} DRY sequence breakers are used", Self::MAX_TEXTS, texts.len());
            texts.truncate(Self::MAX_TEXTS);
        }
        let mut breakers = Self::default();
        if texts.is_empty() {
            return Ok(breakers);
        }
        for token in 0..vocab.len() as Token {
            let word = vocab.detokenize(&[token], Specials { add_special: false, parse_special: true })?;
            for text in &texts {
                let starts = || memchr::memchr_iter(text[0], &word).map(|at| &word[at..]);
                if starts().any(|rest| rest.starts_with(text)) {
                    breakers.add(token, &[]);
                    continue;
                }
                for rest in starts().filter_map(|start| text.strip_prefix(start)) {
                    let tail = vocab.tokenize(rest, Specials::NONE)?;
                    breakers.add(token, &tail[..tail.len().min(Self::MAX_TAIL)]);
                }
            }
        }
        Ok(breakers)
    }

    fn tails(&self, first: Token) -> &[Vec<Token>] {
        self.0.get(&first).map_or(&[], Vec::as_slice)
    }

    /// How many tokens have come since the last breaker. `history` has the newest first.
    fn distance(&self, history: &[Token]) -> usize {
        let ends_at = |(age, &token): (usize, &Token)| {
            let follows = |tail: &&Vec<Token>| history[..age].iter().rev().take(tail.len()).eq(*tail);
            self.tails(token).iter().filter(follows).map(|tail| age - tail.len()).min()
        };
        history.iter().enumerate().find_map(ends_at).unwrap_or(history.len())
    }
}

/// A token that would follow a repetition of `n` tokens loses `multiplier * base^(n - allowed_length)`.
#[derive(Clone)]
pub struct Dry {
    multiplier: f32,
    base: f32,
    allowed_length: i64,
    penalty_last_n: usize,
    breakers: Arc<SequenceBreakers>,
    /// The newest first.
    history: VecDeque<Token>,
}

impl Dry {
    pub fn new(multiplier: f32, base: f32, allowed_length: i32, penalty_last_n: usize) -> Self {
        Self {
            multiplier,
            base,
            allowed_length: allowed_length.into(),
            penalty_last_n,
            breakers: Arc::default(),
            history: VecDeque::new(),
        }
    }

    pub fn with_breakers(self, breakers: SequenceBreakers) -> Self {
        Self { breakers: Arc::new(breakers), ..self }
    }
}

/// For each shift, the length of the common prefix of a sequence and its shifted self: the Z algorithm, in linear time.
fn z_array(sequence: &[Token]) -> Vec<usize> {
    let mut lengths = vec![0; sequence.len()];
    // The match that reaches furthest so far.
    let mut known = 0..0;
    for shift in 1..sequence.len() {
        let at_least = if shift < known.end { lengths[shift - known.start].min(known.end - shift) } else { 0 };
        let more = sequence[at_least..].iter().zip(&sequence[shift + at_least..]).take_while(|(a, b)| a == b).count();
        lengths[shift] = at_least + more;
        if shift + lengths[shift] > known.end {
            known = shift..shift + lengths[shift];
        }
    }
    lengths
}

impl Sampler for Dry {
    fn apply(&mut self, candidates: &mut Candidates) {
        let history = &*self.history.make_contiguous();
        let limit = self.breakers.distance(history);
        if history.len() as i64 <= self.allowed_length || (limit as i64) < self.allowed_length {
            return;
        }
        let mut excesses = HashMap::<Token, i64>::default();
        // The token that followed each earlier occurrence is one nearer the front.
        for (&next, &len) in history.iter().zip(z_array(history).iter().skip(1)) {
            let excess = len.min(limit) as i64 - self.allowed_length;
            if excess >= 0 && !self.breakers.tails(next).iter().any(Vec::is_empty) {
                excesses.entry(next).and_modify(|most| *most = excess.max(*most)).or_insert(excess);
            }
        }
        let before_overflow = (f32::MAX.ln() / self.base.ln()).max(1.0) as i64;
        candidates.adjust(&excesses, |logit, &excess| {
            logit - (f64::from(self.multiplier) * f64::from(self.base).powf(excess.min(before_overflow) as f64)) as f32
        });
    }

    fn accept(&mut self, token: Token) {
        self.history.push_front(token);
        self.history.truncate(self.penalty_last_n);
    }

    fn reset(&mut self) {
        self.history.clear();
    }

    fn is_noop(&self) -> bool {
        self.multiplier == 0.0 || self.base < 1.0 || self.penalty_last_n == 0
    }
}
