//! Which token each cell of a cache holds. No tensor is touched here.
//!
//! A cache has one stream of cells for all sequences, or one for each. Each sequence also keeps its own cells in order
//! of position, so nothing ever scans a stream, and the books grow with the cells in use and not with the capacity.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};

use llama_models::{BatchToken, History, MAX_SEQUENCES, Position, SeqSet, Swa};

/// From the first position up to, and not including, the second.
pub type Positions = Range<i64>;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cell {
    pub place: Position,
    pub token: Option<i32>,
    pub owners: SeqSet,
    /// How far the token has moved since its keys were turned.
    pub shift: i32,
    /// Whether a K-shift stopped halfway, so that only some layers' keys may have been rotated.
    pub is_damaged: bool,
}

impl From<&BatchToken> for Cell {
    fn from(entry: &BatchToken) -> Self {
        Self { place: entry.position(), token: entry.token, owners: entry.seq_ids, ..Self::default() }
    }
}

#[derive(Clone, Default)]
struct Stream {
    /// Up to the last that is in use.
    cells: Vec<Cell>,
    holes: BTreeSet<u32>,
}

impl Stream {
    /// The lowest cell is taken, which keeps a lone sequence in order and leaves the later pages uncommitted.
    fn take(&mut self, cell: Cell) -> u32 {
        let index = self.holes.pop_first().unwrap_or(self.cells.len() as u32);
        match self.cells.get_mut(index as usize) {
            Some(hole) => *hole = cell,
            None => self.cells.push(cell),
        }
        index
    }

    fn disown(&mut self, index: u32, sequence: usize) {
        let owners = &mut self.cells[index as usize].owners;
        owners.remove(sequence);
        if owners.is_empty() {
            self.holes.insert(index);
            while self.holes.last().is_some_and(|&last| last as usize + 1 == self.cells.len()) {
                self.holes.pop_last();
                self.cells.pop();
            }
        }
    }
}

/// One sequence's cells, in order of place.
#[derive(Clone, Default)]
struct Track {
    places: Vec<Position>,
    cells: Vec<u32>,
    /// How many of the first cells are 0, 1, 2 and so on.
    n_straight: usize,
}

impl Track {
    fn insert(&mut self, place: Position, cell: u32) {
        let at = self.places.partition_point(|&other| other <= place);
        self.places.insert(at, place);
        self.cells.insert(at, cell);
        self.changed_from(at);
    }

    fn changed_from(&mut self, at: usize) {
        let known = self.n_straight.min(at);
        self.n_straight = known + (known..self.cells.len()).take_while(|&at| self.cells[at] as usize == at).count();
    }

    fn within(&self, positions: &Positions) -> Range<usize> {
        let before = |limit| self.places.partition_point(|place| i64::from(place.pos) < limit);
        before(positions.start)..before(positions.end.max(positions.start))
    }
}

#[derive(Clone)]
pub struct Cells {
    /// The cells of one stream.
    pub capacity: usize,
    /// Tokens that have left it may be forgotten.
    pub window: Option<Swa>,
    streams: Vec<Stream>,
    tracks: Vec<Track>,
    /// Whether any cell may have a shift.
    moved: bool,
    /// Whether any cell may be damaged.
    has_damage: bool,
}

impl Cells {
    pub fn new(capacity: usize, n_streams: usize, window: Option<Swa>) -> Self {
        let tracks = vec![Track::default(); if n_streams == 1 { MAX_SEQUENCES } else { n_streams }];
        Self { capacity, window, streams: vec![Stream::default(); n_streams], tracks, moved: false, has_damage: false }
    }

    pub fn emptied(&self) -> Self {
        Self::new(self.capacity, self.n_streams(), self.window)
    }

    pub fn n_streams(&self) -> usize {
        self.streams.len()
    }

    pub fn n_sequences(&self) -> usize {
        self.tracks.len()
    }

    pub fn stream_of(&self, sequence: usize) -> usize {
        sequence % self.n_streams()
    }

    /// A stream's cells up to the last in use. Those without owners are free.
    pub fn stream(&self, stream: usize) -> &[Cell] {
        &self.streams[stream].cells
    }

    pub fn n_free(&self, stream: usize) -> usize {
        self.capacity - self.streams[stream].cells.len() + self.streams[stream].holes.len()
    }

