//! The meta device: tensor parallelism over several devices.
//!
//! The caller says how each weight is divided. Every other tensor's [`layout`] follows from its sources: a view's from
//! the memory that it covers, and a result's from the [`rules`] of its operator. A [`plan`] has each device compute
//! its part, and adds up partial products as late as it can. Where no rule fits, the operands are gathered on every
//! device, so any graph gives the right result.

mod backend;
mod device;
mod layout;
mod memory;
mod plan;
mod rules;
mod way;

pub use backend::members_of;
pub use device::{Divider, device};
pub use memory::{is_meta_memory, set_usage_of_parts};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic in a back end ends the process, so no lock is ever left in a bad state.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
