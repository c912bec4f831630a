//! Keeping the most used of the experts that lie in host memory on the devices.
//!
//! A device holds banks of slots, one expert in each. A small batch's graph looks its experts up in a table in host
//! memory. When the scheduler comes to send that table, the choice of experts is known, and [`deliver`] uploads what
//! is missing first.

mod deliver;
mod layout;
mod policy;
mod report;
mod share;

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
pub(crate) use deliver::deliver;
use ggml_client::{Backing, BufferType, Clock, Device, Storage, Stored, TensorSpec, Type};
use layout::Family;
use llama_models::blocks::{CachedExperts, Misses};
use policy::Policy;
use report::{Counts, Trace};
use share::{Balance, Quota};

use crate::Model;
use crate::model::{Body, SplitMode};
use crate::storage::{distinct, mebibytes, storages, zeroed};

/// Larger batches use most of a layer's experts, and would only evict those that generation needs.
const MAX_ENTRIES: usize = 32;
const MAX_BLANKS: usize = 64;

#[derive(Clone, Copy)]
pub struct MoeCacheParams {
    /// For all devices together. 0 is no cache.
    pub bytes: usize,
    /// The share of the misses that the CPU computes.
    pub cpu_share: f32,
}

/// The slots that a family shares.
struct Group {
    device: Device,
    banks: Vec<Stored>,
    policy: Policy,
    balance: Balance,
}

struct Layer {
    index: usize,
    group: usize,
    /// Among the group's layers.
    rank: usize,
    /// The experts that a token uses.
    used: usize,
    matrices: Vec<Stored>,
    table: Stored,
    quota: Quota,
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
    /// Biases and factors are small, so the device has all of them.
    Companion(Stored),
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
    /// The group whose misses the CPU was given last, and how many.
    last_left: (usize, usize),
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
        Backing::Zeroed(place) | Backing::Unfilled(place) if body.no_alloc => Backing::NoAlloc(place),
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
        let (body, share) = (model.body()?, cpu_share(params.cpu_share)?);
        let (devices, used) = (&body.devices, model.hparams.n_expert_used.iter().copied().max().unwrap_or(0));
        ensure!(
            model.hparams.n_expert > 0 && used > 0,
            "the MoE cache needs a model with experts, and this one is dense"
        );
        ensure!(!devices.accelerators.is_empty(), "the MoE cache needs a GPU, and the model uses none");
        ensure!(devices.split_mode != SplitMode::Tensors, "the MoE cache does not go with LLAMA_SPLIT_MODE_TENSOR");
        let mut families = Vec::new();
        for family in layout::families(body) {
            match family.suits_device()? {
                true => families.push(family),
                false => log::warn!(
                    "llama: {} cannot compute, or cache, experts like {:?}",
                    family.device,
                    family.matrices()
                ),
            }
        }
        if families.is_empty() {
            log::warn!("llama: there is no MoE cache, since no device's layer has all its experts in host memory");
            return Ok(None);
        }

