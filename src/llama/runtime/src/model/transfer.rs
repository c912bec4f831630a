//! Bringing weights from the file to their places.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use ggml_client::{Backing, BufferType, Device, Storage, Stored, sys};
use llama_models::{Constant, WeightSpec};

use super::placement::Place;
use super::{Cancelled, Devices, LoadParams, Mapping};
use crate::file::Access;
use crate::storage::{distinct, fill_hadamard, zeroed};
use crate::{FileTensor, ModelFile};

/// A weight is copied in pieces of about this size, so that little of it is in memory twice.
const PIECE_BYTES: usize = 8 << 20;
/// What ggml asks of memory that it is lent.
const ALIGNMENT: usize = 32;

pub(super) fn uses_mapping(file: &ModelFile, devices: &Devices, params: &LoadParams) -> Result<bool> {
    let map_all = || file.shards.iter().try_for_each(|shard| shard.map().map(drop));
    Ok(match params.mapping {
        _ if file.shards.is_empty() => false,
        Mapping::Never | Mapping::Uncached => false,
        Mapping::Always => map_all().map(|()| true)?,
        Mapping::Auto => devices.accelerators.iter().all(|it| it.properties().can.mmap_support) && map_all().is_ok(),
    })
}

/// One tensor in one kind of memory. Uses of a weight that agree on both share it.
struct Item<'a> {
    spec: &'a WeightSpec,
    place: Place,
    source: Option<&'a FileTensor>,
    /// The device that reads it straight from the mapping, if any.
    in_place: Option<Device>,
    lazy: bool,
}

impl Item<'_> {
    /// Items that agree in this are allocated together.
    fn group(&self) -> (BufferType, Option<usize>) {
        (self.place.buffer_type, self.in_place.and(self.source).map(|source| source.shard))
    }
}

/// The device that can use host pages as if they were memory of this type.
fn borrower(buffer_type: BufferType) -> Option<Device> {
    buffer_type
        .device()
        .filter(|device| device.buffer_type() == buffer_type && device.properties().can.buffer_from_host_ptr)
}

