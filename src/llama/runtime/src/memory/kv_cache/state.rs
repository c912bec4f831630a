//! A KV cache in a saved state, in llama.cpp's format.
//!
//! First comes the number of streams, and for each stream the number of its cells. Unless that is 0, there follow each
//! cell's position and sequences, the cache's layout, every layer's K, and every layer's V.

use anyhow::{Context, Result, ensure};
use llama_models::{Position, SeqSet};

use super::{Cell, KvCache, KvCells, KvTensor};
use crate::memory::state_io::Payload;
use crate::memory::{ALL_POSITIONS, Reader, Writer};

pub struct SavedKvCache<'a> {
    /// The sequence that it replaces, or `None` for all.
    seq_id: Option<usize>,
    streams: Vec<SavedStream<'a>>,
}

struct SavedStream<'a> {
    stream: usize,
    cells: Vec<Cell>,
    /// One for each K and V tensor.
    payloads: Vec<Payload<'a>>,
}

impl SavedKvCache<'_> {
    /// Whether both have the same tokens, so that two caches with the same cells will go on having the same.
    pub fn has_same_cells(&self, other: &Self) -> bool {
        let is_same = |(a, b): (&SavedStream<'_>, &SavedStream<'_>)| a.stream == b.stream && a.cells == b.cells;
        self.streams.len() == other.streams.len() && self.streams.iter().zip(&other.streams).all(is_same)
    }
}

/// The numbers that a state and a cache must agree on, each with its description.
fn layout(cache: &KvCache) -> [(u32, &'static str); 4] {
    [
        (cache.v_trans.into(), "the transposition of values (1 without flash attention)"),
        (cache.layers.len() as u32, "the number of layers"),
        (cache.k_rot_size as u32, "the rotation of keys"),
        (cache.v_rot_size as u32, "the rotation of values"),
    ]
}

/// The bytes of a row, or for transposed V two 32-bit numbers: the bytes of an element, and the width.
fn size_field(tensor: &KvTensor) -> u64 {
    let high = if tensor.transposed { tensor.width() as u64 } else { 0 };
    high << 32 | tensor.contiguous_bytes() as u64
}

/// A sequence is saved without the tokens that have left its sliding window.
fn cells_to_save(cells: &KvCells, stream: usize, seq_id: Option<usize>) -> Vec<u32> {
    match seq_id {
        None => {
            let used = (0..).zip(cells.stream(stream)).filter(|(_, cell)| !cell.seq_ids.is_empty());
            used.map(|(index, _)| index).collect()
        }
        Some(seq_id) if cells.stream_of(seq_id) != stream => Vec::new(),
        Some(seq_id) => cells.history(seq_id).cells[cells.n_expired(seq_id)..].to_vec(),
    }
}

pub fn write(cache: &KvCache, out: &mut Writer<'_>, seq_id: Option<usize>) -> Result<()> {
    out.put(&[cache.cells.n_streams() as u32])?;
    for stream in 0..cache.cells.n_streams() {
        let indices = cells_to_save(&cache.cells, stream, seq_id);
        out.put(&[indices.len() as u32])?;
        if indices.is_empty() {
            continue;
        }
        for &index in &indices {
            let cell = &cache.cells.stream(stream)[index as usize];
            let seq_ids = seq_id.map_or(cell.seq_ids, SeqSet::only);
            out.put(&[cell.position.pos, seq_ids.len() as i32])?;
            if cache.saves_tokens {
                out.put(&[cell.position.x, cell.position.y, cell.token.unwrap_or(-1)])?;
            }
            for seq_id in seq_ids.iter() {
                out.put(&[seq_id as i32])?;
            }
        }
        out.put(&layout(cache).map(|(value, _)| value))?;
        for tensor in cache.kv_tensors() {
            out.put(&[tensor.tensor.ty() as i32])?;
            out.put(&[size_field(tensor)])?;
            out.put_cells(tensor, stream, &indices)?;
        }
    }
    Ok(())
}

/// With a `seq_id`, the state's one sequence replaces that one, whichever stream it was saved from.
pub fn read<'a>(cache: &KvCache, input: &mut Reader<'a>, seq_id: Option<usize>) -> Result<SavedKvCache<'a>> {
    let cells = &cache.cells;
    let n_streams = input.get::<u32>()? as usize;
    let own = cells.n_streams();
    ensure!(seq_id.is_some() || n_streams == own, "the state has {n_streams} streams, and this context {own}");
    let mut streams = Vec::new();
    for stream in 0..n_streams {
        let n_cells = input.get::<u32>()? as usize;
        if n_cells == 0 {
            continue;
        }
        ensure!(seq_id.is_none() || streams.is_empty(), "the state has more than one sequence");
        let stream = seq_id.map_or(stream, |seq_id| cells.stream_of(seq_id));
        let fits = seq_id.map_or(n_cells <= cells.size, |seq_id| cells.has_room_in_place_of(seq_id, n_cells));
        ensure!(fits, "the state has {n_cells} tokens, and there is no room for so many");
        let metadata = (0..n_cells).map(|_| read_cell(cache, input, stream, seq_id)).collect::<Result<Vec<_>>>()?;
        for (value, what) in layout(cache) {
            input.expect(value, what)?;
        }
        let mut payloads = Vec::new();
        for tensor in cache.kv_tensors() {
            input.expect(tensor.tensor.ty() as i32, "the cache's type")?;
            input.expect(size_field(tensor), "the size of a token")?;
            payloads.push(input.cells(tensor, n_cells)?);
        }
        streams.push(SavedStream { stream, cells: metadata, payloads });
    }
    Ok(SavedKvCache { seq_id, streams })
}

fn read_cell(cache: &KvCache, input: &mut Reader<'_>, stream: usize, seq_id: Option<usize>) -> Result<Cell> {
    let cells = &cache.cells;
    let [pos, n_seq_id] = input.get::<[i32; 2]>()?;
    let [x, y, token] = if cache.saves_tokens { input.get()? } else { [0, 0, -1] };
    let position = if cache.is_mrope { Position { pos, y, x } } else { Position { pos, y: 0, x: 0 } };
    let most = if seq_id.is_some() { 1 } else { cells.n_seqs() as i32 };
    ensure!(pos >= 0 && (1..=most).contains(&n_seq_id), "the state has a token at {pos} in {n_seq_id} sequences");
    let mut seq_ids = SeqSet::default();
    for _ in 0..n_seq_id {
        let id = input.get::<u32>()? as usize;
        let valid = (id < cells.n_seqs() && cells.stream_of(id) == stream).then_some(id);
        seq_ids.insert(
            seq_id.or(valid).with_context(|| format!("the state's sequence {id} has no place in this context"))?,
        );
    }
    Ok(Cell { position, token: (token >= 0).then_some(token), seq_ids, ..Cell::default() })
}

pub fn apply(cache: &mut KvCache, saved: SavedKvCache<'_>) -> Result<()> {
    match saved.seq_id {
        Some(seq_id) => cache.cells.seq_rm(seq_id, &ALL_POSITIONS),
        None => cache.cells = cache.cells.emptied(),
    }
    for SavedStream { stream, cells, payloads } in saved.streams {
        assert!(cache.cells.make_room(stream, cells.len()), "the room was checked");
        let indices = cache.cells.insert_all(stream, &cells);
        cache.note_written();
        for (tensor, payload) in cache.kv_tensors().zip(payloads) {
            payload.write(tensor, stream, &indices)?;
        }
    }
    Ok(())
}
