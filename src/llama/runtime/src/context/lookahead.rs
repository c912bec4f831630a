//! Lookahead: speculative decoding inside `llama_decode`, which the caller cannot tell from plain decoding.
//!
//! A token that is decoded alone shares its graph with the [likely next ones](crate::lookahead). Those are retracted from
//! the memory before the call returns, so no other call has to know of them. If the next batch is the first guess, and
//! the memory is as it was left, that token is admitted as any other and gets the results that were kept. They are the
//! same bits, because every backend has said that it is batch invariant.

use std::time::Instant;

use anyhow::{Result, bail};
use llama_models::{BatchToken, SeqGroup, SeqSet, Stage, Ubatch};

use super::process::or_exception;
use super::{Context, ProcessError};
use crate::Memory;
use crate::lookahead::{MAX_TOKENS, Measurement, Policy, UNKNOWN_TOKEN};
use crate::memory::GuessCells;

/// So many of a sequence's last tokens are searched for each one that is decoded.
const MAX_TEXT_LEN: usize = 32768;
/// After guesses have failed where a lone token may not, none are made for so many tokens.
const PAUSE_AFTER_FAILURE: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Off,
    /// As many guesses as pay.
    Adaptive,
    /// Every guess that there is, so that a test does not depend on timing.
    Always,
}

/// What a batch must be, and find, to follow the last lone token.
#[derive(PartialEq)]
struct Continuation {
    seq_ids: SeqSet,
    positions: [i32; 4],
    revision: u64,
}

/// Guesses whose results have been kept.
#[derive(Default)]
struct ComputedGuesses {
    tokens: Vec<i32>,
    cells: GuessCells,
    n_accepted: usize,
    /// How often their graph called the abort callback, as the graph of each would have.
    n_abort_polls: usize,
}

pub(super) struct Lookahead {
    mode: Mode,
    policy: Policy,
    /// `None` unless the last batch was a lone token.
    continuation: Option<Continuation>,
    computed: ComputedGuesses,
    /// The `n_threads` that the policy's costs were measured with.
    n_threads: i32,
    n_paused: usize,
}

impl Lookahead {
    pub fn new() -> Self {
        let mode = match std::env::var("GUANACO_LOOKAHEAD").as_deref().map(str::trim) {
            Ok("0") => Mode::Off,
            Ok("always") => Mode::Always,
            Ok("" | "1") | Err(_) => Mode::Adaptive,
            Ok(other) => {
                log::warn!("llama: GUANACO_LOOKAHEAD is '{other}', and is ignored: it can be 0, 1 or always");
                Mode::Adaptive
            }
        };
        let computed = ComputedGuesses::default();
        Self { mode, policy: Policy::default(), continuation: None, computed, n_threads: 0, n_paused: 0 }
    }

    /// Discards the guesses, for a call after which they are of no use.
    pub fn interrupt(&mut self) {
        if self.continuation.take().is_some() {
            self.policy.observe(None);
        }
        self.computed = ComputedGuesses::default();
    }

    /// Takes the next lone token, and returns its index among the computed guesses if it is the one that was due.
    fn advance(&mut self, token: i32, found: Continuation) -> Option<usize> {
        if self.continuation.take_if(|expected| *expected == found).is_none() {
            self.interrupt();
            return None;
        }
        self.policy.observe(Some(token));
        let index = self.computed.n_accepted;
        if self.computed.tokens.get(index) != Some(&token) {
            self.computed = ComputedGuesses::default();
            return None;
        }
        self.computed.n_accepted += 1;
        Some(index)
    }
}

impl Context {
    /// The token of a batch that lookahead can serve: it is alone and an output, and nothing but its results can be seen
    /// of its graph.
    pub(super) fn lookahead_token(&self, stage: Stage, ubatches: &[Ubatch]) -> Option<i32> {
        let [ubatch] = ubatches else { return None };
        let [entry] = ubatch.tokens[..] else { return None };
        let is_plain = entry.output
            && entry.seq_ids.len() == 1
            && entry.row.is_none()
            && ubatch.states.is_empty()
            && (entry.decision_order, entry.decision_group) == (0, 0);
        let is_observed = self.scheduler_params.eval_callback.parts().0.is_some()
            || !self.samplers.is_empty()
            || self.options.pools()
            || !self.options.tapped_layers.is_empty()
            || self.options.drafting.kept_states.is_some();
        let is_draft = self.draft_links.is_mtp || self.has_target() || self.traits().draft.variant.is_some();
        let is_possible = self.lookahead.mode != Mode::Off
            && self.causal
            && self.memory_for(stage).is_some_and(Memory::can_hold_guesses)
            && !self.model.is_trained()
            && self.is_batch_invariant();
        entry.token.filter(|_| is_plain && is_possible && !is_observed && !is_draft)
    }

