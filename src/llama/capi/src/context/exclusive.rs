//! A lock that refuses where a plain one would hang.

use std::ops::{Deref, DerefMut};
use std::process;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use anyhow::{Result, ensure};

pub(crate) struct Exclusive<T> {
    value: Mutex<T>,
    /// The thread that has its turn, or 0, and the process in which the last turn was taken.
    holder: AtomicUsize,
    process: AtomicU32,
}

pub(crate) struct Turn<'a, T> {
    value: MutexGuard<'a, T>,
    holder: &'a AtomicUsize,
}

fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

impl<T> Exclusive<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(value), holder: AtomicUsize::new(0), process: AtomicU32::new(process::id()) }
    }

    pub fn lock(&self) -> Result<Turn<'_, T>> {
        let (thread, process) = (this_thread(), process::id());
        let value = match self.value.try_lock() {
            Ok(value) => value,
            Err(TryLockError::Poisoned(value)) => value.into_inner(),
            Err(TryLockError::WouldBlock) => {
                ensure!(
                    self.holder.load(Ordering::Relaxed) != thread,
                    "a callback cannot use the context that called it"
                );
                ensure!(
                    self.process.load(Ordering::Relaxed) == process,
                    "another thread was using the context when the process forked"
                );
                self.value.lock().unwrap_or_else(PoisonError::into_inner)
            }
        };
        self.process.store(process, Ordering::Relaxed);
        self.holder.store(thread, Ordering::Relaxed);
        Ok(Turn { value, holder: &self.holder })
    }
}

impl<T> Drop for Turn<'_, T> {
    fn drop(&mut self) {
        self.holder.store(0, Ordering::Relaxed);
    }
}

impl<T> Deref for Turn<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Turn<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}
