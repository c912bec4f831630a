//! A model: its hparams, its network, and its weights on their devices.

mod budget;
mod devices;
mod export;
mod load_weights;
mod placement;
mod slicing;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use budget::{Budget, typical_context_bytes};
pub(crate) use devices::Devices;
pub use devices::{DeviceParams, SplitMode};
use ggml_client::{BufferType, Storage, Stored, TensorSpec, time_us};
use llama_models::{Architecture, Definition, Hparams, Keys, Source, Traits};
use load_weights::Allocation;

use crate::ModelFile;
use crate::storage::{log_size, mebibytes, storages, zeroed};

/// Whether weights are used from the file's mmap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MmapMode {
    /// If the file and every device allow it.
    Auto,
    Always,
    Never,
    /// Never, and the file is not left in the page cache either.
    Uncached,
}

pub struct LoadParams {
    pub devices: DeviceParams,
    /// A regular expression over tensor names, and where those that match go. The first that matches counts.
    pub tensor_buft_overrides: Vec<(String, BufferType)>,
    pub mapping: MmapMode,
    /// mlock: keeps the weights in host memory from being paged out.
    pub use_mlock: bool,
    /// Tables that the architecture marks are left on disk from this size on.
    pub lazy_from: usize,
    pub vocab_only: bool,
    pub check_tensors: bool,
    /// Whether to load the MTP (NextN) layers.
    pub load_mtp: bool,
    /// Works out where everything would go, and allocates nothing.
    pub no_alloc: bool,
}

/// The progress callback asked to stop.
#[derive(Debug, thiserror::Error)]
#[error("the load was cancelled")]
pub struct Cancelled;

/// What a model has unless only its vocabulary was loaded.
pub(crate) struct Body {
    pub architecture: Architecture,
    pub definition: Definition,
    /// One for each of the definition's weights.
    pub weights: Vec<Stored>,
    pub devices: Devices,
    pub no_alloc: bool,
}

pub struct Model {
    pub file: ModelFile,
    pub architecture_name: String,
    pub hparams: Hparams,
    pub traits: Traits,
    /// Whether contexts rotate K and V by a Hadamard matrix before they go in a quantized KV cache.
    pub rotates_kv_cache: AtomicBool,
    /// When the load began, and how long it took.
    pub(crate) load_times_us: [i64; 2],
    n_ctx_train: AtomicUsize,
    /// Whether any context may change the weights.
    is_trained: AtomicBool,
    body: Option<Body>,
}

/// Operators trust the indices that they are given.
fn check_indices(table: &Stored, bound: usize) -> Result<()> {
    let mut bytes = zeroed(table.bytes())?;
    table.read(0, &mut bytes)?;
    let value = |index: &[u8]| index.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte));
    let in_range = bytes.chunks_exact(table.ty().block_bytes()).all(|index| value(index) < bound as u64);
    ensure!(in_range, "the tensor '{}' has an index that is not below {bound}", table.name());
    Ok(())
}

fn is_out_of_host_memory(error: &anyhow::Error, devices: &Devices) -> bool {
    let Some(ggml_client::Error::OutOfMemory { buffer_type, .. }) = error.downcast_ref() else { return false };
    devices.cpu.extra_buffer_types().into_iter().chain([BufferType::cpu()]).any(|it| it.to_string() == *buffer_type)
}

impl Body {
    /// The network that a context runs: the main one, or the MTP layers.
    pub fn network(&self, is_mtp: bool) -> &Definition {
        match &self.definition.mtp {
            Some(mtp) if is_mtp => mtp,
            _ => &self.definition,
        }
    }
}

impl Model {
    /// `progress` is told the share that is done, and may return false to stop with [`Cancelled`].
    pub fn load(
        file: ModelFile,
        n_vocab: usize,
        params: &LoadParams,
        progress: &mut dyn FnMut(f32) -> bool,
    ) -> Result<Self> {
        let started = time_us();
        let architecture_name: String = Keys { header: &file.header, architecture: "" }.get("general.architecture")?;
        let mut model = Self {
            file,
            architecture_name,
            hparams: Hparams { n_vocab, causal: true, rope_freq_scale: 1.0, ..Hparams::default() },
            traits: Traits::default(),
            rotates_kv_cache: AtomicBool::new(true),
            load_times_us: [started, 0],
            n_ctx_train: AtomicUsize::new(0),
            is_trained: AtomicBool::new(false),
            body: None,
        };
        if !params.vocab_only {
            model.load_body(params, progress)?;
        }
        model.load_times_us[1] = time_us() - started;
        Ok(model)
    }

    fn load_body(&mut self, params: &LoadParams, progress: &mut dyn FnMut(f32) -> bool) -> Result<()> {
        let name = &self.architecture_name;
        ensure!(name != "clip", "this is a multimodal projector, which goes with a model and cannot be loaded as one");
        let architecture =
            Architecture::from_name(name).with_context(|| format!("the architecture '{name}' is unknown"))?;

        let synthetic = self.file.is_synthetic;
        let listed = if self.file.shards.is_empty() { self.file.header.tensors() } else { &[] };
        let specs = listed.iter().map(|info| TensorSpec::new(info.name.to_string(), info.ty, info.ne));
        let specs = specs.chain(self.file.tensors().iter().map(|tensor| tensor.spec.clone()));
        let tensors: HashMap<_, _> = specs.map(|spec| (spec.name.clone(), spec)).collect();
        let keys = Keys { header: &self.file.header, architecture: &self.architecture_name };
        let source = Source { keys, tensors: &tensors, synthetic, with_mtp: params.load_mtp };
        self.hparams = architecture.hparams(&source, self.hparams.n_vocab)?;
        let definition = architecture.define(&source, &self.hparams)?;

        let devices = Devices::choose(params, &definition, self.hparams.n_layer_all())?;
        let weights = self.allocate(&definition, &devices, params)?.load(progress)?;
        if !synthetic && !params.no_alloc {
            for (spec, table) in definition.weights.iter().zip(&weights) {
                if let Some(bound) = spec.bound {
                    check_indices(table, bound)?;
                }
            }
        }
        for storage in storages(&weights) {
            storage.synchronize()?;
            log_size(storage.buffer_name(), "model", storage.bytes());
        }
        self.traits = definition.traits.clone();
        self.set_n_ctx_train(self.hparams.n_ctx_train);

        self.body = Some(Body { architecture, definition, weights, devices, no_alloc: params.no_alloc });
        self.log_summary();
        Ok(())
    }

