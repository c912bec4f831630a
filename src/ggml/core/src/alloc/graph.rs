//! Memory for a graph's tensors, which share it when their lifetimes do not meet.
//!
//! A layout is planned once, for the largest graph, and serves every later graph whose tensors are no larger and live
//! no longer. That keeps addresses stable, and costs one pass over the graph.

use ggml_abi::{ggml_backend_buffer_usage, ggml_status};
use ggml_backend::{Aliased, Buffer, BufferType, Status, error};

use super::Lifetimes;
use super::free_space::{Address, FreeSpace};
use super::lifetimes::{FOREVER, Lifetime, Time};

/// The buffers of one type.
struct Pool {
    ty: BufferType,
    alignment: usize,
    buffers: Vec<Aliased<Buffer>>,
    /// The sizes that the layout needs.
    planned: Vec<usize>,
}

impl Pool {
    fn room(&self, lifetime: &Lifetime) -> usize {
        self.ty.alloc_size(lifetime.tensor).next_multiple_of(self.alignment)
    }

    fn is_large_enough(&self) -> bool {
        self.planned.len() <= self.buffers.len()
            && self.planned.iter().zip(&self.buffers).all(|(&size, buffer)| size <= buffer.size())
    }

    fn grow(&mut self) -> Status {
        if self.is_large_enough() {
            return Ok(());
        }
        // The old buffers go first, since both may not fit.
        self.buffers.clear();
        for &size in &self.planned {
            // Even a chunk of empty tensors needs an address.
            let Some(buffer) = self.ty.alloc(size.max(self.alignment)) else {
                error!("cannot allocate {size} bytes of {} memory to compute in", self.ty);
                self.buffers.clear();
                return Err(ggml_status::ALLOC_FAILED);
            };
            // SAFETY: `GraphAllocator::new` forbids the use of a tensor after its buffer is replaced or dropped.
            let buffer = unsafe { buffer.aliased() };
            buffer.set_usage(ggml_backend_buffer_usage::COMPUTE.into());
            self.buffers.push(buffer);
        }
        Ok(())
    }
}

/// The room that the layout keeps for one tensor.
#[derive(Clone, Copy)]
struct Allocation {
    pool: usize,
    address: Address,
    size: usize,
    first: Time,
    last: Time,
    /// The index of the source whose memory it takes over.
    overwrites: Option<usize>,
}

/// Whether the current layout serves a computation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    Fits,
    /// A tensor is to lie in another buffer type.
    OtherBufferType,
    /// A tensor is new, or larger, or lives longer.
    TooSmall,
}

pub struct GraphAllocator {
    pools: Vec<Pool>,
    /// For each buffer type given to `new`. Equal types share a pool.
    pool_of: Vec<usize>,
    /// For each tensor of the planned computation, unless it needed no memory.
    layout: Vec<Option<Allocation>>,
    /// Otherwise a tensor's buffer type is only a preference: it may overwrite a source in any, or take what is
    /// reserved.
    is_strict: bool,
}

impl GraphAllocator {
    /// # Safety
    /// A tensor that the allocator has placed must not be used after its next reservation, or once it is dropped.
    pub unsafe fn new(types: &[BufferType], is_strict: bool) -> Self {
        let mut pools: Vec<Pool> = Vec::new();
        let mut pool_for = |ty: BufferType| {
            pools.iter().position(|pool| pool.ty == ty).unwrap_or_else(|| {
                pools.push(Pool { ty, alignment: ty.alignment(), buffers: Vec::new(), planned: Vec::new() });
                pools.len() - 1
            })
        };
        let pool_of = types.iter().copied().map(&mut pool_for).collect();
        Self { pools, pool_of, layout: Vec::new(), is_strict }
    }

    pub fn n_types(&self) -> usize {
        self.pool_of.len()
    }

    /// The bytes allocated for a buffer type. Memory that equal types share is counted for the first.
    pub fn allocated_size(&self, buffer_id: usize) -> usize {
        let pool = self.pool_of[buffer_id];
        let is_first = !self.pool_of[..buffer_id].contains(&pool);
        if is_first { self.pools[pool].buffers.iter().map(|buffer| buffer.size()).sum() } else { 0 }
    }

    /// The bytes of a buffer type that the layout needs.
    pub fn planned_size(&self, buffer_id: usize) -> usize {
        self.pools[self.pool_of[buffer_id]].planned.iter().sum()
    }

