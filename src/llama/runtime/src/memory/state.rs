//! A memory's part of a saved state, in llama.cpp's format.
//!
//! For each cache: the number of streams, and for each stream the number of its cells. Unless that is 0, there follow
//! each cell's place and sequences, the cache's layout, every layer's keys, and every layer's values. The recurrent
//! states come after the caches, and in a model that has them, before the indexers' cache. A model with summaries has
//! a header first, and those in place of the states.

use anyhow::{Context, Result, ensure};
use llama_models::{Position, SeqSet};

use super::cache::Cache;
use super::cells::{Cell, Cells};
use super::plane::Plane;
use super::states::{SavedStates, States};
use super::stream::{Payload, Reader, Writer};
use super::summaries::{SavedSummaries, Summaries};
use super::{EVERYWHERE, Memory};

/// A state that has been read and checked in full, so that applying it cannot go wrong halfway.
#[derive(Default)]
pub(crate) struct Restoration<'a> {
    sequence: Option<usize>,
    caches: Vec<(usize, Cells, Vec<StreamData<'a>>)>,
    states: Option<SavedStates<'a>>,
    summaries: Option<SavedSummaries<'a>>,
}

enum Section<'a> {
    /// Constant numbers.
    Header([u32; 3]),
    Cache(usize),
    States(&'a States),
    Summaries(&'a Summaries, &'a States),
}

struct StreamData<'a> {
    stream: usize,
    cells: Vec<u32>,
    /// One for each plane.
    payloads: Vec<Payload<'a>>,
}

impl Memory {
    /// What a state has, in order. A partial one has only what cannot be had again by removing later tokens.
    fn sections(&self, partial: bool) -> Vec<Section<'_>> {
        let caches = (0..self.caches.len()).filter(|&at| !partial || self.caches[at].cells.window.is_some());
        let (late, early): (Vec<_>, Vec<_>) = caches.partition(|&at| self.caches[at].index && self.states.is_some());
        let header =
            self.summaries.as_ref().map(|_| Section::Header([u32::from_le_bytes(*b"DSV4"), 1, partial.into()]));
        let states = self.states.as_ref().map(|states| {
            self.summaries.as_ref().map_or(Section::States(states), |summaries| Section::Summaries(summaries, states))
        });
        let [early, late] = [early, late].map(|caches| caches.into_iter().map(Section::Cache));
        header.into_iter().chain(early).chain(states).chain(late).collect()
    }

    /// Saves one sequence, or all.
    pub(crate) fn save(&self, out: &mut Writer<'_>, sequence: Option<usize>, partial: bool) -> Result<()> {
        sequence.map_or(0..self.n_sequences(), |only| only..only + 1).try_for_each(|it| self.check_intact(it))?;
        self.sections(partial).into_iter().try_for_each(|section| match section {
            Section::Header(numbers) => out.put(&numbers),
            Section::Cache(at) => self.caches[at].save(out, sequence, self.saves_tokens),
            Section::States(states) => states.save(out, sequence),
            Section::Summaries(summaries, states) => summaries.save(out, sequence, partial, &states.ends),
        })
    }

    pub(crate) fn read_state<'a>(
        &self,
        input: &mut Reader<'a>,
        sequence: Option<usize>,
        partial: bool,
    ) -> Result<Restoration<'a>> {
        let mut all = Restoration { sequence, ..Restoration::default() };
        for section in self.sections(partial) {
            match section {
                Section::Header(numbers) => numbers.into_iter().try_for_each(|it| input.expect(it, "the header"))?,
                Section::Cache(at) => {
                    let (cells, data) = self.caches[at].read(input, sequence, self.saves_tokens, self.spatial)?;
                    all.caches.push((at, cells, data));
                }
                Section::States(states) => all.states = Some(states.read(input, sequence)?),
                Section::Summaries(summaries, _) => all.summaries = Some(summaries.read(input, sequence, partial)?),
            }
        }
        // An indexer's mask serves the attention, so both must have each token in the same cell.
        let find =
            |index| all.caches.iter().find(|(at, ..)| self.caches[*at].index == index).map(|(_, cells, _)| cells);
        if let Some((own, index)) = find(false).zip(find(true)) {
            let token = |cell: &Cell| (cell.place, cell.token, cell.owners);
            let alike = (0..own.n_streams())
                .all(|stream| own.stream(stream).iter().map(token).eq(index.stream(stream).iter().map(token)));
            ensure!(alike, "the state's indexers have other tokens than its attention");
        }
        Ok(all)
    }

    /// If a device fails to take the data, the sequences are half written, so they are removed.
    pub(crate) fn restore(&mut self, restoration: Restoration<'_>) -> Result<()> {
        let sequences = restoration.sequence.map_or(0..self.n_sequences(), |only| only..only + 1);
        self.stale.note_freed();
        let outcome = self.write_restoration(restoration).and_then(|()| self.synchronize());
        if outcome.is_err() {
            for sequence in sequences {
                self.forget(sequence, &EVERYWHERE);
            }
        }
        outcome
    }

    fn write_restoration(&mut self, restoration: Restoration<'_>) -> Result<()> {
        for (index, cells, streams) in restoration.caches {
            let cache = &mut self.caches[index];
            for StreamData { stream, cells, payloads } in streams {
                cache.planes().zip(payloads).try_for_each(|(plane, payload)| payload.write(plane, stream, &cells))?;
            }
            cache.cells = cells;
            cache.note_written();
        }
        let Some(states) = &mut self.states else { return Ok(()) };
        if let Some((summaries, saved)) = self.summaries.as_ref().zip(restoration.summaries) {
            let window = &self.caches[self.caches.len() - 1].cells;
            for sequence in restoration.sequence.map_or(0..states.ends.len(), |only| only..only + 1) {
                states.reset(sequence, window.positions(sequence).map(|held| *held.end()));
            }
            summaries.restore(saved, &states.ends)?;
        }
        restoration.states.map_or(Ok(()), |saved| states.restore(saved))
    }
}

