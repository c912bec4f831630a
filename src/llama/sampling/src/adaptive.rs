//! Mirostat and adaptive-p: samplers that select a token, and adapt to what they selected before.

use crate::{Candidates, Random, Sampler, Token};

/// Holds the surprise of the text near `tau` bits, with the learning rate `eta` (arXiv 2007.14966).
#[derive(Clone)]
pub struct Mirostat {
    tau: f32,
    eta: f32,
    /// Version 1 only.
    zipf_fit: Option<ZipfFit>,
    /// The most surprise that is allowed at present.
    mu: f32,
    random: Random,
}

#[derive(Clone, Copy)]
struct ZipfFit {
    n_vocab: f32,
    /// How many candidates Zipf's law is fitted to.
    m: usize,
}

impl Mirostat {
    pub fn v1(tau: f32, eta: f32, n_vocab: i32, m: usize, random: Random) -> Self {
        Self { zipf_fit: Some(ZipfFit { n_vocab: n_vocab as f32, m }), ..Self::v2(tau, eta, random) }
    }

    pub fn v2(tau: f32, eta: f32, random: Random) -> Self {
        Self { tau, eta, zipf_fit: None, mu: 2.0 * tau, random }
    }

    fn top_k_by_zipf(&self, candidates: &Candidates, n_vocab: f32, m: usize) -> usize {
        let mut products = 0.0;
        let mut squares = 0.0;
        for (rank, pair) in (1..m).zip(candidates.windows(2)) {
            let step = ((rank + 1) as f32 / rank as f32).ln();
            products += step * (pair[0].p / pair[1].p).ln();
            squares += step * step;
        }
        let exponent: f32 = products / squares;
        let excess = exponent - 1.0;
        let count = (excess * 2f32.powf(self.mu) / (1.0 - n_vocab.powf(-excess))).powf(1.0 / exponent);
        // A fit that has run away keeps one candidate, as on x86 builds of llama.cpp.
        if count < i32::MAX as f32 { count as usize } else { 1 }
    }
}

impl Sampler for Mirostat {
    fn apply(&mut self, candidates: &mut Candidates) {
        if candidates.is_empty() {
            return;
        }
        candidates.sort();
        candidates.softmax();
        candidates.truncate(match self.zipf_fit {
            Some(ZipfFit { n_vocab, m }) => self.top_k_by_zipf(candidates, n_vocab, m),
            None => candidates.iter().take_while(|candidate| -candidate.p.log2() <= self.mu).count(),
        });
        candidates.softmax();
        let index = self.random.pick_among_several(candidates);
        candidates.selected = Some(index);
        self.mu -= self.eta * (-candidates[index].p.log2() - self.tau);
    }

    fn reset(&mut self) {
        self.mu = 2.0 * self.tau;
        self.random.reset();
    }

    fn seed(&self) -> Option<u32> {
        Some(self.random.seed)
    }
}

/// Favours tokens whose probability is near a target, and moves the target to make up for recent choices.
#[derive(Clone)]
pub struct AdaptiveP {
    /// If negative, the probabilities are used as they are.
    target: f32,
    decay: f32,
    /// The numerator and denominator of the moving average of accepted tokens' probabilities.
    weighted_sum: f32,
    total_weight: f32,
    /// The last selection, with its probability before reshaping.
    selected: Option<(Token, f32)>,
    random: Random,
}

impl AdaptiveP {
    const WIDTH: f32 = 0.3;
    const PEAK: f32 = 5.0;
    const SHARPNESS: f32 = 10.0;

    pub fn new(target: f32, decay: f32, random: Random) -> Self {
        let decay = decay.clamp(0.0, 0.99);
        Self {
            target,
            decay,
            weighted_sum: target / (1.0 - decay),
            total_weight: 1.0 / (1.0 - decay),
            selected: None,
            random,
        }
    }
}

impl Sampler for AdaptiveP {
    fn apply(&mut self, candidates: &mut Candidates) {
        if candidates.is_empty() {
            return;
        }
        candidates.softmax();
        if self.target < 0.0 {
            candidates.selected = Some(self.random.pick_among_several(candidates));
            return;
        }
        let original: Vec<f32> = candidates.iter().map(|candidate| candidate.p).collect();
        let adapted_target = (2.0 * self.target.min(1.0) - self.weighted_sum / self.total_weight).clamp(0.0, 1.0);
        for candidate in candidates.iter_mut().filter(|candidate| candidate.logit > f32::NEG_INFINITY) {
            let distance = ((candidate.p - adapted_target) * Self::WIDTH.recip()).abs();
            candidate.logit = Self::PEAK - Self::SHARPNESS * distance * distance / (1.0 + distance);
        }
        candidates.sorted = false;
        candidates.softmax();
        let index = self.random.pick_among_several(candidates);
        candidates.selected = Some(index);
        self.selected = Some((candidates[index].id, original[index]));
    }

    fn accept(&mut self, token: Token) {
        if let Some((_, p)) = self.selected.take().filter(|&(selected, _)| selected == token) {
            self.weighted_sum = p + self.decay * self.weighted_sum;
            self.total_weight = 1.0 + self.decay * self.total_weight;
        }
    }

    fn reset(&mut self) {
        self.random.reset();
        *self = Self::new(self.target, self.decay, self.random.clone());
    }
}