fn allocate(file: &ModelFile, items: &[Item<'_>], imaginary: bool) -> Result<Vec<Stored>> {
    let mut tensors = vec![None; items.len()];
    for group in distinct(items.iter().map(Item::group)) {
        let members: Vec<usize> = (0..items.len()).filter(|&at| items[at].group() == group).collect();
        let specs: Vec<_> = members.iter().map(|&at| items[at].spec.tensor.clone()).collect();
        let backing = match items[members[0]].in_place.zip(group.1) {
            _ if imaginary => Backing::Imaginary(group.0),
            Some((device, shard)) => {
                let offsets = members.iter().filter_map(|&at| items[at].source).map(|it| it.range.start).collect();
                Backing::Mapped { device, map: file.shards[shard].map()?.clone(), offsets }
            }
            None if file.shards.is_empty() => Backing::Zeroed(group.0),
            None => Backing::Unfilled(group.0),
        };
        let storage = Storage::new(&specs, backing)?;
        storage.mark_as_weights();
        members.iter().zip(storage.tensors()).for_each(|(&at, tensor)| tensors[at] = Some(tensor));
    }
    Ok(tensors.into_iter().flatten().collect())
}

/// The parts in which a tensor can be written. Memory with a layout of its own says how many rows go together.
fn pieces(target: &Stored) -> impl Iterator<Item = Range<usize>> {
    let (buffer_type, [columns, rows, ..], bytes) = (target.storage().buffer_type(), target.shape(), target.bytes());
    let together = match buffer_type.is_host() {
        true => Some(1),
        false if buffer_type.device() == Device::cpu() => buffer_type.device().and_then(Device::repack_row_chunk),
        false => None,
    };
    let unit = together.filter(|&it| rows.is_multiple_of(it)).map_or(bytes, |it| it * target.ty().row_bytes(columns));
    let step = PIECE_BYTES.next_multiple_of(unit);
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
        let shard = &self.file.shards[source.shard];
        if item.in_place.is_none() {
            shard.advise(Access::Soon, &source.range);
            pieces(target).try_for_each(|piece| self.copy(source, piece, target))?;
        } else if item.lazy {
            shard.advise(Access::Random, &source.range);
            return Ok(());
        } else {
            shard.advise(Access::Soon, &source.range);
            check(self.params, source, shard.mapped(source.range.clone())?)?;
            // One call that maps every page beats a fault for each, but a table would then count as resident.
            #[cfg(target_os = "linux")]
            if !item.place.sparse {
                shard.advise(Access::Now, &source.range);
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

    fn copy(&mut self, source: &FileTensor, piece: Range<usize>, target: &Stored) -> Result<()> {
        let shard = &self.file.shards[source.shard];
        let in_file = source.range.start + piece.start..source.range.start + piece.end;
        let data = if self.mapped {
            shard.mapped(in_file.clone())?
        } else {
            if self.staging.len() < piece.len() {
                self.staging = zeroed(piece.len())?;
            }
            self.file.read(source, piece.start, &mut self.staging[..piece.len()])?;
            &self.staging[..piece.len()]
        };
        check(self.params, source, data)?;
        target.write(piece.start, data);
        shard.release(&in_file);
        if self.params.mapping == Mapping::Uncached {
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

/// A tensor for each spec. Without a file they are zeros.
pub(super) fn load(
    file: &ModelFile,
    specs: &[WeightSpec],
    places: &[Place],
    params: &LoadParams,
    mapped: bool,
    progress: &mut dyn FnMut(f32) -> bool,
) -> Result<Vec<Stored>> {
    let borrowers = distinct(places.iter().map(|place| place.buffer_type));
    let borrowers: HashMap<_, _> = borrowers.into_iter().map(|it| (it.as_ptr(), borrower(it))).collect();
    let (mut items, mut known) = (Vec::new(), HashMap::new());
    let mut item_of = |(spec, &place): (_, &Place)| {
        let spec: &WeightSpec = spec;
        let index = *known.entry((spec.tensor.name.clone(), place.buffer_type.as_ptr())).or_insert(items.len());
        if index == items.len() {
            let source = file.tensor(&spec.tensor.name).ok().filter(|_| spec.constant.is_none());
            let lazy = spec.lazy && source.is_some_and(|it| it.range.len() >= params.lazy_from);
            let mappable = source.is_some_and(|it| (mapped || lazy) && it.range.start.is_multiple_of(ALIGNMENT));
            let in_place = borrowers[&place.buffer_type.as_ptr()].filter(|_| mappable);
            items.push(Item { spec, place, source, in_place, lazy });
        }
        items[index].place.sparse &= place.sparse;
        index
    };
    let indices: Vec<usize> = specs.iter().zip(places).map(&mut item_of).collect();
    let tensors = allocate(file, &items, params.imaginary)?;

    for (item, target) in items.iter().zip(&tensors).filter(|_| !params.imaginary) {
        match &item.spec.constant {
            Some(Constant::Hadamard) => fill_hadamard(target)?,
            Some(Constant::Values(values)) => target.write(0, values),
            None => {}
        }
    }
    let sourced = items.iter().zip(&tensors).filter(|_| !params.imaginary);
    let mut work: Vec<_> = sourced.filter_map(|(item, target)| Some((item, item.source?, target))).collect();
    work.sort_by_key(|(_, source, _)| (source.shard, source.range.start));
    let (mut done, total) = (0, work.iter().map(|(_, source, _)| source.range.len()).sum::<usize>());
    let mut copier = Copier { file, params, mapped, staging: Vec::new(), locking: params.lock };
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
    Ok(indices.into_iter().map(|index| tensors[index].clone()).collect())
}
