//! Samplers that drop candidates: top-k, top-p, min-p, typical, top-n-sigma and XTC.

use crate::graph::BackendSampler;
use crate::{Candidate, Candidates, Random, Sampler};

/// Keeps the `k` likeliest. 0 keeps all.
#[derive(Clone)]
pub struct TopK {
    pub k: usize,
}

impl Sampler for TopK {
    fn apply(&mut self, candidates: &mut Candidates) {
        if !self.is_noop() {
            candidates.keep_top(self.k);
        }
    }

    fn is_noop(&self) -> bool {
        self.k == 0
    }

    fn backend_sampler(&mut self) -> Option<BackendSampler<'_>> {
        Some(BackendSampler::TopK(self.k))
    }
}

/// How many of the first candidates it takes until their summed probability is `enough`.
fn count_until(candidates: &[Candidate], min_keep: usize, enough: impl Fn(f32) -> bool) -> Option<usize> {
    let mut sum = 0.0;
    let last = candidates.iter().position(|candidate| {
        sum += candidate.p;
        enough(sum)
    });
    last.map(|last| min_keep.max(last + 1))
}

/// Nucleus sampling: keeps the fewest candidates whose probabilities sum to `p`.
#[derive(Clone)]
pub struct TopP {
    pub p: f32,
    pub min_keep: usize,
}

impl Sampler for TopP {
    fn apply(&mut self, candidates: &mut Candidates) {
        if self.is_noop() {
            return;
        }
        candidates.softmax();
        // A few hundred nearly always suffice, which saves sorting a vocabulary.
        let mut k = self.min_keep.max(256);
        let count = loop {
            k = k.min(candidates.len());
            candidates.partial_sort(k);
            match count_until(&candidates[..k], self.min_keep, |sum| sum >= self.p) {
                None if k < candidates.len() => k *= 16,
                count => break count.unwrap_or(k),
            }
        };
        candidates.truncate(count);
        candidates.sorted = true;
    }

    fn is_noop(&self) -> bool {
        self.p >= 1.0
    }

    fn backend_sampler(&mut self) -> Option<BackendSampler<'_>> {
        (self.min_keep <= 1).then_some(BackendSampler::TopP(self.p))
    }
}

/// Keeps those that are at least `p` times as likely as the likeliest.
#[derive(Clone)]
pub struct MinP {
    pub p: f32,
    pub min_keep: usize,
}

impl Sampler for MinP {
    fn apply(&mut self, candidates: &mut Candidates) {
        if self.is_noop() {
            return;
        }
        let lowest = candidates.highest_logit() + self.p.ln();
        let passes = |candidate: &Candidate| candidate.logit >= lowest;
        let wanted = self.min_keep.max(1);
        match candidates.iter().filter(|candidate| passes(candidate)).nth(wanted - 1) {
            Some(_) => candidates.retain(passes),
            None => candidates.keep_top(wanted),
        }
    }

    fn is_noop(&self) -> bool {
        self.p <= 0.0
    }

    fn backend_sampler(&mut self) -> Option<BackendSampler<'_>> {
        (self.min_keep <= 1).then_some(BackendSampler::MinP(self.p))
    }
}

/// Locally typical sampling: keeps those whose surprise is nearest the entropy, up to a summed probability of `p`
/// (arXiv 2202.00666).
#[derive(Clone)]
pub struct Typical {
    pub p: f32,
    pub min_keep: usize,
}

impl Sampler for Typical {
    fn apply(&mut self, candidates: &mut Candidates) {
        if self.is_noop() {
            return;
        }
        candidates.sort();
        candidates.softmax();
        let entropy = candidates.entropy();
        // The bits of floats that are not negative have the floats' order.
        candidates.sort_by_cached_key(|candidate| (-candidate.p.ln() - entropy).abs().to_bits());
        candidates.truncate(count_until(candidates, self.min_keep, |sum| sum > self.p).unwrap_or(usize::MAX));
        candidates.sorted = false;
    }

    fn is_noop(&self) -> bool {
        self.p >= 1.0
    }
}

/// Rules out those more than `n` standard deviations below the highest logit (arXiv 2411.07641).
#[derive(Clone)]
pub struct TopNSigma {
    pub n: f32,
}

impl Sampler for TopNSigma {
    fn apply(&mut self, candidates: &mut Candidates) {
        if self.is_noop() {
            return;
        }
        let logits = || candidates.iter().map(|candidate| candidate.logit).filter(|logit| logit.is_finite());
        let count = logits().count() as f32;
        let mean = logits().sum::<f32>() / count;
        let squares = logits().fold(0.0, |sum: f32, logit| (f64::from(sum) + f64::from(logit - mean).powi(2)) as f32);
        let lowest = candidates.highest_logit() - self.n * (squares / count).sqrt();
        for candidate in candidates.iter_mut().filter(|candidate| candidate.logit < lowest) {
            candidate.logit = f32::NEG_INFINITY;
        }
    }

    fn is_noop(&self) -> bool {
        self.n <= 0.0
    }
}

/// XTC: with some `probability`, drops all but the last of those whose probability reaches `threshold`.
#[derive(Clone)]
pub struct Xtc {
    pub probability: f32,
    pub threshold: f32,
    pub min_keep: usize,
    pub random: Random,
}

impl Sampler for Xtc {
    fn apply(&mut self, candidates: &mut Candidates) {
        if self.is_noop() || candidates.len() < 2 || self.random.next_f32() > self.probability {
            return;
        }
        candidates.sort();
        candidates.softmax();
        let n_dropped =
            candidates.iter().take_while(|candidate| candidate.p >= self.threshold).count().saturating_sub(1);
        let n_kept = candidates.len() - n_dropped;
        if n_kept >= self.min_keep {
            candidates.copy_within(n_dropped.., 0);
            candidates.truncate(n_kept);
        }
    }

    fn reset(&mut self) {
        self.random.reset();
    }

    fn is_noop(&self) -> bool {
        self.probability <= 0.0 || self.threshold > 0.5
    }
}
