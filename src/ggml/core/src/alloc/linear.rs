//! Placing tensors one after another, as for weights and the KV cache.

use ggml_abi::Tensor;
use ggml_backend::{Aliased, Buffer, BufferType, Status, error, require};

use crate::Context;

fn padded_size(buft: BufferType, tensor: Tensor) -> usize {
    buft.alloc_size(tensor).next_multiple_of(buft.alignment())
}

fn lacks_memory(tensor: Tensor) -> bool {
    tensor.data().is_null() && tensor.view_src().is_none()
}

/// The first aligned offset of a buffer.
pub fn start_of(buffer: Buffer) -> usize {
    let base = buffer.base().addr();
    base.next_multiple_of(buffer.buffer_type().alignment()) - base
}

/// Places a tensor at `offset`, and moves that past it.
pub fn place_next(buffer: Buffer, offset: &mut usize, tensor: Tensor) -> Status {
    let start = *offset;
    *offset += padded_size(buffer.buffer_type(), tensor);
    buffer.place(tensor, start)
}

/// The tensors that go in one buffer.
struct Group {
    size: usize,
    tensors: Vec<Tensor>,
}

/// Divides the tensors that lack memory into groups that fit the largest buffer.
fn groups(buft: BufferType, tensors: &[Tensor]) -> Vec<Group> {
    let max_size = buft.max_size();
    let mut groups: Vec<Group> = Vec::new();
    for &tensor in tensors.iter().filter(|&&tensor| lacks_memory(tensor)) {
        let size = padded_size(buft, tensor);
        match groups.last_mut() {
            Some(group) if group.size == 0 || size == 0 || group.size.saturating_add(size) <= max_size => {
                group.size = group.size.saturating_add(size);
                group.tensors.push(tensor);
            }
            _ => groups.push(Group { size, tensors: vec![tensor] }),
        }
    }
    groups.retain(|group| group.size > 0);
    groups
}

/// The bytes that [`allocate_tensors`] would take.
pub fn tensors_size(buft: BufferType, tensors: &[Tensor]) -> usize {
    let sizes = || groups(buft, tensors).into_iter().map(|group| group.size);
    buft.alloc_size_n(tensors).unwrap_or_else(|| sizes().fold(0, usize::saturating_add))
}

/// Places each group in its buffer, and then the views among `tensors`.
fn place_groups(buffers: &[Aliased<Buffer>], groups: &[Group], tensors: &[Tensor]) -> Status {
    for (buffer, group) in buffers.iter().zip(groups) {
        let mut offset = start_of(**buffer);
        for &tensor in &group.tensors {
            place_next(**buffer, &mut offset, tensor)?;
        }
    }
    for &view in tensors {
        if view.buffer().is_null() && Buffer::of(view).is_some() {
            Buffer::place_view(view)?;
        }
    }
    Ok(())
}

/// A buffer for those of the tensors that lack memory. `None` if none does, or on failure, which changes no tensor.
///
/// # Safety
/// Once the buffer is dropped, nothing may use its handle or the data of these tensors.
pub unsafe fn allocate_tensors(buft: BufferType, tensors: &[Tensor]) -> Option<Aliased<Buffer>> {
    // SAFETY: the caller does not use the buffer or the tensors' data after the drop.
    if let Some(buffer) = unsafe { buft.alloc_buffer_n(tensors) } {
        return buffer;
    }
    let groups = groups(buft, tensors);
    if groups.is_empty() {
        return None;
    }
    let mut buffers = Vec::new();
    for &Group { size, .. } in &groups {
        let Some(buffer) = buft.alloc(size) else {
            error!("cannot allocate {size} bytes of {buft} memory");
            return None;
        };
        // SAFETY: the buffer goes to the caller, who makes the same promise, or the tensors are taken out of it again.
        buffers.push(unsafe { buffer.aliased() });
    }

    let before: Vec<_> = tensors.iter().map(|tensor| (tensor.buffer(), tensor.data())).collect();
    if place_groups(&buffers, &groups, tensors).is_err() {
        error!("a buffer of {buft} memory refused a tensor");
        for (tensor, (buffer, data)) in tensors.iter().zip(before) {
            // SAFETY: the tensor gets back the memory that it had.
            unsafe { tensor.set_storage(buffer, data) };
        }
        return None;
    }
    if buffers.len() == 1 { buffers.pop() } else { Some(Buffer::from_buffers(buffers)) }
}

fn tensors_of(context: Context) -> Option<Vec<Tensor>> {
    require!(context.no_alloc(), "only the tensors of a context with no_alloc can be put in a buffer");
    Some(context.tensors().collect::<Vec<_>>()).filter(|tensors| !tensors.is_empty())
}

/// [`allocate_tensors`] for all tensors of a context.
///
/// # Safety
/// As for [`allocate_tensors`].
pub unsafe fn allocate_context(context: Context, buft: BufferType) -> Option<Aliased<Buffer>> {
    // SAFETY: the caller does not use the buffer or the tensors' data after the drop.
    unsafe { allocate_tensors(buft, &tensors_of(context)?) }
}

pub fn context_size(context: Context, buft: BufferType) -> usize {
    tensors_of(context).map_or(0, |tensors| tensors_size(buft, &tensors))
}
