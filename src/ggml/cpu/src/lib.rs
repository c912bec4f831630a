//! The CPU back end.

#[macro_use]
pub mod machine;
pub mod ops;
pub mod scratch;
pub mod threads;