    /// Lays a computation out, without allocating.
    pub fn plan(&mut self, lifetimes: &Lifetimes) {
        let tensors = &lifetimes.tensors;
        let mut starts: Vec<usize> = (0..tensors.len()).filter(|&index| tensors[index].needs_memory).collect();
        let mut ends: Vec<usize> = starts.iter().copied().filter(|&index| tensors[index].last != FOREVER).collect();
        starts.sort_by_key(|&index| tensors[index].first);
        ends.sort_by_key(|&index| tensors[index].last);
        let mut ends = ends.into_iter().peekable();

        let mut spaces: Vec<_> = self.pools.iter().map(|pool| FreeSpace::new(pool.ty.max_size())).collect();
        // How much of its allocation each tensor has passed on to a node that overwrites it.
        let mut passed_on = vec![0; tensors.len()];
        self.layout.clear();
        self.layout.resize(tensors.len(), None);
        for index in starts {
            let lifetime @ Lifetime { first, last, .. } = tensors[index];
            while let Some(ended) = ends.next_if(|&ended| tensors[ended].last < first) {
                let Allocation { pool, mut address, size, .. } =
                    self.layout[ended].expect("a lifetime starts before it ends");
                address.offset += passed_on[ended];
                spaces[pool].give_back(address, size - passed_on[ended]);
            }
            let wanted = self.pool_of[lifetime.buffer_id];
            let take_over = |source: usize| {
                let old = self.layout[source].filter(|old| old.pool == wanted || !self.is_strict)?;
                let size = Some(self.pools[old.pool].room(&lifetime)).filter(|&size| size <= old.size)?;
                Some(Allocation { size, first, last, overwrites: Some(source), ..old })
            };
            let allocation = lifetimes.spent_sources(index).find_map(take_over).unwrap_or_else(|| {
                let size = self.pools[wanted].room(&lifetime);
                Allocation { pool: wanted, address: spaces[wanted].take(size), size, first, last, overwrites: None }
            });
            if let Some(source) = allocation.overwrites {
                passed_on[source] = allocation.size;
            }
            self.layout[index] = Some(allocation);
        }
        for (pool, space) in self.pools.iter_mut().zip(spaces) {
            pool.planned = space.chunk_sizes().collect();
        }
    }

    /// Lays a computation out, and replaces the buffers that are too small for it.
    pub fn reserve(&mut self, lifetimes: &Lifetimes) -> Status {
        self.plan(lifetimes);
        self.pools.iter_mut().try_for_each(Pool::grow)
    }

    pub fn fit(&self, lifetimes: &Lifetimes) -> Fit {
        let pairs = || {
            lifetimes.tensors.iter().zip(&self.layout).enumerate().filter(|(_, (lifetime, _))| lifetime.needs_memory)
        };
        if self.is_strict
            && pairs().any(|(_, (lifetime, allocation))| {
                allocation.is_some_and(|allocation| allocation.pool != self.pool_of[lifetime.buffer_id])
            })
        {
            return Fit::OtherBufferType;
        }
        let holds = |index: usize, lifetime: &Lifetime, allocation: Allocation| {
            self.pools[allocation.pool].room(lifetime) <= allocation.size
                && allocation.first <= lifetime.first
                && lifetime.last <= allocation.last
                && allocation.overwrites.is_none_or(|source| {
                    let old = &lifetimes.tensors[source];
                    !old.needs_memory
                        || old.last < lifetime.first
                        || lifetimes.spent_sources(index).any(|spent| spent == source)
                })
        };
        let fits = self.layout.len() == lifetimes.tensors.len()
            && self.pools.iter().all(Pool::is_large_enough)
            && pairs().all(|(index, (lifetime, allocation))| {
                allocation.is_some_and(|allocation| holds(index, lifetime, allocation))
            });
        if fits { Fit::Fits } else { Fit::TooSmall }
    }

    /// Gives the tensors of a computation that [`fit`](Self::fit)s their memory.
    pub fn place(&self, lifetimes: &Lifetimes) -> Status {
        for buffer in self.pools.iter().flat_map(|pool| &pool.buffers) {
            buffer.reset();
        }
        for (&Lifetime { tensor, needs_memory, .. }, allocation) in lifetimes.tensors.iter().zip(&self.layout) {
            match allocation {
                Some(Allocation { pool, address, .. }) if needs_memory => {
                    self.pools[*pool].buffers[address.chunk].place(tensor, address.offset)?;
                }
                _ if tensor.buffer().is_null() && Buffer::of(tensor).is_some() => Buffer::place_view(tensor)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// [`place`](Self::place), after a new reservation if one is needed and there is only one buffer type.
    pub fn allocate(&mut self, lifetimes: &Lifetimes) -> Status {
        if self.fit(lifetimes) != Fit::Fits {
            if self.n_types() > 1 {
                error!("the graph does not fit what was reserved, and only its caller knows which tensor goes where");
                return Err(ggml_status::ALLOC_FAILED);
            }
            self.reserve(lifetimes)?;
        }
        self.place(lifetimes)
    }
}
