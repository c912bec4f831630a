//! ggml's backend interface from both sides.
//!
//! The handles ([`Registration`], [`Device`], [`Backend`], [`BufferType`], [`Buffer`], [`Event`]) call any backend
//! through its tables of C functions. The traits in [`implement`] fill those tables for one written in Rust.
//! Nothing here needs the rest of libggml, so a plug-in can link this crate too.

pub mod abort;
pub mod exception;
pub mod failure;
mod handles;
pub mod host;
pub mod implement;
pub mod log;
pub mod transfer;

pub use handles::{Aliased, Backend, Buffer, BufferType, Device, Event, Free, Owned, Registration, Status};
