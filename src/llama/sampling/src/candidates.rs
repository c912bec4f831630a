//! The list of candidate tokens that samplers work on: llama.cpp's `llama_token_data_array`.

use std::cmp::Ordering;
use std::ops::{Deref, DerefMut};

use foldhash::HashMap;

use crate::Token;

/// Laid out as `llama_token_data`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    pub id: Token,
    pub logit: f32,
    /// The probability, as of the last sampler that needed it.
    pub p: f32,
}

impl Candidate {
    pub fn from_logits(logits: &[f32]) -> impl Iterator<Item = Self> {
        logits.iter().enumerate().map(|(id, &logit)| Self { id: id as Token, logit, p: 0.0 })
    }

    /// The logit, with NaN as the least likely.
    fn rank(&self) -> f32 {
        self.logit.max(f32::NEG_INFINITY)
    }

    fn by_descending_logit(&self, other: &Self) -> Ordering {
        other.rank().total_cmp(&self.rank()).then(self.id.cmp(&other.id))
    }
}

/// The tokens that can still be sampled. The list only ever shrinks at its end.
pub struct Candidates<'a> {
    list: &'a mut [Candidate],
    pub selected: Option<usize>,
    /// Whether logits descend.
    pub sorted: bool,
}

impl<'a> Candidates<'a> {
    pub fn new(list: &'a mut [Candidate]) -> Self {
        Self { list, selected: None, sorted: false }
    }

    pub fn selected_token(&self) -> Option<Token> {
        Some(self.get(self.selected?)?.id)
    }

    /// Keeps `len` candidates, and at least one.
    pub(crate) fn truncate(&mut self, len: usize) {
        let len = len.max(1).min(self.len());
        self.list = &mut std::mem::take(&mut self.list)[..len];
    }

    /// Keeps those that pass, in order. If none does, it keeps the first.
    pub(crate) fn retain(&mut self, keep: impl Fn(&Candidate) -> bool) {
        let mut kept = 0;
        for index in 0..self.len() {
            if keep(&self[index]) {
                self[kept] = self[index];
                kept += 1;
            }
        }
        self.truncate(kept);
    }

    /// The index of the first candidate with the highest logit.
    pub(crate) fn argmax(&self) -> usize {
        let mut argmax = 0;
        let mut highest = f32::NEG_INFINITY;
        for (index, candidate) in self.iter().enumerate() {
            if candidate.logit > highest {
                // Rare, and a branch keeps the comparisons from waiting on each other.
                (argmax, highest) = std::hint::black_box((index, candidate.logit));
            }
        }
        argmax
    }

    pub(crate) fn highest_logit(&self) -> f32 {
        self.get(self.argmax()).map_or(f32::NEG_INFINITY, Candidate::rank)
    }

    /// Puts the `k` likeliest first, in order, and leaves the others behind them.
    pub(crate) fn partial_sort(&mut self, k: usize) {
        if self.sorted || k == 0 {
            return;
        }
        let mut n_kept = self.len();
        let room = k.saturating_mul(2).max(64);
        if room < self.len() {
            // One pass gathers whatever beats the k-th best so far, which soon is next to nothing.
            let list = &mut *self.list;
            let kth_logit =
                |front: &mut [Candidate]| front.select_nth_unstable_by(k - 1, Candidate::by_descending_logit).1.rank();
            let mut threshold = kth_logit(&mut list[..room]);
            let mut at = room;
            n_kept = k;
            while let Some(skipped) = list[at..].iter().position(|candidate| candidate.logit > threshold) {
                list.swap(n_kept, at + skipped);
                at += skipped + 1;
                n_kept += 1;
                if n_kept == room {
                    threshold = kth_logit(&mut list[..room]);
                    n_kept = k;
                }
            }
        }
        self[..n_kept].sort_unstable_by(Candidate::by_descending_logit);
        self.sorted = n_kept == self.len();
    }

    pub(crate) fn sort(&mut self) {
        self.partial_sort(self.len());
    }

    /// Keeps the `k` likeliest, in order.
    pub(crate) fn keep_top(&mut self, k: usize) {
        self.partial_sort(k.max(1));
        self.truncate(k);
        self.sorted = true;
    }

    /// Sets each `p` to `exp(logit - max)`, the numerator of the softmax. Infinite and NaN logits give finite values.
    pub(crate) fn exp_logits(&mut self) {
        let highest = self.highest_logit();
        for candidate in self.iter_mut() {
            candidate.p = match candidate.logit {
                logit if logit == highest => 1.0,
                logit if logit > f32::NEG_INFINITY => (logit - highest).exp(),
                _ => 0.0,
            };
        }
    }

    pub(crate) fn normalize(&mut self) {
        let sum: f32 = self.iter().map(|candidate| candidate.p).sum();
        for candidate in self.iter_mut() {
            candidate.p /= sum;
        }
    }

    pub(crate) fn softmax(&mut self) {
        self.exp_logits();
        self.normalize();
    }

    pub(crate) fn entropy(&self) -> f32 {
        self.iter().filter(|candidate| candidate.p > 0.0).map(|candidate| -candidate.p * candidate.p.ln()).sum()
    }

    /// Changes the logits of the tokens that have an entry.
    pub(crate) fn adjust<V>(&mut self, entries: &HashMap<Token, V>, change: impl Fn(f32, &V) -> f32) {
        // In a whole vocabulary each token is at its own index, and nothing need be searched.
        let is_in_place = |&token: &Token| self.get(token as usize).is_some_and(|candidate| candidate.id == token);
        if entries.keys().all(is_in_place) {
            for (&token, value) in entries {
                self[token as usize].logit = change(self[token as usize].logit, value);
            }
        } else {
            for candidate in self.iter_mut() {
                if let Some(value) = entries.get(&candidate.id) {
                    candidate.logit = change(candidate.logit, value);
                }
            }
        }
        self.sorted = false;
    }
}

impl Deref for Candidates<'_> {
    type Target = [Candidate];

    fn deref(&self) -> &[Candidate] {
        self.list
    }
}

impl DerefMut for Candidates<'_> {
    fn deref_mut(&mut self) -> &mut [Candidate] {
        self.list
    }
}