    pub fn history(&self, sequence: usize) -> History<'_> {
        let Track { places, cells, n_straight } = &self.tracks[sequence];
        History {
            positions: places,
            cells,
            is_contiguous: *n_straight == cells.len(),
            stream_start: self.stream_of(sequence) * self.capacity,
        }
    }

    pub fn positions(&self, sequence: usize) -> Option<RangeInclusive<i32>> {
        let places = &self.tracks[sequence].places;
        Some(places.first()?.pos..=places.last()?.pos)
    }

    pub fn cells_within(&self, sequence: usize, positions: &Positions) -> &[u32] {
        let track = &self.tracks[sequence];
        &track.cells[track.within(positions)]
    }

    /// How many of a sequence's first cells no token from its last on can see.
    pub fn n_expired(&self, sequence: usize) -> usize {
        let places = &self.tracks[sequence].places;
        self.window.zip(places.last()).map_or(0, |(window, last)| window.visible_range(places, last.pos.into()).start)
    }

    /// Frees cells until a stream has `needed`, by forgetting as few expired tokens as it can.
    pub fn make_room(&mut self, stream: usize, needed: usize) -> bool {
        while let Some(lacking @ 1..) = needed.checked_sub(self.n_free(stream)) {
            let sequences = (stream..self.n_sequences()).step_by(self.n_streams());
            match sequences.map(|sequence| (self.n_expired(sequence), sequence)).max() {
                Some((expired @ 1.., sequence)) => self.remove_at(sequence, 0..expired.min(lacking)),
                _ => return false,
            }
        }
        true
    }

    /// Fills a free cell, which there must be, and returns its index in the owners' stream.
    pub fn insert(&mut self, cell: Cell) -> u32 {
        let stream = self.stream_of(cell.owners.iter().next().expect("a cell has an owner"));
        assert!(self.n_free(stream) > 0, "the stream is full");
        let index = self.streams[stream].take(cell);
        cell.owners.iter().for_each(|sequence| self.tracks[sequence].insert(cell.place, index));
        index
    }

    /// Fills free cells of a stream, which there must be, with tokens that may come in any order.
    pub fn insert_all(&mut self, stream: usize, cells: &[Cell]) -> Vec<u32> {
        assert!(self.n_free(stream) >= cells.len(), "the stream is full");
        let indices: Vec<u32> = cells.iter().map(|&cell| self.streams[stream].take(cell)).collect();
        for (cell, &index) in cells.iter().zip(&indices) {
            cell.owners.iter().for_each(|sequence| self.tracks[sequence].cells.push(index));
            self.moved |= cell.shift != 0;
        }
        let owners: SeqSet = cells.iter().flat_map(|cell| cell.owners.iter()).collect();
        owners.iter().for_each(|sequence| self.reorder(sequence));
        indices
    }

    /// Undoes [`insert`](Self::insert).
    pub fn retract(&mut self, owners: SeqSet, index: u32) {
        for sequence in owners.iter() {
            if let Some(at) = self.tracks[sequence].cells.iter().rposition(|&cell| cell == index) {
                self.remove_at(sequence, at..at + 1);
            }
        }
    }

    fn remove_at(&mut self, sequence: usize, range: Range<usize>) {
        let stream = self.stream_of(sequence);
        let (track, stream) = (&mut self.tracks[sequence], &mut self.streams[stream]);
        track.places.drain(range.clone());
        track.cells.drain(range.clone()).rev().for_each(|cell| stream.disown(cell, sequence));
        track.changed_from(range.start);
    }

    pub fn remove(&mut self, sequence: usize, positions: &Positions) {
        self.remove_at(sequence, self.tracks[sequence].within(positions));
    }

    /// Lets `target` own some of the cells of `source`, which is in the same stream.
    pub fn share(&mut self, source: usize, target: usize, positions: &Positions) {
        let stream = self.stream_of(source);
        for index in self.cells_within(source, positions).to_vec() {
            let owners = &mut self.streams[stream].cells[index as usize].owners;
            if !owners.contains(target) {
                owners.insert(target);
                self.tracks[target].cells.push(index);
            }
        }
        self.reorder(target);
    }

    /// Gives tokens other positions, in every sequence that shares them. Those that fall below 0 are removed.
    pub fn move_tokens(&mut self, sequence: usize, positions: &Positions, to: impl Fn(i32) -> i32) {
        let (stream, mut affected) = (self.stream_of(sequence), SeqSet::default());
        for index in self.cells_within(sequence, positions).to_vec() {
            let cell = &mut self.streams[stream].cells[index as usize];
            let position = to(cell.place.pos);
            cell.shift = cell.shift.wrapping_add(position.wrapping_sub(cell.place.pos));
            cell.place.pos = position;
            cell.owners.iter().for_each(|owner| affected.insert(owner));
            self.moved = true;
        }
        affected.iter().for_each(|owner| self.reorder(owner));
        affected.iter().for_each(|owner| self.remove(owner, &(i64::MIN..0)));
    }

    fn reorder(&mut self, sequence: usize) {
        let (cells, track) = (&self.streams[self.stream_of(sequence)].cells, &mut self.tracks[sequence]);
        track.cells.sort_by_key(|&index| cells[index as usize].place);
        track.places = track.cells.iter().map(|&index| cells[index as usize].place).collect();
        track.changed_from(0);
    }

    /// The cells whose keys are still to be turned, counting through all streams, and by how much.
    pub fn shifts(&self) -> Vec<(usize, i32)> {
        let streams = self.streams.iter().enumerate().filter(|_| self.moved);
        let cells = streams.flat_map(|(at, stream)| (at * self.capacity..).zip(&stream.cells));
        cells
            .filter(|(_, cell)| cell.shift != 0 && !cell.owners.is_empty())
            .map(|(index, cell)| (index, cell.shift))
            .collect()
    }

    /// Records that these of [`shifts`](Self::shifts) have been done, and whether they were the last.
    pub fn settle(&mut self, done: &[(usize, i32)], all: bool) {
        done.iter().for_each(|&(index, _)| self.streams[index / self.capacity].cells[index % self.capacity].shift = 0);
        self.moved &= !all;
    }

    /// Records that these of [`shifts`](Self::shifts) were begun, and can neither be finished nor done again.
    pub fn damage(&mut self, begun: &[(usize, i32)]) {
        self.settle(begun, false);
        for &(index, _) in begun {
            self.streams[index / self.capacity].cells[index % self.capacity].is_damaged = true;
        }
        self.has_damage = true;
    }

    pub fn is_damaged(&self, sequence: usize) -> bool {
        let stream = self.stream(self.stream_of(sequence));
        self.has_damage && self.tracks[sequence].cells.iter().any(|&index| stream[index as usize].is_damaged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn append(cells: &mut Cells, sequence: usize, position: i32) -> Option<u32> {
        let cell = Cell {
            place: Position { pos: position, ..Position::default() },
            owners: SeqSet::only(sequence),
            ..Cell::default()
        };
        cells.make_room(cells.stream_of(sequence), 1).then(|| cells.insert(cell))
    }

    #[test]
    fn a_window_forgets_only_what_it_must() {
        let mut cells = Cells::new(8, 1, Some(Swa::Sliding(3)));
        let taken: Vec<_> = (0..11).filter_map(|position| append(&mut cells, 0, position)).collect();
        assert_eq!((taken, cells.positions(0)), (vec![0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2], Some(3..=10)));
        assert!(cells.make_room(0, 5) && !cells.make_room(0, 6));
        assert_eq!(cells.positions(0), Some(8..=10));
    }

    #[test]
    fn moved_tokens_remember_how_far_their_keys_must_turn() {
        let mut cells = Cells::new(8, 2, None);
        (0..6).for_each(|position| _ = append(&mut cells, 1, position));
        cells.move_tokens(1, &(0..9), |position| position - 2);
        cells.move_tokens(1, &(2..9), |position| position / 2);
        assert_eq!(cells.shifts(), [(10, -2), (11, -2), (12, -3), (13, -4)]);
        assert_eq!((cells.positions(1), cells.history(1).is_contiguous), (Some(0..=1), false));
    }

    #[test]
    fn the_books_agree_after_any_operations() {
        let mut seed = 1u64;
        let mut random = |limit: usize| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (seed >> 33) as usize % limit
        };
        let mut cells = Cells::new(64, 1, None);
        for _ in 0..5000 {
            let (sequence, start) = (random(4), random(30) as i64);
            let (positions, delta) = (start..start + random(12) as i64, random(9) as i32 - 5);
            match random(8) {
                0 | 1 => cells.remove(sequence, &positions),
                2 => cells.share(sequence, random(4), &positions),
                3 => cells.move_tokens(sequence, &positions, |position| position + delta),
                _ => _ = append(&mut cells, sequence, start as i32),
            }
            let stream = cells.stream(0);
            assert_eq!(cells.n_free(0), 64 - stream.iter().filter(|cell| !cell.owners.is_empty()).count());
            for sequence in 0..4 {
                let history = cells.history(sequence);
                assert_eq!(history.cells.len(), stream.iter().filter(|cell| cell.owners.contains(sequence)).count());
                assert!(history.cells.iter().map(|&index| &stream[index as usize].place).eq(history.positions));
                assert!(history.positions.is_sorted() && history.positions.iter().all(|place| place.pos >= 0));
                assert_eq!(history.is_contiguous, history.cells.iter().copied().eq(0..history.cells.len() as u32));
            }
        }
    }
}
