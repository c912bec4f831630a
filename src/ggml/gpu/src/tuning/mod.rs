//! What the tuner has found, and the problems that it finds it on. `runtime::tuner` runs them on a device.

pub mod sample;
mod verdict;

pub use verdict::{Outcome, SHARED, Trial, Verdict};
