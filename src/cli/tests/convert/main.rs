//! Runs `guanaco convert` on small models that it makes. It needs the libraries of `cargo xtask dist`.
#![cfg(unix)]

mod files;
mod hub;
mod inference;
mod mock_hub;
mod outputs;
mod settings;
mod support;
mod tokenizers;