    /// Which backend computes a node must not depend on the batch either, as it does with a MoE cache.
    fn is_batch_invariant(&self) -> bool {
        self.scheduler.backends().are_batch_invariant() && self.moe_cache.is_none()
    }

    /// [`process_ubatch`](Self::process_ubatch) for a ubatch that has a [`lookahead_token`](Self::lookahead_token).
    pub(super) fn decode_with_lookahead(&mut self, ubatch: &Ubatch, token: i32) -> Result<()> {
        let entry = &ubatch.tokens[0];
        let memory = self.memory.as_ref().expect("lookahead has a memory");
        let found = Continuation { seq_ids: entry.seq_ids, positions: entry.positions, revision: memory.revision() };
        let hit = self.lookahead.advance(token, found);
        let text = memory.last_tokens(entry.seq_id(), MAX_TEXT_LEN).map(|token| token.unwrap_or(UNKNOWN_TOKEN));
        let max_guesses = if hit.is_some() { 0 } else { self.max_guesses(entry) };
        let draft = self.lookahead.policy.draft(text.chain([token]).collect(), max_guesses);
        match hit {
            Some(index) => self.accept_guess(ubatch, index)?,
            None => self.compute_and_measure(ubatch, draft)?,
        }
        let positions = self.positions_after(entry, 1);
        let revision = self.lookahead_memory().revision();
        self.lookahead.continuation = Some(Continuation { seq_ids: entry.seq_ids, positions, revision });
        Ok(())
    }

    fn lookahead_memory(&mut self) -> &mut Memory {
        self.memory.as_mut().expect("lookahead has a memory")
    }

    fn max_guesses(&self, entry: &BatchToken) -> usize {
        if self.lookahead.n_paused > 0 {
            return 0;
        }
        let n_positions_left =
            self.model.traits.position_limit.unwrap_or(i32::MAX as usize) - entry.positions[0] as usize;
        let max_tokens = MAX_TOKENS.min(self.sizes.n_ubatch).min(n_positions_left);
        self.memory.as_ref().map_or(0, |memory| memory.max_guesses(entry).min(max_tokens - 1))
    }

    /// The positions of the token that is `distance` after an entry.
    fn positions_after(&self, entry: &BatchToken, distance: usize) -> [i32; 4] {
        let pos = entry.positions[0] + distance as i32;
        if self.traits().n_positions() > 1 { [pos, pos, pos, 0] } else { [pos, 0, 0, 0] }
    }

    fn accept_guess(&mut self, ubatch: &Ubatch, index: usize) -> Result<()> {
        let memory = self.memory.as_mut().expect("lookahead has a memory");
        memory.admit(ubatch);
        let accepted = or_exception(|| {
            self.scheduler.poll_abort_callback(self.lookahead.computed.n_abort_polls)?;
            memory.accept_guess(&self.lookahead.computed.cells, index);
            memory.status()
        });
        if accepted.is_err() {
            memory.retract(ubatch);
            return accepted;
        }
        self.outputs.present_lookahead_row(1 + index);
        self.stopwatch.timings.n_reused += 1;
        self.stopwatch.timings.n_guesses_accepted += 1;
        Ok(())
    }

