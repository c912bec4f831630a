//! Lookahead's policy: which tokens to compute beside one that is decoded alone. It touches no tensor and no clock.
//!
//! The [`drafter`] guesses tokens and their probabilities, [`costs`] knows what a ubatch of each size takes, and
//! [`Policy`] picks the size that gives the most tokens for the time.

mod costs;
mod drafter;

use costs::Costs;
pub use costs::{MAX_TOKENS, Measurement};
pub use drafter::UNKNOWN_TOKEN;
use drafter::{Drafter, Guess};

/// The share that the last call has in the continuation rate.
const CONTINUATION_SHARE: f32 = 0.05;
/// How much faster than a lone token a ubatch with guesses must promise to be, since its cost is only an estimate.
const MIN_GAIN: f32 = 1.03;
/// A token that is not guessed now may be guessed by the next ubatch, so time counts for a little more than tokens do.
const COST_EXPONENT: f32 = 1.15;

pub struct Policy {
    drafter: Drafter,
    costs: Costs,
    /// The guesses for what follows the last token.
    draft: Vec<Guess>,
    /// How often a lone token is followed by the next of its sequence, with nothing changed in between.
    continuation_rate: f32,
}

impl Default for Policy {
    fn default() -> Self {
        Self { drafter: Drafter::default(), costs: Costs::default(), draft: Vec::new(), continuation_rate: 1.0 }
    }
}

impl Policy {
    /// Learns from what followed a lone token: the next of its sequence, or `None` for anything else.
    pub fn observe(&mut self, token: Option<i32>) {
        self.continuation_rate += CONTINUATION_SHARE * (f32::from(token.is_some()) - self.continuation_rate);
        if let Some(token) = token {
            self.drafter.learn(self.draft.first().copied(), token);
        }
    }

    /// Guesses up to `max_len` tokens that follow `text`.
    pub fn draft(&mut self, text: Vec<i32>, max_len: usize) -> Vec<i32> {
        // The first guess is learned from even if none can be computed.
        self.draft = self.drafter.draft(text, max_len.clamp(1, MAX_TOKENS - 1));
        self.draft.iter().take(max_len).map(|guess| guess.token).collect()
    }

    /// How many of the last draft's guesses are worth computing.
    pub fn n_worthwhile(&self) -> usize {
        if self.draft.is_empty() {
            return 0;
        }
        let Some(costs) = self.costs.estimates() else { return 0 };
        let mut best = 0;
        let mut best_rate = MIN_GAIN / costs[0].powf(COST_EXPONENT);
        let mut n_expected = 1.0;
        let mut probability = 1.0;
        for (n_guesses, guess) in (1..).zip(&self.draft) {
            probability *= guess.probability * self.continuation_rate;
            n_expected += probability;
            let rate = n_expected / costs[n_guesses].powf(COST_EXPONENT);
            if rate > best_rate {
                best = n_guesses;
                best_rate = rate;
            }
        }
        best
    }

    pub fn record(&mut self, measurement: Measurement) {
        self.costs.record(measurement);
    }

    /// For when the number of threads has changed.
    pub fn forget_costs(&mut self) {
        self.costs = Costs::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 2,000 seeded tokens. After each, `copy_percent` says how often the text goes on as it did 100 tokens before.
    fn text(n_vocab: u64, copy_percent: u64) -> Vec<i32> {
        let mut seed = 1u64;
        let mut random = |limit: u64| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (seed >> 33) % limit
        };
        let mut text = Vec::new();
        for at in 0..2000 {
            let is_copy = at >= 100 && random(100) < copy_percent;
            text.push(if is_copy { text[at - 100] } else { random(n_vocab) as i32 });
        }
        text
    }

    /// How many times as fast as without guesses a text is decoded, if each guess adds `slope` to the cost of a token.
    fn speedup(text: &[i32], slope: f32, is_interrupted: bool) -> f32 {
        let mut policy = Policy::default();
        let mut computed = Vec::new();
        let mut time = 0.0;
        for (at, &token) in text.iter().enumerate() {
            policy.observe((!is_interrupted).then_some(token));
            let draft = policy.draft(text[..=at].to_vec(), MAX_TOKENS);
            if !is_interrupted && computed.first() == Some(&token) {
                computed.remove(0);
                continue;
            }
            computed = draft[..policy.n_worthwhile()].to_vec();
            let compute = 1.0 + slope * computed.len() as f32;
            policy.record(Measurement { n_guesses: computed.len(), n_past: at, compute, build: 0.0 });
            time += compute;
        }
        text.len() as f32 / time
    }

    #[test]
    fn repeated_text_is_faster_where_batches_are_cheap() {
        assert!(speedup(&text(30000, 90), 0.1, false) > 2.0);
    }

    #[test]
    fn guesses_stop_where_they_do_not_pay() {
        for n_vocab in [30000, 1000, 20] {
            assert!(speedup(&text(n_vocab, 0), 0.1, false) > 0.995, "random tokens among {n_vocab}");
        }
        assert!(speedup(&text(30000, 90), 1.0, false) > 0.99, "a batch costs as much as its tokens");
        assert!(speedup(&text(30000, 90), 0.1, true) > 0.995, "the caller never continues");
    }
}
