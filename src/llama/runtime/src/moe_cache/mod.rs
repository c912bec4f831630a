//! The MoE cache: keeping on the devices the most used of the experts that are in host memory.
//!
//! A device holds banks of slots, one expert in each. A small batch's graph looks its experts up in a table in host
//! memory. When the scheduler comes to send that table, the choice of experts is known, and [`upload_experts`] uploads
//! what is missing first.

mod cpu_share;
mod layout;
mod policy;
mod report;
mod upload;

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use cpu_share::{AutoShare, FixedShare};
use ggml_client::{Backing, BufferType, Clock, Device, Storage, Stored, TensorSpec, Type};
use layout::LayerGroup;
use llama_models::blocks::{CachedExperts, Misses};
use policy::Policy;
use report::{Counts, Trace};
pub(crate) use upload::upload_experts;

use crate::Model;
use crate::model::{Body, SplitMode};
use crate::storage::{distinct, mebibytes, storages, zeroed};

/// Prefill batches use most of a layer's experts, and would only evict those that decode needs.
const MAX_N_TOKENS: usize = 32;
const MAX_ZERO_SLOTS: usize = 64;

#[derive(Clone, Copy)]
pub struct MoeCacheParams {
    /// For all devices together. 0 is no cache.
    pub bytes: usize,
    /// The share of the misses that the CPU computes.
    pub cpu_share: f32,
}

/// The slots that a layer group shares.
struct Group {
    device: Device,
    banks: Vec<Stored>,
    policy: Policy,
    auto_share: AutoShare,
}

struct Layer {
    index: usize,
    group: usize,
    /// Among the group's layers.
    rank: usize,
    /// The experts that a token uses.
    n_expert_used: usize,
    matrices: Vec<Stored>,
    table: Stored,
    fixed_share: FixedShare,
}

/// What a tensor in host memory is to the cache.
enum Role {
    Table {
        layer: usize,
    },
    Matrices {
        layer: usize,
        bank: usize,
    },
    /// Biases and scales are small, so the device has all of them.
    ScaleOrBias(Stored),
}

/// The misses that one lookup left to the CPU.
#[derive(Clone, Copy, Default)]
struct CpuMisses {
    group: usize,
    count: usize,
}

pub(crate) struct MoeCache {
    cpu: Device,
    groups: Vec<Group>,
    layers: Vec<Layer>,
    /// By [`Stored::id`].
    roles: HashMap<usize, Role>,
    /// The current layer's experts for the CPU, unless it never gets any.
    missed: Option<Stored>,
    /// If the share follows the measured rates: the clocks around the CPU's part.
    clocks: Option<[Clock; 2]>,
    last_cpu_misses: CpuMisses,
    trace: Trace,
    counts: Counts,
}

/// `None` for a share that follows the measured rates.
fn cpu_share(asked: f32) -> Result<Option<f32>> {
    ensure!((0.0..=1.0).contains(&asked), "moe_cache_cpu_share is {asked}, and must be from 0 to 1");
    match std::env::var_os("GUANACO_MOE_CPU_SHARE").filter(|value| !value.is_empty()) {
        None => Ok(Some(asked)),
        Some(value) if value == "auto" => Ok(None),
        Some(value) => bail!("GUANACO_MOE_CPU_SHARE is '{}', and can only be 'auto'", value.display()),
    }
}

fn weights(body: &Body, specs: &[TensorSpec], backing: Backing) -> Result<Vec<Stored>> {
    let backing = match backing {
        Backing::Zeroed(buffer_type) | Backing::Unfilled(buffer_type) if body.no_alloc => Backing::NoAlloc(buffer_type),
        real => real,
    };
    let storage = Storage::new(specs, backing)?;
    storage.mark_as_weights();
    Ok(storage.tensors().collect())
}

