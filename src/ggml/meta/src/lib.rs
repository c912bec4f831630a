//! The meta device: tensor parallelism over several devices.
//!
//! The caller says how each weight is split. Every other tensor's [`sharding`] follows from its sources: a view's from
//! the memory that it covers, and a result's from the [`rules`] of its operator. A [`plan`] has each device compute
//! its part, and all-reduces partial sums as late as it can. Where no rule fits, the operands are gathered on every
//! device, so any graph gives the right result.

mod backend;
mod buffer;
mod device;
mod plan;
mod rules;
mod sharding;
mod sharding_plan;

pub use backend::members_of;
pub use buffer::{is_meta_buffer_type, set_usage_of_parts};
pub use device::{SplitStateCallback, device};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The tables behind these locks are whole between any two statements, so a panic leaves them usable.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
