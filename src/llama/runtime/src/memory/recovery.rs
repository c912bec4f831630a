//! What is left of the sequences when a micro-batch fails.
//!
//! The KV cache only gains cells, which are taken back. Recurrent states and the rings of compressed KV are overwritten.
//! They are preserved while graphs can be aborted, which takes memory and time. Otherwise a graph that has started
//! rarely fails, and if it does, the sequences that it was updating are marked as lost.

use anyhow::{Result, ensure};
use llama_models::{BatchToken, Ubatch};

use super::Memory;
use super::summaries::RingBackup;

#[derive(Default)]
pub(super) struct Recovery {
    preserves: bool,
    /// Whether the recurrent states' tables were too large to double.
    lacks_room: bool,
    /// For the micro-batch that is running.
    rings: Vec<RingBackup>,
}

impl Memory {
    /// Whether [`make_room_to_preserve`](Self::make_room_to_preserve) has anything to do. Tensors that a caller has had
    /// cannot be replaced.
    pub(crate) fn needs_room_to_preserve(&self) -> bool {
        let can_grow = !self.exposed && !self.recovery.lacks_room;
        can_grow && self.states.as_ref().is_some_and(|states| states.lacks_second_runs())
    }

    /// Replaces the tensors of the recurrent states. The devices must be idle.
    pub(crate) fn make_room_to_preserve(&mut self) {
        if let Some(Err(error)) = self.states.as_mut().map(|states| states.add_second_runs()) {
            log::warn!("llama: an aborted batch will lose its recurrent states: {error:#}");
            self.recovery.lacks_room = true;
        }
    }

    /// Whether the next micro-batches should leave their sequences intact if they stop halfway.
    pub(crate) fn preserve(&mut self, wanted: bool) {
        self.recovery.preserves = wanted;
        if let Some(states) = &mut self.states {
            states.preserve(wanted);
        }
    }

    /// The slices that overwrite rows of a ring which they also read. A single token's row is no longer needed.
    fn slices_that_overwrite_rings<'a>(&self, batch: &'a Ubatch) -> Vec<&'a [BatchToken]> {
        let Some(states) = self.states.as_ref().filter(|_| self.summaries.is_some()) else { return Vec::new() };
        let slices = batch.seq_ranges().map(|slice| &batch.tokens[slice]);
        slices.filter(|entries| entries.len() > 1 && states.ends[entries[0].seq_id()].is_some()).collect()
    }

    pub(crate) fn needs_backup(&self, batch: &Ubatch) -> bool {
        self.recovery.preserves && !self.slices_that_overwrite_rings(batch).is_empty()
    }

    /// The devices must be idle.
    pub(crate) fn back_up(&mut self, batch: &Ubatch) -> Result<()> {
        let Some(summaries) = &self.summaries else { return Ok(()) };
        let mut rings = Vec::new();
        for entries in self.slices_that_overwrite_rings(batch) {
            rings.extend(summaries.back_up(entries[0].seq_id(), entries[0].positions[0] as usize, entries.len())?);
        }
        self.recovery.rings = rings;
        Ok(())
    }

    /// Records that the last micro-batch was computed. If it had shared entries, the devices must be idle.
    pub(crate) fn commit(&mut self, batch: &Ubatch) -> Result<()> {
        self.recovery.rings.clear();
        self.states.iter_mut().try_for_each(|states| states.advance(batch))
    }

    /// Takes back the cells of the last micro-batch, whose graph did not start.
    pub(crate) fn retract(&mut self, batch: &Ubatch) {
        self.stale.note_freed();
        for cache in &mut self.caches {
            cache.retract(batch);
        }
    }

    /// Takes back the last micro-batch, whose graph may have run in part. The devices must be idle.
    pub(crate) fn recover(&mut self, batch: &Ubatch) {
        self.retract(batch);
        for ring in self.recovery.rings.drain(..) {
            ring.restore();
        }
        let damaged = if self.states.as_ref().is_some_and(|states| states.are_updated_in_place()) {
            batch.seq_ranges().map(|slice| &batch.tokens[slice]).collect()
        } else if self.recovery.preserves {
            Vec::new()
        } else {
            self.slices_that_overwrite_rings(batch)
        };
        if let Some(states) = &mut self.states {
            for entries in damaged {
                states.lose(entries[0].seq_id());
            }
        }
    }

    /// Fails if the sequence's recurrent state is lost, or any of its keys.
    pub(crate) fn check_intact(&self, sequence: usize) -> Result<()> {
        ensure!(
            !self.states.as_ref().is_some_and(|states| states.is_lost(sequence)),
            "sequence {sequence} lost its recurrent state in an earlier failure: remove all of it, or restore it"
        );
        ensure!(
            !self.caches.iter().any(|cache| cache.cells.is_damaged(sequence)),
            "sequence {sequence} lost keys in a K-shift that failed: remove the tokens that were moved, or restore it"
        );
        Ok(())
    }
}
