//! Buffers that have a part on each device. A tensor in one has an address that only identifies it.

use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::{Arc, Mutex};

use ::ggml_backend::implement::{BufferImpl, BufferTypeImpl};
use ::ggml_backend::{Aliased, Buffer, BufferType, Owned, Status, error, transfer};
use ggml_abi::*;
use ggml_core::{Context, TENSOR_OVERHEAD, alloc};
use rustc_hash::FxHashMap;

use crate::sharding::{Ownership, Run, Runs, Sharding};
use crate::{SplitStateCallback, lock};

const BASE: usize = 1 << 30;

pub fn is_meta_buffer_type(buffer_type: BufferType) -> bool {
    buffer_type.downcast::<MetaBufferType>().is_some()
}

/// Tells the parts of a meta buffer what they hold.
pub fn set_usage_of_parts(buffer: Buffer, usage: CEnum<ggml_backend_buffer_usage>) {
    if let Some(meta) = buffer.downcast::<MetaBuffer>() {
        for part in &meta.parts {
            part.set_usage(usage);
        }
    }
}

pub struct MetaBufferType {
    pub name: CString,
    pub parts: Vec<BufferType>,
    pub split_state: Arc<SplitStateCallback>,
}

impl MetaBufferType {
    /// A weight's sharding, as the program's callback gives it.
    fn sharding_of(&self, tensor: Tensor) -> Option<Sharding> {
        let ggml_backend_meta_split_state { axis, ne, nr, n_segments } = (self.split_state)(tensor);
        let axis = axis.raw() as usize;
        // Each device may as well hold all of a bias that is meant for partial sums: only one of them will add it.
        if axis >= 4 || tensor.is_empty() {
            return Some(Sharding::Mirrored);
        }
        let segments = ne.chunks(self.parts.len()).zip(nr).take(n_segments as usize);
        let lens = segments.flat_map(|(lens, times)| (0..times).flat_map(|_| lens.iter().copied().enumerate()));
        let block_len = if axis == 0 { tensor.ty().block_len() } else { 1 };
        let is_whole = |len: &usize| len.is_multiple_of(block_len) && *len <= tensor.ne()[axis];
        let runs: Option<Runs> =
            lens.map(|(device, len)| Some(Run { device, len: usize::try_from(len).ok().filter(is_whole)? })).collect();
        let sharding = runs.filter(|runs| runs.total() == tensor.ne()[axis]).map(|runs| Sharding::along(axis, runs));
        if sharding.is_none() {
            error!("the shards of {tensor:?} along axis {axis} are not whole blocks that add up to it");
        }
        sharding
    }
}

impl BufferTypeImpl for MetaBufferType {
    fn name(&self) -> &CStr {
        &self.name
    }

    /// Each device gets room for all, since a tensor's sharding is not known until it is computed.
    fn alloc(&self, this: BufferType, size: usize) -> Option<Owned<Buffer>> {
        // SAFETY: the parts are reached only through the meta buffer, which keeps them.
        let parts =
            self.parts.iter().map(|part| Some(unsafe { part.alloc(size)?.aliased() })).collect::<Option<_>>()?;
        Some(Buffer::new(
            this,
            size,
            MetaBuffer { parts, shardings: Mutex::default(), fixed: FxHashMap::default(), _structs: Vec::new() },
        ))
    }

    fn places_tensors(&self) -> bool {
        true
    }

