//! ggml's devices, buffers and backends, on any driver.

mod backend;
mod buffer;
mod device;
mod open_device;
mod self_test;
mod stream;
mod test_bench;
#[cfg(test)]
mod tests;
mod tuner;
mod windows;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use backend::with_queue;
pub use device::registration;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
