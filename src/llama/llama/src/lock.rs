//! A context's lock. It refuses where a plain one would hang, and after a panic.

use std::panic::{self, AssertUnwindSafe};
use std::process;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError, TryLockError};

use anyhow::{Result, ensure};
use ggml_client::Exception;

/// A panic may have left the KV cache with cells that were never computed, so nothing is done with it again.
#[derive(Debug, thiserror::Error)]
#[error("the context has failed with an internal error, and can only be freed")]
pub struct Panicked;

struct State<T> {
    value: T,
    has_panicked: bool,
}

pub struct Lock<T> {
    state: Mutex<State<T>>,
    /// The thread that holds the lock, or 0.
    holder: AtomicUsize,
    /// The process in which it was last taken.
    process: AtomicU32,
}

fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        let state = Mutex::new(State { value, has_panicked: false });
        Self { state, holder: AtomicUsize::new(0), process: AtomicU32::new(process::id()) }
    }

    /// Waits for other threads, and runs `work`. A C++ exception from a callback becomes its error.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let thread = this_thread();
        let process = process::id();
        let mut state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(state)) => state.into_inner(),
            Err(TryLockError::WouldBlock) => {
                let is_reentered = self.holder.load(Ordering::Relaxed) == thread;
                ensure!(!is_reentered, "a callback cannot use the context that called it");
                let has_forked = self.process.load(Ordering::Relaxed) != process;
                ensure!(!has_forked, "another thread was using the context when the process forked");
                self.state.lock().unwrap_or_else(PoisonError::into_inner)
            }
        };
        ensure!(!state.has_panicked, Panicked);
        self.process.store(process, Ordering::Relaxed);
        self.holder.store(thread, Ordering::Relaxed);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| work(&mut state.value)));
        self.holder.store(0, Ordering::Relaxed);
        outcome.unwrap_or_else(|payload| match payload.downcast::<Exception>() {
            Ok(exception) => Err((*exception).into()),
            Err(_) => {
                state.has_panicked = true;
                Err(Panicked.into())
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_panic_every_call_fails() {
        let lock = Lock::new(0);
        assert!(lock.with::<()>(|_| panic!("a fault of ours")).unwrap_err().is::<Panicked>());
        assert!(lock.with(|value| Ok(*value)).unwrap_err().is::<Panicked>());
    }

    #[test]
    fn an_exception_from_a_callback_fails_only_its_call() {
        let lock = Lock::new(7);
        let raise = |_: &mut i32| Exception { message: "stop".into(), is_out_of_memory: false }.raise();
        assert!(lock.with::<()>(raise).unwrap_err().is::<Exception>());
        assert_eq!(lock.with(|value| Ok(*value)).unwrap(), 7);
    }

    #[test]
    fn a_callback_that_comes_back_is_refused() {
        let lock = Lock::new(0);
        assert!(lock.with(|_| lock.with(|_| Ok(()))).unwrap_err().to_string().contains("callback"));
    }
}
