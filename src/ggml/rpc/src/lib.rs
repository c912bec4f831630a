//! Devices on other machines: version 10 of ggml's RPC protocol, over TCP.
//!
//! The protocol has no authentication or encryption.

mod client;
mod protocol;
mod server;

pub use client::{Remotes, is_remote};
pub use server::Server;