impl MoeCache {
    /// `None` if none is wanted, or there is nothing to cache.
    pub fn new(model: &Model, params: MoeCacheParams) -> Result<Option<Self>> {
        if params.bytes == 0 {
            return Ok(None);
        }
        let body = model.body()?;
        let share = cpu_share(params.cpu_share)?;
        let devices = &body.devices;
        let n_expert_used = model.hparams.n_expert_used.iter().copied().max().unwrap_or(0);
        ensure!(
            model.hparams.n_expert > 0 && n_expert_used > 0,
            "the MoE cache needs a model with experts, and this one is dense"
        );
        ensure!(!devices.accelerators.is_empty(), "the MoE cache needs a GPU, and the model uses none");
        ensure!(devices.split_mode != SplitMode::Tensors, "the MoE cache does not go with LLAMA_SPLIT_MODE_TENSOR");
        let mut layer_groups = Vec::new();
        for layer_group in layout::layer_groups(body) {
            if layer_group.is_supported()? {
                layer_groups.push(layer_group)
            } else {
                log::warn!(
                    "llama: {} cannot compute, or cache, experts like {:?}",
                    layer_group.device,
                    layer_group.matrices()
                )
            }
        }
        if layer_groups.is_empty() {
            log::warn!("llama: there is no MoE cache, since no device's layer has all its experts in host memory");
            return Ok(None);
        }

        let n_zero_slots = if share == Some(0.0) { 0 } else { n_expert_used.min(MAX_ZERO_SLOTS) };
        let budget_shares = layout::budget_shares(&layer_groups, |device| devices.share(device).into());
        let sizes = layer_groups
            .iter()
            .zip(&budget_shares)
            .map(|(it, budget_share)| it.slots_within(budget_share.of(params.bytes), n_zero_slots));
        let sizes: Vec<usize> = sizes.collect();
        ensure!(
            sizes.iter().any(|&n_slots| n_slots >= n_expert_used),
            "a MoE cache of {:.2} MiB is too small for the {n_expert_used} experts of one token",
            mebibytes(params.bytes)
        );
        let trace = match std::env::var_os("LLAMA_MOE_CACHE_TRACE").filter(|path| !path.is_empty() && !body.no_alloc) {
            Some(path) => Trace::create(
                path.as_ref(),
                [devices.n_layer_all(), n_expert_used],
                &devices.accelerators,
                &layer_groups,
                &budget_shares,
            )?,
            None => Trace::NONE,
        };
        let missed = [TensorSpec::new("moe_cache.missed", Type::I32, [n_expert_used * MAX_N_TOKENS])];
        let missed =
            (n_zero_slots > 0).then(|| weights(body, &missed, Backing::Unfilled(BufferType::cpu()))).transpose()?;
        let mut cache = Self {
            cpu: devices.cpu,
            groups: Vec::new(),
            layers: Vec::new(),
            roles: HashMap::new(),
            missed: missed.and_then(|mut tensors| tensors.pop()),
            clocks: share.is_none().then(Default::default),
            last_cpu_misses: CpuMisses::default(),
            trace,
            counts: Counts::default(),
        };
        for (layer_group, n_slots) in layer_groups.iter().zip(sizes) {
            if n_slots >= n_expert_used {
                cache.add(model, layer_group, [n_slots, n_zero_slots], share.unwrap_or(0.0))?
            } else {
                log::warn!("llama: the MoE cache is too small for {} of the layers", layer_group.layers.len())
            }
        }
        cache.log_sizes(&layer_groups, share);
        Ok(Some(cache))
    }

    fn add(
        &mut self,
        model: &Model,
        layer_group: &LayerGroup,
        [n_slots, n_zero_slots]: [usize; 2],
        share: f32,
    ) -> Result<()> {
        let body = model.body()?;
        let group = self.groups.len();
        let n_expert = layer_group.n_expert();
        let scales_and_biases: Vec<&Stored> =
            layer_group.layers.iter().flat_map(|layer| &layer.scales_and_biases).collect();
        let mut specs = layer_group.banks(n_slots + n_zero_slots);
        specs.extend(
            scales_and_biases.iter().map(|it| TensorSpec::new(format!("moe_cache.{}", it.name()), it.ty(), it.shape())),
        );
        let mut banks = weights(body, &specs, Backing::Zeroed(layer_group.device.buffer_type()))?;
        for (original, device_copy) in scales_and_biases.iter().zip(banks.split_off(layer_group.matrices().len())) {
            if !body.no_alloc {
                let mut bytes = zeroed(original.bytes())?;
                original.read(0, &mut bytes)?;
                device_copy.write(0, &bytes);
            }
            self.roles.insert(original.id(), Role::ScaleOrBias(device_copy));
        }

        let table = |index| TensorSpec::new(format!("moe_cache.slots-{index}"), Type::I32, [1, n_expert]);
        let tables: Vec<_> = layer_group.layers.iter().map(|layer| table(layer.index)).collect();
        let tables = weights(body, &tables, Backing::Zeroed(BufferType::cpu()))?;
        for (rank, (weights, table)) in layer_group.layers.iter().zip(tables).enumerate() {
            let layer = self.layers.len();
            let index = weights.index;
            let matrices = weights.matrices.clone();
            self.roles.insert(table.id(), Role::Table { layer });
            self.roles.extend(matrices.iter().enumerate().map(|(bank, it)| (it.id(), Role::Matrices { layer, bank })));
            let n_expert_used = model.hparams.n_expert_used[index];
            let fixed_share = FixedShare::new(share);
            self.layers.push(Layer { index, group, rank, n_expert_used, matrices, table, fixed_share });
        }
        let policy = Policy::new(layer_group.layers.len(), n_expert, n_slots, n_zero_slots);
        self.groups.push(Group { device: layer_group.device, banks, policy, auto_share: AutoShare::default() });
        Ok(())
    }

