//! A client's buffers, and the checks that keep its tensors inside them.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use ::ggml_backend::{Aliased, Buffer, Device};
use ggml_abi::*;
use ggml_core::Context;
use rustc_hash::FxHashMap;

use crate::protocol::{Description, invalid};

/// Handles are multiples of this, which is above any device's alignment.
const SPACING: u64 = 1 << 20;

/// What all clients have of this machine's own memory. With overcommit an allocation succeeds, and the OOM killer ends
/// the process later.
static HOST_BYTES: AtomicUsize = AtomicUsize::new(0);

/// A part of [`HOST_BYTES`].
struct Claim(usize);

impl Claim {
    fn new(device: Device, size: usize) -> Option<Self> {
        if !device.buffer_type().is_host() {
            return Some(Self(0));
        }
        let (_, total) = device.memory();
        let add = |held: usize| held.checked_add(size).filter(|&sum| total == 0 || sum <= total);
        HOST_BYTES.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).ok().map(|_| Self(size))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        HOST_BYTES.fetch_sub(self.0, Ordering::Relaxed);
    }
}

/// A buffer's handle is also the address that the client is told it starts at, so no real address leaves the server.
#[derive(Default)]
pub struct Memory {
    buffers: FxHashMap<u64, (Aliased<Buffer>, Claim)>,
    /// The end of the last buffer in those addresses.
    end: u64,
}

/// The bytes from the first element to the end of the last, unless they overflow.
fn extent(ty: ggml_type, ne: [usize; 4], nb: [usize; 4]) -> Option<usize> {
    ty.checked_bytes(ne)?;
    if ne.contains(&0) {
        return Some(0);
    }
    let blocks = [ne[0].div_ceil(ty.block_len()), ne[1], ne[2], ne[3]];
    let first_row = (blocks[0] - 1).checked_mul(nb[0])?.checked_add(ty.block_bytes().max(if ty.is_quantized() {
        nb[0]
    } else {
        0
    }))?;
    (1..4).try_fold(first_row, |bytes, dim| bytes.checked_add((blocks[dim] - 1).checked_mul(nb[dim])?))
}

impl Memory {
    /// The new buffer's handle and size.
    pub fn allocate(&mut self, device: Device, size: u64) -> Option<[u64; 2]> {
        let size = size.try_into().ok()?;
        let claim = Claim::new(device, size)?;
        // SAFETY: the session drops the graphs that use a buffer before it frees that.
        let buffer = unsafe { device.buffer_type().alloc(size)?.aliased() };
        // The memory may hold what another client left in it.
        buffer.clear(0);
        let handle = self.end.checked_add(1)?.checked_next_multiple_of(SPACING)?;
        let size = buffer.size() as u64;
        self.end = handle.checked_add(size)?;
        self.buffers.insert(handle, (buffer, claim));
        Some([handle, size])
    }

    pub fn buffer(&self, handle: u64) -> io::Result<Buffer> {
        self.buffers
            .get(&handle)
            .map(|(buffer, _)| **buffer)
            .ok_or_else(|| invalid(format!("there is no buffer {handle:#x}")))
    }

    pub fn free(&mut self, handle: u64) {
        self.buffers.remove(&handle);
    }

    /// A tensor without sources. If it has memory, all of it lies in one of this client's buffers.
    pub fn tensor(&self, context: Context, description: &Description) -> io::Result<Tensor> {
        let Description { ty, buffer: handle, ne, nb, op, op_params, flags, data, name, .. } = *description;
        let name = Name::new(&name);
        let refuse = |why: &str| invalid(format!("the tensor {name:?} {why}"));
        let ty = ggml_type::from_int(ty as i32).ok_or_else(|| refuse("has an unknown type"))?;
        let op = ggml_op::from_int(op as i32).ok_or_else(|| refuse("has an unknown operator"))?;
        let ne = ne.map(|len| len as usize);
        let nb = nb.map(|stride| stride as usize);
        let size = extent(ty, ne, nb).ok_or_else(|| refuse("is too large"))?;

        let tensor = context.tensor(ty, ne);
        // SAFETY: the tensor has no memory yet, and gets it only if its extent fits.
        unsafe { tensor.set_shape(ne, nb) };
        tensor.set_op(op);
        tensor.set_op_params(op_params);
        tensor.set_flags(flags);
        tensor.set_name(name);
        if handle != 0 {
            let buffer = self.buffer(handle)?;
            let fits = |offset: &u64| {
                size == 0 || offset.checked_add(size as u64).is_some_and(|end| end <= buffer.size() as u64)
            };
            let offset = Some(if size == 0 { 0 } else { data.wrapping_sub(handle) }).filter(fits);
            let offset = offset.ok_or_else(|| refuse("does not lie in its buffer"))?;
            // SAFETY: the tensor's extent lies in the buffer, and the session drops its tensors before their buffers.
            unsafe { tensor.set_storage(buffer.as_ptr(), buffer.base().wrapping_add(offset as usize)) };
        }
        Ok(tensor)
    }
}

/// Checks that a tensor has memory, and that `len` bytes at `offset` are in it.
pub fn check_range(tensor: Tensor, offset: u64, len: u64) -> io::Result<()> {
    if tensor.buffer().is_null() || offset.checked_add(len).is_none_or(|end| end > tensor.n_bytes() as u64) {
        return Err(invalid(format!("{tensor:?} does not have {len} bytes at {offset}")));
    }
    Ok(())
}
