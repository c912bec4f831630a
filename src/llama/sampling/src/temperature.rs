//! Temperature, fixed or dynamic.

use crate::graph::BackendSampler;
use crate::{Candidates, Sampler};

/// Divides the logits. At 0 or below, only the likeliest stays possible.
///
/// With a `delta` it is dynamic temperature: up to that much lower when the entropy is low, and higher when it is high
/// (arXiv 2309.02772).
#[derive(Clone, Copy)]
pub struct Temperature {
    pub temp: f32,
    pub delta: f32,
    /// Applied to the entropy, as a share of the highest possible.
    pub exponent: f32,
}

impl Temperature {
    pub fn fixed(temp: f32) -> Self {
        Self { temp, delta: 0.0, exponent: 1.0 }
    }

    /// The lowest divisor, and how far above it the highest is.
    pub(crate) fn range(self) -> (f32, f32) {
        let lowest = (self.temp - self.delta).max(0.0);
        (lowest, self.temp + self.delta - lowest)
    }
}

fn divide(candidates: &mut Candidates, divisor: f32) {
    if divisor > 0.0 {
        for candidate in candidates.iter_mut() {
            candidate.logit /= divisor;
        }
        return;
    }
    let best = candidates.argmax();
    for (_, candidate) in candidates.iter_mut().enumerate().filter(|&(index, _)| index != best) {
        candidate.logit = f32::NEG_INFINITY;
    }
}

impl Sampler for Temperature {
    fn apply(&mut self, candidates: &mut Candidates) {
        if self.delta <= 0.0 {
            divide(candidates, self.temp);
        } else if candidates.len() > 1 {
            candidates.sort();
            candidates.softmax();
            let normalized_entropy = candidates.entropy() / -(1.0 / candidates.len() as f32).ln();
            let (lowest, width) = self.range();
            divide(candidates, lowest + width * normalized_entropy.powf(self.exponent));
            candidates.softmax();
        }
    }

    fn is_noop(&self) -> bool {
        self.temp == 1.0 && self.delta <= 0.0
    }

    fn backend_sampler(&mut self) -> Option<BackendSampler<'_>> {
        Some(BackendSampler::Temperature(*self))
    }
}
