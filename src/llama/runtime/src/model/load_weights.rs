//! Loading the weights: mapping or copying them from the file into their buffers.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use ggml_client::{Backing, BufferType, Device, MappedAt, Storage, Stored, sys};
use llama_models::{Constant, WeightSpec};

use super::placement::{Placement, WeightPlacement};
use super::{Cancelled, Devices, LoadParams, MmapMode};
use crate::file::{Access, MappedRange, Shard};
use crate::storage::{distinct, fill_hadamard, zeroed};
use crate::{FileTensor, ModelFile};

/// A weight is copied in chunks of about this size, so that little of it is in memory twice.
const CHUNK_BYTES: usize = 8 << 20;
/// The alignment that ggml requires of a buffer made from a host pointer.
const ALIGNMENT: usize = 32;
/// Mapped tensors further apart than this get separate mappings, since some devices pin all that a buffer spans.
const MAX_GAP: usize = 1 << 16;
/// If no more than one in this many bytes would stay mapped, they are copied too, and the file may then change.
const NEGLIGIBLE_SHARE: usize = 8;

pub(super) fn uses_mapping(file: &ModelFile, devices: &Devices, params: &LoadParams) -> Result<bool> {
    let try_mapping = || file.shards.iter().try_for_each(|shard| shard.map_briefly(0..1).map(drop));
    let devices_agree = || devices.accelerators.iter().all(|it| it.properties().caps.mmap_support);
    Ok(match params.mapping {
        _ if !file.shards.first().is_some_and(Shard::is_file) => false,
        MmapMode::Never | MmapMode::Uncached => false,
        MmapMode::Always => try_mapping().map(|()| true)?,
        MmapMode::Auto => devices_agree() && try_mapping().is_ok(),
    })
}

/// One tensor in one buffer type. Uses of a weight that agree on both share it.
struct Item<'a> {
    spec: &'a WeightSpec,
    placement: WeightPlacement,
    source: Option<&'a FileTensor>,
    /// The device that reads it straight from the file's pages, if any.
    in_place: Option<Device>,
    /// Those pages, once they are mapped.
    mapping: Option<MappedRange>,
    lazy: bool,
}

impl Item<'_> {
    /// Items that agree in this are allocated together.
    fn group(&self) -> (BufferType, Option<usize>) {
        (self.placement.buffer_type, self.in_place.and(self.source).map(|source| source.shard))
    }

    /// Empty for a constant.
    fn file_range(&self) -> Range<usize> {
        self.source.map_or(0..0, |source| source.range.clone())
    }
}

/// The device that can make a buffer of this type from a host pointer.
fn host_ptr_device(buffer_type: BufferType) -> Option<Device> {
    buffer_type
        .device()
        .filter(|device| device.buffer_type() == buffer_type && device.properties().caps.buffer_from_host_ptr)
}

