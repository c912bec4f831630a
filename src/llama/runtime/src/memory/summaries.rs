//! The summaries of runs of tokens, and the ingredients of those that are still to be made.
//!
//! Rows are found by position, so there are no books. The rings are longer than a summary reaches by the tokens that
//! can be taken back, and so nothing has to be undone then.

use anyhow::{Result, ensure};
use ggml_client::{Backing, BufferType, Stored, TensorSpec, Type};
use llama_models::{CompressedKvLayer, CompressedKvLayerId, CompressedKvView, Compression, Rotation};

use super::cache::hadamard;
use super::plane::Plane;
use super::stream::{Payload, Reader, Writer};
use super::{MemoryParams, PADDING};
use crate::storage::{allocate, zeroed};

/// The versions of the two parts of a saved state.
const ROWS_VERSION: u32 = 2;
const RINGS_VERSION: u32 = 1;

struct Layer {
    index: usize,
    kind: usize,
    /// The rows, and the two rings.
    planes: [Plane; 3],
    rotation: Option<Stored>,
}

pub struct Summaries {
    kinds: Vec<Compression>,
    layers: Vec<Layer>,
    /// The positions of one sequence.
    pub capacity: usize,
    n_sequences: usize,
}

/// Data that has been read and checked: its layer, its plane there, its sequence and its number of rows.
pub struct SavedSummaries<'a>(Vec<([usize; 4], Payload<'a>)>);

/// Rows of a ring, as they were before a graph that overwrites them.
pub struct RingBackup {
    ring: Plane,
    sequence: usize,
    rows: Vec<u32>,
    bytes: Vec<u8>,
}

impl RingBackup {
    pub fn restore(&self) {
        self.ring.write(self.sequence, &self.rows, &self.bytes);
    }
}

/// What stands before a plane's data, after its type.
fn sizes(plane: &Plane, n_rows: usize) -> [u64; 3] {
    [plane.width(), n_rows, plane.cell_bytes()].map(|size| size as u64)
}

/// The rows of a ring in the order in which they are saved: that of a ring with no room to spare.
fn ring_order(ring: &Plane, reach: usize, end: Option<i32>) -> Vec<u32> {
    let (end, reach, len) = (end.map_or(-1, i64::from), reach as i64, ring.tensor.shape()[1] as i64);
    (0..reach).map(|row| (end - (end - row).rem_euclid(reach)).rem_euclid(len) as u32).collect()
}

fn room(capacity: usize, kind: Compression) -> usize {
    capacity.div_ceil(kind.ratio).next_multiple_of(PADDING)
}

impl Summaries {
    pub fn new(
        kinds: &[Compression],
        wanted: &[(&CompressedKvLayer, BufferType)],
        params: &MemoryParams,
    ) -> Result<Self> {
        let (&MemoryParams { capacity, n_sequences, key_type, .. }, mut specs) = (params, Vec::new());
        for &(&CompressedKvLayer { layer, kind, width, .. }, home) in wanted {
            ensure!(width.is_multiple_of(key_type.block_len()), "rows of {width} cannot be cached as {key_type}");
            let rows = (key_type, [width, room(capacity, kinds[kind]), n_sequences]);
            let ring = (Type::F32, [kinds[kind].state_width, kinds[kind].n_sources + params.rollback, n_sequences]);
            // Tools take `_state_` to mean that a tensor is not read before it is written.
            for (part, (ty, shape)) in [("rows", rows), ("state_values", ring), ("state_logits", ring)] {
                specs.push((home, TensorSpec::new(format!("cache_summary{kind}_{part}_l{layer}"), ty, shape)));
            }
        }
        let tensors = allocate(&specs, if params.no_alloc { Backing::NoAlloc } else { Backing::Zeroed })?;
        let layers = wanted.iter().zip(tensors.chunks_exact(3)).map(|(&(layer, home), tensors)| {
            let rotates = match layer.rotation {
                Rotation::Never => false,
                Rotation::IfQuantized => params.rotate && key_type.is_quantized(),
                Rotation::Always => true,
            };
            let size = Some(1 << layer.width.trailing_zeros()).filter(|&size| rotates && size >= 64);
            let planes = std::array::from_fn(|part| Plane { tensor: tensors[part].clone(), transposed: false });
            let rotation = size.map(|size| hadamard(size, home, params.no_alloc)).transpose()?;
            Ok(Layer { index: layer.layer, kind: layer.kind, planes, rotation })
        });
        Ok(Self { kinds: kinds.to_vec(), layers: layers.collect::<Result<_>>()?, capacity, n_sequences })
    }

