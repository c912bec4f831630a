//! Samplers that select a token and steer by what they selected before.

use crate::{Candidates, Random, Sampler, Token};

/// Holds the surprise of the text near a target, in bits (arXiv 2007.14966).
#[derive(Clone)]
pub struct Mirostat {
    target: f32,
    learning_rate: f32,
    /// Version 1 only: the size of the vocabulary, and how many candidates Zipf's law is fitted to.
    fit: Option<(f32, usize)>,
    /// The most surprise that is allowed at present.
    limit: f32,
    random: Random,
}

impl Mirostat {
    pub fn v1(target: f32, learning_rate: f32, n_vocab: i32, n_fitted: usize, random: Random) -> Self {
        Self { fit: Some((n_vocab as f32, n_fitted)), ..Self::v2(target, learning_rate, random) }
    }

    pub fn v2(target: f32, learning_rate: f32, random: Random) -> Self {
        Self { target, learning_rate, fit: None, limit: 2.0 * target, random }
    }

    fn count_by_zipf(&self, candidates: &Candidates, n_vocab: f32, n_fitted: usize) -> usize {
        let (mut products, mut squares) = (0.0, 0.0);
        for (rank, pair) in (1..n_fitted).zip(candidates.windows(2)) {
            let step = ((rank + 1) as f32 / rank as f32).ln();
            products += step * (pair[0].p / pair[1].p).ln();
            squares += step * step;
        }
        let exponent: f32 = products / squares;
        let excess = exponent - 1.0;
        let count = (excess * 2f32.powf(self.limit) / (1.0 - n_vocab.powf(-excess))).powf(1.0 / exponent);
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
        candidates.truncate(match self.fit {
            Some((n_vocab, n_fitted)) => self.count_by_zipf(candidates, n_vocab, n_fitted),
            None => candidates.iter().take_while(|candidate| -candidate.p.log2() <= self.limit).count(),
        });
        candidates.softmax();
        let index = self.random.pick_among_several(candidates);
        candidates.selected = Some(index);
        self.limit -= self.learning_rate * (-candidates[index].p.log2() - self.target);
    }

    fn reset(&mut self) {
        self.limit = 2.0 * self.target;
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
    average: (f32, f32),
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
        Self { target, decay, average: (target / (1.0 - decay), 1.0 / (1.0 - decay)), selected: None, random }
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
        let aim = (2.0 * self.target.min(1.0) - self.average.0 / self.average.1).clamp(0.0, 1.0);
        for candidate in candidates.iter_mut().filter(|candidate| candidate.logit > f32::NEG_INFINITY) {
            let distance = ((candidate.p - aim) * Self::WIDTH.recip()).abs();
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
            self.average = (p + self.decay * self.average.0, 1.0 + self.decay * self.average.1);
        }
    }

    fn reset(&mut self) {
        self.random.reset();
        *self = Self::new(self.target, self.decay, self.random.clone());
    }
}
