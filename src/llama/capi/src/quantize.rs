//! Writing a model in smaller types.

use std::borrow::Cow;
use std::ffi::{CStr, c_char};
use std::path::{Path, PathBuf};
use std::ptr;

use anyhow::{Context, Result};
use ggml_abi::{CEnum, ggml_type};
use ggml_gguf::Value;
use llama_quantize::{Importance, Mix, Options, Override, Plan, Recipe, Shape, Source, describe_file_type};
use llama_runtime::{FileTensor, ModelFile, replace_file, split_suffix};

use crate::boundary::{array, c_str, guard, known, path, required, terminated};
use crate::types::{llama_ftype, llama_model_kv_override};

/// A type for the tensors whose names contain a match of an ECMAScript pattern. A list ends with a NULL pattern.
#[repr(C)]
pub struct llama_model_tensor_override {
    pub pattern: *const c_char,
    pub r#type: CEnum<ggml_type>,
}

/// How much an error costs in each column of each matrix of one tensor. A list ends with a NULL name.
#[repr(C)]
pub struct llama_model_imatrix_data {
    pub name: *const c_char,
    pub data: *const f32,
    pub size: usize,
}

/// How to quantize a model. Each list may be NULL.
#[repr(C)]
pub struct llama_model_quantize_params {
    /// 0 or less uses every CPU.
    pub nthread: i32,
    pub ftype: CEnum<llama_ftype>,
    /// `GGML_TYPE_COUNT` leaves the choice to `ftype`.
    pub output_tensor_type: CEnum<ggml_type>,
    /// `GGML_TYPE_COUNT` leaves the choice to `ftype`.
    pub token_embedding_type: CEnum<ggml_type>,
    /// Accept tensors that are quantized already, at a loss of quality.
    pub allow_requantize: bool,
    pub quantize_output_tensor: bool,
    /// Leave every tensor's type as it is.
    pub only_copy: bool,
    /// Give every matrix the main type of `ftype`.
    pub pure: bool,
    /// Write one file for each that is read. The output path is then only the start of their names.
    pub keep_split: bool,
    /// Log the types and the size, and write nothing.
    pub dry_run: bool,
    pub imatrix: *const llama_model_imatrix_data,
    pub kv_overrides: *const llama_model_kv_override,
    pub tt_overrides: *const llama_model_tensor_override,
    /// Layers to leave out. The list ends with -1.
    pub prune_layers: *const i32,
    /// The most bytes of converted rows to hold at a time, or 0 for no limit.
    pub max_buf_size: usize,
}

const NO_TYPE: CEnum<ggml_type> = CEnum::from_raw(ggml_type::COUNT as i32);

pub(crate) fn mix(ftype: CEnum<llama_ftype>) -> Result<Mix> {
    Mix::from_code(ftype.raw()).with_context(|| format!("no model can be quantized to file type {ftype:?}"))
}

