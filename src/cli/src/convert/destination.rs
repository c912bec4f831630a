//! The file that is written.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use llama_quantize::{Ftype, Plan};

pub fn default_path(model_name: &str, ftype: Ftype) -> PathBuf {
    format!("{model_name}-{}.gguf", ftype.name()).into()
}

/// Refuses a path that cannot be written, or that leads to one of `inputs` by any name.
pub fn check(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    if let Some(folder) = output.parent().filter(|parent| !parent.as_os_str().is_empty()) {
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
    }
    ensure!(!output.is_dir(), "the output must be a file, not a folder");
    // Comparing opens both files, which would block on a pipe.
    for input in inputs.iter().filter(|input| input.is_file() && output.is_file()) {
        ensure!(
            !same_file::is_same_file(input, output).unwrap_or(false),
            "the output would overwrite {}, which is part of the source; name another with -o",
            input.display()
        );
    }
    Ok(())
}

/// The file appears only when it is whole.
pub fn write(plan: &Plan, output: &Path) -> Result<()> {
    let style = ProgressStyle::with_template("converting [{bar:30}] {percent:>3}% {eta:>3} {wide_msg}")?;
    let bar =
        ProgressBar::new(plan.sizes().0).with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear);
    let written = ggml_os::replace_file(output, |out| {
        plan.write(0, out, (0, 0), |name, n_bytes| {
            bar.set_message(name.to_owned());
            bar.inc(n_bytes as u64);
        })
    });
    written.with_context(|| format!("cannot write {}", output.display()))
}
