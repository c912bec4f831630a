//! Placing tensors one after another, as for weights and caches.

use ggml_abi::Tensor;
use ggml_backend::{Buffer, BufferType, Owned, Status, error, require};

use crate::Context;

fn room(memory: BufferType, tensor: Tensor) -> usize {
    memory.alloc_size(tensor).next_multiple_of(memory.alignment())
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
    *offset += room(buffer.buffer_type(), tensor);
    buffer.place(tensor, start)
}

/// Divides the tensors that lack memory into runs that fit the largest buffer, each with its size.
fn runs(memory: BufferType, tensors: &[Tensor]) -> Vec<(usize, Vec<Tensor>)> {
    let max_size = memory.max_size();
    let mut runs: Vec<(usize, Vec<Tensor>)> = Vec::new();
    for &tensor in tensors.iter().filter(|&&tensor| lacks_memory(tensor)) {
        let room = room(memory, tensor);
        match runs.last_mut() {
            Some((size, run)) if *size == 0 || room == 0 || size.saturating_add(room) <= max_size => {
                *size = size.saturating_add(room);
                run.push(tensor);
            }
            _ => runs.push((room, vec![tensor])),
        }
    }
    runs.retain(|&(size, _)| size > 0);
    runs
}

/// The bytes that [`allocate_tensors`] would take.
pub fn tensors_size(memory: BufferType, tensors: &[Tensor]) -> usize {
    let sizes = || runs(memory, tensors).into_iter().map(|(size, _)| size);
    memory.size_in_own_way(tensors).unwrap_or_else(|| sizes().fold(0, usize::saturating_add))
}

/// A buffer for those of the tensors that lack memory. `None` if none does, or on failure, which changes no tensor.
pub fn allocate_tensors(memory: BufferType, tensors: &[Tensor]) -> Option<Owned<Buffer>> {
    if let Some(buffer) = memory.alloc_in_own_way(tensors) {
        return buffer;
    }
    let runs = runs(memory, tensors);
    let allocate = |&(size, _): &(usize, _)| {
        memory.alloc(size).or_else(|| {
            error!("cannot allocate {size} bytes of {memory} memory");
            None
        })
    };
    let mut buffers = runs.iter().map(allocate).collect::<Option<Vec<_>>>().filter(|buffers| !buffers.is_empty())?;

    let before: Vec<_> = tensors.iter().map(|tensor| (tensor.buffer(), tensor.data())).collect();
    let place_run = |(buffer, (_, run)): (&Owned<Buffer>, &(usize, Vec<Tensor>))| {
        let mut offset = start_of(**buffer);
        run.iter().try_for_each(|&tensor| place_next(**buffer, &mut offset, tensor))
    };
    let is_waiting = |view: &Tensor| view.buffer().is_null() && Buffer::of(*view).is_some();
    let placed = buffers.iter().zip(&runs).try_for_each(place_run);
    if placed.and_then(|()| tensors.iter().copied().filter(is_waiting).try_for_each(Buffer::place_view)).is_err() {
        error!("a buffer of {memory} memory refused a tensor");
        // SAFETY: each tensor gets back the memory that it had.
        tensors.iter().zip(before).for_each(|(tensor, (buffer, data))| unsafe { tensor.set_storage(buffer, data) });
        return None;
    }
    if buffers.len() == 1 { buffers.pop() } else { Some(Buffer::from_buffers(buffers)) }
}

fn tensors_of(context: Context) -> Option<Vec<Tensor>> {
    require!(context.no_alloc(), "only the tensors of a context with no_alloc can be put in a buffer");
    Some(context.tensors().collect::<Vec<_>>()).filter(|tensors| !tensors.is_empty())
}

/// [`allocate_tensors`] for all tensors of a context.
pub fn allocate_context(context: Context, memory: BufferType) -> Option<Owned<Buffer>> {
    allocate_tensors(memory, &tensors_of(context)?)
}

pub fn context_size(context: Context, memory: BufferType) -> usize {
    tensors_of(context).map_or(0, |tensors| tensors_size(memory, &tensors))
}