        let n_blanks = if share == Some(0.0) { 0 } else { used.min(MAX_BLANKS) };
        let claims = layout::claims(&families, |device| devices.share(device).into());
        let sizes = families.iter().zip(&claims).map(|(it, claim)| it.slots_within(claim.of(params.bytes), n_blanks));
        let sizes: Vec<usize> = sizes.collect();
        ensure!(
            sizes.iter().any(|&n_slots| n_slots >= used),
            "a MoE cache of {:.2} MiB is too small for the {used} experts of one token",
            mebibytes(params.bytes)
        );
        let trace = match std::env::var_os("LLAMA_MOE_CACHE_TRACE").filter(|path| !path.is_empty() && !body.no_alloc) {
            Some(path) => {
                Trace::create(path.as_ref(), [devices.n_blocks(), used], &devices.accelerators, &families, &claims)?
            }
            None => Trace::NONE,
        };
        let missed = [TensorSpec::new("moe_cache.missed", Type::I32, [used * MAX_ENTRIES])];
        let missed =
            (n_blanks > 0).then(|| weights(body, &missed, Backing::Unfilled(BufferType::cpu()))).transpose()?;
        let mut cache = Self {
            cpu: devices.cpu,
            groups: Vec::new(),
            layers: Vec::new(),
            roles: HashMap::new(),
            missed: missed.and_then(|mut tensors| tensors.pop()),
            clocks: share.is_none().then(Default::default),
            last_left: (0, 0),
            trace,
            counts: Counts::default(),
        };
        for (family, n_slots) in families.iter().zip(sizes) {
            match n_slots >= used {
                true => cache.add(model, family, [n_slots, n_blanks], share.unwrap_or(0.0))?,
                false => log::warn!("llama: the MoE cache is too small for {} of the layers", family.layers.len()),
            }
        }
        cache.log_sizes(&families, share);
        Ok(Some(cache))
    }

    fn add(&mut self, model: &Model, family: &Family, [n_slots, n_blanks]: [usize; 2], share: f32) -> Result<()> {
        let (body, group, n_experts) = (model.body()?, self.groups.len(), family.n_experts());
        let companions: Vec<&Stored> = family.layers.iter().flat_map(|layer| &layer.companions).collect();
        let mut specs = family.banks(n_slots + n_blanks);
        specs.extend(
            companions.iter().map(|it| TensorSpec::new(format!("moe_cache.{}", it.name()), it.ty(), it.shape())),
        );
        let mut banks = weights(body, &specs, Backing::Zeroed(family.device.buffer_type()))?;
        for (original, twin) in companions.iter().zip(banks.split_off(family.matrices().len())) {
            if !body.no_alloc {
                let mut bytes = zeroed(original.bytes())?;
                original.read(0, &mut bytes)?;
                twin.write(0, &bytes);
            }
            self.roles.insert(original.id(), Role::Companion(twin));
        }

        let table = |index| TensorSpec::new(format!("moe_cache.slots-{index}"), Type::I32, [1, n_experts]);
        let tables: Vec<_> = family.layers.iter().map(|layer| table(layer.index)).collect();
        let tables = weights(body, &tables, Backing::Zeroed(BufferType::cpu()))?;
        for (rank, (weights, table)) in family.layers.iter().zip(tables).enumerate() {
            let (layer, index, matrices) = (self.layers.len(), weights.index, weights.matrices.clone());
            self.roles.insert(table.id(), Role::Table { layer });
            self.roles.extend(matrices.iter().enumerate().map(|(bank, it)| (it.id(), Role::Matrices { layer, bank })));
            let (used, quota) = (model.hparams.n_expert_used[index], Quota::new(share));
            self.layers.push(Layer { index, group, rank, used, matrices, table, quota });
        }
        let policy = Policy::new(family.layers.len(), n_experts, n_slots, n_blanks);
        self.groups.push(Group { device: family.device, banks, policy, balance: Balance::default() });
        Ok(())
    }

    /// Other programs parse the first of these lines.
    fn log_sizes(&self, families: &[Family], share: Option<f32>) {
        let share = share.map_or("a measured share".into(), |share| format!("{:.0}%", 100.0 * share));
        for device in distinct(self.groups.iter().map(|group| group.device)) {
            let groups = || self.groups.iter().enumerate().filter(|(_, group)| group.device == device);
            let size = mebibytes(groups().map(|(_, group)| group.banks[0].storage().bytes()).sum());
            let host = mebibytes(families.iter().filter(|it| it.device == device).map(Family::bytes).sum());
            log::info!(
                "llama: {:>12} MoE cache size = {size:8.2} MiB for {host:.2} MiB of host experts, \
                 {share} of the misses on the CPU",
                device.buffer_type()
            );
            for (index, group) in groups() {
                let layers: Vec<&Layer> = self.layers.iter().filter(|layer| layer.group == index).collect();
                let (n_layers, n_slots, down) =
                    (layers.len(), group.policy.n_slots(), &layers[0].matrices[group.banks.len() - 1]);
                let per_layer = n_slots as f64 / n_layers as f64;
                let (percent, tokens) = (100.0 * per_layer / down.shape()[2] as f64, per_layer / layers[0].used as f64);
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
    pub fn offer(&self, matrices: &Stored, [used, n_tokens]: [usize; 2], cpu_helps: bool) -> Option<CachedExperts<'_>> {
        let &Role::Matrices { layer, .. } = self.roles.get(&matrices.id())? else { return None };
        let (layer, group) = (&self.layers[layer], &self.groups[self.layers[layer].group]);
        let fits = (used * n_tokens).min(matrices.shape()[2]) <= group.policy.n_slots();
        let misses = self.missed.as_ref().filter(|_| cpu_helps);
        let misses = misses.map(|ids| Misses { cpu: self.cpu, ids, clocks: self.clocks.as_ref() });
        (fits && used == layer.used && (1..=MAX_ENTRIES).contains(&n_tokens)).then_some(CachedExperts {
            layer: layer.index,
            device: group.device,
            slots: &layer.table,
            misses,
        })
    }

    /// What stands for a weight on the device.
    pub fn twin(&self, weight: &Stored) -> Option<&Stored> {
        match self.roles.get(&weight.id())? {
            &Role::Matrices { layer, bank } => Some(&self.groups[self.layers[layer].group].banks[bank]),
            Role::Companion(twin) => Some(twin),
            Role::Table { .. } => None,
        }
    }
}
