//! Where the libraries that belong to this command are.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

pub const LIBLLAMA: &str = if cfg!(target_os = "macos") { "libllama.1.dylib" } else { "libllama.so.1" };

/// The `lib` folder beside this command's `bin`, which must have these files.
pub fn library_folder<'a>(files: impl IntoIterator<Item = &'a str>) -> Result<PathBuf> {
    let command = env::current_exe()?.canonicalize()?;
    let folder = command.ancestors().nth(2).context("this command lies in no folder")?.join("lib");
    for name in files {
        let missing = || format!("{name} is not in {}: keep the bin and lib folders together", folder.display());
        ensure!(folder.join(name).is_file(), missing());
    }
    Ok(folder)
}
