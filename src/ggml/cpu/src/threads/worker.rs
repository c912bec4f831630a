//! The worker threads, and how a loop reaches them.
//!
//! Each thread starts with an equal, contiguous share of the items, so that it streams through memory. It claims them
//! in shrinking pieces, and then steals from its neighbours' shares, which evens out slow and absent threads.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Instant;
use std::{hint, mem, process, ptr};

use super::config::{PoolConfig, share_of};
use crate::scratch::Scratch;

pub type Task<'a> = &'a (dyn Fn(Range<usize>, &mut Scratch) + Sync);

/// How many other shares a worker visits. The caller visits all, so that none is left.
const NEIGHBOURS: usize = 7;
/// Spins between two looks at the clock, or two offers of the CPU to another thread.
const SPINS: usize = 256;
/// The low bits of [`CurrentLoop::id`] are how many threads may take part. The rest counts loops.
const THREAD_BITS: u32 = 16;

/// Alone on its cache line, and on the one that the CPU fetches with it.
#[repr(align(128))]
#[derive(Default)]
struct Padded<T>(T);

/// The items of a loop that a worker starts on.
#[derive(Default)]
struct Share {
    next: AtomicUsize,
    end: AtomicUsize,
}

#[derive(Default)]
struct Worker {
    share: Padded<Share>,
    is_busy: Padded<AtomicBool>,
    is_parked: Padded<AtomicBool>,
}

struct Job<'a> {
    task: Task<'a>,
    n_threads: usize,
    min_claim: usize,
    failure: Mutex<Option<Box<dyn Any + Send>>>,
}

#[derive(Default)]
struct CurrentLoop {
    id: AtomicU64,
    /// Points to a [`Job`].
    job: AtomicPtr<()>,
}

struct Shared {
    current: Padded<CurrentLoop>,
    is_paused: AtomicBool,
    shutdown: AtomicBool,
    workers: Box<[Worker]>,
    config: PoolConfig,
}

/// The threads of a pool.
pub struct WorkerThreads {
    shared: Arc<Shared>,
    /// The threads of workers 1 and up. Worker 0 is the caller.
    handles: Vec<JoinHandle<()>>,
    n_loops: u64,
    pid: u32,
}

impl WorkerThreads {
    pub fn new(config: PoolConfig) -> Self {
        let shared = Shared {
            current: Padded::default(),
            is_paused: AtomicBool::new(false),
            shutdown: AtomicBool::new(false),
            workers: (0..config.n_threads()).map(|_| Worker::default()).collect(),
            config,
        };
        Self { shared: Arc::new(shared), handles: Vec::new(), n_loops: 0, pid: process::id() }
    }

    /// A forked child has none of its parent's threads.
    pub fn replace_after_fork(&mut self) {
        if self.pid != process::id() {
            *self = Self::new(self.shared.config.clone());
        }
    }

    pub fn pause(&self) {
        self.shared.is_paused.store(true, Relaxed);
    }

    pub fn run(&mut self, n_threads: usize, count: usize, min_claim: usize, task: Task, scratch: &mut Scratch) {
        self.spawn(n_threads);
        let shared = &*self.shared;
        let workers = &shared.workers[..n_threads];
        for (index, worker) in workers.iter().enumerate() {
            let Share { next, end } = &worker.share.0;
            let share = share_of(index, n_threads);
            next.store(count * share / n_threads, Relaxed);
            end.store(count * (share + 1) / n_threads, Relaxed);
        }
        if shared.is_paused.load(Relaxed) {
            shared.is_paused.store(false, Relaxed);
        }
        let job = Job { task, n_threads, min_claim, failure: Mutex::new(None) };
        let CurrentLoop { id: loop_id, job: job_address } = &shared.current.0;
        self.n_loops += 1;
        job_address.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        loop_id.store(self.n_loops << THREAD_BITS | n_threads as u64, SeqCst);
        for (worker, thread) in workers[1..].iter().zip(&self.handles) {
            if worker.is_parked.0.load(SeqCst) && worker.is_parked.0.swap(false, SeqCst) {
                thread.thread().unpark();
            }
        }

        shared.work(&job, 0, n_threads, scratch);

        // A worker says that it is busy and then checks the loop's id, and this side does the reverse: either it
        // sees the loop closed, or it is waited for. So nobody touches `job` once this returns.
        loop_id.store(self.n_loops << THREAD_BITS, SeqCst);
        for worker in &workers[1..] {
            while !spin_until(|| !worker.is_busy.0.load(SeqCst)) {
                thread::yield_now();
            }
        }
        if let Some(failure) = job.failure.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(failure);
        }
    }

    /// If the system refuses a thread, the others take its share.
    fn spawn(&mut self, n_threads: usize) {
        for index in self.handles.len() + 1..n_threads {
            let shared = Arc::clone(&self.shared);
            let Ok(thread) =
                thread::Builder::new().name(format!("ggml-{index}")).spawn(move || shared.worker_main(index))
            else {
                return;
            };
            self.handles.push(thread);
        }
    }
}

