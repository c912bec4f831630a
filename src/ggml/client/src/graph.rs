//! Graphs under construction.

use std::cell::{Cell, RefCell};
use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};

use ggml_abi::{Tensor as Raw, ggml_cgraph, ggml_context, ggml_init_params, ggml_tensor, ggml_tensor_flag};

use crate::tensor::padded;
use crate::{Clock, Device, Error, Result, Storage, Stored, Tensor, Type, sys};

/// The most tensors that a graph may have.
const MAX_TENSORS: usize = 1 << 20;
/// The most tensors that one operator makes.
const TENSORS_PER_OPERATOR: usize = 2;

/// The unit of a context's memory, with the alignment that ggml requires.
#[repr(C, align(16))]
#[derive(Clone, Copy)]
struct Block(MaybeUninit<[u8; 16]>);

/// A no_alloc `ggml_context`, for tensor metadata only.
pub(crate) struct Arena {
    pub(crate) raw: NonNull<ggml_context>,
    /// Only its capacity is used. It is on the heap and not mapped, so that a graph gets the pages of an earlier one:
    /// faulting in new ones would take as long as building it.
    memory: Vec<Block>,
}

impl Arena {
    pub(crate) fn new(n_tensors: usize, other_bytes: usize) -> Result<Self> {
        let bytes = (n_tensors + 1).saturating_mul(sys::ggml_tensor_overhead()).saturating_add(other_bytes);
        let out_of_memory = || Error::OutOfMemory { buffer_type: "host".into(), bytes };
        let mut memory = Vec::<Block>::new();
        memory.try_reserve_exact(bytes.div_ceil(size_of::<Block>())).map_err(|_| out_of_memory())?;
        let params = ggml_init_params { mem_size: bytes, mem_buffer: memory.as_mut_ptr().cast(), no_alloc: true };
        // SAFETY: the memory is aligned and outlives the context, and ggml reads none of it that it has not written.
        let raw = NonNull::new(unsafe { sys::ggml_init(params) }).ok_or_else(out_of_memory)?;
        Ok(Self { raw, memory })
    }

    /// A copy of what the context holds, unless there is no memory for one.
    fn save(&self) -> Option<Vec<Block>> {
        // SAFETY: the context is valid.
        let len = unsafe { sys::ggml_used_mem(self.raw.as_ptr()) }.div_ceil(size_of::<Block>());
        let mut saved = Vec::new();
        saved.try_reserve_exact(len).ok()?;
        // SAFETY: the used part lies inside the capacity, and a block need not be initialized.
        saved.extend_from_slice(unsafe { std::slice::from_raw_parts(self.memory.as_ptr(), len) });
        Some(saved)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and its tensors borrow from whatever holds the arena.
        unsafe { sys::ggml_free(self.raw.as_ptr()) }
    }
}

/// Why an operator could not be added. It unwinds to [`Graph::build`], which keeps `?` out of every line of model code.
enum BuildError {
    Operands(String),
    Full,
}

/// A `ggml_cgraph` with the context that holds its tensors.
pub struct Graph {
    pub(crate) id: u64,
    context: NonNull<ggml_context>,
    pub(crate) raw: *mut ggml_cgraph,
    n_imports: Cell<usize>,
    /// Keeps alive what the graph reads.
    pub(crate) imported: RefCell<Vec<Storage>>,
    pub(crate) clocks: RefCell<Vec<Clock>>,
    pub(crate) pins: RefCell<Vec<(Raw, Device)>>,
    /// The context's size, and that of a tensor in it.
    mem_size: usize,
    tensor_overhead: usize,
    arena: Option<Arena>,
    /// The arena as it was before a scheduler gave the tensors memory, and the nodes other sources.
    as_built: Option<Vec<Block>>,
}

// SAFETY: the graph owns its context and shares only `Storage`, which is `Sync`. ggml ties neither to a thread.
unsafe impl Send for Graph {}

