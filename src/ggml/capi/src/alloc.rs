//! `ggml-alloc.h`.

use ggml_core::alloc::{self, GraphAllocator, Lifetimes};

use crate::prelude::*;

/// What C knows as `ggml_gallocr`.
pub struct Allocator {
    allocator: GraphAllocator,
    lifetimes: Lifetimes,
}

impl Allocator {
    /// # Safety
    /// Each array must be null, or have an entry for each node or leaf.
    unsafe fn record(&mut self, graph: Graph, node_types: *const c_int, leaf_types: *const c_int) {
        let n_types = self.allocator.n_types();
        let type_at = |types: *const c_int, index: usize| {
            // SAFETY: the array has an entry for each node or leaf.
            let chosen = if types.is_null() { 0 } else { size(unsafe { types.add(index).read() }) };
            require!(chosen < n_types, "the allocator has no buffer type {chosen}");
            chosen
        };
        self.lifetimes.record_graph(graph, |index| type_at(node_types, index), |index| type_at(leaf_types, index));
    }
}

/// Starts placing tensors at the beginning of a buffer.
#[export]
pub extern "C-unwind" fn ggml_tallocr_new(buffer: Arg<Buffer>) -> ggml_tallocr {
    ggml_tallocr {
        buffer: buffer.as_ptr(),
        base: buffer.base().cast(),
        alignment: buffer.buffer_type().alignment(),
        offset: alloc::start_of(*buffer),
    }
}

/// Gives a tensor the buffer's next bytes. It aborts if there are too few.
#[export]
pub unsafe extern "C-unwind" fn ggml_tallocr_alloc(
    mut talloc: Arg<&mut ggml_tallocr>,
    tensor: Arg<Tensor>,
) -> CEnum<ggml_status> {
    // SAFETY: the buffer outlives its allocator.
    let buffer = unsafe { Buffer::from_raw(talloc.buffer) }.unwrap_or_else(|| abort!("the allocator has no buffer"));
    raw_status(alloc::place_next(buffer, &mut talloc.offset, *tensor))
}

/// A graph allocator for one buffer type.
#[export]
pub extern "C-unwind" fn ggml_gallocr_new(buft: Arg<BufferType>) -> Box<Allocator> {
    // SAFETY: the header forbids the use of a tensor after the next reservation, or once the allocator is freed.
    let allocator = unsafe { GraphAllocator::new(&[*buft], false) };
    Box::new(Allocator { allocator, lifetimes: Lifetimes::default() })
}

/// A graph allocator for several buffer types.
#[export]
pub unsafe extern "C-unwind" fn ggml_gallocr_new_n(
    bufts: *mut ggml_backend_buffer_type_t,
    n_bufs: c_int,
) -> Box<Allocator> {
    // SAFETY: the array holds that many types, and the header forbids the use of a tensor after the next reservation.
    let allocator = unsafe { GraphAllocator::new(&handles(bufts, size(n_bufs)), false) };
    Box::new(Allocator { allocator, lifetimes: Lifetimes::default() })
}

/// Frees an allocator and its buffers. The tensors that it placed must not be used again.
#[export]
pub extern "C-unwind" fn ggml_gallocr_free(galloc: Option<Box<Allocator>>) {
    drop(galloc);
}

/// Allocates buffers for the largest graph, so that later graphs need no more. The graph is not changed. False if there
/// is not enough memory.
#[export]
pub extern "C-unwind" fn ggml_gallocr_reserve(galloc: Arg<&mut Allocator>, graph: Arg<Graph>) -> bool {
    // SAFETY: both arrays are null.
    unsafe { ggml_gallocr_reserve_n(galloc, graph, ptr::null(), ptr::null()) }
}

/// `ggml_gallocr_reserve` with the index of a buffer type for each node and each leaf. NULL means the first type for
/// all.
#[export]
pub unsafe extern "C-unwind" fn ggml_gallocr_reserve_n(
    mut galloc: Arg<&mut Allocator>,
    graph: Arg<Graph>,
    node_buffer_ids: *const c_int,
    leaf_buffer_ids: *const c_int,
) -> bool {
    // SAFETY: each array is null, or has an entry for each node or leaf.
    unsafe { galloc.record(*graph, node_buffer_ids, leaf_buffer_ids) };
    let Allocator { allocator, lifetimes } = &mut **galloc;
    catch_status("reserve memory for a graph", || allocator.reserve(lifetimes)).is_ok()
}

/// Stores in `sizes` the bytes of each buffer type that `ggml_gallocr_reserve_n` would allocate.
#[export]
pub unsafe extern "C-unwind" fn ggml_gallocr_reserve_n_size(
    mut galloc: Arg<&mut Allocator>,
    graph: Arg<Graph>,
    node_buffer_ids: *const c_int,
    leaf_buffer_ids: *const c_int,
    sizes: *mut usize,
) {
    // SAFETY: each array of ids is null or has an entry for each node or leaf, and there is a size for each type.
    let sizes = unsafe {
        galloc.record(*graph, node_buffer_ids, leaf_buffer_ids);
        array_mut(sizes, galloc.allocator.n_types())
    };
    let Allocator { allocator, lifetimes } = &mut **galloc;
    allocator.plan(lifetimes);
    for (index, size) in sizes.iter_mut().enumerate() {
        *size = allocator.planned_size(index);
    }
}

/// Gives memory to the graph's tensors that have none, until the next call. With one buffer type it reserves as needed;
/// with several it fails if the graph does not fit what was reserved.
#[export]
pub extern "C-unwind" fn ggml_gallocr_alloc_graph(mut galloc: Arg<&mut Allocator>, graph: Arg<Graph>) -> bool {
    let Allocator { allocator, lifetimes } = &mut **galloc;
    lifetimes.record_graph(*graph, |_| 0, |_| 0);
    catch_status("allocate a graph", || allocator.allocate(lifetimes)).is_ok()
}

/// The bytes allocated for a buffer type. Memory that equal types share is counted for the first.
#[export]
pub extern "C-unwind" fn ggml_gallocr_get_buffer_size(galloc: Arg<&Allocator>, buffer_id: c_int) -> usize {
    require!(size(buffer_id) < galloc.allocator.n_types(), "the allocator has no buffer type {buffer_id}");
    galloc.allocator.allocated_size(size(buffer_id))
}

/// Allocates a buffer for the tensors of a `no_alloc` context that have no memory. NULL if there are none, or on
/// failure.
#[export]
pub extern "C-unwind" fn ggml_backend_alloc_ctx_tensors_from_buft(
    ctx: Arg<Context>,
    buft: Arg<BufferType>,
) -> Option<Buffer> {
    // SAFETY: the header forbids the use of a buffer and its tensors once it is freed.
    unsafe { alloc::allocate_context(*ctx, *buft) }.map(Aliased::release)
}

/// The bytes that `ggml_backend_alloc_ctx_tensors_from_buft` would allocate.
#[export]
pub extern "C-unwind" fn ggml_backend_alloc_ctx_tensors_from_buft_size(
    ctx: Arg<Context>,
    buft: Arg<BufferType>,
) -> usize {
    alloc::context_size(*ctx, *buft)
}

/// `ggml_backend_alloc_ctx_tensors_from_buft` in the memory that a backend computes in.
#[export]
pub extern "C-unwind" fn ggml_backend_alloc_ctx_tensors(ctx: Arg<Context>, backend: Arg<Backend>) -> Option<Buffer> {
    // SAFETY: the header forbids the use of a buffer and its tensors once it is freed.
    unsafe { alloc::allocate_context(*ctx, backend.device().buffer_type()) }.map(Aliased::release)
}
