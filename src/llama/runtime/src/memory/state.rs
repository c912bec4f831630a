//! A memory's part of a saved state, in llama.cpp's format.
//!
//! For each cache: the number of streams, and for each stream the number of its cells. Unless that is 0, there follow
//! each cell's place and sequences, the cache's layout, every layer's keys, and every layer's values. The recurrent
//! states come after the caches.

use anyhow::{Context, Result, ensure};
use llama_models::{Place, Sequences};

use super::cache::Cache;
use super::cells::{Cell, Cells};
use super::plane::Plane;
use super::states::SavedStates;
use super::stream::{Payload, Reader, Writer};
use super::{EVERYWHERE, Memory};

/// A state that has been read and checked in full, so that applying it cannot go wrong halfway.
pub(crate) struct Restoration<'a>(Vec<(usize, Cells, Vec<StreamData<'a>>)>, Option<SavedStates<'a>>);

struct StreamData<'a> {
    stream: usize,
    cells: Vec<u32>,
    /// One for each plane.
    payloads: Vec<Payload<'a>>,
}

impl Memory {
    /// Saves one sequence, or all. A partial state has only what cannot be had again by removing later tokens.
    pub(crate) fn save(&self, out: &mut Writer<'_>, sequence: Option<usize>, partial: bool) -> Result<()> {
        let mut caches = self.caches.iter().filter(|cache| !partial || cache.cells.window.is_some());
        caches.try_for_each(|cache| cache.save(out, sequence, self.spatial))?;
        self.states.iter().try_for_each(|states| states.save(out, sequence))
    }

    pub(crate) fn read_state<'a>(
        &self,
        input: &mut Reader<'a>,
        sequence: Option<usize>,
        partial: bool,
    ) -> Result<Restoration<'a>> {
        let caches = self.caches.iter().enumerate().filter(|(_, cache)| !partial || cache.cells.window.is_some());
        let read = |(index, cache): (usize, &Cache)| {
            cache.read(input, sequence, self.spatial).map(|(cells, data)| (index, cells, data))
        };
        let caches = caches.map(read).collect::<Result<_>>()?;
        Ok(Restoration(caches, self.states.as_ref().map(|states| states.read(input, sequence)).transpose()?))
    }

    pub(crate) fn restore(&mut self, restoration: Restoration<'_>) -> Result<()> {
        for (index, cells, streams) in restoration.0 {
            let cache = &mut self.caches[index];
            for StreamData { stream, cells, payloads } in streams {
                cache.planes().zip(payloads).try_for_each(|(plane, payload)| payload.write(plane, stream, &cells))?;
            }
            cache.cells = cells;
        }
        self.states.iter_mut().zip(restoration.1).try_for_each(|(states, saved)| states.restore(saved))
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

    fn save(&self, out: &mut Writer<'_>, sequence: Option<usize>, spatial: bool) -> Result<()> {
        out.put(&[self.cells.n_streams() as u32])?;
        for stream in 0..self.cells.n_streams() {
            let indices = self.cells_to_save(stream, sequence);
            out.put(&[indices.len() as u32])?;
            if indices.is_empty() {
                continue;
            }
            for cell in indices.iter().map(|&index| &self.cells.stream(stream)[index as usize]) {
                let owners = sequence.map_or(cell.owners, Sequences::only);
                out.put(&[cell.place.position, owners.len() as i32])?;
                if spatial {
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
            let read =
                (0..count).map(|_| read_cell(input, &cells, stream, sequence, spatial)).collect::<Result<Vec<_>>>()?;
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
    spatial: bool,
) -> Result<Cell> {
    let [position, n_owners] = input.get::<[i32; 2]>()?;
    let [x, y, token] = if spatial { input.get()? } else { [0, 0, -1] };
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
    Ok(Cell { place: Place { position, y, x }, token: (token >= 0).then_some(token), owners, shift: 0 })
}
