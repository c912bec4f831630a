//! What a ubatch of each size costs, measured while the program runs.
//!
//! A cost is a ratio to the time of the last lone tokens, so that it does not follow the machine's load or the length of
//! the context. Each is a median of recent samples, so that a stall does not change it.

use std::collections::VecDeque;

/// The most tokens in a ubatch with guesses.
pub const MAX_TOKENS: usize = 16;

/// How many times of a lone token are kept, and how many it takes to compare with them.
const N_LONE_SAMPLES: usize = 5;
const MIN_LONE_SAMPLES: usize = 2;
/// After so many ubatches with guesses in a row, a lone token is timed again.
const MAX_LONE_AGE: usize = 64;
/// It is also timed again when the sequence is longer or shorter than the last by more than this.
const MAX_LENGTH_STEP: usize = 256;
/// How many costs of each size are kept.
const N_SAMPLES: usize = 15;
/// A size that has had no sample for so many ubatches is forgotten, so that it is tried again.
const MAX_AGE: usize = 512;
/// What a guess is taken to add to the cost of a token, until one has been measured.
const ASSUMED_SLOPE: f32 = 0.15;
/// How many measured guesses that assumption counts for.
const ASSUMED_WEIGHT: f32 = 3.0;
/// How many samples of one size the line through all sizes counts for.
const LINE_WEIGHT: f32 = 2.0;

#[derive(Clone, Copy)]
struct WeightedValue {
    value: f32,
    weight: f32,
}

impl WeightedValue {
    /// The weighted mean.
    fn merge(self, other: Self) -> Self {
        let weight = self.weight + other.weight;
        Self { value: (self.value * self.weight + other.value * other.weight) / weight, weight }
    }
}

/// The last `N` values.
#[derive(Default)]
struct Samples<const N: usize> {
    values: VecDeque<f32>,
    /// The lower one if their number is even, since noise only adds time. 0 if there are none.
    median: f32,
    /// The ubatches since the last was added.
    age: usize,
}

impl<const N: usize> Samples<N> {
    fn push(&mut self, value: f32) {
        if self.values.len() == N {
            self.values.pop_front();
        }
        self.values.push_back(value);
        let mut sorted = Vec::from(self.values.clone());
        sorted.sort_by(f32::total_cmp);
        self.median = sorted[(sorted.len() - 1) / 2];
        self.age = 0;
    }

    fn forget_after(&mut self, max_age: usize) {
        self.age += 1;
        if self.age > max_age {
            *self = Self::default();
        }
    }
}

/// In seconds, what one ubatch took.
#[derive(Clone, Copy)]
pub struct Measurement {
    pub n_guesses: usize,
    /// The length of the sequence.
    pub n_past: usize,
    pub compute: f32,
    /// 0 if the graph was reused.
    pub build: f32,
}

#[derive(Default)]
pub struct Costs {
    /// In seconds.
    lone_time: Samples<N_LONE_SAMPLES>,
    /// By the number of guesses, what they add to the cost of a lone token.
    extra: [Samples<N_SAMPLES>; MAX_TOKENS],
    build: Samples<N_SAMPLES>,
    /// The guesses in the last ubatch, whose graph can be reused.
    n_last_guesses: usize,
    last_n_past: usize,
}

impl Costs {
    pub fn record(&mut self, Measurement { n_guesses, n_past, compute, build }: Measurement) {
        if std::mem::replace(&mut self.last_n_past, n_past).abs_diff(n_past) > MAX_LENGTH_STEP {
            self.lone_time = Samples::default();
        }
        if n_guesses == 0 {
            self.lone_time.push(compute.max(f32::MIN_POSITIVE));
        }
        if let Some(lone_time) = self.lone_time() {
            if n_guesses > 0 {
                // A batch costs no less than one of its tokens, and little more than all of them one by one.
                self.extra[n_guesses].push((compute / lone_time - 1.0).clamp(0.0, 1.5 * n_guesses as f32));
            }
            if build > 0.0 {
                self.build.push(build / lone_time);
            }
        }
        self.n_last_guesses = n_guesses;
        self.lone_time.forget_after(MAX_LONE_AGE);
        for samples in &mut self.extra {
            samples.forget_after(MAX_AGE);
        }
    }

