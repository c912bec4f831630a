//! The CPU backend.
//!
//! A graph becomes a [`plan`] of steps, which the [`executor`] runs one after another on the calling thread. Each step
//! shares its loops out among the [`threads`].

#[macro_use]
mod isa;

mod attention;
pub mod backend;
pub mod convert;
mod device;
mod executor;
mod failure;
pub mod features;
mod mul_mat;
mod ops;
mod output;
mod plan;
mod repack;
mod scratch;
pub mod system;
#[cfg(test)]
mod testing;
mod threads;
mod view;

pub use device::registration;
pub use executor::Executor;
pub use mul_mat::plain::dot;
pub use threads::ThreadPool;
