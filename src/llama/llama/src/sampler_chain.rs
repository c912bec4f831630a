//! Samplers that run one after another.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use llama_sampling::{Candidates, Sampler};

use crate::{Context, NextToken, Token};

/// What a chain has done since it was made, or since this was reset.
#[derive(Clone, Copy, Debug, Default)]
pub struct SamplerPerf {
    /// Zero unless the chain is timed.
    pub time: Duration,
    pub n_accepted: usize,
}

/// A list of samplers, the last of which should select a token.
///
/// The C layer's members are `llama_sampler` pointers in place of boxes, since a program may bring its own.
#[derive(Clone)]
pub struct SamplerChain<S = Box<dyn Sampler>> {
    members: Vec<S>,
    /// How many of the first members run on the backend, inside the context's graph.
    n_on_backend: usize,
    is_timed: bool,
    pub perf: SamplerPerf,
}

impl<S> Default for SamplerChain<S> {
    fn default() -> Self {
        Self::new(false)
    }
}

impl<S> SamplerChain<S> {
    pub fn new(is_timed: bool) -> Self {
        Self { members: Vec::new(), n_on_backend: 0, is_timed, perf: SamplerPerf::default() }
    }

    pub fn members(&self) -> &[S] {
        &self.members
    }

    pub fn push(&mut self, member: S) {
        self.members.push(member);
    }

    pub fn remove(&mut self, index: usize) -> Option<S> {
        if index < self.n_on_backend {
            self.n_on_backend -= 1;
        }
        (index < self.members.len()).then(|| self.members.remove(index))
    }

    pub fn n_on_backend(&self) -> usize {
        self.n_on_backend
    }

    pub fn set_n_on_backend(&mut self, count: usize) {
        self.n_on_backend = count.min(self.members.len());
    }

    pub fn is_timed(&self) -> bool {
        self.is_timed
    }

    /// The start of some work, for [`stop_timer`](Self::stop_timer).
    pub fn start_timer(&self) -> Option<Instant> {
        self.is_timed.then(Instant::now)
    }

    pub fn stop_timer(&mut self, start: Option<Instant>) {
        self.perf.time += start.map_or(Duration::ZERO, |start| start.elapsed());
    }
}

impl SamplerChain {
    /// Appends a sampler.
    pub fn then(mut self, sampler: impl Sampler + 'static) -> Self {
        if !sampler.is_noop() {
            self.push(Box::new(sampler));
        }
        self
    }

    /// Selects a token from output `index` of the context's last batch, and accepts it. -1 is the last output.
    pub fn sample(&mut self, context: &Context, index: i32) -> Result<Token> {
        let token = match context.next_token(index)? {
            NextToken::Selected(token) => token,
            NextToken::Among(mut list) => {
                let mut candidates = Candidates::new(&mut list);
                self.apply(&mut candidates);
                candidates.selected_token().context("no token was selected; a chain must end with dist or greedy")?
            }
        };
        self.accept(token);
        Ok(token)
    }
}

impl Sampler for SamplerChain {
    fn apply(&mut self, candidates: &mut Candidates) {
        let start = self.start_timer();
        for member in &mut self.members[self.n_on_backend..] {
            member.apply(candidates);
        }
        self.stop_timer(start);
    }

    fn accept(&mut self, token: Token) {
        let start = self.start_timer();
        for member in &mut self.members {
            member.accept(token);
        }
        self.stop_timer(start);
        self.perf.n_accepted += 1;
    }

    fn reset(&mut self) {
        for member in &mut self.members {
            member.reset();
        }
    }

    fn seed(&self) -> Option<u32> {
        self.members.iter().rev().find_map(|member| member.seed())
    }
}
