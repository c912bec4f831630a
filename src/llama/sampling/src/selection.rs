//! The greedy and dist samplers, which select a token.

use crate::graph::BackendSampler;
use crate::{Candidates, Random, Sampler, Token};

/// Selects the likeliest.
#[derive(Clone)]
pub struct Greedy;

impl Sampler for Greedy {
    fn apply(&mut self, candidates: &mut Candidates) {
        let best = candidates.argmax();
        let is_valid = candidates.get(best).is_some_and(|it| !it.logit.is_nan());
        candidates.selected = is_valid.then_some(best);
    }

    fn backend_sampler(&mut self) -> Option<BackendSampler<'_>> {
        Some(BackendSampler::Greedy)
    }
}

/// Selects at random, in proportion to the probabilities.
#[derive(Clone)]
pub struct Dist {
    random: Random,
    /// A graph with several outputs draws from this copy, since only the outputs that get accepted may count.
    ahead: Random,
    n_unaccepted: usize,
}

impl Dist {
    pub fn new(random: Random) -> Self {
        Self { ahead: random.clone(), random, n_unaccepted: 0 }
    }

    /// Rewinds the random numbers that were drawn for outputs that were not accepted.
    pub fn roll_back(&mut self) {
        self.ahead = self.random.clone();
        self.n_unaccepted = 0;
    }

    pub(crate) fn uniform_for_graph(&mut self, is_tentative: bool) -> f32 {
        self.n_unaccepted += usize::from(is_tentative);
        let random = if is_tentative { &mut self.ahead } else { &mut self.random };
        random.next_f64() as f32
    }
}

impl Sampler for Dist {
    fn apply(&mut self, candidates: &mut Candidates) {
        candidates.selected = None;
        if !candidates.is_empty() {
            candidates.exp_logits();
            let (index, sum) = self.random.pick(candidates);
            for candidate in candidates.iter_mut() {
                candidate.p = (f64::from(candidate.p) / sum) as f32;
            }
            candidates.selected = (sum > 0.0).then_some(index);
        }
    }

    fn accept(&mut self, _: Token) {
        if self.n_unaccepted > 0 {
            self.n_unaccepted -= 1;
            self.random.next_f64();
        }
    }

    fn reset(&mut self) {
        self.random.reset();
        self.roll_back();
    }

    fn seed(&self) -> Option<u32> {
        Some(self.random.seed)
    }

    fn backend_sampler(&mut self) -> Option<BackendSampler<'_>> {
        Some(BackendSampler::Dist(self))
    }
}
