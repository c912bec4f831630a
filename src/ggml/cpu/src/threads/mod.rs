//! The thread pool.
//!
//! A graph runs on the calling thread as ordinary sequential code, which hands the loops that are worth it to
//! [`Workers::for_each`]. There are no barriers: a loop is over when its items are done, whoever did them, so a worker
//! that is asleep or has lost its CPU holds nobody up, and a small operator costs no synchronization at all.

mod config;
#[cfg_attr(not(target_os = "linux"), path = "scheduling_elsewhere.rs")]
mod scheduling;
mod worker;

use std::cell::RefCell;
use std::ops::Range;
use std::slice;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use config::{PoolConfig, distribute_over_nodes};
use worker::WorkerThreads;

use crate::scratch::Scratch;

/// Below this many nanoseconds of work for each, more threads only cost time.
const MIN_NANOS_PER_THREAD: usize = 2000;
/// The least work that a thread takes at a time.
const MIN_NANOS_PER_CLAIM: usize = 1000;

/// Threads that start when they are first needed. One caller computes on them at a time.
pub struct ThreadPool {
    config: PoolConfig,
    state: Mutex<State>,
}

struct State {
    worker_threads: RefCell<WorkerThreads>,
    /// The calling thread's working memory.
    own_scratch: RefCell<Scratch>,
    shared: RefCell<Scratch>,
    /// The most threads that any caller has had CPUs for. Workers keep those CPUs if a later caller has fewer.
    usable_threads: usize,
}

impl Default for ThreadPool {
    fn default() -> Self {
        Self::new(PoolConfig::default())
    }
}

impl ThreadPool {
    pub fn new(config: PoolConfig) -> Self {
        let state = State {
            worker_threads: RefCell::new(WorkerThreads::new(config.clone())),
            own_scratch: RefCell::default(),
            shared: RefCell::default(),
            usable_threads: 1,
        };
        Self { config, state: Mutex::new(state) }
    }

    pub fn config(&self) -> &PoolConfig {
        &self.config
    }

    /// Lets the threads sleep at once, until there is work again.
    pub fn pause(&self) {
        self.lock().worker_threads.get_mut().pause();
    }

    /// Takes the pool for at most `n_threads` threads, the caller's included.
    pub fn workers(&self, n_threads: usize) -> Workers<'_> {
        let mut state = self.lock();
        state.worker_threads.get_mut().replace_after_fork();
        if n_threads.min(self.config.n_threads()) > state.usable_threads {
            state.usable_threads = state.usable_threads.max(self.config.threads_from_here());
        }
        let n_threads = n_threads.clamp(1, state.usable_threads);
        Workers { state, n_threads }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        // A loop that unwinds has already waited for its workers.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A pool while one caller has it.
pub struct Workers<'a> {
    state: MutexGuard<'a, State>,
    n_threads: usize,
}

impl Workers<'_> {
    /// The most threads that a loop runs on.
    pub fn n_threads(&self) -> usize {
        self.n_threads
    }

    /// Calls `task` with ranges that cover `0..count` once, and the scratch memory of the thread that it runs on.
    /// `nanos_per_item` is a rough cost, which decides how many threads take part. A panic in any of them resumes here.
    pub fn for_each(&self, count: usize, nanos_per_item: usize, task: impl Fn(Range<usize>, &mut Scratch) + Sync) {
        self.run(count, nanos_per_item.max(1), &task);
    }

    /// Calls `task` with each whole chunk of `len` values, and its index.
    pub fn for_each_chunk<T: Send>(
        &self,
        values: &mut [T],
        len: usize,
        nanos_per_chunk: usize,
        task: impl Fn(usize, &mut [T], &mut Scratch) + Sync,
    ) {
        let start = AtomicPtr::new(values.as_mut_ptr());
        self.for_each(values.len().checked_div(len).unwrap_or(0), nanos_per_chunk, |chunks, scratch| {
            for index in chunks {
                // SAFETY: the chunk lies within `values`, which is borrowed until the loop ends, and each index is
                // handed out once.
                task(index, unsafe { slice::from_raw_parts_mut(start.load(Relaxed).add(index * len), len) }, scratch);
            }
        });
    }

    fn run(&self, count: usize, nanos_per_item: usize, task: worker::Task) {
        let own_scratch = &mut *self.state.own_scratch.borrow_mut();
        let n_threads = self.n_threads.min(count).min(count.saturating_mul(nanos_per_item) / MIN_NANOS_PER_THREAD);
        if n_threads > 1 {
            self.state.worker_threads.borrow_mut().run(
                n_threads,
                count,
                MIN_NANOS_PER_CLAIM.div_ceil(nanos_per_item),
                task,
                own_scratch,
            );
        } else if count > 0 {
            task(0..count, own_scratch);
        }
    }

    /// Lends memory for what one loop leaves to the next. Calls do not nest.
    pub fn with_shared<R>(&self, body: impl FnOnce(&mut Scratch) -> R) -> R {
        body(&mut self.state.shared.borrow_mut())
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn every_item_is_done_once() {
        let pool = ThreadPool::new(PoolConfig::exactly(5));
        for (n_threads, count) in (1..=5).flat_map(|n_threads| [0, 1, 2, 7, 1000].map(|count| (n_threads, count))) {
            let visits: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            let workers = pool.workers(n_threads);
            for _ in 0..20 {
                workers.for_each(count, 100_000, |items, _| {
                    for visits in visits[items].iter() {
                        visits.fetch_add(1, Ordering::Relaxed);
                    }
                });
            }
            assert!(visits.into_iter().all(|visits| visits.into_inner() == 20), "{count} items, {n_threads} threads");
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives() {
        let pool = ThreadPool::new(PoolConfig::exactly(3));
        let workers = pool.workers(3);
        for bad in [0, 50, 99] {
            let failing = || workers.for_each(100, 100_000, |items, _| assert!(!items.contains(&bad)));
            assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        }
        let done = AtomicUsize::new(0);
        workers.for_each(100, 100_000, |items, _| {
            done.fetch_add(items.len(), Ordering::Relaxed);
        });
        assert_eq!(done.into_inner(), 100);
    }
}