    unsafe fn alloc_tensors(&self, this: BufferType, tensors: &[Tensor]) -> Option<Aliased<Buffer>> {
        let owners: Vec<Tensor> =
            tensors.iter().copied().filter(|tensor| tensor.data().is_null() && tensor.view_src().is_none()).collect();
        if owners.iter().all(|owner| owner.is_empty()) {
            return None;
        }
        let shardings: FxHashMap<_, _> =
            owners.iter().map(|&owner| Some((owner, self.sharding_of(owner)?))).collect::<Option<_>>()?;
        // SAFETY: the devices' tensors are reached only through the meta buffer, which keeps their contexts.
        let new_context = |_| Some(unsafe { Context::new(owners.len() * TENSOR_OVERHEAD, true)?.aliased() });
        let structs: Vec<_> = self.parts.iter().map(new_context).collect::<Option<_>>()?;
        let locals = |&owner: &Tensor| {
            let sharding = &shardings[&owner];
            let local = |(device, context): (usize, &Aliased<Context>)| {
                if !sharding.includes(device) {
                    return None;
                }
                let local = context.tensor(owner.ty(), sharding.shape_on(device, owner.ne()));
                local.set_name(owner.name());
                Some(local)
            };
            (owner, structs.iter().enumerate().map(local).collect())
        };
        let fixed = owners.iter().map(locals).collect();
        // SAFETY: the parts are reached only through the meta buffer, which keeps them.
        let allocate = |(context, &buffer_type): (&Aliased<Context>, &BufferType)| unsafe {
            match alloc::context_size(**context, buffer_type) {
                0 => Some(buffer_type.alloc(0)?.aliased()),
                _ => alloc::allocate_context(**context, buffer_type),
            }
        };
        let parts: Vec<_> = structs.iter().zip(&self.parts).map(allocate).collect::<Option<_>>()?;

        let size = parts.iter().map(|part| part.size()).max()?;
        let buffer =
            Buffer::new(this, size, MetaBuffer { parts, shardings: shardings.into(), fixed, _structs: structs });
        // SAFETY: the caller does not use the buffer or its tensors after the drop.
        let buffer = unsafe { buffer.aliased() };
        let mut address = BASE;
        for owner in owners {
            // SAFETY: the buffer finds these tensors' memory without their addresses.
            unsafe { owner.set_storage(buffer.as_ptr(), ptr::without_provenance_mut(address)) };
            address += owner.n_bytes().next_multiple_of(self.alignment());
        }
        let views = tensors.iter().filter(|view| view.buffer().is_null() && Buffer::of(**view).is_some());
        views.copied().try_for_each(Buffer::place_view).ok()?;
        Some(buffer)
    }

    fn alignment(&self) -> usize {
        self.parts.iter().map(|part| part.alignment()).max().unwrap_or(1)
    }

    fn max_size(&self) -> usize {
        self.parts.iter().map(|part| part.max_size()).min().unwrap_or(usize::MAX)
    }

    fn alloc_size(&self, tensor: Tensor) -> usize {
        self.parts.iter().map(|part| part.alloc_size(tensor)).max().unwrap_or(0)
    }
}

pub struct MetaBuffer {
    parts: Vec<Aliased<Buffer>>,
    /// Of the tensors that own memory. One that is absent is mirrored.
    shardings: Mutex<FxHashMap<Tensor, Sharding>>,
    /// The devices' parts of tensors that were allocated for their sharding, which therefore cannot change.
    fixed: FxHashMap<Tensor, Vec<Option<Tensor>>>,
    _structs: Vec<Aliased<Context>>,
}

/// A tensor that owns memory in a meta buffer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Owner {
    pub tensor: Tensor,
    buffer: Buffer,
}

impl Owner {
    /// The owner of a tensor's memory, unless that is elsewhere.
    pub fn of(tensor: Tensor) -> Option<Self> {
        let buffer = Buffer::of(tensor).filter(|buffer| buffer.downcast::<MetaBuffer>().is_some())?;
        Some(Self { tensor: tensor.owner(), buffer })
    }

    fn meta(&self) -> &MetaBuffer {
        self.buffer.downcast().expect("`of` has checked")
    }

    pub fn is_fixed(self) -> bool {
        self.meta().fixed.contains_key(&self.tensor)
    }

    pub fn sharding(self) -> Sharding {
        lock(&self.meta().shardings).get(&self.tensor).cloned().unwrap_or(Sharding::Mirrored)
    }

    pub fn set_sharding(self, sharding: &Sharding) {
        lock(&self.meta().shardings).insert(self.tensor, sharding.clone());
    }

    /// A device's part in this sharding, without operator or sources.
    pub fn part(self, device: usize, sharding: &Sharding) -> Option<ggml_tensor> {
        if let Some(parts) = self.meta().fixed.get(&self.tensor) {
            return parts[device].map(Tensor::read);
        }
        let whole = self.tensor.read();
        let buffer = &self.meta().parts[device];
        let data = buffer.base().wrapping_add(self.tensor.data().addr() - BASE).cast();
        let plain = ggml_tensor::new(self.tensor.ty(), sharding.shape_on(device, self.tensor.ne()));
        let nb = if let Sharding::Sharded(_) = sharding { plain.nb } else { whole.nb };
        Some(ggml_tensor { buffer: buffer.as_ptr(), data, nb, name: whole.name, ..plain })
    }

    /// The owners of the bytes of a sharded tensor.
    pub fn ownership(self, sharding: &Sharding) -> Option<Ownership> {
        let Sharding::Sharded(shards) = sharding else { return None };
        let ty = self.tensor.ty();
        let ne = self.tensor.ne();
        let period = ty.row_bytes(ne[..=shards.axis].iter().product());
        Some(Ownership::new(&shards.irregular.clone().or_else(|| shards.runs.scaled(period))?, self.meta().parts.len()))
    }