/// Maps the parts of a shard that hold `members`, and no more, so that a copied weight takes address space only once.
fn map_items(shard: &Shard, items: &mut [Item<'_>], members: &mut [usize]) -> Result<Vec<MappedAt>> {
    members.sort_by_key(|&at| items[at].file_range().start);
    let ranges: Vec<_> = members.iter().map(|&at| (at, items[at].file_range())).collect();
    let mut locations = Vec::new();
    for cluster in ranges.chunk_by(|(_, a), (_, b)| b.start <= a.end.saturating_add(MAX_GAP)) {
        let end = cluster.iter().map(|(_, range)| range.end).max().unwrap_or(0);
        let mapping = shard.map(cluster[0].1.start..end)?;
        for (at, range) in cluster {
            locations.push(MappedAt { map: mapping.map.clone(), offset: range.start - mapping.start });
            items[*at].mapping = Some(mapping.clone());
        }
    }
    Ok(locations)
}

fn allocate(file: &ModelFile, items: &mut [Item<'_>], no_alloc: bool) -> Result<Vec<Stored>> {
    let mut tensors = vec![None; items.len()];
    for group in distinct(items.iter().map(Item::group)) {
        let (buffer_type, mapped_shard) = group;
        let mut members: Vec<usize> = (0..items.len()).filter(|&at| items[at].group() == group).collect();
        let backing = match items[members[0]].in_place.zip(mapped_shard) {
            _ if no_alloc => Backing::NoAlloc(buffer_type),
            Some((device, shard)) => {
                Backing::Mapped { device, locations: map_items(&file.shards[shard], items, &mut members)? }
            }
            None if file.shards.is_empty() => Backing::Zeroed(buffer_type),
            None => Backing::Unfilled(buffer_type),
        };
        let specs: Vec<_> = members.iter().map(|&at| items[at].spec.tensor.clone()).collect();
        let storage = Storage::new(&specs, backing)?;
        storage.mark_as_weights();
        for (&at, tensor) in members.iter().zip(storage.tensors()) {
            tensors[at] = Some(tensor);
        }
    }
    Ok(tensors.into_iter().flatten().collect())
}

/// The chunks in which a tensor can be written. A repacking buffer type says how many rows go together.
fn chunks(target: &Stored) -> impl Iterator<Item = Range<usize>> {
    let buffer_type = target.storage().buffer_type();
    let [columns, rows, ..] = target.shape();
    let bytes = target.bytes();
    let together = if buffer_type.is_host() {
        Some(1)
    } else if buffer_type.device() == Device::cpu() {
        buffer_type.device().and_then(Device::repack_row_chunk)
    } else {
        None
    };
    let unit = together.filter(|&it| rows.is_multiple_of(it)).map_or(bytes, |it| it * target.ty().row_bytes(columns));
    let step = CHUNK_BYTES.next_multiple_of(unit);
    (0..bytes).step_by(step).map(move |start| start..bytes.min(start + step))
}

struct Copier<'a> {
    file: &'a ModelFile,
    params: &'a LoadParams,
    mapped: bool,
    staging: Vec<u8>,
    locking: bool,
}

impl Copier<'_> {
    fn fill(&mut self, item: &Item<'_>, source: &FileTensor, target: &Stored) -> Result<()> {
        match &item.mapping {
            None => chunks(target).try_for_each(|chunk| self.copy(source, chunk, target))?,
            Some(mapping) if item.lazy => {
                mapping.advise(Access::Random, &source.range);
                return Ok(());
            }
            // A page goes to the NUMA node of the thread that reads it first, which should be the one that multiplies it.
            Some(mapping) if item.in_place.is_some_and(Device::is_numa) => {
                mapping.advise(Access::Random, &source.range);
                check(self.params, source, mapping.bytes(&source.range))?;
            }
            Some(mapping) => {
                mapping.advise(Access::Soon, &source.range);
                check(self.params, source, mapping.bytes(&source.range))?;
                // One call that maps every page beats a fault for each, but a table would then count as resident.
                #[cfg(target_os = "linux")]
                if !item.placement.sparse {
                    mapping.advise(Access::Now, &source.range);
                }
            }
        }
        if self.locking
            && let Err(error) = target.lock()
        {
            log::warn!("llama: cannot lock the weights in memory ({error}); see `ulimit -l`");
            self.locking = false;
        }
        Ok(())
    }

    fn copy(&mut self, source: &FileTensor, chunk: Range<usize>, target: &Stored) -> Result<()> {
        let shard = &self.file.shards[source.shard];
        let in_file = source.range.start + chunk.start..source.range.start + chunk.end;
        let mapping = self.mapped.then(|| shard.map_briefly(in_file.clone())).transpose()?;
        let data = if let Some(mapping) = &mapping {
            mapping.advise(Access::Soon, &in_file);
            mapping.bytes(&in_file)
        } else {
            if self.staging.len() < chunk.len() {
                self.staging = zeroed(chunk.len())?;
            }
            self.file.read(source, chunk.start, &mut self.staging[..chunk.len()])?;
            &self.staging[..chunk.len()]
        };
        check(self.params, source, data)?;
        target.write(chunk.start, data);
        if self.params.mapping == MmapMode::Uncached {
            shard.evict(&in_file);
        }
        Ok(())
    }
}

fn check(params: &LoadParams, tensor: &FileTensor, rows: &[u8]) -> Result<()> {
    // SAFETY: the data is whole rows of this type.
    let valid = || unsafe { sys::ggml_validate_row_data(tensor.spec.ty, rows.as_ptr().cast(), rows.len()) };
    ensure!(!params.check_tensors || valid(), "the tensor '{}' has invalid values", tensor.spec.name);
    Ok(())
}

