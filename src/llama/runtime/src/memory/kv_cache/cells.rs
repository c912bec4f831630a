//! The cell metadata of a KV cache: which token each cell holds. No tensor is touched here.
//!
//! A unified cache has one stream of cells for all sequences, and any other has one for each. Each sequence also lists
//! its own cells in order of position, so nothing ever scans a stream, and the metadata grows with the cells in use and
//! not with the cache's size.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};

use llama_models::{BatchToken, History, MAX_SEQUENCES, Position, SeqSet, Swa, Ubatch};

use crate::memory::Positions;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cell {
    pub position: Position,
    pub token: Option<i32>,
    pub seq_ids: SeqSet,
    /// How far the token has moved since its keys were last rotated.
    pub shift: i32,
    /// Whether a K-shift stopped halfway, so that only some layers' keys may have been rotated.
    pub is_damaged: bool,
}

impl From<&BatchToken> for Cell {
    fn from(token: &BatchToken) -> Self {
        Self { position: token.position(), token: token.token, seq_ids: token.seq_ids, ..Self::default() }
    }
}

/// A cell that awaits a K-shift.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CellShift {
    /// Counting through all streams.
    pub cell: usize,
    pub delta: i32,
}

#[derive(Clone, Default)]
struct Stream {
    /// Up to the last that is in use.
    cells: Vec<Cell>,
    /// The free cells among those.
    free: BTreeSet<u32>,
}

impl Stream {
    /// The lowest cell is taken, which keeps a lone sequence in order and leaves the later pages uncommitted.
    fn take(&mut self, cell: Cell) -> u32 {
        let index = self.free.pop_first().unwrap_or(self.cells.len() as u32);
        match self.cells.get_mut(index as usize) {
            Some(free) => *free = cell,
            None => self.cells.push(cell),
        }
        index
    }

    fn remove_seq(&mut self, index: u32, seq_id: usize) {
        let seq_ids = &mut self.cells[index as usize].seq_ids;
        seq_ids.remove(seq_id);
        if seq_ids.is_empty() {
            self.free.insert(index);
            while self.free.last().is_some_and(|&last| last as usize + 1 == self.cells.len()) {
                self.free.pop_last();
                self.cells.pop();
            }
        }
    }
}

/// One sequence's cells, in order of position.
#[derive(Clone, Default)]
struct SeqCells {
    positions: Vec<Position>,
    cells: Vec<u32>,
    /// How many of the first cells are 0, 1, 2 and so on.
    n_contiguous: usize,
}

impl SeqCells {
    fn insert(&mut self, position: Position, cell: u32) {
        let at = self.positions.partition_point(|&other| other <= position);
        self.positions.insert(at, position);
        self.cells.insert(at, cell);
        self.changed_from(at);
    }

    fn last_pos(&self) -> Option<i32> {
        self.positions.last().map(|last| last.pos)
    }

    fn changed_from(&mut self, at: usize) {
        let known = self.n_contiguous.min(at);
        self.n_contiguous = known + (known..self.cells.len()).take_while(|&at| self.cells[at] as usize == at).count();
    }

    fn within(&self, positions: &Positions) -> Range<usize> {
        let before = |limit| self.positions.partition_point(|position| i64::from(position.pos) < limit);
        before(positions.start)..before(positions.end.max(positions.start))
    }
}

#[derive(Clone)]
pub struct KvCells {
    /// The cells of one stream.
    pub size: usize,
    /// The sliding window. Tokens that have left it may be evicted.
    pub swa: Option<Swa>,
    streams: Vec<Stream>,
    seqs: Vec<SeqCells>,
    /// Whether any cell may have a shift.
    has_shift: bool,
    /// Whether any cell may be damaged.
    has_damage: bool,
}

impl KvCells {
    pub fn new(size: usize, n_streams: usize, swa: Option<Swa>) -> Self {
        let seqs = vec![SeqCells::default(); if n_streams == 1 { MAX_SEQUENCES } else { n_streams }];
        Self { size, swa, streams: vec![Stream::default(); n_streams], seqs, has_shift: false, has_damage: false }
    }

    pub fn emptied(&self) -> Self {
        Self::new(self.size, self.n_streams(), self.swa)
    }

    pub fn n_streams(&self) -> usize {
        self.streams.len()
    }

    pub fn n_seqs(&self) -> usize {
        self.seqs.len()
    }

    pub fn stream_of(&self, seq_id: usize) -> usize {
        seq_id % self.n_streams()
    }

