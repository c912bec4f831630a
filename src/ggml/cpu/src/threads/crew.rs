//! The worker threads, and how a loop reaches them.
//!
//! Each thread starts with an equal, contiguous share of the items, so that it streams through memory. It claims them
//! in shrinking pieces, and then does the same to its neighbours' shares, which evens out slow and absent threads.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Instant;
use std::{hint, mem, process, ptr};

use super::placement::Placement;
use crate::scratch::Scratch;

pub type Task<'a> = &'a (dyn Fn(Range<usize>, &mut Scratch) + Sync);

/// How many other shares a worker visits. The caller visits all, so that none is left.
const NEIGHBOURS: usize = 7;
/// Spins between two looks at the clock, or two offers of the CPU to another thread.
const SPINS: usize = 256;
/// The low bits of an announcement are the threads that may take part. The rest counts loops.
const THREAD_BITS: u32 = 16;

/// Alone on its cache line, and on the one that the CPU fetches with it.
#[repr(align(128))]
#[derive(Default)]
struct Padded<T>(T);

#[derive(Default)]
struct Seat {
    /// The next item of this thread's share, and the share's end.
    share: Padded<(AtomicUsize, AtomicUsize)>,
    is_busy: Padded<AtomicBool>,
    is_parked: Padded<AtomicBool>,
}

struct Job<'a> {
    task: Task<'a>,
    threads: usize,
    least_claim: usize,
    failure: Mutex<Option<Box<dyn Any + Send>>>,
}

struct Shared {
    /// The announcement of the current loop, and its [`Job`].
    current: Padded<(AtomicU64, AtomicPtr<()>)>,
    is_resting: AtomicBool,
    is_dismissed: AtomicBool,
    seats: Box<[Seat]>,
    placement: Placement,
}

pub struct Crew {
    shared: Arc<Shared>,
    /// The threads of seats 1 and up. Seat 0 is the caller's.
    threads: Vec<JoinHandle<()>>,
    loops: u64,
    process: u32,
}

impl Crew {
    pub fn new(placement: Placement) -> Self {
        let shared = Shared {
            current: Padded::default(),
            is_resting: AtomicBool::new(false),
            is_dismissed: AtomicBool::new(false),
            seats: (0..placement.threads()).map(|_| Seat::default()).collect(),
            placement,
        };
        Self { shared: Arc::new(shared), threads: Vec::new(), loops: 0, process: process::id() }
    }

    /// A forked child has none of its parent's threads.
    pub fn replace_after_fork(&mut self) {
        if self.process != process::id() {
            *self = Self::new(self.shared.placement.clone());
        }
    }

    pub fn rest(&self) {
        self.shared.is_resting.store(true, Relaxed);
    }

    pub fn run(&mut self, threads: usize, count: usize, least_claim: usize, task: Task, scratch: &mut Scratch) {
        self.hire(threads);
        let shared = &*self.shared;
        let seats = &shared.seats[..threads];
        for (index, seat) in seats.iter().enumerate() {
            let (next, end) = &seat.share.0;
            next.store(count * index / threads, Relaxed);
            end.store(count * (index + 1) / threads, Relaxed);
        }
        if shared.is_resting.load(Relaxed) {
            shared.is_resting.store(false, Relaxed);
        }
        let job = Job { task, threads, least_claim, failure: Mutex::new(None) };
        let (announcement, job_address) = &shared.current.0;
        self.loops += 1;
        job_address.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        announcement.store(self.loops << THREAD_BITS | threads as u64, SeqCst);
        for (seat, thread) in seats[1..].iter().zip(&self.threads) {
            if seat.is_parked.0.load(SeqCst) && seat.is_parked.0.swap(false, SeqCst) {
                thread.thread().unpark();
            }
        }

        shared.work(&job, 0, threads, scratch);

        // A worker says that it is busy and then checks the announcement, and this side does the reverse: either it
        // sees the loop closed, or it is waited for. So nobody touches `job` once this returns.
        announcement.store(self.loops << THREAD_BITS, SeqCst);
        for seat in &seats[1..] {
            while !spin_until(|| !seat.is_busy.0.load(SeqCst)) {
                thread::yield_now();
            }
        }
        if let Some(failure) = job.failure.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(failure);
        }
    }

    /// If the system refuses a thread, the others take its share.
    fn hire(&mut self, threads: usize) {
        for seat in self.threads.len() + 1..threads {
            let shared = Arc::clone(&self.shared);
            let Ok(thread) = thread::Builder::new().name(format!("ggml-{seat}")).spawn(move || shared.serve(seat))
            else {
                return;
            };
            self.threads.push(thread);
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        let threads = mem::take(&mut self.threads);
        if self.process != process::id() {
            return mem::forget(threads);
        }
        self.shared.is_dismissed.store(true, SeqCst);
        self.rest();
        threads.iter().for_each(|thread| thread.thread().unpark());
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}

impl Shared {
    fn serve(&self, seat: usize) {
        self.placement.apply(seat);
        let (announcement, job_address) = &self.current.0;
        let is_busy = &self.seats[seat].is_busy.0;
        let (mut scratch, mut done) = (Scratch::default(), 0);
        while let Some(announced) = self.next_loop(seat, done) {
            is_busy.store(true, SeqCst);
            if announcement.load(SeqCst) == announced {
                // SAFETY: the loop was still open after this seat became busy, so `Crew::run` keeps its job alive
                // until the seat is free again.
                let job = unsafe { &*job_address.load(Acquire).cast::<Job>() };
                self.work(job, seat, job.threads.min(1 + NEIGHBOURS), &mut scratch);
            }
            is_busy.store(false, Release);
            done = announced;
        }
    }

    /// Waits for a loop that has a share for this seat: spinning for a while, and then asleep.
    fn next_loop(&self, seat: usize, done: u64) -> Option<u64> {
        let wanted = || {
            let announced = self.current.0.0.load(SeqCst);
            (announced != done && announced % (1 << THREAD_BITS) > seat as u64).then_some(announced)
        };
        let (mut found, mut idle_since) = (None, None);
        while !spin_until(|| {
            found = wanted();
            found.is_some()
        }) {
            let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
            if idle < self.placement.spin && !self.is_resting.load(Relaxed) {
                thread::yield_now();
                continue;
            }
            let is_parked = &self.seats[seat].is_parked.0;
            is_parked.store(true, SeqCst);
            if self.is_dismissed.load(SeqCst) {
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

    /// Does what is left of `shares` shares, from this seat's own on.
    fn work(&self, job: &Job, seat: usize, shares: usize, scratch: &mut Scratch) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for owner in (seat..seat + shares).map(|owner| owner % job.threads) {
                let (next, end) = &self.seats[owner].share.0;
                let end = end.load(Relaxed);
                let claim_end = |start: usize| end.min(start + job.least_claim.max((end - start) / 4));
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
    (0..SPINS).any(|_| {
        is_ready() || {
            hint::spin_loop();
            false
        }
    })
}
