//! Buffers that have a part on each device. A tensor in one has an address that only identifies it.

use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::{Arc, Mutex};

use ::ggml_backend::implement::{BufferImpl, BufferTypeImpl};
use ::ggml_backend::{Buffer, BufferType, Owned, Status, error, transfer};
use ggml_abi::*;
use ggml_core::{Context, TENSOR_OVERHEAD, alloc};
use rustc_hash::FxHashMap;

use crate::layout::{Layout, Ownership, Runs};
use crate::{Divider, lock};

const BASE: usize = 1 << 30;

pub fn is_meta_memory(memory: BufferType) -> bool {
    memory.downcast::<MetaMemory>().is_some()
}

/// Tells the parts of a meta buffer what they hold.
pub fn set_usage_of_parts(buffer: Buffer, usage: CEnum<ggml_backend_buffer_usage>) {
    buffer.downcast::<MetaBuffer>().into_iter().flat_map(|meta| &meta.parts).for_each(|part| part.set_usage(usage));
}

pub struct MetaMemory {
    pub name: CString,
    pub parts: Vec<BufferType>,
    pub divider: Arc<Divider>,
}

impl MetaMemory {
    /// A weight's layout, as the caller wants it.
    fn divide(&self, tensor: Tensor) -> Option<Layout> {
        let ggml_backend_meta_split_state { axis, ne, nr, n_segments } = (self.divider)(tensor);
        let axis = axis.raw() as usize;
        // Each device may as well hold all of a bias that is meant for partial sums: only one of them will add it.
        if axis >= 4 || tensor.is_empty() {
            return Some(Layout::Mirrored);
        }
        let segments = ne.chunks(self.parts.len()).zip(nr).take(n_segments as usize);
        let lens = segments.flat_map(|(lens, times)| (0..times).flat_map(|_| lens.iter().copied().enumerate()));
        let block_len = if axis == 0 { tensor.ty().block_len() } else { 1 };
        let is_whole = |len: &usize| len.is_multiple_of(block_len) && *len <= tensor.ne()[axis];
        let runs: Option<Runs> =
            lens.map(|(device, len)| Some((device, usize::try_from(len).ok().filter(is_whole)?))).collect();
        let layout = runs.filter(|runs| runs.total() == tensor.ne()[axis]).map(|runs| Layout::along(axis, runs));
        layout.or_else(|| {
            error!("the slices of {tensor:?} along axis {axis} are not whole blocks that add up to it");
            None
        })
    }
}

impl BufferTypeImpl for MetaMemory {
    fn name(&self) -> &CStr {
        &self.name
    }

    /// Each device gets room for all, since a tensor's layout is not known until it is computed.
    fn alloc(&self, this: BufferType, size: usize) -> Option<Owned<Buffer>> {
        let parts = self.parts.iter().map(|part| part.alloc(size)).collect::<Option<_>>()?;
        Some(Buffer::new(
            this,
            size,
            MetaBuffer { parts, layouts: Mutex::default(), fixed: FxHashMap::default(), _structs: Vec::new() },
        ))
    }

    fn places_tensors(&self) -> bool {
        true
    }

