//! The GGUF files of one model or adapter.

mod shard;

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ggml_client::TensorSpec;
use ggml_gguf::{Header, Text, Value};
pub use shard::ReadAt;
pub(crate) use shard::{Access, MappedRange, Shard};

/// How the name of one file of a split model ends. `index` counts from 0.
pub fn split_suffix(index: i64, count: i64) -> String {
    format!("-{:05}-of-{count:05}.gguf", index + 1)
}

/// Replaces the contents of `path` with what `write` writes. A failure leaves the old file as it was.
pub fn replace_file<T>(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    ggml_os::replace_file(path, write).with_context(|| format!("cannot write {}", path.display()))
}

pub struct FileTensor {
    pub spec: TensorSpec,
    /// Which file has it, and in which bytes.
    pub shard: usize,
    pub range: Range<usize>,
}

/// One file, or all the files of a split model.
pub struct ModelFile {
    /// The first file's.
    pub header: Header,
    pub(crate) shards: Vec<Shard>,
    tensors: Vec<FileTensor>,
    indices: HashMap<String, usize>,
    /// Whether a weight that the header does not list is made up, and not missing.
    pub(crate) is_synthetic: bool,
}

fn split_number(header: &Header, key: &str) -> Option<usize> {
    header.get(key).and_then(Value::to_integer::<u32>).map(|number| number as usize)
}

impl ModelFile {
    /// Opens a file, and if it is the first of several, those named after it.
    pub fn open(path: &Path) -> Result<Self> {
        let first = Self::open_first(path)?;
        let count = first.split_count();
        if count == 1 {
            return first.complete();
        }
        let suffix = split_suffix(0, count as i64);
        let stem = path.as_os_str().as_encoded_bytes().strip_suffix(suffix.as_bytes());
        let stem = stem.with_context(|| format!("{} is split, so its name must end with {suffix}", path.display()))?;
        let name = |index| [stem, split_suffix(index as i64, count as i64).as_bytes()].concat();
        first.with_splits((1..count).map(|index| ggml_os::path(&name(index)).to_owned()))
    }

    /// Opens the files of a split model, whatever their names.
    pub fn open_splits(paths: &[&Path]) -> Result<Self> {
        let (first, others) = paths.split_first().context("the list of files is empty")?;
        let first = Self::open_first(first)?;
        let count = first.split_count();
        let given = paths.len();
        ensure!(count == given, "the model has {count} files, not {given}");
        first.with_splits(others.iter().map(PathBuf::from))
    }

    /// Reads a model that starts at byte `start` of an open file.
    pub fn from_file(file: File, start: u64) -> Result<Self> {
        let (shard, header) = Shard::from_file(file, start)?;
        Self::unsplit(shard, header)
    }

    /// Reads a model from these bytes of a stream.
    pub fn from_stream(stream: Arc<dyn ReadAt>, extent: Range<u64>) -> Result<Self> {
        let (shard, header) = Shard::from_stream(stream, extent)?;
        Self::unsplit(shard, header)
    }

    fn unsplit(shard: Shard, header: Header) -> Result<Self> {
        let model = Self::from_shard(shard, header)?;
        ensure!(model.split_count() == 1, "a split model can be loaded only by its paths");
        model.complete()
    }

    /// A model whose tensors have no data. Those that the header lists only give their types.
    pub fn from_header(header: Header) -> Self {
        Self { header, shards: Vec::new(), tensors: Vec::new(), indices: HashMap::new(), is_synthetic: true }
    }

    /// A model that has just the tensors that the header lists, without their data.
    pub fn from_description(header: Header) -> Self {
        Self { is_synthetic: false, ..Self::from_header(header) }
    }

    fn open_first(path: &Path) -> Result<Self> {
        let (shard, header) = Shard::open(path)?;
        let index = split_number(&header, "split.no").unwrap_or(0);
        ensure!(index == 0, "{} is part {} of a split model: load the first", path.display(), index + 1);
        Self::from_shard(shard, header).with_context(|| path.display().to_string())
    }

    fn from_shard(shard: Shard, header: Header) -> Result<Self> {
        let mut model = Self::from_description(Header::default());
        model.add(shard, &header)?;
        Ok(Self { header, ..model })
    }

