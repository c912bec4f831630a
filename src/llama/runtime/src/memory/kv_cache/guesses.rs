//! Cells for lookahead's guesses, which hold them for one graph and leave no trace in the cell metadata.
//!
//! A guess goes in the free cell that its token would be given, so that its K and V are in place if the token comes.
//! A full SWA cache has none, and evicting for a guess would show. There the guess borrows a cell that the graph does not
//! attend to. The cell gets its data back afterwards, and the guess's K and V wait on the host.

use anyhow::Result;
use llama_models::BatchToken;

use super::KvCache;
use crate::storage::zeroed;

/// Where one guess has its K and V.
pub struct GuessCell {
    index: u32,
    /// For a borrowed cell: its own data while the guess is admitted, and the guess's once that is retracted.
    swapped_out: Option<Vec<u8>>,
}

impl KvCache {
    /// How many guesses can follow a token that is about to be admitted, and get the bits that they would get alone.
    pub(in crate::memory) fn max_guesses(&self, token: &BatchToken) -> usize {
        let n_free = self.cells.n_free(self.cells.stream_of(token.seq_id())).saturating_sub(1);
        let Some(swa) = self.cells.swa else { return n_free };
        let positions = self.cells.history(token.seq_id()).positions;
        let window = &positions[swa.visible_range(positions, token.positions[0].into())];
        // A key's column is counted from the window's first position, so after a gap it would depend on the batch.
        let is_consecutive = window.iter().rev().zip((0..token.positions[0]).rev()).all(|(key, pos)| key.pos == pos);
        if !is_consecutive || window.len() > token.positions[0] as usize {
            return 0;
        }
        if self.can_borrow_cells { self.cells.size.saturating_sub(window.len() + 1) } else { n_free }
    }

    /// Finds cells for the guesses that follow the token which was admitted last. Nothing changes yet.
    pub(in crate::memory) fn find_guess_cells(&self, seq_id: usize, n_guesses: usize) -> Result<Vec<GuessCell>> {
        let stream = self.cells.stream_of(seq_id);
        let free = self.cells.free_cells(stream).take(n_guesses);
        let mut found: Vec<GuessCell> = free.map(|index| GuessCell { index, swapped_out: None }).collect();
        let expired = self.cells.history(seq_id).cells[..self.cells.n_expired(seq_id)].iter().copied();
        let of_others = (0..)
            .zip(self.cells.stream(stream))
            .filter(|(_, cell)| !cell.seq_ids.is_empty() && !cell.seq_ids.contains(seq_id))
            .map(|(index, _)| index);
        for index in expired.chain(of_others).take(n_guesses - found.len()) {
            let mut data = zeroed(self.kv_tensors().map(|tensor| tensor.cell_bytes()).sum())?;
            self.read_cell(stream, index, &mut data)?;
            found.push(GuessCell { index, swapped_out: Some(data) });
        }
        assert_eq!(found.len(), n_guesses, "the room was checked");
        Ok(found)
    }

    /// Adds the guesses to their sequence, and to the slot.
    pub(in crate::memory) fn admit_guesses(&mut self, guesses: &[BatchToken], cells: &[GuessCell]) {
        for (guess, cell) in guesses.iter().zip(cells) {
            match cell.swapped_out {
                None => assert_eq!(self.cells.insert(guess.into()), cell.index),
                Some(_) => self.cells.push_borrowed(guess, cell.index),
            }
            self.slot.push(self.cells.stream_of(guess.seq_id()) * self.cells.size + cell.index as usize);
        }
        self.note_written();
    }

    /// Undoes [`admit_guesses`](Self::admit_guesses), even if it fails. The devices must be idle.
    pub(in crate::memory) fn retract_guesses(&mut self, guesses: &[BatchToken], cells: &mut [GuessCell]) -> Result<()> {
        let mut result = Ok(());
        for (guess, cell) in guesses.iter().zip(cells).rev() {
            self.slot.pop();
            match &mut cell.swapped_out {
                None => self.cells.retract(guess.seq_ids, cell.index),
                Some(data) => {
                    self.cells.pop_borrowed(guess.seq_id());
                    result = result.and(self.swap_cell(self.cells.stream_of(guess.seq_id()), cell.index, data));
                }
            }
        }
        result
    }

    /// Gives the token that was admitted last the K and V that were computed for it as a guess.
    pub(in crate::memory) fn accept_guess(&self, cell: &GuessCell) {
        let stream = self.slot[0] / self.cells.size;
        let index = (self.slot[0] % self.cells.size) as u32;
        match &cell.swapped_out {
            None => assert_eq!(index, cell.index, "no cell was taken or freed since the guess"),
            Some(data) => self.write_cell(stream, index, data),
        }
    }

    /// Zeroes the free cells that retracted guesses were written to.
    pub(in crate::memory) fn zero_guesses(&self, seq_id: usize, cells: &[GuessCell]) -> Result<()> {
        let free: Vec<u32> = cells.iter().filter(|cell| cell.swapped_out.is_none()).map(|cell| cell.index).collect();
        self.kv_tensors().try_for_each(|tensor| tensor.zero(self.cells.stream_of(seq_id), &free))
    }

    /// The cell gets `data` even if its own cannot be read.
    fn swap_cell(&self, stream: usize, index: u32, data: &mut Vec<u8>) -> Result<()> {
        let own = zeroed(data.len()).and_then(|mut own| self.read_cell(stream, index, &mut own).map(|()| own));
        self.write_cell(stream, index, data);
        *data = own?;
        Ok(())
    }

    /// `data` has the cell's part of each tensor in turn.
    fn read_cell(&self, stream: usize, index: u32, mut data: &mut [u8]) -> Result<()> {
        for tensor in self.kv_tensors() {
            let part;
            (part, data) = data.split_at_mut(tensor.cell_bytes());
            tensor.read(stream, &[index], part)?;
        }
        Ok(())
    }

    fn write_cell(&self, stream: usize, index: u32, mut data: &[u8]) {
        for tensor in self.kv_tensors() {
            let part;
            (part, data) = data.split_at(tensor.cell_bytes());
            tensor.write(stream, &[index], part);
        }
    }
}
