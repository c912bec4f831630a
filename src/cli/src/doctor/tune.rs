//! `guanaco doctor --tune`: running a model at every batch size that the tuner tells apart.

use std::ffi::CString;
use std::path::Path;

use anyhow::Result;

use super::api::Device;
use super::bench::{MAX_PROMPT_LEN, Session};
use super::take_log;
use crate::output::outln;

/// The GPU backends read it as they start. They then try every variant, and log a table for each shape.
pub const VARIABLE: &str = "GUANACO_GPU_TUNE";

const BATCH_SIZES: [usize; 8] = [1, 8, 16, 32, 64, 128, 256, MAX_PROMPT_LEN];

/// Prints the tuner's tables, and gives their count.
pub fn search(device: &Device, model: &Path) -> Result<usize> {
    let session = Session::new(device, &CString::new(model.as_os_str().as_encoded_bytes())?)?;
    let heading = format!("{} tuned ", device.name);
    let mut n_tables = 0;
    for n_tokens in BATCH_SIZES {
        session.begin_with(n_tokens)?;
        for table in take_log().iter().filter_map(|(_, line)| line.strip_prefix(&heading)) {
            outln!("  {}", table.replace('\n', "\n  "));
            n_tables += 1;
        }
    }
    Ok(n_tables)
}
