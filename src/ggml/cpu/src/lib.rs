//! The CPU back end.
//!
//! A graph becomes a [`plan`] of steps, which the [`executor`] runs one after another on the calling thread. Each step
//! shares its loops out among the [`threads`].

#[macro_use]
mod machine;

mod array;
mod attention;
pub mod backend;
pub mod convert;
mod device;
mod executor;
mod failure;
pub mod features;
mod matmul;
mod ops;
mod plan;
mod repack;
mod scratch;
pub mod system;
#[cfg(test)]
mod testing;
mod threads;

pub use device::registration;
pub use executor::Executor;
pub use matmul::plain::dot;
pub use threads::Pool;