/// A graph that a [`Scheduler`](crate::Scheduler) has checked and given back, and can load again.
pub struct UnloadedGraph(pub(crate) Graph);

/// An input or output of a graph, by which a [`Scheduler`](crate::Scheduler) finds it once the graph is built.
#[derive(Clone, Copy)]
pub struct Port {
    pub(crate) graph: u64,
    pub(crate) raw: Raw,
    pub ty: Type,
    pub shape: [usize; 4],
}

impl Graph {
    /// Runs `describe` on an empty graph with room for `capacity` tensors, and again on a larger one if that fills.
    pub fn build<T>(mut capacity: usize, mut describe: impl FnMut(&Graph) -> T) -> Result<(Self, T)> {
        while capacity <= MAX_TENSORS {
            let arena = Arena::new(capacity, sys::ggml_graph_overhead_custom(capacity, false))?;
            // SAFETY: the arena has room for the graph.
            let raw = unsafe { sys::ggml_new_graph_custom(arena.raw.as_ptr(), capacity, false) };
            let graph = Self::new(arena.raw, raw, Some(arena));
            match graph.catch_errors(&mut describe) {
                Ok(result) => return Ok((graph, result)),
                Err(BuildError::Operands(message)) => return Err(Error::Operands(message)),
                Err(BuildError::Full) => capacity = 2 * capacity.max(1),
            }
        }
        Err(Error::GraphTooLarge(MAX_TENSORS))
    }

    /// Runs `describe` on a graph that someone else owns.
    ///
    /// # Safety
    /// Both pointers must be valid, and `graph` must have room for as many nodes as `context` has for tensors. Any
    /// [`Stored`] tensor that `describe` imports must outlive `graph`.
    pub unsafe fn extend<T>(
        context: NonNull<ggml_context>,
        graph: NonNull<ggml_cgraph>,
        describe: impl FnOnce(&Graph) -> T,
    ) -> Result<T> {
        Self::new(context, graph.as_ptr(), None).catch_errors(describe).map_err(|error| match error {
            BuildError::Operands(message) => Error::Operands(message),
            BuildError::Full => Error::Operands("the graph is full".into()),
        })
    }

    fn new(context: NonNull<ggml_context>, raw: *mut ggml_cgraph, arena: Option<Arena>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self {
            id,
            context,
            raw,
            n_imports: Cell::new(0),
            imported: RefCell::default(),
            clocks: RefCell::default(),
            pins: RefCell::default(),
            // SAFETY: the context is valid.
            mem_size: unsafe { sys::ggml_get_mem_size(context.as_ptr()) },
            tensor_overhead: sys::ggml_tensor_overhead(),
            arena,
            as_built: None,
        }
    }

    /// Saves the finished graph, if there is memory for that.
    pub(crate) fn save_as_built(&mut self) {
        self.as_built = self.arena.as_ref().and_then(Arena::save);
    }

    /// Undoes all that a scheduler has done to the graph. `None` if it was not [saved](Self::save_as_built).
    pub(crate) fn restored(mut self) -> Option<Self> {
        let saved = self.as_built.as_ref()?;
        let memory = self.arena.as_mut()?.memory.as_mut_ptr();
        // SAFETY: the blocks came from this memory, so the pointers in them lead to what they did. No tensor is
        // borrowed, since the graph is owned.
        unsafe { memory.copy_from_nonoverlapping(saved.as_ptr(), saved.len()) };
        Some(self)
    }

    fn catch_errors<T>(&self, describe: impl FnOnce(&Graph) -> T) -> std::result::Result<T, BuildError> {
        panic::catch_unwind(AssertUnwindSafe(|| describe(self)))
            .map_err(|payload| *payload.downcast::<BuildError>().unwrap_or_else(|other| panic::resume_unwind(other)))
    }

    /// Gives up on the graph: [`Graph::build`] returns the message as an error.
    pub fn fail(&self, message: impl Into<String>) -> ! {
        panic::resume_unwind(Box::new(BuildError::Operands(message.into())))
    }