    fn with_part(self, device: usize, sharding: &Sharding, action: impl FnOnce(Tensor)) {
        if let Some(mut part) = self.part(device, sharding) {
            // SAFETY: the struct describes memory of a live buffer, and outlives the call.
            action(unsafe { Tensor::from_raw(&raw mut part) }.expect("it is not null"));
        }
    }

    fn devices(self, sharding: &Sharding) -> impl Iterator<Item = usize> {
        (0..self.meta().parts.len()).filter(|&device| sharding.includes(device))
    }

    pub fn write(self, sharding: &Sharding, offset: usize, bytes: &[u8]) {
        let Some(ownership) = self.ownership(sharding) else {
            for (rank, device) in self.devices(sharding).enumerate() {
                self.with_part(device, sharding, |part| match sharding {
                    Sharding::Partial(_) if rank > 0 => transfer::fill(part, offset, bytes.len(), 0),
                    _ => transfer::write(part, offset, bytes),
                });
            }
            return;
        };
        // A device's pieces of a range are neighbours in its memory, so they go in one transfer.
        for device in self.devices(sharding) {
            let mut pieces =
                ownership.pieces(offset..offset + bytes.len()).filter(|piece| piece.device == device).peekable();
            let Some(&first) = pieces.peek() else { continue };
            let packed: Vec<&[u8]> = pieces.map(|piece| &bytes[piece.start - offset..][..piece.len]).collect();
            self.with_part(device, sharding, |part| transfer::write(part, first.offset, &packed.concat()));
        }
    }

    pub fn read(self, sharding: &Sharding, offset: usize, bytes: &mut [u8]) {
        let Some(ownership) = self.ownership(sharding) else {
            let mut devices = self.devices(sharding);
            if let Some(first) = devices.next() {
                self.with_part(first, sharding, |part| transfer::read(part, offset, bytes));
            }
            if *sharding == Sharding::Mirrored {
                return;
            }
            for device in devices {
                let mut term = vec![0f32; bytes.len() / 4];
                self.with_part(device, sharding, |part| {
                    transfer::read(part, offset, bytemuck::cast_slice_mut(&mut term))
                });
                for (sum, term) in bytes.as_chunks_mut().0.iter_mut().zip(term) {
                    *sum = (f32::from_ne_bytes(*sum) + term).to_ne_bytes();
                }
            }
            return;
        };
        for device in self.devices(sharding) {
            let pieces: Vec<_> =
                ownership.pieces(offset..offset + bytes.len()).filter(|piece| piece.device == device).collect();
            let Some(&first) = pieces.first() else { continue };
            let mut packed = vec![0; pieces.iter().map(|piece| piece.len).sum()];
            self.with_part(device, sharding, |part| transfer::read(part, first.offset, &mut packed));
            for piece in pieces {
                bytes[piece.start - offset..][..piece.len]
                    .copy_from_slice(&packed[piece.offset - first.offset..][..piece.len]);
            }
        }
    }
}

impl MetaBuffer {
    /// A tensor's owner, and where in that the tensor starts.
    fn locate(tensor: Tensor) -> (Owner, usize) {
        let owner = Owner::of(tensor).expect("a buffer is asked only about its own tensors");
        (owner, tensor.data().addr() - owner.tensor.data().addr())
    }
}

impl BufferImpl for MetaBuffer {
    fn base(&self) -> *mut u8 {
        ptr::without_provenance_mut(BASE)
    }

    fn write(&self, tensor: Tensor, offset: usize, bytes: &[u8]) {
        let (owner, start) = Self::locate(tensor);
        // Nothing tells a buffer when its usage is set, but weights are marked before they are written.
        set_usage_of_parts(owner.buffer, owner.buffer.usage());
        owner.write(&owner.sharding(), start + offset, bytes);
    }

    fn read(&self, tensor: Tensor, offset: usize, bytes: &mut [u8]) {
        let (owner, start) = Self::locate(tensor);
        owner.read(&owner.sharding(), start + offset, bytes);
    }

    fn clear(&self, value: u8) {
        for part in self.parts.iter() {
            part.clear(value);
        }
    }

    fn init_tensor(&self, tensor: Tensor) -> Status {
        if !self.fixed.contains_key(&tensor) {
            lock(&self.shardings).remove(&tensor);
        }
        Ok(())
    }

    fn synchronize(&self) -> Status {
        self.parts.iter().try_for_each(|part| part.synchronize())
    }

    fn reset(&self) {
        lock(&self.shardings).retain(|tensor, _| self.fixed.contains_key(tensor));
    }
}
