//! Logit bias, and the repetition, frequency and presence penalties.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::graph::BackendSampler;
use crate::{Candidates, Sampler, Token};

/// Adds a constant to some tokens' logits.
#[derive(Clone)]
pub struct LogitBias {
    pub(crate) n_vocab: usize,
    pub(crate) biases: HashMap<Token, f32>,
}

impl LogitBias {
    /// Several biases of one token add up.
    pub fn new(n_vocab: usize, entries: impl IntoIterator<Item = (Token, f32)>) -> Self {
        let mut biases = HashMap::default();
        for (token, bias) in entries {
            *biases.entry(token).or_default() += bias;
        }
        Self { n_vocab, biases }
    }
}

impl Sampler for LogitBias {
    fn apply(&mut self, candidates: &mut Candidates) {
        candidates.adjust(&self.biases, |logit, bias| logit + bias);
    }

    fn is_noop(&self) -> bool {
        self.biases.is_empty()
    }

    fn backend_sampler(&mut self) -> Option<BackendSampler<'_>> {
        Some(BackendSampler::LogitBias(self))
    }
}

/// Penalizes the tokens that are among the `last_n` accepted.
#[derive(Clone, Default)]
pub struct Penalties {
    pub(crate) n_vocab: usize,
    pub(crate) last_n: usize,
    /// Divides a positive logit, and multiplies a negative one.
    pub(crate) repeat: f32,
    /// Subtracted for each occurrence.
    pub(crate) frequency: f32,
    /// Subtracted once.
    pub(crate) presence: f32,
    recent: VecDeque<Token>,
    pub(crate) counts: HashMap<Token, u32>,
}

impl Penalties {
    pub fn new(n_vocab: usize, last_n: usize, repeat: f32, frequency: f32, presence: f32) -> Self {
        Self { n_vocab, last_n, repeat, frequency, presence, ..Self::default() }
    }
}

impl Sampler for Penalties {
    fn apply(&mut self, candidates: &mut Candidates) {
        candidates.adjust(&self.counts, |logit, &count| {
            let scaled = if logit <= 0.0 { logit * self.repeat } else { logit / self.repeat };
            scaled - (count as f32 * self.frequency + self.presence)
        });
    }

    fn accept(&mut self, token: Token) {
        self.recent.push_back(token);
        *self.counts.entry(token).or_default() += 1;
        if self.recent.len() > self.last_n
            && let Some(oldest) = self.recent.pop_front()
            && let Some(count @ 2..) = self.counts.remove(&oldest)
        {
            self.counts.insert(oldest, count - 1);
        }
    }

    fn reset(&mut self) {
        self.recent.clear();
        self.counts.clear();
    }

    fn is_noop(&self) -> bool {
        self.last_n == 0 || (self.repeat, self.frequency, self.presence) == (1.0, 0.0, 0.0)
    }

    fn backend_sampler(&mut self) -> Option<BackendSampler<'_>> {
        // Callers that were built for an earlier llama.cpp do not give the vocabulary's size.
        if self.n_vocab > 0 { Some(BackendSampler::Penalties(self)) } else { None }
    }
}
