//! A GGUF file as the source.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ggml_gguf::Header;
use llama_quantize::Ftype;
use memmap2::Mmap;

use super::destination;
use super::libllama::Libllama;
use crate::output::note;

pub fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"GGUF"
}

/// A split model's name without `-00001-of-0000N.gguf`, and N.
fn split_name(file_name: &str) -> Option<(&str, u16)> {
    let (stem, count) = file_name.strip_suffix(".gguf")?.rsplit_once("-00001-of-")?;
    Some((stem, count.parse().ok()?))
}

/// The model's name in a file's, without the type that ends it.
fn model_name(file_name: &str) -> &str {
    let stem = split_name(file_name).map_or(file_name.trim_end_matches(".gguf"), |(stem, _)| stem);
    let is_type = |word: &str| Ftype::ALL.iter().any(|ftype| ftype.name().eq_ignore_ascii_case(word));
    stem.rsplit_once(['-', '.']).filter(|(_, last)| is_type(last)).map_or(stem, |(name, _)| name)
}

fn is_quantized(source: &Path) -> Result<bool> {
    // SAFETY: nothing here writes to the file. Another program that did could only spoil the result.
    let map = unsafe { Mmap::map(&File::open(source)?) }?;
    Ok(Header::parse(&map)?.tensors().iter().any(|tensor| tensor.ty.is_quantized()))
}

/// Returns the path that it wrote.
pub fn requantize(libllama: &Libllama, source: &Path, output: Option<PathBuf>, ftype: Ftype) -> Result<PathBuf> {
    let file_name = source.file_name().unwrap_or_default().to_string_lossy();
    let output = output.unwrap_or_else(|| destination::default_path(model_name(&file_name), ftype));
    let mut inputs = vec![source.to_owned()];
    if let Some((stem, count)) = split_name(&file_name) {
        inputs.extend((2..=count).map(|part| source.with_file_name(format!("{stem}-{part:05}-of-{count:05}.gguf"))));
    }
    destination::check(&output, &inputs)?;
    if is_quantized(source).with_context(|| format!("cannot read {}", source.display()))? {
        note!("{file_name} is quantized already, so the result is less exact than one from the original weights");
    }
    libllama.quantize(source, &output, ftype).with_context(|| format!("cannot quantize {}", source.display()))?;
    Ok(output)
}
