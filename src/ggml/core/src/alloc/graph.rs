//! Memory for a graph's tensors, which share it when their lifetimes do not meet.
//!
//! A layout is planned once, for the largest graph, and serves every later graph whose tensors are no larger and live
//! no longer. That keeps addresses stable, and costs one pass over the graph.

use ggml_abi::{ggml_backend_buffer_usage, ggml_status};
use ggml_backend::{Buffer, BufferType, Owned, Status, error};

use super::Lifetimes;
use super::free_space::{Address, FreeSpace};
use super::lifetimes::{FOREVER, Life, Time};

/// The buffers of one type.
struct Pool {
    ty: BufferType,
    alignment: usize,
    buffers: Vec<Owned<Buffer>>,
    /// The sizes that the layout needs.
    planned: Vec<usize>,
}

impl Pool {
    fn room(&self, life: &Life) -> usize {
        self.ty.alloc_size(life.tensor).next_multiple_of(self.alignment)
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
            buffer.set_usage(ggml_backend_buffer_usage::COMPUTE.into());
            self.buffers.push(buffer);
        }
        Ok(())
    }
}

/// The room that the layout keeps for one tensor.
#[derive(Clone, Copy)]
struct Place {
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
    /// A tensor is to lie in another type of memory.
    OtherMemory,
    /// A tensor is new, or larger, or lives longer.
    TooSmall,
}

pub struct GraphAllocator {
    pools: Vec<Pool>,
    /// For each buffer type given to `new`. Equal types share a pool.
    pool_of: Vec<usize>,
    /// For each tensor of the planned computation, unless it needed no memory.
    layout: Vec<Option<Place>>,
    /// Otherwise a tensor's buffer type is only a wish: it may overwrite a source in any, or take any reserved place.
    is_strict: bool,
}

impl GraphAllocator {
    pub fn new(types: &[BufferType], is_strict: bool) -> Self {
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
    pub fn allocated_size(&self, memory: usize) -> usize {
        let pool = self.pool_of[memory];
        let is_first = !self.pool_of[..memory].contains(&pool);
        if is_first { self.pools[pool].buffers.iter().map(|buffer| buffer.size()).sum() } else { 0 }
    }

    /// The bytes of a buffer type that the layout needs.
    pub fn planned_size(&self, memory: usize) -> usize {
        self.pools[self.pool_of[memory]].planned.iter().sum()
    }

    /// Lays a computation out, without allocating.
    pub fn plan(&mut self, lifetimes: &Lifetimes) {
        let lives = &lifetimes.lives;
        let mut starts: Vec<usize> = (0..lives.len()).filter(|&index| lives[index].needs_memory).collect();
        let mut ends: Vec<usize> = starts.iter().copied().filter(|&index| lives[index].last != FOREVER).collect();
        starts.sort_by_key(|&index| lives[index].first);
        ends.sort_by_key(|&index| lives[index].last);
        let mut ends = ends.into_iter().peekable();

        let mut spaces: Vec<_> = self.pools.iter().map(|pool| FreeSpace::new(pool.ty.max_size())).collect();
        // How much of its place each tensor has passed on to a node that overwrites it.
        let mut passed_on = vec![0; lives.len()];
        self.layout.clear();
        self.layout.resize(lives.len(), None);
        for index in starts {
            let life @ Life { first, last, .. } = lives[index];
            while let Some(ended) = ends.next_if(|&ended| lives[ended].last < first) {
                let Place { pool, mut address, size, .. } = self.layout[ended].expect("a life starts before it ends");
                address.offset += passed_on[ended];
                spaces[pool].give_back(address, size - passed_on[ended]);
            }
            let wished = self.pool_of[life.memory];
            let take_over = |source: usize| {
                let old = self.layout[source].filter(|old| old.pool == wished || !self.is_strict)?;
                let size = Some(self.pools[old.pool].room(&life)).filter(|&size| size <= old.size)?;
                Some(Place { size, first, last, overwrites: Some(source), ..old })
            };
            let place = lifetimes.spent_sources(index).find_map(take_over).unwrap_or_else(|| {
                let size = self.pools[wished].room(&life);
                Place { pool: wished, address: spaces[wished].take(size), size, first, last, overwrites: None }
            });
            if let Some(source) = place.overwrites {
                passed_on[source] = place.size;
            }
            self.layout[index] = Some(place);
        }
        self.pools.iter_mut().zip(spaces).for_each(|(pool, space)| pool.planned = space.chunk_sizes().collect());
    }

    /// Lays a computation out, and replaces the buffers that are too small for it.
    pub fn reserve(&mut self, lifetimes: &Lifetimes) -> Status {
        self.plan(lifetimes);
        self.pools.iter_mut().try_for_each(Pool::grow)
    }

    pub fn fit(&self, lifetimes: &Lifetimes) -> Fit {
        let pairs = || lifetimes.lives.iter().zip(&self.layout).enumerate().filter(|(_, (life, _))| life.needs_memory);
        if self.is_strict
            && pairs().any(|(_, (life, place))| place.is_some_and(|place| place.pool != self.pool_of[life.memory]))
        {
            return Fit::OtherMemory;
        }
        let holds = |index: usize, life: &Life, place: Place| {
            self.pools[place.pool].room(life) <= place.size
                && place.first <= life.first
                && life.last <= place.last
                && place.overwrites.is_none_or(|source| {
                    let old = &lifetimes.lives[source];
                    !old.needs_memory
                        || old.last < life.first
                        || lifetimes.spent_sources(index).any(|spent| spent == source)
                })
        };
        let fits = self.layout.len() == lifetimes.lives.len()
            && self.pools.iter().all(Pool::is_large_enough)
            && pairs().all(|(index, (life, place))| place.is_some_and(|place| holds(index, life, place)));
        if fits { Fit::Fits } else { Fit::TooSmall }
    }

    /// Gives the tensors of a computation that [`fit`](Self::fit)s their memory.
    pub fn place(&self, lifetimes: &Lifetimes) -> Status {
        self.pools.iter().flat_map(|pool| &pool.buffers).for_each(|buffer| buffer.reset());
        for (&Life { tensor, needs_memory, .. }, place) in lifetimes.lives.iter().zip(&self.layout) {
            match place {
                Some(Place { pool, address, .. }) if needs_memory => {
                    self.pools[*pool].buffers[address.chunk].place(tensor, address.offset)?;
                }
                _ if tensor.buffer().is_null() && Buffer::of(tensor).is_some() => Buffer::place_view(tensor)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// [`place`](Self::place), after a new reservation if one is needed and there is only one type of memory.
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