    fn lone_time(&self) -> Option<f32> {
        (self.lone_time.values.len() >= MIN_LONE_SAMPLES).then_some(self.lone_time.median)
    }

    /// By the number of guesses, what the next ubatch would cost, where a lone token with a reused graph costs 1.
    /// `None` if a lone token must be timed first.
    pub fn estimates(&self) -> Option<[f32; MAX_TOKENS]> {
        self.lone_time()?;
        let measured = |n_guesses: usize| {
            let samples = &self.extra[n_guesses];
            WeightedValue { value: samples.median, weight: samples.values.len() as f32 }
        };
        let mut slope = WeightedValue { value: ASSUMED_SLOPE, weight: ASSUMED_WEIGHT };
        for n_guesses in 1..MAX_TOKENS {
            let WeightedValue { value, weight } = measured(n_guesses);
            slope = slope.merge(WeightedValue { value: value / n_guesses as f32, weight: weight * n_guesses as f32 });
        }
        Some(std::array::from_fn(|n_guesses| {
            // Kernels work in tiles, so each size has a cost of its own. With few samples it stays near the line.
            let on_line = WeightedValue { value: slope.value * n_guesses as f32, weight: LINE_WEIGHT };
            // Another size needs another graph, and guessing at all needs one more to get back to a lone token.
            let n_builds = f32::from(n_guesses != self.n_last_guesses) + f32::from(n_guesses > 0);
            1.0 + on_line.merge(measured(n_guesses)).value + n_builds * self.build.median
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(costs: &mut Costs, n_guesses: usize, compute: f32, times: usize) {
        for _ in 0..times {
            costs.record(Measurement { n_guesses, n_past: 0, compute, build: 0.0 });
        }
    }

    fn is_near(costs: &Costs, n_guesses: usize, expected: f32) -> bool {
        (costs.estimates().unwrap()[n_guesses] / expected - 1.0).abs() < 0.03
    }

    #[test]
    fn neither_a_stall_nor_a_slower_machine_changes_the_ratios() {
        let mut costs = Costs::default();
        assert!(costs.estimates().is_none());
        record(&mut costs, 0, 2.0, 20);
        record(&mut costs, 3, 3.0, 20);
        record(&mut costs, 3, 90.0, 2);
        assert!(is_near(&costs, 3, 1.5) && is_near(&costs, 6, 2.0));
        for _ in 0..40 {
            record(&mut costs, 0, 8.0, 1);
            record(&mut costs, 3, 12.0, 1);
            assert!(is_near(&costs, 3, 1.5));
        }
    }

    #[test]
    fn a_size_that_was_slow_is_tried_again_later() {
        let mut costs = Costs::default();
        record(&mut costs, 0, 1.0, 20);
        record(&mut costs, 3, 4.0, 20);
        assert!(is_near(&costs, 3, 4.0));
        record(&mut costs, 0, 1.0, MAX_AGE);
        assert!(is_near(&costs, 3, 1.0 + 3.0 * ASSUMED_SLOPE));
    }

    #[test]
    fn a_lone_token_is_timed_now_and_then() {
        let mut costs = Costs::default();
        record(&mut costs, 0, 1.0, 20);
        record(&mut costs, 3, 1.5, MAX_LONE_AGE);
        assert!(costs.estimates().is_none());
        record(&mut costs, 0, 1.0, MIN_LONE_SAMPLES);
        assert!(is_near(&costs, 3, 1.5));
        costs.record(Measurement { n_guesses: 3, n_past: 30000, compute: 9.0, build: 0.0 });
        assert!(costs.estimates().is_none());
    }
}
