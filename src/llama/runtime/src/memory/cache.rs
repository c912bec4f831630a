//! The keys and values of the layers that forget alike.

use anyhow::{Result, ensure};
use ggml_client::{Backing, BufferType, Storage, Stored, TensorSpec, Type};
use llama_models::blocks::Rope;
use llama_models::{BatchToken, KvLayer, Rotation, SeqSet, Ubatch};

use super::MemoryParams;
use super::cells::{Cell, Cells, Positions};
use super::plane::Plane;
use crate::storage::{allocate, distinct, fill_hadamard};

/// The size of the rotation for values, and the least for keys.
const LEAST_ROTATION: usize = 64;

pub struct Layer {
    pub keys: Plane,
    pub values: Option<Plane>,
    pub key_size: usize,
    pub rope: Option<Rope>,
    /// For the keys and the values.
    pub rotations: [Option<Stored>; 2],
}

pub struct Cache {
    pub cells: Cells,
    pub layers: Vec<Layer>,
    pub transposed: bool,
    /// Whether it holds the keys of indexers.
    pub index: bool,
    /// The sizes of the Hadamard matrices for keys and values, or 0.
    pub rotation_sizes: [usize; 2],
    /// The cells of the micro-batch that was admitted last, counting through all streams.
    pub taken: Vec<usize>,
    /// For each stream, how many of its first cells may hold anything but zeros.
    n_written: Vec<usize>,
}

pub fn hadamard(size: usize, home: BufferType, no_alloc: bool) -> Result<Stored> {
    let spec = TensorSpec::new(format!("cache_rotation_{size}"), Type::F32, [size, size]);
    let matrix = Storage::single(spec, if no_alloc { Backing::NoAlloc(home) } else { Backing::Unfilled(home) })?;
    matrix.storage().mark_as_weights();
    if !no_alloc {
        fill_hadamard(&matrix)?;
    }
    Ok(matrix)
}

/// Quantized heads are rotated if all have one size: keys by the largest power of two in it, values by the least.
fn rotation_sizes(layers: &[(&KvLayer, BufferType)], params: &MemoryParams) -> [usize; 2] {
    let always = layers.iter().any(|(layer, _)| layer.rotation == Rotation::Always);
    let size = |ty: Type, sizes: Vec<usize>, most: usize| match sizes[..] {
        [size] if (always || params.rotate && ty.is_quantized()) && size.is_multiple_of(LEAST_ROTATION) => {
            most.min(1 << size.trailing_zeros())
        }
        _ => 0,
    };
    [
        size(params.key_type, distinct(layers.iter().map(|(layer, _)| layer.head_dim_k)), usize::MAX),
        size(params.value_type, distinct(layers.iter().filter_map(|(layer, _)| layer.head_dim_v)), LEAST_ROTATION),
    ]
}

impl Cache {
    pub fn new(cells: Cells, wanted: &[(&KvLayer, BufferType)], params: &MemoryParams) -> Result<Self> {
        let mut specs = Vec::new();
        for &(layer, home) in wanted {
            for (part, ty, size) in
                [("k", params.key_type, Some(layer.head_dim_k)), ("v", params.value_type, layer.head_dim_v)]
            {
                let Some(size) = size else { continue };
                ensure!(
                    size.is_multiple_of(ty.block_len()),
                    "heads of {size} cannot be cached as {ty}, in blocks of {}",
                    ty.block_len()
                );
                let shape = [size * layer.n_head_kv, cells.capacity, cells.n_streams()];
                specs.push((home, TensorSpec::new(format!("cache_{part}_l{}", layer.layer), ty, shape)));
            }
        }
        let tensors = allocate(&specs, if params.no_alloc { Backing::NoAlloc } else { Backing::Zeroed })?;

        let (rotation_sizes, mut rotations) = (rotation_sizes(wanted, params), Vec::new());
        for home in distinct(wanted.iter().map(|&(_, home)| home)) {
            let [keys, values] =
                rotation_sizes.map(|size| (size > 0).then(|| hadamard(size, home, params.no_alloc)).transpose());
            rotations.push((home, [keys?, values?]));
        }
        let mut tensors = tensors.into_iter();
        let mut plane = |transposed| Plane { tensor: tensors.next().expect("one was asked for"), transposed };
        let layers = wanted.iter().map(|&(layer, home)| Layer {
            keys: plane(false),
            values: layer.head_dim_v.map(|_| plane(params.transposed)),
            key_size: layer.head_dim_k,
            rope: layer.rope,
            rotations: rotations
                .iter()
                .find(|(at, _)| *at == home && layer.rotation != Rotation::Never)
                .map(|(_, pair)| pair.clone())
                .unwrap_or_default(),
        });
        let index = wanted.iter().any(|(layer, _)| layer.is_indexer);
        Ok(Self {
            index,
            n_written: vec![0; cells.n_streams()],
            cells,
            layers: layers.collect(),
            transposed: params.transposed,
            rotation_sizes,
            taken: Vec::new(),
        })
    }