    fn alloc_tensors(&self, this: BufferType, tensors: &[Tensor]) -> Option<Owned<Buffer>> {
        let owners: Vec<Tensor> =
            tensors.iter().copied().filter(|tensor| tensor.data().is_null() && tensor.view_src().is_none()).collect();
        owners.iter().find(|owner| !owner.is_empty())?;
        let layouts: FxHashMap<_, _> =
            owners.iter().map(|&owner| Some((owner, self.divide(owner)?))).collect::<Option<_>>()?;
        let structs: Vec<_> =
            self.parts.iter().map(|_| Context::new(owners.len() * TENSOR_OVERHEAD, true)).collect::<Option<_>>()?;
        let locals = |&owner: &Tensor| {
            let layout = &layouts[&owner];
            let local = |(device, context): (usize, &Owned<Context>)| {
                let local =
                    layout.includes(device).then(|| context.tensor(owner.ty(), layout.shape_on(device, owner.ne())));
                local.inspect(|local| local.set_name(owner.name()))
            };
            (owner, structs.iter().enumerate().map(local).collect())
        };
        let fixed = owners.iter().map(locals).collect();
        let allocate = |(context, &memory): (&Owned<Context>, &BufferType)| match alloc::context_size(**context, memory)
        {
            0 => memory.alloc(0),
            _ => alloc::allocate_context(**context, memory),
        };
        let parts: Vec<_> = structs.iter().zip(&self.parts).map(allocate).collect::<Option<_>>()?;

        let size = parts.iter().map(|part| part.size()).max()?;
        let buffer = Buffer::new(this, size, MetaBuffer { parts, layouts: layouts.into(), fixed, _structs: structs });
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
    parts: Vec<Owned<Buffer>>,
    /// Of the tensors that own memory. One that is absent is mirrored.
    layouts: Mutex<FxHashMap<Tensor, Layout>>,
    /// The devices' parts of tensors that were allocated for their layout, which therefore cannot change.
    fixed: FxHashMap<Tensor, Vec<Option<Tensor>>>,
    _structs: Vec<Owned<Context>>,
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

    pub fn layout(self) -> Layout {
        lock(&self.meta().layouts).get(&self.tensor).cloned().unwrap_or(Layout::Mirrored)
    }

    pub fn set_layout(self, layout: &Layout) {
        lock(&self.meta().layouts).insert(self.tensor, layout.clone());
    }

    /// A device's part in this layout, without operator or sources.
    pub fn part(self, device: usize, layout: &Layout) -> Option<ggml_tensor> {
        if let Some(parts) = self.meta().fixed.get(&self.tensor) {
            return parts[device].map(Tensor::read);
        }
        let (whole, buffer) = (self.tensor.read(), &self.meta().parts[device]);
        let data = buffer.base().wrapping_add(self.tensor.data().addr() - BASE).cast();
        let plain = ggml_tensor::new(self.tensor.ty(), layout.shape_on(device, self.tensor.ne()));
        let nb = if let Layout::Sliced(_) = layout { plain.nb } else { whole.nb };
        Some(ggml_tensor { buffer: buffer.as_ptr(), data, nb, name: whole.name, ..plain })
    }

    /// The owners of the bytes of a sliced tensor.
    pub fn ownership(self, layout: &Layout) -> Option<Ownership> {
        let Layout::Sliced(slices) = layout else { return None };
        let (ty, ne) = (self.tensor.ty(), self.tensor.ne());
        let period = ty.row_bytes(ne[..=slices.axis].iter().product());
        Some(Ownership::new(&slices.irregular.clone().or_else(|| slices.runs.scaled(period))?, self.meta().parts.len()))
    }

    fn with_part(self, device: usize, layout: &Layout, action: impl FnOnce(Tensor)) {
        if let Some(mut part) = self.part(device, layout) {
            // SAFETY: the struct describes memory of a live buffer, and outlives the call.
            unsafe { Tensor::from_raw(&raw mut part) }.map(action);
        }
    }

    fn devices(self, layout: &Layout) -> impl Iterator<Item = usize> {
        (0..self.meta().parts.len()).filter(|&device| layout.includes(device))
    }

    pub fn write(self, layout: &Layout, offset: usize, bytes: &[u8]) {
        let Some(ownership) = self.ownership(layout) else {
            for (rank, device) in self.devices(layout).enumerate() {
                self.with_part(device, layout, |part| match layout {
                    Layout::Partial(_) if rank > 0 => transfer::fill(part, offset, bytes.len(), 0),
                    _ => transfer::write(part, offset, bytes),
                });
            }
            return;
        };
        // A device's pieces of a range are neighbours in its memory, so they go in one transfer.
        for device in self.devices(layout) {
            let mut pieces =
                ownership.pieces(offset..offset + bytes.len()).filter(|(_, place)| place.device == device).peekable();
            let Some(&(_, first)) = pieces.peek() else { continue };
            let packed: Vec<&[u8]> = pieces.map(|(start, place)| &bytes[start - offset..][..place.room]).collect();
            self.with_part(device, layout, |part| transfer::write(part, first.offset, &packed.concat()));
        }
    }

    pub fn read(self, layout: &Layout, offset: usize, bytes: &mut [u8]) {
        let Some(ownership) = self.ownership(layout) else {
            let mut devices = self.devices(layout);
            devices.next().inspect(|&first| self.with_part(first, layout, |part| transfer::read(part, offset, bytes)));
            for device in devices.filter(|_| *layout != Layout::Mirrored) {
                let mut term = vec![0f32; bytes.len() / 4];
                self.with_part(device, layout, |part| {
                    transfer::read(part, offset, bytemuck::cast_slice_mut(&mut term))
                });
                let sums = bytes.as_chunks_mut().0.iter_mut().zip(term);
                sums.for_each(|(sum, term)| *sum = (f32::from_ne_bytes(*sum) + term).to_ne_bytes());
            }
            return;
        };
        for device in self.devices(layout) {
            let pieces: Vec<_> =
                ownership.pieces(offset..offset + bytes.len()).filter(|(_, place)| place.device == device).collect();
            let Some(&(_, first)) = pieces.first() else { continue };
            let mut packed = vec![0; pieces.iter().map(|(_, place)| place.room).sum()];
            self.with_part(device, layout, |part| transfer::read(part, first.offset, &mut packed));
            for (start, place) in pieces {
                bytes[start - offset..][..place.room]
                    .copy_from_slice(&packed[place.offset - first.offset..][..place.room]);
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
        owner.write(&owner.layout(), start + offset, bytes);
    }

    fn read(&self, tensor: Tensor, offset: usize, bytes: &mut [u8]) {
        let (owner, start) = Self::locate(tensor);
        owner.read(&owner.layout(), start + offset, bytes);
    }

    fn clear(&self, value: u8) {
        self.parts.iter().for_each(|part| part.clear(value));
    }

    fn init_tensor(&self, tensor: Tensor) -> Status {
        if !self.fixed.contains_key(&tensor) {
            lock(&self.layouts).remove(&tensor);
        }
        Ok(())
    }

    fn synchronize(&self) -> Status {
        self.parts.iter().try_for_each(|part| part.synchronize())
    }

    fn reset(&self) {
        lock(&self.layouts).retain(|tensor, _| self.fixed.contains_key(tensor));
    }
}
