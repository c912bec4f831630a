//! The types that ggml's C ABI fixes, under their C names, and safe handles to tensors and graphs.
//!
//! Nothing here calls libggml, so the library itself, its clients and its plug-ins can all use it.
#![allow(non_camel_case_types)]

mod alloc;
mod backend;
mod base;
mod c_enum;
mod cpu;
mod gguf;
mod handles;
mod internal;
mod layout;
mod opaque;
mod opt;
mod plugin;
mod rpc;

pub use alloc::*;
pub use backend::*;
pub use base::*;
pub use c_enum::{CEnum, Enumeration};
pub use cpu::*;
pub use gguf::*;
pub use handles::{Graph, Handle, Name, Slot, Tensor};
pub use internal::*;
pub use layout::Layout;
pub use opaque::*;
pub use opt::*;
pub use plugin::*;
pub use rpc::*;