impl llama_model_quantize_params {
    pub(crate) unsafe fn recipe(&self) -> Result<Recipe> {
        let wish = |ty: CEnum<ggml_type>| (ty.raw() < NO_TYPE.raw()).then(|| known(ty, "a tensor's type")).transpose();
        let read = |entry: &llama_model_tensor_override| {
            // SAFETY: the caller's promise.
            Override::new(
                unsafe { c_str(entry.pattern, "a pattern") }?.to_str()?,
                known(entry.r#type, "a tensor's type")?,
            )
        };
        // SAFETY: the caller's promise.
        let overrides = unsafe { terminated(self.tt_overrides, |entry| entry.pattern.is_null()) };
        Ok(Recipe {
            mix: (!self.only_copy).then(|| mix(self.ftype)).transpose()?,
            is_pure: self.pure,
            keeps_output: !self.quantize_output_tensor,
            output_type: wish(self.output_tensor_type)?,
            embedding_type: wish(self.token_embedding_type)?,
            overrides: overrides.iter().map(read).collect::<Result<_>>()?,
        })
    }

    unsafe fn options<'a>(&self) -> Result<Options<'a>> {
        // SAFETY: the caller's promise.
        unsafe {
            let read = |it: &llama_model_imatrix_data| {
                Ok((c_str(it.name, "a name")?.to_str()?, array(it.data, it.size, "an importance matrix")?))
            };
            let importance: Importance =
                terminated(self.imatrix, |it| it.name.is_null()).iter().map(read).collect::<Result<_>>()?;
            let narrow = |(key, value): (_, Value)| match value {
                Value::F64(number) => (key, Value::F32(number as f32)),
                _ => (key, value.to_integer().map(Value::U32).or(value.to_integer().map(Value::I32)).unwrap_or(value)),
            };
            Ok(Options {
                importance: (!self.imatrix.is_null()).then_some(importance),
                allows_requantizing: self.allow_requantize,
                pruned_layers: terminated(self.prune_layers, |&layer| layer == -1)
                    .iter()
                    .map(|&layer| layer as usize)
                    .collect(),
                metadata: llama_model_kv_override::read_all(self.kv_overrides)?.into_iter().map(narrow).collect(),
            })
        }
    }

    fn write(&self, plan: &Plan, output: &Path) -> Result<()> {
        plan.check()?;
        let (count, limits) = (plan.headers().len(), (self.nthread.max(0) as usize, self.max_buf_size));
        let (mut lines, mut current) = (plan.describe(), String::new());
        for index in 0..count {
            let mut path = output.as_os_str().to_owned();
            if self.keep_split {
                path.push(split_suffix(index as i64, count as i64));
            }
            replace_file(&PathBuf::from(path), |out| {
                plan.write(index, out, limits, |name, _| {
                    if name != current {
                        name.clone_into(&mut current);
                        log::info!("{}", lines.next().unwrap_or_default());
                    }
                })
            })?;
        }
        Ok(())
    }
}

/// A file type in words. `LLAMA_FTYPE_GUESSED` may be added to it.
#[unsafe(no_mangle)]
pub extern "C" fn llama_ftype_name(ftype: CEnum<llama_ftype>) -> *const c_char {
    ftype_name(ftype.raw()).as_ptr()
}

pub(crate) fn ftype_name(code: i32) -> &'static CStr {
    const GUESSED: i32 = llama_ftype::GUESSED as i32;
    CStr::from_bytes_with_nul(describe_file_type(code & !GUESSED)[usize::from(code & GUESSED != 0)].as_bytes())
        .unwrap_or_default()
}

/// Q8_0, on every CPU.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_quantize_default_params() -> llama_model_quantize_params {
    llama_model_quantize_params {
        nthread: 0,
        ftype: llama_ftype::MOSTLY_Q8_0.into(),
        output_tensor_type: NO_TYPE,
        token_embedding_type: NO_TYPE,
        allow_requantize: false,
        quantize_output_tensor: true,
        only_copy: false,
        pure: false,
        keep_split: false,
        dry_run: false,
        imatrix: ptr::null(),
        kv_overrides: ptr::null(),
        tt_overrides: ptr::null(),
        prune_layers: ptr::null(),
        max_buf_size: usize::try_from(8u64 << 30).unwrap_or(usize::MAX),
    }
}

/// Writes a quantized copy of a model, and returns 0, or 1 on failure. A file appears only when it is whole.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_quantize(
    fname_inp: *const c_char,
    fname_out: *const c_char,
    params: Option<&llama_model_quantize_params>,
) -> u32 {
    guard(1, || {
        let params = required(params, "params")?;
        // SAFETY: the caller's promise.
        let (recipe, options, file) =
            unsafe { (params.recipe()?, params.options()?, &ModelFile::open(path(fname_inp)?)?) };
        let sources = file.tensors().iter().map(|FileTensor { spec, shard, .. }| Source {
            shape: Shape { name: spec.name.clone(), ty: spec.ty, ne: spec.shape },
            stored_as: spec.ty,
            file: if params.keep_split { *shard } else { 0 },
            data: Box::new(|| file.data(&spec.name).map(Cow::Borrowed)),
        });
        let plan = Plan::new(&file.header, sources.collect(), &recipe, &options)?;
        if params.dry_run {
            plan.describe().for_each(|line| log::info!("{line}"));
            _ = plan.check().inspect_err(|obstacle| log::warn!("a real run would fail: {obstacle}"));
        } else {
            // SAFETY: the caller's promise.
            params.write(&plan, unsafe { path(fname_out) }?)?;
        }
        let n_weights: usize = file.tensors().iter().map(|tensor| tensor.spec.shape.iter().product::<usize>()).sum();
        for (label, bytes) in [("model", plan.sizes().0 as f64), ("quant", plan.sizes().1 as f64)] {
            log::info!("{label} size = {:.2} MiB ({:.2} BPW)", bytes / 1048576.0, 8.0 * bytes / n_weights as f64);
        }
        Ok(0)
    })
}