    /// Computes the token with as much of the draft as pays, and tells the policy how long that took.
    fn compute_and_measure(&mut self, ubatch: &Ubatch, mut draft: Vec<i32>) -> Result<()> {
        let lookahead = &mut self.lookahead;
        lookahead.n_paused = lookahead.n_paused.saturating_sub(1);
        if std::mem::replace(&mut lookahead.n_threads, self.threads[0].n_threads) != lookahead.n_threads {
            lookahead.policy.forget_costs();
        }
        if lookahead.mode == Mode::Adaptive {
            draft.truncate(lookahead.policy.n_worthwhile());
        }
        let n_guesses = draft.len();

        self.scheduler.synchronize();
        let built_before = self.stopwatch.build_time;
        let started = Instant::now();
        if draft.is_empty() {
            self.process_ubatch(Stage::Decode, ubatch)?;
            self.scheduler.synchronize();
        } else if let Err(error) = self.compute_with_guesses(ubatch, draft) {
            if !error.is::<GuessesFailed>() && !ProcessError::is_out_of_memory(&error) {
                return Err(error);
            }
            log::debug!("llama: lookahead pauses: {error:#}");
            self.lookahead.n_paused = PAUSE_AFTER_FAILURE;
            return self.process_ubatch(Stage::Decode, ubatch);
        }
        let build = self.stopwatch.build_time - built_before;
        let compute = started.elapsed().saturating_sub(build);
        let measurement = Measurement {
            n_guesses,
            n_past: ubatch.tokens[0].positions[0] as usize,
            compute: compute.as_secs_f32(),
            build: build.as_secs_f32(),
        };
        self.lookahead.policy.record(measurement);
        Ok(())
    }

    /// If it fails, the token is not in the memory.
    fn compute_with_guesses(&mut self, ubatch: &Ubatch, tokens: Vec<i32>) -> Result<()> {
        self.lookahead_memory().admit(ubatch);
        match self.compute_admitted(&self.with_guesses(&ubatch.tokens[0], &tokens)) {
            Ok(cells) => {
                self.outputs.present_lookahead_row(0);
                self.stopwatch.timings.n_guesses += tokens.len();
                let n_abort_polls = self.scheduler.n_abort_polls();
                self.lookahead.computed = ComputedGuesses { tokens, cells, n_accepted: 0, n_abort_polls };
                Ok(())
            }
            Err(error) => {
                self.lookahead_memory().retract(ubatch);
                Err(error)
            }
        }
    }

    fn with_guesses(&self, entry: &BatchToken, guesses: &[i32]) -> Ubatch {
        let mut tokens = vec![*entry];
        for (index, &token) in (1..).zip(guesses) {
            tokens.push(BatchToken {
                index,
                token: Some(token),
                positions: self.positions_after(entry, index),
                ..*entry
            });
        }
        let groups = vec![SeqGroup { first: 0, n_seqs: 1, n_seq_tokens: tokens.len() }];
        Ubatch { outputs: (0..tokens.len()).collect(), tokens, groups, ..Ubatch::default() }
    }

    /// Computes a ubatch whose first token has been admitted, and whose others are guesses.
    fn compute_admitted(&mut self, ubatch: &Ubatch) -> Result<GuessCells> {
        let guesses = &ubatch.tokens[1..];
        let mut cells = or_exception(|| self.lookahead_memory().admit_guesses(guesses))?;
        let computed = or_exception(|| self.run_lookahead_graph(ubatch));
        self.scheduler.synchronize();
        let retracted = or_exception(|| self.lookahead_memory().retract_guesses(guesses, &mut cells));
        computed.and(retracted)?;
        self.scheduler.backends().status()?;
        self.lookahead_memory().status()?;
        // Some backends let NaN through a mask, from a guess to the tokens before it.
        if self.outputs.has_nan_in_lookahead_rows(ubatch.tokens.len()) {
            self.lookahead_memory().zero_guesses(guesses[0].seq_id(), &cells)?;
            bail!(GuessesFailed("their results have NaN".into()));
        }
        Ok(cells)
    }

    fn run_lookahead_graph(&mut self, ubatch: &Ubatch) -> Result<()> {
        let spans = self.lookahead_memory().spans(ubatch);
        self.load(self.graph_key(Stage::Decode, ubatch, spans), ubatch)
            .map_err(|error| GuessesFailed(error.to_string()))?;
        let ports = &self.loaded.as_ref().expect("it was just loaded").ports;
        self.outputs.reserve(ports, &self.options)?;
        self.outputs.reserve_lookahead_rows(ports)?;
        // The caller has asked for one token, and may have paused the thread pool for batches.
        self.run_graph(Stage::Decode, ubatch, self.threads[0])?;
        let ports = &self.loaded.as_ref().expect("it was just run").ports;
        self.outputs.collect_lookahead_rows(&mut self.scheduler, ports, ubatch.tokens.len());
        Ok(())
    }
}

/// A failure that the token alone may not meet.
#[derive(Debug, thiserror::Error)]
#[error("the guesses could not be computed: {0}")]
struct GuessesFailed(String);
