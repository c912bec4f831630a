//! `cargo xtask demo`: from a fresh clone to a model's answer.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::dist::{self, Part};
use crate::tools::{self, root, target};
use crate::{Result, link};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const PROMPT: &str = "Why is the sky blue?";

/// Fetches and converts the model, the first time.
fn default_model() -> Result<PathBuf> {
    let path = target("models/SmolLM2-135M-Instruct-Q8_0.gguf");
    if !path.exists() {
        fs::create_dir_all(target("models"))?;
        tools::run(
            Command::new(target("dist/bin/guanaco")).args(["convert", MODEL, "--type", "Q8_0", "--output"]).arg(&path),
        )?;
    }
    Ok(path)
}

pub fn run(model: Option<&str>, prompt: Option<&str>) -> Result {
    // Say so before a build that takes minutes.
    if let Some(model) = model {
        fs::metadata(model).map_err(|error| format!("cannot read {model}: {error}"))?;
    }
    dist::build(if model.is_some() { &[Part::Ggml, Part::Llama] } else { &[Part::Ggml, Part::Llama, Part::Command] })?;
    let generate = link::program(&root().join("examples/generate.c"))?;
    let model = model.map_or_else(default_model, |model| Ok(model.into()))?;
    tools::run(tools::with_dist(Command::new(generate).arg(model).arg(prompt.unwrap_or(PROMPT))))
}
