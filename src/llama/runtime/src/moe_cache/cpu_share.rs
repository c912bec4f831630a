//! How many of a layer's misses the CPU computes.

use std::collections::VecDeque;
use std::time::Duration;

/// A fixed share is counted in these parts, so that a simulation can round as we do.
const WHOLE: usize = 1 << 16;
/// How many timings are kept, and how many lookups may pass without a new one.
const N_SAMPLES: usize = 15;
const PROBE_PERIOD: usize = 64;
/// How many further uses a point of score is taken to promise.
const USES_PER_SCORE: f32 = 0.5;

/// A fixed share, of which the fraction of a miss is carried over.
pub struct FixedShare {
    parts: usize,
    carried: usize,
}

impl FixedShare {
    pub fn new(share: f32) -> Self {
        Self { parts: (share * WHOLE as f32).round() as usize, carried: 0 }
    }

    pub fn take(&mut self, n_misses: usize) -> usize {
        let due = n_misses * self.parts + self.carried;
        self.carried = due % WHOLE;
        due / WHOLE
    }
}

/// Seconds for one expert. The median is not swayed by a page fault or a busy core.
#[derive(Default)]
pub struct Rate {
    samples: VecDeque<f32>,
    median: Option<f32>,
    /// The lookups since the last sample.
    age: usize,
}

impl Rate {
    pub fn add(&mut self, time: Duration, n_expert: usize) {
        if n_expert > 0 {
            self.samples.truncate(N_SAMPLES - 1);
            self.samples.push_front(time.as_secs_f32() / n_expert as f32);
            let mut sorted = Vec::from(self.samples.clone());
            sorted.sort_by(f32::total_cmp);
            self.median = Some(sorted[sorted.len() / 2]);
            self.age = 0;
        }
    }

    pub fn wants_sample(&self) -> bool {
        self.samples.len() < N_SAMPLES || self.age >= PROBE_PERIOD
    }
}

/// Divides misses by what they have lately cost.
#[derive(Default)]
pub struct AutoShare {
    /// Until an upload has arrived.
    pub upload: Rate,
    /// The part of that for which the host's thread is held, as it is by a socket or by memory that is not pinned.
    pub submit: Rate,
    pub compute: Rate,
}

impl AutoShare {
    /// `gains` are as [`Policy::plan`](super::policy::Policy::plan) gives them.
    ///
    /// The CPU starts when the uploads have been submitted, and the slower side decides. An upload also saves or
    /// causes later misses, so a slow link still brings in an expert that is much in demand.
    pub fn take(&mut self, gains: &[f32]) -> usize {
        self.upload.age += 1;
        self.compute.age += 1;
        let (Some(upload), Some(submit), Some(compute)) = (self.upload.median, self.submit.median, self.compute.median)
        else {
            return gains.len().div_ceil(2);
        };
        let cost = |&on_cpu: &usize| {
            let uploaded = (gains.len() - on_cpu) as f32;
            let saved = USES_PER_SCORE * gains[on_cpu..].iter().sum::<f32>() * compute.min(upload);
            (uploaded * upload).max(uploaded * submit + on_cpu as f32 * compute) - saved
        };
        let least = usize::from(self.compute.wants_sample()).min(gains.len());
        (least..=gains.len()).min_by(|a, b| cost(a).total_cmp(&cost(b))).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn auto_share(milliseconds: [u64; 3]) -> AutoShare {
        let [upload, submit, compute] = milliseconds.map(|time| {
            let mut rate = Rate::default();
            for _ in 0..N_SAMPLES {
                rate.add(Duration::from_millis(2 * time), 2);
            }
            rate.add(Duration::from_secs(9), 1);
            rate
        });
        AutoShare { upload, submit, compute }
    }

    #[test]
    fn a_fixed_share_holds_on_average() {
        let mut fixed_share = FixedShare::new(0.25);
        assert_eq!([1, 1, 1, 1, 6, 2].map(|misses| fixed_share.take(misses)), [0, 0, 0, 1, 1, 1]);
        assert_eq!([0.0, 1.0].map(|share| FixedShare::new(share).take(7)), [0, 7]);
    }

    #[test]
    fn both_sides_end_together_unless_uploads_hold_the_host() {
        let on_cpu = |rates| auto_share(rates).take(&[0.0; 8]);
        assert_eq!([[3, 0, 1], [1, 0, 1], [1, 0, 20], [3, 3, 1], [1, 1, 3]].map(on_cpu), [6, 4, 0, 8, 0]);
    }

    #[test]
    fn an_expert_in_demand_is_worth_a_slow_upload() {
        assert_eq!([1.0, 30.0].map(|gain| auto_share([10, 10, 1]).take(&[0.0, gain])), [2, 1]);
    }

    #[test]
    fn a_slow_cpu_is_tried_again_now_and_then() {
        let mut auto_share = auto_share([1, 0, 20]);
        assert_eq!((1..).find(|_| auto_share.take(&[0.0; 2]) > 0), Some(PROBE_PERIOD));
    }
}