    /// Every layer's keys, and then the values.
    pub fn planes(&self) -> impl Iterator<Item = &Plane> {
        self.layers.iter().map(|layer| &layer.keys).chain(self.layers.iter().filter_map(|layer| layer.values.as_ref()))
    }

    /// Whether [`admit`](Self::admit) will succeed for each micro-batch in turn.
    pub fn has_room(&self, batches: &[Ubatch]) -> bool {
        let cells = &self.cells;
        if demand(cells, batches).into_iter().enumerate().all(|(stream, needed)| needed <= cells.n_free(stream)) {
            return true;
        }
        // What a window frees depends on the micro-batches before, so they are tried on a copy.
        cells.window.is_some() && {
            let mut trial = cells.clone();
            batches.iter().all(|batch| admit(&mut trial, batch).is_some())
        }
    }

    pub fn admit(&mut self, batch: &Ubatch) {
        self.taken = admit(&mut self.cells, batch).expect("the room was checked");
        self.note_written();
    }

    /// Whoever fills cells calls this.
    pub fn note_written(&mut self) {
        for (stream, n_written) in self.n_written.iter_mut().enumerate() {
            *n_written = self.cells.stream(stream).len().max(*n_written);
        }
    }

    pub fn zero_free_cells(&mut self) -> Result<()> {
        for stream in 0..self.cells.n_streams() {
            let cells = self.cells.stream(stream);
            let is_free = |&at: &u32| cells.get(at as usize).is_none_or(|cell| cell.owners.is_empty());
            let free: Vec<u32> = (0..self.n_written[stream] as u32).filter(is_free).collect();
            self.planes().try_for_each(|plane| plane.zero(stream, &free))?;
            self.n_written[stream] = cells.len();
        }
        Ok(())
    }

    /// Undoes [`admit`](Self::admit).
    pub fn retract(&mut self, batch: &Ubatch) {
        for (entry, cell) in batch.tokens.iter().zip(std::mem::take(&mut self.taken)).rev() {
            self.cells.retract(entry.seq_ids, (cell % self.cells.capacity) as u32);
        }
    }

    /// Whether [`copy`](Self::copy) has the cells that it needs.
    pub fn can_copy(&self, source: usize, target: usize, positions: &Positions) -> bool {
        let len = |sequence| self.cells.cells_within(sequence, positions).len();
        self.cells.n_streams() == 1 || len(source) <= len(target) + self.cells.n_free(target)
    }

    /// In one stream the target comes to share the cells. Across streams it gets copies in place of its own.
    pub fn copy(&mut self, source: usize, target: usize, positions: &Positions) -> Result<()> {
        if self.cells.n_streams() == 1 {
            self.cells.share(source, target, positions);
            return Ok(());
        }
        self.cells.remove(target, positions);
        let (from, owners) = (self.cells.cells_within(source, positions).to_vec(), SeqSet::only(target));
        let copies: Vec<Cell> =
            from.iter().map(|&at| Cell { owners, ..self.cells.stream(source)[at as usize] }).collect();
        let to = self.cells.insert_all(target, &copies);
        self.note_written();
        self.planes().try_for_each(|plane| plane.copy_to((source, &from), plane, (target, &to)))
    }
}

/// The cells that some micro-batches need in each stream.
fn demand(cells: &Cells, batches: &[Ubatch]) -> Vec<usize> {
    let mut needed = vec![0; cells.n_streams()];
    batches.iter().flat_map(|batch| &batch.tokens).for_each(|entry| needed[cells.stream_of(entry.seq_id())] += 1);
    needed
}

fn admit(cells: &mut Cells, batch: &Ubatch) -> Option<Vec<usize>> {
    let needed = demand(cells, std::slice::from_ref(batch));
    let fits = needed.into_iter().enumerate().all(|(stream, needed)| cells.make_room(stream, needed));
    let take = |entry: &BatchToken| cells.history(entry.seq_id()).stream_start + cells.insert(entry.into()) as usize;
    fits.then(|| batch.tokens.iter().map(take).collect())
}
