//! Writing a quantized copy of a model.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use anyhow::Result;
use llama_quantize::{Options, Plan, Recipe, Shape, Source};
use llama_runtime::{FileTensor, ModelFile, replace_file, split_suffix};

pub struct QuantizeParams<'a> {
    /// Which type each tensor gets.
    pub recipe: Recipe,
    pub options: Options<'a>,
    /// 0 uses every CPU.
    pub n_threads: usize,
    /// The most bytes of converted rows to hold at a time, or 0 for no limit.
    pub max_buf_size: usize,
    /// Writes one file for each that is read. The output path is then only the start of their names.
    pub keep_split: bool,
}

/// With no `output` it is a dry run, which only logs the types and the size. A file appears only when it is whole.
pub fn quantize(input: &Path, output: Option<&Path>, params: &QuantizeParams<'_>) -> Result<()> {
    let file = &ModelFile::open(input)?;
    let sources = file.tensors().iter().map(|FileTensor { spec, shard, .. }| Source {
        shape: Shape { name: spec.name.clone(), ty: spec.ty, ne: spec.shape },
        stored_as: spec.ty,
        file: if params.keep_split { *shard } else { 0 },
        data: Box::new(|| file.data(&spec.name).map(Cow::Borrowed)),
    });
    let plan = Plan::new(&file.header, sources.collect(), &params.recipe, &params.options)?;
    match output {
        Some(output) => write(&plan, output, params)?,
        None => {
            for line in plan.describe() {
                log::info!("{line}");
            }
            if let Err(obstacle) = plan.check() {
                log::warn!("a real run would fail: {obstacle}");
            }
        }
    }
    let n_weights: usize = file.tensors().iter().map(|tensor| tensor.spec.shape.iter().product::<usize>()).sum();
    let (model_bytes, quantized_bytes) = plan.sizes();
    for (label, bytes) in [("model", model_bytes as f64), ("quant", quantized_bytes as f64)] {
        log::info!("{label} size = {:.2} MiB ({:.2} BPW)", bytes / 1048576.0, 8.0 * bytes / n_weights as f64);
    }
    Ok(())
}

fn write(plan: &Plan, output: &Path, params: &QuantizeParams<'_>) -> Result<()> {
    plan.check()?;
    let n_files = plan.headers().len();
    let mut lines = plan.describe();
    let mut current_tensor = String::new();
    for index in 0..n_files {
        let mut path = output.as_os_str().to_owned();
        if params.keep_split {
            path.push(split_suffix(index as i64, n_files as i64));
        }
        replace_file(&PathBuf::from(path), |out| {
            plan.write(index, out, (params.n_threads, params.max_buf_size), |name, _| {
                if name != current_tensor {
                    name.clone_into(&mut current_tensor);
                    log::info!("{}", lines.next().unwrap_or_default());
                }
            })
        })?;
    }
    Ok(())
}