impl Drop for WorkerThreads {
    fn drop(&mut self) {
        let handles = mem::take(&mut self.handles);
        if self.pid != process::id() {
            return mem::forget(handles);
        }
        self.shared.shutdown.store(true, SeqCst);
        self.pause();
        for thread in &handles {
            thread.thread().unpark();
        }
        for thread in handles {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn worker_main(&self, index: usize) {
        self.config.apply(index);
        let CurrentLoop { id: loop_id, job: job_address } = &self.current.0;
        let is_busy = &self.workers[index].is_busy.0;
        let mut scratch = Scratch::default();
        let mut done = 0;
        while let Some(id) = self.next_loop(index, done) {
            is_busy.store(true, SeqCst);
            if loop_id.load(SeqCst) == id {
                // SAFETY: the loop was still open after this worker became busy, so `WorkerThreads::run` keeps its job
                // alive until the worker is free again.
                let job = unsafe { &*job_address.load(Acquire).cast::<Job>() };
                self.work(job, index, job.n_threads.min(1 + NEIGHBOURS), &mut scratch);
            }
            is_busy.store(false, Release);
            done = id;
        }
    }

    /// Waits for a loop that has a share for this worker: spinning for a while, and then asleep.
    fn next_loop(&self, index: usize, done: u64) -> Option<u64> {
        let wanted = || {
            let id = self.current.0.id.load(SeqCst);
            (id != done && id % (1 << THREAD_BITS) > index as u64).then_some(id)
        };
        let mut found = None;
        let mut idle_since = None;
        while !spin_until(|| {
            found = wanted();
            found.is_some()
        }) {
            let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
            if idle < self.config.spin && !self.is_paused.load(Relaxed) {
                thread::yield_now();
                continue;
            }
            let is_parked = &self.workers[index].is_parked.0;
            is_parked.store(true, SeqCst);
            if self.shutdown.load(SeqCst) {
                return None;
            }
            if wanted().is_none() {
                thread::park();
            }
            is_parked.store(false, Relaxed);
            idle_since = None;
        }
        found
    }

    /// Does what is left of `shares` shares, from this worker's own on.
    fn work(&self, job: &Job, index: usize, shares: usize, scratch: &mut Scratch) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for owner in (index..index + shares).map(|owner| owner % job.n_threads) {
                let Share { next, end } = &self.workers[owner].share.0;
                let end = end.load(Relaxed);
                let claim_end = |start: usize| end.min(start + job.min_claim.max((end - start) / 4));
                while let Ok(start) =
                    next.fetch_update(Relaxed, Relaxed, |start| (start < end).then(|| claim_end(start)))
                {
                    (job.task)(start..claim_end(start), scratch);
                }
            }
        }));
        if let Err(failure) = outcome {
            *job.failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(failure);
        }
    }
}

/// Whether `is_ready` became true within a few microseconds.
fn spin_until(mut is_ready: impl FnMut() -> bool) -> bool {
    for _ in 0..SPINS {
        if is_ready() {
            return true;
        }
        hint::spin_loop();
    }
    false
}