impl Cache {
    fn layout(&self) -> [(u32, &'static str); 4] {
        let [keys, values] = self.rotation_sizes.map(|size| size as u32);
        [
            (self.transposed.into(), "the transposition of values (1 without flash attention)"),
            (self.layers.len() as u32, "the number of layers"),
            (keys, "the rotation of keys"),
            (values, "the rotation of values"),
        ]
    }

    fn cells_to_save(&self, stream: usize, sequence: Option<usize>) -> Vec<u32> {
        match sequence {
            None => (0..)
                .zip(self.cells.stream(stream))
                .filter(|(_, cell)| !cell.owners.is_empty())
                .map(|(at, _)| at)
                .collect(),
            Some(sequence) if self.cells.stream_of(sequence) != stream => Vec::new(),
            Some(sequence) => self.cells.history(sequence).cells[self.cells.n_expired(sequence)..].to_vec(),
        }
    }

    fn save(&self, out: &mut Writer<'_>, sequence: Option<usize>, with_tokens: bool) -> Result<()> {
        out.put(&[self.cells.n_streams() as u32])?;
        for stream in 0..self.cells.n_streams() {
            let indices = self.cells_to_save(stream, sequence);
            out.put(&[indices.len() as u32])?;
            if indices.is_empty() {
                continue;
            }
            for cell in indices.iter().map(|&index| &self.cells.stream(stream)[index as usize]) {
                let owners = sequence.map_or(cell.owners, SeqSet::only);
                out.put(&[cell.place.pos, owners.len() as i32])?;
                if with_tokens {
                    out.put(&[cell.place.x, cell.place.y, cell.token.unwrap_or(-1)])?;
                }
                owners.iter().try_for_each(|owner| out.put(&[owner as i32]))?;
            }
            out.put(&self.layout().map(|(value, _)| value))?;
            for plane in self.planes() {
                out.put(&[plane.tensor.ty() as i32])?;
                out.put(&[sizes(plane)])?;
                out.put_cells(plane, stream, &indices)?;
            }
        }
        Ok(())
    }

    /// Returns the books as they will be, and the data to write.
    fn read<'a>(
        &self,
        input: &mut Reader<'a>,
        sequence: Option<usize>,
        with_tokens: bool,
        spatial: bool,
    ) -> Result<(Cells, Vec<StreamData<'a>>)> {
        let mut cells = if sequence.is_some() { self.cells.clone() } else { self.cells.emptied() };
        sequence.inspect(|&sequence| cells.remove(sequence, &EVERYWHERE));
        let (n_streams, mut streams) = (input.get::<u32>()? as usize, Vec::new());
        let own = cells.n_streams();
        ensure!(sequence.is_some() || n_streams == own, "the state has {n_streams} streams, and this context {own}");
        for stream in 0..n_streams {
            let count = input.get::<u32>()? as usize;
            if count == 0 {
                continue;
            }
            ensure!(sequence.is_none() || streams.is_empty(), "the state has more than one sequence");
            let stream = sequence.map_or(stream, |sequence| cells.stream_of(sequence));
            ensure!(cells.make_room(stream, count), "the state has {count} tokens, and there is no room for so many");
            let read = (0..count)
                .map(|_| read_cell(input, &cells, stream, sequence, [with_tokens, spatial]))
                .collect::<Result<Vec<_>>>()?;
            let indices = cells.insert_all(stream, &read);
            self.layout().into_iter().try_for_each(|(value, what)| input.expect(value, what))?;
            let payloads = self.planes().map(|plane| {
                input.expect(plane.tensor.ty() as i32, "the cache's type")?;
                input.expect(sizes(plane), "the size of a token")?;
                input.cells(plane, count)
            });
            streams.push(StreamData { stream, cells: indices, payloads: payloads.collect::<Result<_>>()? });
        }
        Ok((cells, streams))
    }
}

/// The bytes of a row, or for transposed values two 32-bit numbers: the bytes of an element, and the width.
fn sizes(plane: &Plane) -> u64 {
    plane.unit() as u64 | if plane.transposed { (plane.width() as u64) << 32 } else { 0 }
}

fn read_cell(
    input: &mut Reader<'_>,
    cells: &Cells,
    stream: usize,
    sequence: Option<usize>,
    [with_tokens, spatial]: [bool; 2],
) -> Result<Cell> {
    let [position, n_owners] = input.get::<[i32; 2]>()?;
    let [x, y, token] = if with_tokens { input.get()? } else { [0, 0, -1] };
    let [x, y] = if spatial { [x, y] } else { [0, 0] };
    let most = if sequence.is_some() { 1 } else { cells.n_sequences() as i32 };
    ensure!(
        position >= 0 && (1..=most).contains(&n_owners),
        "the state has a token at {position} in {n_owners} sequences"
    );
    let owner = |_| {
        let id = input.get::<u32>()? as usize;
        let valid = Some(id).filter(|&id| id < cells.n_sequences() && cells.stream_of(id) == stream);
        sequence.or(valid).with_context(|| format!("the state's sequence {id} has no place in this context"))
    };
    let owners = (0..n_owners).map(owner).collect::<Result<_>>()?;
    Ok(Cell {
        place: Position { pos: position, y, x },
        token: (token >= 0).then_some(token),
        owners,
        ..Cell::default()
    })
}