    /// Allocates the weights. If there is no memory for the copies, the weights stay in the mapped file.
    fn allocate<'a>(
        &'a self,
        definition: &'a Definition,
        devices: &Devices,
        params: &'a LoadParams,
    ) -> Result<Allocation<'a>> {
        let mapped = load_weights::uses_mapping(&self.file, devices, params)?;
        let allocate = |budget: &dyn Fn(usize) -> Budget| {
            let placement = placement::choose(definition, &self.hparams, devices, params, mapped, budget)?;
            Allocation::new(&self.file, &definition.weights, placement, params, mapped)
        };
        let free_bytes = ggml_os::host_memory().free;
        let context_bytes = typical_context_bytes(definition, &self.hparams);
        let adapted = |budget: Budget| if mapped { budget } else { budget.without_mapping() };
        match allocate(&|weight_bytes| adapted(Budget::new(free_bytes, weight_bytes, context_bytes))) {
            Err(error) if is_out_of_host_memory(&error, devices) => {
                if mapped {
                    log::warn!("llama: {error:#}, so the weights stay in the mapped file");
                }
                allocate(&|_| adapted(Budget::NONE))
            }
            allocation => allocation,
        }
    }

    fn log_summary(&self) {
        let Hparams { n_layer, n_embd, n_vocab, n_ctx_train, .. } = &self.hparams;
        let (parameters, bytes) = self.size();
        log::info!(
            "llama: loaded a {} model: {:.1} M parameters in {:.1} MiB, {n_layer} layers of width {n_embd}, \
             {n_vocab} tokens, trained on {n_ctx_train} positions",
            self.architecture_name,
            parameters as f64 / 1e6,
            mebibytes(bytes),
        );
    }

    pub fn keys(&self) -> Keys<'_> {
        Keys { header: &self.file.header, architecture: &self.architecture_name }
    }

    pub(crate) fn body(&self) -> Result<&Body> {
        self.body.as_ref().context("only the model's vocabulary was loaded")
    }

    /// The body, unless it was loaded with no_alloc.
    pub(crate) fn allocated_body(&self) -> Result<&Body> {
        let body = self.body()?;
        ensure!(!body.no_alloc, "the model was loaded with no_alloc, so it has no weights");
        Ok(body)
    }

    /// The positions that the model was trained on, or has since been stretched or tuned to.
    pub fn n_ctx_train(&self) -> usize {
        self.n_ctx_train.load(Ordering::Relaxed)
    }

    pub(crate) fn set_n_ctx_train(&self, positions: usize) {
        self.n_ctx_train.store(positions, Ordering::Relaxed);
    }

    pub(crate) fn is_trained(&self) -> bool {
        self.is_trained.load(Ordering::Relaxed)
    }

    pub(crate) fn mark_trained(&self) {
        self.is_trained.store(true, Ordering::Relaxed);
    }

    /// Each use of a weight that is no constant.
    fn parameters(&self) -> impl Iterator<Item = (&TensorSpec, &Stored)> {
        let all = self.body.iter().flat_map(|body| body.definition.weights.iter().zip(&body.weights));
        all.filter(|(spec, _)| spec.constant.is_none()).map(|(spec, weight)| (&spec.tensor, weight))
    }

    /// Each tensor that holds weights, once. A tied one may have a copy on another device.
    pub fn weights(&self) -> Vec<&Stored> {
        let mut seen = std::collections::HashSet::new();
        self.parameters().map(|(_, weight)| weight).filter(|weight| seen.insert(weight.as_ptr())).collect()
    }

    /// Every tensor of the file, or without a file every weight.
    pub fn tensor_specs(&self) -> Vec<&TensorSpec> {
        if !self.file.shards.is_empty() {
            return self.file.tensors().iter().map(|tensor| &tensor.spec).collect();
        }
        let mut seen = std::collections::HashSet::new();
        self.parameters().map(|(spec, _)| spec).filter(|spec| seen.insert(&spec.name)).collect()
    }

    /// The parameters, and their bytes.
    pub fn size(&self) -> (usize, usize) {
        self.tensor_specs().iter().fold((0, 0), |(parameters, bytes), spec| {
            (parameters + spec.shape.iter().product::<usize>(), bytes + spec.bytes().unwrap_or(0))
        })
    }

    /// The devices other than the CPU that the model may use.
    pub fn devices(&self) -> &[ggml_client::Device] {
        self.body.as_ref().map_or(&[], |body| &body.devices.accelerators)
    }

    /// The bytes of each buffer of weights.
    pub fn buffer_sizes(&self) -> Vec<(ggml_client::BufferType, usize)> {
        self.storages().iter().map(|storage| (storage.buffer_type(), storage.bytes())).collect()
    }

    pub(crate) fn storages(&self) -> Vec<&Storage> {
        storages(self.body.iter().flat_map(|body| &body.weights))
    }
}