    /// Other programs parse the first of these lines.
    fn log_sizes(&self, layer_groups: &[LayerGroup], share: Option<f32>) {
        let share = share.map_or("a measured share".into(), |share| format!("{:.0}%", 100.0 * share));
        for device in distinct(self.groups.iter().map(|group| group.device)) {
            let groups = || self.groups.iter().enumerate().filter(|(_, group)| group.device == device);
            let size = mebibytes(groups().map(|(_, group)| group.banks[0].storage().bytes()).sum());
            let host = mebibytes(layer_groups.iter().filter(|it| it.device == device).map(LayerGroup::bytes).sum());
            log::info!(
                "llama: {:>12} MoE cache size = {size:8.2} MiB for {host:.2} MiB of host experts, \
                 {share} of the misses on the CPU",
                device.buffer_type()
            );
            for (index, group) in groups() {
                let layers: Vec<&Layer> = self.layers.iter().filter(|layer| layer.group == index).collect();
                let n_layers = layers.len();
                let n_slots = group.policy.n_slots();
                let down = &layers[0].matrices[group.banks.len() - 1];
                let per_layer = n_slots as f64 / n_layers as f64;
                let percent = 100.0 * per_layer / down.shape()[2] as f64;
                let tokens = per_layer / layers[0].n_expert_used as f64;
                log::info!(
                    "llama: {n_layers:2} layers, {}: {n_slots:5} slots ({percent:.1}%, {tokens:.1} tokens worth)",
                    down.ty()
                );
            }
        }
    }

    pub fn storages(&self) -> Vec<&Storage> {
        let banks = self.groups.iter().flat_map(|group| &group.banks);
        storages(banks.chain(self.layers.iter().map(|layer| &layer.table)).chain(&self.missed))
    }

    /// How a graph reads the layer that has these matrices, if it does so through the cache.
    pub fn cached_experts(
        &self,
        matrices: &Stored,
        [n_expert_used, n_tokens]: [usize; 2],
        allows_cpu_share: bool,
    ) -> Option<CachedExperts<'_>> {
        let &Role::Matrices { layer, .. } = self.roles.get(&matrices.id())? else { return None };
        let layer = &self.layers[layer];
        let group = &self.groups[layer.group];
        let fits = (n_expert_used * n_tokens).min(matrices.shape()[2]) <= group.policy.n_slots();
        let misses = if allows_cpu_share { self.missed.as_ref() } else { None };
        let misses = misses.map(|ids| Misses { cpu: self.cpu, ids, clocks: self.clocks.as_ref() });
        (fits && n_expert_used == layer.n_expert_used && (1..=MAX_N_TOKENS).contains(&n_tokens))
            .then_some(CachedExperts { layer: layer.index, device: group.device, slots: &layer.table, misses })
    }

    /// The tensor on the device that a graph reads in place of a weight.
    pub fn device_copy(&self, weight: &Stored) -> Option<&Stored> {
        match self.roles.get(&weight.id())? {
            &Role::Matrices { layer, bank } => Some(&self.groups[self.layers[layer].group].banks[bank]),
            Role::ScaleOrBias(device_copy) => Some(device_copy),
            Role::Table { .. } => None,
        }
    }
}
