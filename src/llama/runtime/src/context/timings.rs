//! How long a context has spent on prefill (prompts) and on decode (single tokens).

use std::sync::atomic::Ordering;
use std::time::Duration;

use ggml_client::time_us;

use super::Context;

/// Times are in microseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timings {
    /// When counting began, on ggml's clock.
    pub start: i64,
    /// From the start of the model's load to the first results.
    pub load: i64,
    pub prefill: i64,
    pub decode: i64,
    pub n_prefill_tokens: usize,
    pub n_decode_tokens: usize,
    /// Ubatches that reused the graph before, or needed none.
    pub n_reused: usize,
    /// The tokens that lookahead has computed, and how many of them the caller then decoded.
    pub n_guesses: usize,
    pub n_guesses_accepted: usize,
    /// Graphs for which the compute buffers were reallocated: of the size of the one before, and of another.
    pub n_reallocations: [i32; 2],
}

/// The batches that nobody has waited for yet.
struct PendingWork {
    since: i64,
    n_tokens: usize,
}

pub(super) struct Stopwatch {
    pub timings: Timings,
    /// What building and allocating graphs has taken so far.
    pub build_time: Duration,
    timed: bool,
    pending: Option<PendingWork>,
    has_run: bool,
}

impl Stopwatch {
    pub fn new(timed: bool, [start, load]: [i64; 2]) -> Self {
        let timings = Timings { start, load, ..Timings::default() };
        Self { timings, build_time: Duration::ZERO, timed, pending: None, has_run: false }
    }

    pub fn start(&mut self, n_tokens: usize) {
        self.pending.get_or_insert_with(|| PendingWork { since: time_us(), n_tokens: 0 }).n_tokens += n_tokens;
    }

    pub fn stop(&mut self) {
        let Some(PendingWork { since, n_tokens }) = self.pending.take() else { return };
        let now = time_us();
        let timings = &mut self.timings;
        let (time, count) = match n_tokens {
            1 => (&mut timings.decode, &mut timings.n_decode_tokens),
            _ => (&mut timings.prefill, &mut timings.n_prefill_tokens),
        };
        *time += if self.timed { now - since } else { 0 };
        *count += n_tokens;
        if !std::mem::replace(&mut self.has_run, true) {
            timings.load = now - timings.start;
        }
    }
}

impl Context {
    pub fn timings(&self) -> Timings {
        let counts = self.scheduler.reallocations();
        let n_reallocations = [&counts.same_size, &counts.other_size].map(|count| count.load(Ordering::Relaxed));
        Timings { n_reallocations, ..self.stopwatch.timings }
    }

    pub fn reset_timings(&mut self) {
        self.stopwatch.timings = Timings { start: time_us(), load: self.stopwatch.timings.load, ..Timings::default() };
    }
}