    /// A stream's cells up to the last in use. Those in no sequence are free.
    pub fn stream(&self, stream: usize) -> &[Cell] {
        &self.streams[stream].cells
    }

    pub fn n_free(&self, stream: usize) -> usize {
        self.size - self.streams[stream].cells.len() + self.streams[stream].free.len()
    }

    /// A stream's free cells, in the order in which they are taken.
    pub fn free_cells(&self, stream: usize) -> impl Iterator<Item = u32> {
        let Stream { cells, free } = &self.streams[stream];
        free.iter().copied().chain(cells.len() as u32..self.size as u32)
    }

    pub fn history(&self, seq_id: usize) -> History<'_> {
        let SeqCells { positions, cells, n_contiguous } = &self.seqs[seq_id];
        History {
            positions,
            cells,
            is_contiguous: *n_contiguous == cells.len(),
            stream_start: self.stream_of(seq_id) * self.size,
        }
    }

    pub fn seq_pos_range(&self, seq_id: usize) -> Option<RangeInclusive<i32>> {
        let positions = &self.seqs[seq_id].positions;
        Some(positions.first()?.pos..=positions.last()?.pos)
    }

    /// The cell of the token that is `distance` before `token` in its sequence.
    pub fn cell_before(&self, token: &BatchToken, distance: usize) -> Option<&Cell> {
        let history = self.history(token.seq_id());
        let index = *history.cells.get(history.rank(token.position()).checked_sub(distance)?)?;
        Some(&self.stream(self.stream_of(token.seq_id()))[index as usize])
    }

    pub fn cells_within(&self, seq_id: usize, positions: &Positions) -> &[u32] {
        let seq = &self.seqs[seq_id];
        &seq.cells[seq.within(positions)]
    }

    /// How many of a sequence's first cells have left the sliding window of its last token.
    pub fn n_expired(&self, seq_id: usize) -> usize {
        let seq = &self.seqs[seq_id];
        seq.last_pos().map_or(0, |last| self.n_expired_at(seq, last))
    }

    fn n_expired_at(&self, seq: &SeqCells, pos: i32) -> usize {
        self.swa.map_or(0, |swa| swa.visible_range(&seq.positions, pos.into()).start)
    }

    fn seqs_of(&self, stream: usize) -> impl Iterator<Item = usize> + Clone + use<> {
        (stream..self.n_seqs()).step_by(self.n_streams())
    }

    /// Frees cells until a stream has `needed`, by evicting as few expired tokens as it can.
    pub fn make_room(&mut self, stream: usize, needed: usize) -> bool {
        while let Some(lacking @ 1..) = needed.checked_sub(self.n_free(stream)) {
            match self.seqs_of(stream).map(|seq_id| (self.n_expired(seq_id), seq_id)).max() {
                Some((expired @ 1.., seq_id)) => self.remove_at(seq_id, 0..expired.min(lacking)),
                _ => return false,
            }
        }
        true
    }

    /// The cells that some ubatches need in each stream.
    fn n_needed(&self, ubatches: &[Ubatch]) -> Vec<usize> {
        let mut n_needed = vec![0; self.n_streams()];
        for token in ubatches.iter().flat_map(|ubatch| &ubatch.tokens) {
            n_needed[self.stream_of(token.seq_id())] += 1;
        }
        n_needed
    }

    /// Whether [`find_slot`](Self::find_slot) will succeed for each ubatch in turn.
    pub fn has_room(&self, ubatches: &[Ubatch]) -> bool {
        if self.n_needed(ubatches).into_iter().enumerate().all(|(stream, needed)| needed <= self.n_free(stream)) {
            return true;
        }
        let Some(swa) = self.swa else { return false };
        // Whichever cells the earlier ubatches evict, the next can have all but those that are then in a window.
        let mut last_pos: Vec<Option<i32>> = self.seqs.iter().map(SeqCells::last_pos).collect();
        let mut added: Vec<&BatchToken> = Vec::new();
        for ubatch in ubatches {
            let mut n_needed = self.n_needed(std::slice::from_ref(ubatch));
            for token in &added {
                n_needed[self.stream_of(token.seq_id())] += 1;
            }
            let fits = |(stream, &needed): (usize, &usize)| needed == 0 || self.can_free(stream, needed, &last_pos);
            if !n_needed.iter().enumerate().all(fits) {
                return false;
            }
            for token in &ubatch.tokens {
                for seq_id in token.seq_ids.iter() {
                    last_pos[seq_id] = last_pos[seq_id].max(Some(token.positions[0]));
                }
            }
            added.extend(&ubatch.tokens);
            added.retain(|token| {
                let is_visible = |last: i32| swa.visible_range(&[token.position()], last.into()).start == 0;
                token.seq_ids.iter().filter_map(|seq_id| last_pos[seq_id]).any(is_visible)
            });
        }
        true
    }

    /// Whether [`make_room`](Self::make_room) will succeed for a sequence's stream, once that sequence is removed.
    pub fn has_room_in_place_of(&self, seq_id: usize, needed: usize) -> bool {
        let mut last_pos: Vec<Option<i32>> = self.seqs.iter().map(SeqCells::last_pos).collect();
        last_pos[seq_id] = None;
        self.can_free(self.stream_of(seq_id), needed, &last_pos)
    }

    /// Whether a stream has `needed` cells that no sequence sees from its `last_pos`. One without any sees nothing.
    fn can_free(&self, stream: usize, needed: usize, last_pos: &[Option<i32>]) -> bool {
        let visible_cells = |seq_id: usize| {
            let seq = &self.seqs[seq_id];
            last_pos[seq_id].map_or(&[][..], |last| &seq.cells[self.n_expired_at(seq, last)..])
        };
        let windows = self.seqs_of(stream).map(visible_cells);
        if needed <= self.n_free(stream) || windows.clone().map(<[u32]>::len).sum::<usize>() + needed <= self.size {
            return true;
        }
        // That sum counts a shared cell several times.
        let mut is_visible = vec![false; self.stream(stream).len()];
        for &index in windows.flatten() {
            is_visible[index as usize] = true;
        }
        is_visible.iter().filter(|&&it| it).count() + needed <= self.size
    }

    /// Finds a free cell for each token of a ubatch and fills it. Returns the cells, counting through all streams.
    pub fn find_slot(&mut self, ubatch: &Ubatch) -> Option<Vec<usize>> {
        for (stream, needed) in self.n_needed(std::slice::from_ref(ubatch)).into_iter().enumerate() {
            if !self.make_room(stream, needed) {
                return None;
            }
        }
        let take = |token: &BatchToken| self.stream_of(token.seq_id()) * self.size + self.insert(token.into()) as usize;
        Some(ubatch.tokens.iter().map(take).collect())
    }

    /// Fills a free cell, which there must be, and returns its index in its sequences' stream.
    pub fn insert(&mut self, cell: Cell) -> u32 {
        let stream = self.stream_of(cell.seq_ids.iter().next().expect("a cell has a sequence"));
        assert!(self.n_free(stream) > 0, "the stream is full");
        let index = self.streams[stream].take(cell);
        for seq_id in cell.seq_ids.iter() {
            self.seqs[seq_id].insert(cell.position, index);
        }
        index
    }

    /// Fills free cells of a stream, which there must be, with tokens that may come in any order.
    pub fn insert_all(&mut self, stream: usize, cells: &[Cell]) -> Vec<u32> {
        assert!(self.n_free(stream) >= cells.len(), "the stream is full");
        let indices: Vec<u32> = cells.iter().map(|&cell| self.streams[stream].take(cell)).collect();
        for (cell, &index) in cells.iter().zip(&indices) {
            for seq_id in cell.seq_ids.iter() {
                self.seqs[seq_id].cells.push(index);
            }
            self.has_shift |= cell.shift != 0;
        }
        let seq_ids: SeqSet = cells.iter().flat_map(|cell| cell.seq_ids.iter()).collect();
        for seq_id in seq_ids.iter() {
            self.sort_seq(seq_id);
        }
        indices
    }

    /// Undoes [`insert`](Self::insert).
    pub fn retract(&mut self, seq_ids: SeqSet, index: u32) {
        for seq_id in seq_ids.iter() {
            if let Some(at) = self.seqs[seq_id].cells.iter().rposition(|&cell| cell == index) {
                self.remove_at(seq_id, at..at + 1);
            }
        }
    }

    /// Lists a cell that is in use as a token's too, at the end of its sequence. The cell itself does not change.
    pub fn push_borrowed(&mut self, token: &BatchToken, index: u32) {
        self.seqs[token.seq_id()].insert(token.position(), index);
    }

    /// Undoes [`push_borrowed`](Self::push_borrowed), which must come before any other change.
    pub fn pop_borrowed(&mut self, seq_id: usize) {
        let seq = &mut self.seqs[seq_id];
        seq.positions.pop();
        seq.cells.pop();
        seq.changed_from(seq.cells.len());
    }

    fn remove_at(&mut self, seq_id: usize, range: Range<usize>) {
        let stream = self.stream_of(seq_id);
        let seq = &mut self.seqs[seq_id];
        let stream = &mut self.streams[stream];
        seq.positions.drain(range.clone());
        for cell in seq.cells.drain(range.clone()).rev() {
            stream.remove_seq(cell, seq_id);
        }
        seq.changed_from(range.start);
    }

    pub fn seq_rm(&mut self, seq_id: usize, positions: &Positions) {
        self.remove_at(seq_id, self.seqs[seq_id].within(positions));
    }

    /// Adds `dst` to some cells of `src`, which is in the same stream.
    pub fn share(&mut self, src: usize, dst: usize, positions: &Positions) {
        let stream = self.stream_of(src);
        for index in self.cells_within(src, positions).to_vec() {
            let seq_ids = &mut self.streams[stream].cells[index as usize].seq_ids;
            if !seq_ids.contains(dst) {
                seq_ids.insert(dst);
                self.seqs[dst].cells.push(index);
            }
        }
        self.sort_seq(dst);
    }

    /// Gives tokens other positions, in every sequence that shares them. Those that fall below 0 are removed.
    pub fn seq_shift(&mut self, seq_id: usize, positions: &Positions, new_pos: impl Fn(i32) -> i32) {
        let stream = self.stream_of(seq_id);
        let mut affected = SeqSet::default();
        for index in self.cells_within(seq_id, positions).to_vec() {
            let cell = &mut self.streams[stream].cells[index as usize];
            let pos = new_pos(cell.position.pos);
            cell.shift = cell.shift.wrapping_add(pos.wrapping_sub(cell.position.pos));
            cell.position.pos = pos;
            for seq_id in cell.seq_ids.iter() {
                affected.insert(seq_id);
            }
            self.has_shift = true;
        }
        for seq_id in affected.iter() {
            self.sort_seq(seq_id);
        }
        for seq_id in affected.iter() {
            self.seq_rm(seq_id, &(i64::MIN..0));
        }
    }

    fn sort_seq(&mut self, seq_id: usize) {
        let cells = &self.streams[self.stream_of(seq_id)].cells;
        let seq = &mut self.seqs[seq_id];
        seq.cells.sort_by_key(|&index| cells[index as usize].position);
        seq.positions = seq.cells.iter().map(|&index| cells[index as usize].position).collect();
        seq.changed_from(0);
    }

    /// The cells whose keys are still to be rotated.
    pub fn pending_shifts(&self) -> Vec<CellShift> {
        if !self.has_shift {
            return Vec::new();
        }
        let mut shifts = Vec::new();
        for (stream, Stream { cells, .. }) in self.streams.iter().enumerate() {
            for (index, cell) in cells.iter().enumerate() {
                if cell.shift != 0 && !cell.seq_ids.is_empty() {
                    shifts.push(CellShift { cell: stream * self.size + index, delta: cell.shift });
                }
            }
        }
        shifts
    }

    /// `index` counts through all streams.
    fn cell_mut(&mut self, index: usize) -> &mut Cell {
        &mut self.streams[index / self.size].cells[index % self.size]
    }

    /// Records that these pending shifts have been applied, and whether they were the last.
    pub fn reset_shifts(&mut self, done: &[CellShift], is_last: bool) {
        for shift in done {
            self.cell_mut(shift.cell).shift = 0;
        }
        if is_last {
            self.has_shift = false;
        }
    }

    /// Records that these pending shifts were begun, and can neither be finished nor done again.
    pub fn mark_damaged(&mut self, begun: &[CellShift]) {
        self.reset_shifts(begun, false);
        for shift in begun {
            self.cell_mut(shift.cell).is_damaged = true;
        }
        self.has_damage = true;
    }

    pub fn is_damaged(&self, seq_id: usize) -> bool {
        let stream = self.stream(self.stream_of(seq_id));
        self.has_damage && self.seqs[seq_id].cells.iter().any(|&index| stream[index as usize].is_damaged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::tests::batch_of;
    use crate::memory::ALL_POSITIONS;

    /// Seeded numbers below a limit.
    fn generator() -> impl FnMut(usize) -> usize {
        let mut seed = 1u64;
        move |limit| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (seed >> 33) as usize % limit
        }
    }

    fn append(cells: &mut KvCells, seq_id: usize, position: i32) -> Option<u32> {
        let cell = Cell {
            position: Position { pos: position, ..Position::default() },
            seq_ids: SeqSet::only(seq_id),
            ..Cell::default()
        };
        cells.make_room(cells.stream_of(seq_id), 1).then(|| cells.insert(cell))
    }

    #[test]
    fn a_sliding_window_evicts_only_what_it_must() {
        let mut cells = KvCells::new(8, 1, Some(Swa::Sliding(3)));
        let taken: Vec<_> = (0..11).filter_map(|position| append(&mut cells, 0, position)).collect();
        assert_eq!((taken, cells.seq_pos_range(0)), (vec![0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2], Some(3..=10)));
        assert!(cells.make_room(0, 5) && !cells.make_room(0, 6));
        assert_eq!(cells.seq_pos_range(0), Some(8..=10));
    }

    #[test]
    fn room_is_foreseen_as_trying_would_find_it() {
        let mut random = generator();
        let mut n_refused = 0;
        for round in 0..90 {
            let swa = [Some(Swa::Sliding(5)), Some(Swa::Chunked(6)), None][round % 3];
            let mut cells = if round % 2 == 0 { KvCells::new(18, 1, swa) } else { KvCells::new(8, 4, swa) };
            for _ in 0..40 {
                let seq_id = random(4);
                let needed = random(16);
                let mut trial = cells.clone();
                trial.seq_rm(seq_id, &ALL_POSITIONS);
                if random(5) == 0 && cells.n_streams() == 1 {
                    cells = trial;
                    cells.share(random(4), seq_id, &ALL_POSITIONS);
                    continue;
                }
                let fits = trial.make_room(cells.stream_of(seq_id), needed);
                assert_eq!(cells.has_room_in_place_of(seq_id, needed), fits);

                let seq_ids: Vec<i32> = (0..1 + random(12)).map(|_| ((seq_id + random(2)) % 4) as i32).collect();
                let mut batch = batch_of(&seq_ids.chunks(1).map(|seq_id| (seq_id, 0)).collect::<Vec<_>>());
                batch.continue_sequences(|seq_id| cells.seqs[seq_id].last_pos()).unwrap();
                let ubatches = batch.split(1 + random(5), false).unwrap();
                let mut trial = cells.clone();
                let fits = ubatches.iter().all(|ubatch| trial.find_slot(ubatch).is_some());
                assert_eq!(cells.has_room(&ubatches), fits);
                if fits {
                    cells = trial;
                } else {
                    cells.seq_rm(seq_id, &ALL_POSITIONS);
                    n_refused += 1;
                }
            }
        }
        assert!((300..3000).contains(&n_refused), "{n_refused}");
    }

    #[test]
    fn moved_tokens_await_a_k_shift() {
        let mut cells = KvCells::new(8, 2, None);
        for position in 0..6 {
            append(&mut cells, 1, position);
        }
        cells.seq_shift(1, &(0..9), |position| position - 2);
        cells.seq_shift(1, &(2..9), |position| position / 2);
        let expected = [(10, -2), (11, -2), (12, -3), (13, -4)].map(|(cell, delta)| CellShift { cell, delta });
        assert_eq!(cells.pending_shifts(), expected);
        assert_eq!((cells.seq_pos_range(1), cells.history(1).is_contiguous), (Some(0..=1), false));
    }

    #[test]
    fn cells_and_sequences_agree_after_any_operations() {
        let mut random = generator();
        let mut cells = KvCells::new(64, 1, None);
        for _ in 0..5000 {
            let seq_id = random(4);
            let start = random(30) as i64;
            let positions = start..start + random(12) as i64;
            let delta = random(9) as i32 - 5;
            match random(8) {
                0 | 1 => cells.seq_rm(seq_id, &positions),
                2 => cells.share(seq_id, random(4), &positions),
                3 => cells.seq_shift(seq_id, &positions, |position| position + delta),
                _ => _ = append(&mut cells, seq_id, start as i32),
            }
            let stream = cells.stream(0);
            assert_eq!(cells.n_free(0), 64 - stream.iter().filter(|cell| !cell.seq_ids.is_empty()).count());
            for seq_id in 0..4 {
                let history = cells.history(seq_id);
                assert_eq!(history.cells.len(), stream.iter().filter(|cell| cell.seq_ids.contains(seq_id)).count());
                assert!(history.cells.iter().map(|&index| &stream[index as usize].position).eq(history.positions));
                assert!(history.positions.is_sorted() && history.positions.iter().all(|position| position.pos >= 0));
                assert_eq!(history.is_contiguous, history.cells.iter().copied().eq(0..history.cells.len() as u32));
            }
        }
    }
}