    /// The context, after checking that it has room for `n_tensors` more tensors.
    fn context_with_room(&self, n_tensors: usize) -> *mut ggml_context {
        let context = self.context.as_ptr();
        // SAFETY: the context is valid.
        let free = self.mem_size - unsafe { sys::ggml_used_mem(context) };
        if free < (n_tensors + self.n_imports.get() + 1).saturating_mul(self.tensor_overhead) {
            panic::resume_unwind(Box::new(BuildError::Full));
        }
        context
    }

    pub(crate) fn node(&self, make: impl FnOnce(*mut ggml_context) -> Raw) -> Tensor<'_> {
        Tensor { raw: make(self.context_with_room(TENSORS_PER_OPERATOR)), graph: self }
    }

    /// A tensor with no operator, whose size has been checked.
    pub(crate) fn new_tensor(&self, ty: Type, shape: [usize; 4]) -> Tensor<'_> {
        let ne = shape.map(|len| len as i64);
        // SAFETY: the context has room, and `ne` has four entries.
        self.node(|context| unsafe { sys::ggml_new_tensor(context, ty, 4, ne.as_ptr()) })
    }

    /// The C pointers, for C code that will add at most `n_tensors` tensors.
    pub fn as_raw_parts(&self, n_tensors: usize) -> (*mut ggml_context, *mut ggml_cgraph) {
        (self.context_with_room(n_tensors), self.raw)
    }

    /// A tensor that C code made.
    ///
    /// # Safety
    /// `tensor` must be null, or live as long as the graph.
    pub unsafe fn adopt(&self, tensor: *mut ggml_tensor) -> Option<Tensor<'_>> {
        // SAFETY: the caller promises that `tensor` is null or lives as long as the graph, which the result borrows.
        unsafe { Raw::from_raw(tensor) }.map(|raw| Tensor { raw, graph: self })
    }

    /// A tensor that is filled before each run.
    pub fn input<const N: usize>(&self, ty: Type, shape: [usize; N]) -> Tensor<'_> {
        let shape = padded(shape);
        self.check_size(ty, shape);
        let input = self.new_tensor(ty, shape);
        input.raw.add_flag(ggml_tensor_flag::INPUT);
        input
    }

    pub(crate) fn check_size(&self, ty: Type, shape: [usize; 4]) {
        if !shape[0].is_multiple_of(ty.block_len()) || ty.checked_bytes(shape).is_none_or(|bytes| bytes >> 60 != 0) {
            self.fail(format!("there can be no tensor {ty}{shape:?}"));
        }
    }

    pub fn import(&self, stored: &Stored) -> Tensor<'_> {
        self.context_with_room(1);
        self.n_imports.set(self.n_imports.get() + 1);
        let mut imported = self.imported.borrow_mut();
        if !imported.contains(&stored.storage) {
            imported.push(stored.storage.clone());
        }
        Tensor { raw: stored.raw, graph: self }
    }

    /// The tensors to compute, in order.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = Tensor<'_>> + ExactSizeIterator {
        // SAFETY: the graph is valid.
        let n_nodes = unsafe { sys::ggml_graph_n_nodes(self.raw) };
        // SAFETY: a graph never loses nodes, so the index is in range.
        (0..n_nodes).map(|index| Tensor { raw: unsafe { sys::ggml_graph_node(self.raw, index) }, graph: self })
    }

    /// An upper bound on the number of nodes and leafs.
    pub fn n_tensors(&self) -> usize {
        let nodes = self.nodes();
        nodes.len() + nodes.flat_map(Tensor::sources).filter(|source| source.op() == crate::Op::NONE).count()
    }

    /// The tensor behind one of this graph's ports.
    pub fn tensor(&self, port: Port) -> Tensor<'_> {
        assert_eq!(port.graph, self.id, "the port belongs to another graph");
        Tensor { raw: port.raw, graph: self }
    }

    pub fn as_ptr(&self) -> *mut ggml_cgraph {
        self.raw
    }
}

impl PartialEq for Graph {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}
