//! A model's safetensors files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

use anyhow::{Context, Result, bail};
use memmap2::Mmap;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use super::Unsupported;
use super::folder::Folder;

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub struct Weights(Vec<(String, Mmap)>);

impl Weights {
    pub fn open(folder: &Folder) -> Result<Self> {
        let mut names = BTreeSet::from([SINGLE.to_owned()]);
        if folder.find(SINGLE)?.is_none() {
            let index = folder.json(INDEX)?;
            let Some(files) = index["weight_map"].as_object() else {
                bail!(Unsupported(format!("{}, and only safetensors files can be converted", folder.missing(SINGLE))));
            };
            names = files.values().filter_map(|name| Some(name.as_str()?.to_owned())).collect();
        }
        let map = |name: String| {
            let path = folder.find(&name)?.with_context(|| folder.missing(&name))?;
            // SAFETY: nothing here writes to the file. Another program that did could only spoil the result.
            let map = File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
            Ok((name, map.with_context(|| format!("cannot read {}", path.display()))?))
        };
        names.into_iter().map(map).collect::<Result<_>>().map(Self)
    }

    pub fn tensors(&self) -> Result<BTreeMap<String, TensorView<'_>>> {
        let mut all = BTreeMap::new();
        for (name, map) in &self.0 {
            if map.starts_with(b"version https://git-lfs") {
                bail!("{name} is only a Git LFS pointer; run `git lfs pull`");
            }
            all.extend(
                SafeTensors::deserialize(map).with_context(|| format!("{name} is cut short or damaged"))?.tensors(),
            );
        }
        Ok(all)
    }
}
