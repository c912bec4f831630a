//! One program for all of these tests, since each would link the kernels anew.

mod allocator;
mod damaged_graphs;
mod files;
mod gradients;
mod graphs;
mod meta;
mod panics;
mod plugins;
mod rpc;
mod scheduler;
mod training;

use std::path::{Path, PathBuf};

/// An empty folder for one test.
fn scratch(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    folder
}