    fn split_count(&self) -> usize {
        split_number(&self.header, "split.count").unwrap_or(1).max(1)
    }

    fn with_splits(mut self, paths: impl Iterator<Item = PathBuf>) -> Result<Self> {
        for path in paths {
            let (shard, header) = Shard::open(&path)?;
            let index = self.shards.len();
            let in_order = split_number(&header, "split.no") == Some(index);
            ensure!(in_order, "{} is not part {} of the model", path.display(), index + 1);
            self.add(shard, &header).with_context(|| path.display().to_string())?;
        }
        self.complete()
    }

    fn complete(self) -> Result<Self> {
        let found = self.tensors.len();
        if self.shards.len() > 1
            && let Some(promised) = split_number(&self.header, "split.tensors.count")
        {
            ensure!(promised == found, "the files hold {found} tensors, not {promised}");
        }
        Ok(self)
    }

    fn add(&mut self, shard: Shard, header: &Header) -> Result<()> {
        for info in header.tensors() {
            let spec = TensorSpec::new(info.name.to_string(), info.ty, info.ne);
            let repeated = self.indices.insert(spec.name.clone(), self.tensors.len()).is_some();
            ensure!(!repeated, "there are two tensors named '{}'", spec.name);
            self.tensors.push(FileTensor { spec, shard: self.shards.len(), range: shard.locate(header, info)? });
        }
        self.shards.push(shard);
        Ok(())
    }

    pub fn tensors(&self) -> &[FileTensor] {
        &self.tensors
    }

    pub fn tensor(&self, name: &str) -> Result<&FileTensor> {
        self.indices.get(name).map(|&at| &self.tensors[at]).with_context(|| format!("the tensor '{name}' is missing"))
    }

    /// A tensor's bytes, from a mapping of its file.
    pub fn data(&self, name: &str) -> Result<&[u8]> {
        let tensor = self.tensor(name)?;
        Ok(self.shards[tensor.shard].whole()?.bytes(&tensor.range))
    }

    /// Fills `data` from byte `offset` of a tensor on, without mapping its file.
    pub fn read(&self, tensor: &FileTensor, offset: usize, data: &mut [u8]) -> Result<()> {
        let read = self.shards[tensor.shard].read_at(tensor.range.start + offset, data);
        read.with_context(|| format!("cannot read the tensor '{}'", tensor.spec.name))
    }

    /// Replaces metadata. A number takes the type that the file has for its key, or else the usual one.
    pub fn apply_overrides(&mut self, overrides: Vec<(Text, Value)>) -> Result<()> {
        for (key, value) in overrides {
            match retyped(&value, self.header.get(&key)) {
                Some(value) => {
                    log::info!("llama: overriding '{key}' with {value}");
                    self.header.set(&key, value)?;
                }
                None => log::warn!("llama: the key '{key}' cannot be {value}, so it keeps the file's value"),
            }
        }
        Ok(())
    }
}

fn retyped(new: &Value, old: Option<&Value>) -> Option<Value> {
    let is_integer = |value: &Value| value.to_integer::<i128>().is_some();
    match (new, old.filter(|old| old.as_array().is_none())) {
        (Value::F64(number), None | Some(Value::F32(_))) => Some(Value::F32(*number as f32)),
        (Value::I64(_), Some(Value::I32(_))) => new.to_integer().map(Value::I32),
        (Value::I64(_), old) if old.is_none_or(is_integer) => {
            new.to_integer().map(Value::U32).or_else(|| new.to_integer().map(Value::I32))
        }
        (_, old) => old.is_none_or(|old| old.ty() == new.ty()).then(|| new.clone()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_override_takes_the_type_of_its_key() {
        assert_eq!(retyped(&Value::I64(8), Some(&Value::U32(2))), Some(Value::U32(8)));
        assert_eq!(retyped(&Value::I64(-1), None), Some(Value::I32(-1)));
        assert_eq!(retyped(&Value::F64(0.5), Some(&Value::F32(1.0))), Some(Value::F32(0.5)));
        assert_eq!(retyped(&Value::I64(1 << 40), Some(&Value::U32(2))), None);
        assert_eq!(retyped(&Value::I64(1), Some(&"text".into())), None);
    }
}
