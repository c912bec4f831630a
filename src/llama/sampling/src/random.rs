//! Random numbers, made from the Mersenne Twister's output the way libstdc++'s distributions make them.

use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use rand_mt::Mt;

use crate::Candidate;

const TWO_TO_32: f64 = (1u64 << 32) as f64;

#[derive(Clone)]
pub struct Random {
    /// `None` takes a new seed at each reset.
    requested: Option<u32>,
    pub(crate) seed: u32,
    generator: Mt,
}

impl Random {
    pub fn new(requested: Option<u32>) -> Self {
        let seed =
            requested.unwrap_or_else(|| (RandomState::new().hash_one(Instant::now()) % u64::from(u32::MAX)) as u32);
        Self { requested, seed, generator: Mt::new(seed) }
    }

    pub(crate) fn reset(&mut self) {
        *self = Self::new(self.requested);
    }

    /// In `0..1`.
    pub(crate) fn next_f32(&mut self) -> f32 {
        (self.generator.next_u32() as f32 / TWO_TO_32 as f32).min(1f32.next_down())
    }

    /// In `0..1`.
    pub(crate) fn next_f64(&mut self) -> f64 {
        let [low, high] = [(); 2].map(|()| f64::from(self.generator.next_u32()));
        ((low + high * TWO_TO_32) / (TWO_TO_32 * TWO_TO_32)).min(1f64.next_down())
    }

    /// An index, in proportion to `p`, and the sum of all `p`.
    pub(crate) fn pick(&mut self, candidates: &[Candidate]) -> (usize, f64) {
        let sum: f64 = candidates.iter().map(|candidate| f64::from(candidate.p)).sum();
        let target = sum * self.next_f64();
        let mut so_far = 0.0;
        let reaches_target = |candidate: &Candidate| {
            so_far += f64::from(candidate.p);
            so_far >= target && so_far > 0.0
        };
        (candidates.iter().position(reaches_target).unwrap_or(0), sum)
    }

    /// As [`pick`](Self::pick), but a single candidate uses up no number.
    pub(crate) fn pick_among_several(&mut self, candidates: &[Candidate]) -> usize {
        if candidates.len() < 2 { 0 } else { self.pick(candidates).0 }
    }
}