/// A model's weights once they have memory, and before they have values.
pub(super) struct Allocation<'a> {
    file: &'a ModelFile,
    params: &'a LoadParams,
    mapped: bool,
    items: Vec<Item<'a>>,
    /// One for each item.
    tensors: Vec<Stored>,
    /// For each weight, its item.
    indices: Vec<usize>,
}

impl<'a> Allocation<'a> {
    pub fn new(
        file: &'a ModelFile,
        specs: &'a [WeightSpec],
        placement: Placement,
        params: &'a LoadParams,
        mapped: bool,
    ) -> Result<Self> {
        let Placement { weights, mut budget } = placement;
        let host_ptr_devices = distinct(weights.iter().map(|placement| placement.buffer_type));
        let host_ptr_devices: HashMap<_, _> =
            host_ptr_devices.into_iter().map(|it| (it.as_ptr(), host_ptr_device(it))).collect();
        let mut items = Vec::new();
        let mut indices = Vec::new();
        let mut known = HashMap::new();
        for (spec, placement) in specs.iter().zip(weights) {
            let index = *known.entry((&spec.tensor.name, placement.buffer_type.as_ptr())).or_insert(items.len());
            if index == items.len() {
                let source = if spec.constant.is_none() { file.tensor(&spec.tensor.name).ok() } else { None };
                let lazy = spec.lazy && source.is_some_and(|it| it.range.len() >= params.lazy_from);
                let can_map = |it: &FileTensor| {
                    file.shards[it.shard].is_file() && !it.range.is_empty() && it.range.start.is_multiple_of(ALIGNMENT)
                };
                let is_mapped = (mapped || lazy) && source.is_some_and(can_map);
                let in_place = if is_mapped { host_ptr_devices[&placement.buffer_type.as_ptr()] } else { None };
                items.push(Item { spec, placement, source, in_place, mapping: None, lazy });
            }
            items[index].placement.sparse &= placement.sparse;
            indices.push(index);
        }

        let in_place = || items.iter().filter(|item| item.in_place.is_some());
        let mapped_bytes: usize = in_place().map(|item| item.file_range().len()).sum();
        let all_bytes: usize = items.iter().map(|item| item.file_range().len()).sum();
        if mapped_bytes <= all_bytes / NEGLIGIBLE_SHARE
            && !in_place().any(|item| item.lazy)
            && budget.take(mapped_bytes, mapped_bytes)
        {
            for item in &mut items {
                item.in_place = None;
            }
        }
        let tensors = allocate(file, &mut items, params.no_alloc)?;
        Ok(Self { file, params, mapped, items, tensors, indices })
    }

    /// A tensor for each weight. Without a file they are zeros.
    pub fn load(self, progress: &mut dyn FnMut(f32) -> bool) -> Result<Vec<Stored>> {
        if !self.params.no_alloc {
            self.fill(progress)?;
        }
        Ok(self.indices.iter().map(|&index| self.tensors[index].clone()).collect())
    }

    fn fill(&self, progress: &mut dyn FnMut(f32) -> bool) -> Result<()> {
        let Self { file, params, mapped, .. } = *self;
        let mut work = Vec::new();
        for (item, target) in self.items.iter().zip(&self.tensors) {
            match &item.spec.constant {
                Some(Constant::Hadamard) => fill_hadamard(target)?,
                Some(Constant::Values(values)) => target.write(0, values),
                None => work.extend(item.source.map(|source| (item, source, target))),
            }
        }
        work.sort_by_key(|(_, source, _)| (source.shard, source.range.start));
        let total: usize = work.iter().map(|(_, source, _)| source.range.len()).sum();
        let mut done = 0;
        let mut copier = Copier { file, params, mapped, staging: Vec::new(), locking: params.use_mlock };
        for (item, source, target) in work {
            if !progress(done as f32 / total as f32) {
                bail!(Cancelled);
            }
            copier.fill(item, source, target)?;
            done += source.range.len();
        }
        if total > 0 && !progress(1.0) {
            bail!(Cancelled);
        }
        Ok(())
    }
}
