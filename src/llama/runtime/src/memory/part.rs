//! What the KV cache, the recurrent state and compressed KV have in common.

use std::ops::{Range, RangeInclusive};

use anyhow::Result;
use ggml_client::Stored;
use llama_models::{SeqSet, Ubatch};

use super::state_io::{Reader, StateScope, Writer};

/// llama.cpp's `[p0, p1)`.
pub type Positions = Range<i64>;

pub(super) const ALL_POSITIONS: Positions = 0..i64::MAX;

/// One part of a [`Memory`](super::Memory), which keeps something of every sequence.
///
/// An edit that a part may refuse has a `can_` or `check_` method. `Memory` asks every part before it changes any.
///
/// A ubatch is [admitted](Self::admit) and then [committed](Self::commit). If it fails, it is
/// [retracted](Self::retract) instead, and if its graph had started, the part must then [recover](Self::recover).
/// The KV cache only gains cells, so it loses nothing by that. The other parts are overwritten by the graph. They
/// preserve their old values while graphs can be aborted, which takes memory and time. Otherwise a graph that has
/// started rarely fails, and if it does, the sequences that it was updating are marked as lost.
pub(super) trait MemoryPart {
    /// This part of a saved state, read and checked in full.
    type Saved<'a>
    where
        Self: Sized;

    /// The tensors that hold the sequences.
    fn tensors(&self) -> Vec<&Stored>;

    fn is_empty(&self) -> bool;

    /// A caller has been given the tensors. It may write to any part of them, and they can no longer be replaced.
    fn mark_exposed(&mut self) {}

    /// Removes all sequences, and leaves the tensors as they are.
    fn clear(&mut self);

    /// The lowest and highest position of a sequence.
    fn seq_pos_range(&self, seq_id: usize) -> Option<RangeInclusive<i32>>;

    /// Fails if an earlier failure has destroyed some of a sequence's data.
    fn check_intact(&self, seq_id: usize) -> Result<()>;

    /// Records that a copy to a sequence failed halfway.
    fn mark_lost(&mut self, _seq_id: usize) {}

    fn can_seq_rm(&self, _seq_id: usize, _positions: &Positions) -> bool {
        true
    }

    fn seq_rm(&mut self, seq_id: usize, positions: &Positions);

    /// Whether every part must copy a whole sequence, whatever positions are asked for.
    fn requires_whole_copies(&self) -> bool {
        false
    }

    fn can_seq_cp(&self, _src: usize, _dst: usize, _positions: &Positions) -> bool {
        true
    }

    /// The two sequences must differ.
    fn seq_cp(&mut self, src: usize, dst: usize, positions: &Positions) -> Result<()>;

    fn check_seq_shift(&self) -> Result<()> {
        Ok(())
    }

    /// `seq_add` and `seq_div`: gives tokens new positions, and removes those that fall below 0.
    fn seq_shift(&mut self, seq_id: usize, positions: &Positions, new_pos: &dyn Fn(i32) -> i32);

    /// Whether each of the ubatches can be admitted in turn.
    fn has_room(&self, _ubatches: &[Ubatch]) -> bool {
        true
    }

    /// Whether the next ubatches should leave their sequences intact if they stop halfway.
    fn set_abortable(&mut self, _is_abortable: bool) {}

    /// Prepares for a ubatch, before its graph is built.
    fn admit(&mut self, _ubatch: &Ubatch) {}

    /// Whether [`back_up`](Self::back_up) has anything to do.
    fn needs_backup(&self, _ubatch: &Ubatch) -> bool {
        false
    }

    /// Copies what the ubatch's graph will overwrite. The devices must be idle.
    fn back_up(&mut self, _ubatch: &Ubatch) -> Result<()> {
        Ok(())
    }

    /// Records that the ubatch was computed. If it has tokens in several sequences, the devices must be idle.
    fn commit(&mut self, _ubatch: &Ubatch) -> Result<()> {
        Ok(())
    }

    /// Undoes [`admit`](Self::admit).
    fn retract(&mut self, _ubatch: &Ubatch) {}

    /// Undoes what a graph that stopped halfway has overwritten, or marks it as lost. The devices must be idle.
    fn recover(&mut self, _ubatch: &Ubatch) {}

    /// Zeroes what attention reads under a mask, where `suspects` may have left NaN. The devices must be idle.
    fn zero_unused(&mut self, _suspects: SeqSet) -> Result<()> {
        Ok(())
    }

    fn state_write(&self, out: &mut Writer<'_>, scope: StateScope) -> Result<()>;

    /// Reads what [`state_write`](Self::state_write) wrote. Nothing changes yet.
    fn state_read<'a>(&self, input: &mut Reader<'a>, scope: StateScope) -> Result<Self::Saved<'a>>
    where
        Self: Sized;

    /// Restores what [`state_read`](Self::state_read) has read. It fails only if a device or an allocation does.
    fn state_apply(&mut self, saved: Self::Saved<'_>) -> Result<()>
    where
        Self: Sized;
}
