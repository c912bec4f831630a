//! The memory's part in lookahead: each step of [a KV cache's](super::kv_cache), for all of them.

use anyhow::Result;
use llama_models::BatchToken;

use super::Memory;
use super::kv_cache::GuessCell;

/// Where some guesses have their K and V: for each KV cache, a cell for each guess.
#[derive(Default)]
pub(crate) struct GuessCells(Vec<Vec<GuessCell>>);

impl Memory {
    /// It changes whenever a sequence does, and guesses that were computed before are then void.
    pub(crate) fn revision(&self) -> u64 {
        self.revision
    }

    /// A recurrent state cannot be rolled back, and a caller who has the tensors may change them unnoticed.
    pub(crate) fn can_hold_guesses(&self) -> bool {
        !self.is_recurrent() && !self.is_exposed && self.stale_nan.suspects().is_empty()
    }

    /// Up to `max_len` of a sequence's last tokens. `None` stands for an embedding, or a token restored from a state.
    pub(crate) fn last_tokens(&self, seq_id: usize, max_len: usize) -> impl Iterator<Item = Option<i32>> {
        let cells = &self.kv_caches[0].cells;
        let stream = cells.stream(cells.stream_of(seq_id));
        let indices = cells.history(seq_id).cells;
        indices[indices.len().saturating_sub(max_len)..].iter().map(|&index| stream[index as usize].token)
    }

    /// How many guesses can follow a token that is about to be admitted.
    pub(crate) fn max_guesses(&self, token: &BatchToken) -> usize {
        self.kv_caches.iter().map(|cache| cache.max_guesses(token)).min().unwrap_or(0)
    }

    /// Adds guesses after the token that was admitted last, or fails and adds none. The devices must be idle.
    pub(crate) fn admit_guesses(&mut self, guesses: &[BatchToken]) -> Result<GuessCells> {
        let found = self.kv_caches.iter().map(|cache| cache.find_guess_cells(guesses[0].seq_id(), guesses.len()));
        let cells = GuessCells(found.collect::<Result<_>>()?);
        for (cache, cells) in self.kv_caches.iter_mut().zip(&cells.0) {
            cache.admit_guesses(guesses, cells);
        }
        Ok(cells)
    }

    /// Undoes [`admit_guesses`](Self::admit_guesses). If it fails, only their K and V are lost. The devices must be idle.
    pub(crate) fn retract_guesses(&mut self, guesses: &[BatchToken], cells: &mut GuessCells) -> Result<()> {
        let mut result = Ok(());
        for (cache, cells) in self.kv_caches.iter_mut().zip(&mut cells.0) {
            result = result.and(cache.retract_guesses(guesses, cells));
        }
        result
    }

    /// Gives the token that was admitted last the K and V of guess `index`. The guesses before must have been accepted.
    pub(crate) fn accept_guess(&self, cells: &GuessCells, index: usize) {
        for (cache, cells) in self.kv_caches.iter().zip(&cells.0) {
            cache.accept_guess(&cells[index]);
        }
    }

    /// Zeroes what retracted guesses have left in free cells. The devices must be idle.
    pub(crate) fn zero_guesses(&self, seq_id: usize, cells: &GuessCells) -> Result<()> {
        self.kv_caches.iter().zip(&cells.0).try_for_each(|(cache, cells)| cache.zero_guesses(seq_id, cells))
    }
}