    pub fn planes(&self) -> impl Iterator<Item = &Plane> {
        self.layers.iter().flat_map(|layer| &layer.planes)
    }

    pub fn view(&self, slot: CompressedKvLayerId) -> CompressedKvView<'_> {
        let Layer { planes: [rows, values, logits], rotation, .. } = &self.layers[slot.0];
        CompressedKvView {
            rows: &rows.tensor,
            compressor_states: [&values.tensor, &logits.tensor],
            rotation: rotation.as_ref(),
        }
    }

    fn n_rows(&self, kind: usize, end: Option<i32>) -> usize {
        end.map_or(0, |end| (end as usize + 1).min(self.capacity) / self.kinds[kind].ratio)
    }

    /// Copies a sequence that ends at `end`.
    pub fn copy(&self, source: usize, target: usize, end: Option<i32>) -> Result<()> {
        self.layers.iter().try_for_each(|layer| {
            layer.planes.iter().enumerate().try_for_each(|(part, plane)| {
                let count = if part == 0 { self.n_rows(layer.kind, end) } else { plane.tensor.shape()[1] };
                let rows: Vec<u32> = (0..count as u32).collect();
                plane.copy_to((source, &rows), plane, (target, &rows))
            })
        })
    }

    /// Reads the rows of the rings that `len` tokens from position `start` on will overwrite.
    pub fn back_up(&self, sequence: usize, start: usize, len: usize) -> Result<Vec<RingBackup>> {
        let back_up = |ring: &Plane| {
            let ring_len = ring.tensor.shape()[1];
            let rows: Vec<u32> = (start..start + len.min(ring_len)).map(|at| (at % ring_len) as u32).collect();
            let mut bytes = zeroed(rows.len() * ring.cell_bytes())?;
            ring.read(sequence, &rows, &mut bytes)?;
            Ok(RingBackup { ring: ring.clone(), sequence, rows, bytes })
        };
        self.layers.iter().flat_map(|layer| &layer.planes[1..]).map(back_up).collect()
    }

    /// Zeroes the rows past those of a sequence that ends at `end`.
    pub fn zero_unused(&self, sequence: usize, end: Option<i32>) -> Result<()> {
        for Layer { kind, planes: [rows, ..], .. } in &self.layers {
            let unused: Vec<u32> = (self.n_rows(*kind, end) as u32..rows.tensor.shape()[1] as u32).collect();
            rows.zero(sequence, &unused)?;
        }
        Ok(())
    }

    fn of_kind(&self, kind: usize) -> Vec<(usize, &Layer)> {
        self.layers.iter().enumerate().filter(|(_, layer)| layer.kind == kind).collect()
    }

    /// The sections of a saved state: each kind's rows, unless it is partial, and then each kind's rings.
    fn sections(&self, partial: bool) -> impl Iterator<Item = (usize, &'static [usize])> + use<> {
        let kinds = 0..self.kinds.len();
        [&[0][..], &[1, 2]]
            .into_iter()
            .skip(partial.into())
            .flat_map(move |parts| kinds.clone().map(move |kind| (kind, parts)))
    }

    fn ring_header(&self, kind: usize) -> [u32; 4] {
        let Compression { ratio: run, n_sources: reach, state_width: ingredient_width } = self.kinds[kind];
        [RINGS_VERSION, run as u32, reach as u32, ingredient_width as u32]
    }

    /// The rows of a plane that a state has, of which there are `count`.
    fn saved_rows(layer: &Layer, part: usize, count: usize, end: Option<i32>) -> Vec<u32> {
        if part == 0 { (0..count as u32).collect() } else { ring_order(&layer.planes[part], count, end) }
    }

    pub fn save(
        &self,
        out: &mut Writer<'_>,
        sequence: Option<usize>,
        partial: bool,
        ends: &[Option<i32>],
    ) -> Result<()> {
        let sequences = sequence.map_or(0..self.n_sequences, |only| only..only + 1);
        for (kind, parts) in self.sections(partial) {
            let (layers, mut count) = (self.of_kind(kind), self.kinds[kind].n_sources);
            if parts == [0] {
                count = sequences.clone().map(|it| self.n_rows(kind, ends[it])).max().unwrap_or(0);
                out.put(&[ROWS_VERSION, count as u32])?;
            } else {
                out.put(&self.ring_header(kind))?;
            }
            out.put(&[sequences.len() as u32, layers.len() as u32])?;
            for (_, layer) in layers {
                out.put(&[layer.index as u32])?;
                for (plane, part) in parts.iter().map(|&part| (&layer.planes[part], part)) {
                    out.put(&[plane.tensor.ty() as i32])?;
                    out.put(&sizes(plane, count))?;
                    for sequence in sequences.clone().filter(|_| count > 0) {
                        out.put_cells(plane, sequence, &Self::saved_rows(layer, part, count, ends[sequence]))?;
                    }
                }
            }
        }
        Ok(())
    }

    pub fn read<'a>(
        &self,
        input: &mut Reader<'a>,
        sequence: Option<usize>,
        partial: bool,
    ) -> Result<SavedSummaries<'a>> {
        let (sequences, mut saved) = (sequence.map_or(0..self.n_sequences, |only| only..only + 1), Vec::new());
        for (kind, parts) in self.sections(partial) {
            let (layers, mut count) = (self.of_kind(kind), self.kinds[kind].n_sources);
            if parts == [0] {
                let [version, n_rows] = input.get::<[u32; 2]>()?;
                count = n_rows as usize;
                ensure!((1..=ROWS_VERSION).contains(&version), "the state's summaries have the version {version}");
                ensure!(
                    count <= room(self.capacity, self.kinds[kind]),
                    "there is no room for the state's {count} summaries"
                );
            } else {
                self.ring_header(kind)
                    .into_iter()
                    .try_for_each(|value| input.expect(value, "a size of the summaries"))?;
            }
            input.expect(sequences.len() as u32, "the number of sequences")?;
            input.expect(layers.len() as u32, "the number of layers with summaries")?;
            for (at, layer) in layers {
                input.expect(layer.index as u32, "a layer with summaries")?;
                for (plane, part) in parts.iter().map(|&part| (&layer.planes[part], part)) {
                    input.expect(plane.tensor.ty() as i32, "the cache's type")?;
                    sizes(plane, count)
                        .into_iter()
                        .try_for_each(|size| input.expect(size, "a size of the summaries"))?;
                    for sequence in sequences.clone().filter(|_| count > 0) {
                        saved.push(([at, part, sequence, count], input.cells(plane, count)?));
                    }
                }
            }
        }
        Ok(SavedSummaries(saved))
    }

    pub fn restore(&self, saved: SavedSummaries<'_>, ends: &[Option<i32>]) -> Result<()> {
        saved.0.into_iter().try_for_each(|([at, part, sequence, count], payload)| {
            let layer = &self.layers[at];
            payload.write(&layer.planes[part], sequence, &Self::saved_rows(layer, part, count, ends[sequence]))
        })
    }
}
