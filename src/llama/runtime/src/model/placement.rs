//! Choosing the buffer type of each weight.
//!
//! No table says what a weight is for. A trial graph shows the nodes that read it, and each device is asked about
//! those.

use std::collections::HashMap;

use anyhow::{Result, anyhow};
use ggml_abi::ggml_backend_dev_type as Kind;
use ggml_client::{Backing, BufferType, Device, Graph, Op, Storage, Stored, Tensor};
use llama_models::blocks::Pooling;
use llama_models::{
    Definition, Drafting, GraphBuilder, GraphKey, Host, Hparams, KvLayerId, KvView, LoraWeights, Options, RopeOptions,
    Stage, StateSlot, Weight, WeightSpec,
};

use super::budget::Budget;
use super::{Devices, LoadParams};

/// The size of the ubatch that devices are asked about.
const TRIAL_N_TOKENS: usize = 512;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct WeightPlacement {
    pub buffer_type: BufferType,
    /// Only some rows are read for a token, so the others need not be in memory.
    pub sparse: bool,
}

pub(super) struct Placement {
    /// One for each of the definition's weights.
    pub weights: Vec<WeightPlacement>,
    /// What repacking has left.
    pub budget: Budget,
}

/// A graph host that has unallocated weights, and nothing else.
struct TrialHost(Vec<Stored>);

impl Host for TrialHost {
    fn weight(&self, weight: Weight) -> &Stored {
        &self.0[weight.0]
    }

    fn adapters(&self, _: Weight) -> Vec<LoraWeights<'_>> {
        Vec::new()
    }

    fn control_vector(&self, _: usize) -> Option<&Stored> {
        None
    }

    fn kv_layer(&self, _: KvLayerId) -> Option<KvView<'_>> {
        None
    }

    fn recurrent_state(&self, _: StateSlot) -> Option<&Stored> {
        None
    }

    fn layer_device(&self, _: usize) -> Option<Device> {
        None
    }
}

fn trial_graph(definition: &Definition, hparams: &Hparams, trial: &TrialHost) -> Result<Graph> {
    let rope = RopeOptions::new(hparams, &definition.traits, &Default::default());
    let tapped_layers = Vec::new();
    let options = Options {
        flash_attention: true,
        embeddings: true,
        pooling: Pooling::None,
        n_ctx_seq: 0,
        rope,
        tapped_layers,
        drafting: Default::default(),
    };
    let stages = [Stage::Decode, Stage::Encode].into_iter().take(1 + usize::from(definition.traits.arch.has_encoder));
    let describe = |graph: &Graph| {
        for key in stages.clone().map(|stage| GraphKey::for_prefill(stage, TRIAL_N_TOKENS, TRIAL_N_TOKENS)) {
            definition.build(GraphBuilder::new(graph, trial, &key, &options, &definition.traits));
        }
        let mtp = definition.mtp.as_deref().or(Some(definition).filter(|it| it.traits.is_mtp));
        for (network, mtp_layer) in mtp.into_iter().cycle().zip(0..hparams.n_layer_nextn) {
            let key = GraphKey::for_prefill(Stage::Decode, TRIAL_N_TOKENS, TRIAL_N_TOKENS);
            let options = Options { drafting: Drafting { mtp_layer, ..options.drafting }, ..options.clone() };
            network.build(GraphBuilder::new(graph, trial, &key, &options, &network.traits));
        }
    };
    Ok(Graph::build(definition.graph_size(), describe)?.0)
}

/// A weight, with the nodes that read it.
struct WeightUse<'a> {
    spec: &'a WeightSpec,
    weight: &'a Stored,
    nodes: &'a [Tensor<'a>],
}

impl WeightUse<'_> {
    fn is_only_read_by(&self, ops: &[Op]) -> bool {
        let is_first = |node: &Tensor<'_>| node.sources().next().is_some_and(|first| first.is(self.weight));
        !self.nodes.is_empty() && self.nodes.iter().all(|node| ops.contains(&node.op()) && is_first(node))
    }

    fn is_matrix(&self) -> bool {
        self.is_only_read_by(&[Op::MUL_MAT, Op::MUL_MAT_ID])
    }

    fn is_supported_in(&self, buffer_type: BufferType) -> bool {
        let Some(device) = buffer_type.device() else { return false };
        // SAFETY: the weight is one of the trial graph's, which never leave the thread that runs `choose`.
        unsafe { device.supports_with(self.nodes, self.weight, buffer_type) }
    }
}

/// The buffer type for a weight, and the repacking one that would be faster if there is room.
#[derive(Clone, Copy)]
struct Choice {
    buffer_type: BufferType,
    repacked: Option<BufferType>,
}

impl From<BufferType> for Choice {
    fn from(buffer_type: BufferType) -> Self {
        Self { buffer_type, repacked: None }
    }
}

struct Chooser<'a> {
    devices: &'a Devices,
    params: &'a LoadParams,
    mapped: bool,
    overrides: Vec<(regress::Regex, BufferType)>,
    /// The CPU's extra buffer types, which repack matrices.
    repacked: Vec<BufferType>,
}

impl Chooser<'_> {
    fn choose(&self, weight_use: &WeightUse<'_>) -> Choice {
        let name = &weight_use.spec.tensor.name;
        if weight_use.spec.constant.is_some() {
            return self.devices.device_of(weight_use.spec.site).buffer_type().into();
        }
        match self.overrides.iter().find(|(pattern, _)| pattern.find(name).is_some()) {
            Some(&(_, wanted)) if wanted != BufferType::cpu() => wanted.into(),
            Some(_) => self.on_host(weight_use),
            None => self.on_device(weight_use).map_or_else(|| self.on_host(weight_use), Choice::from),
        }
    }

    fn on_device(&self, weight_use: &WeightUse<'_>) -> Option<BufferType> {
        let device = Some(self.devices.device_of(weight_use.spec.site)).filter(|&device| device != self.devices.cpu)?;
        let mut candidates = vec![device.buffer_type()];
        if weight_use.is_matrix() {
            candidates.splice(..0, self.devices.row_split(device));
            candidates.extend(device.extra_buffer_types());
        }
        candidates.into_iter().find(|&it| weight_use.is_supported_in(it))
    }

    fn on_host(&self, weight_use: &WeightUse<'_>) -> Choice {
        let plain = BufferType::cpu();
        if !weight_use.is_matrix() {
            return plain.into();
        }
        let accel_types = Device::of_kind(Kind::ACCEL).map(Device::buffer_type);
        if let Some(accel_type) = accel_types.filter(|&it| it != plain).find(|&it| weight_use.is_supported_in(it)) {
            return accel_type.into();
        }
        // A device fetches host weights for a large batch, which it cannot do once they are repacked.
        if self.params.devices.use_pinned_memory && !self.devices.accelerators.is_empty() {
            match self.devices.pinned() {
                Some(pinned) => return Choice::from(if self.mapped { plain } else { pinned }),
                None if weight_use.is_only_read_by(&[Op::MUL_MAT_ID]) => return plain.into(),
                None => {}
            }
        }
        Choice {
            buffer_type: plain,
            repacked: self.repacked.iter().copied().find(|&it| weight_use.is_supported_in(it)),
        }
    }
}

/// `budget` is told the bytes of the weights that stay in host memory.
pub(super) fn choose(
    definition: &Definition,
    hparams: &Hparams,
    devices: &Devices,
    params: &LoadParams,
    mapped: bool,
    budget: impl FnOnce(usize) -> Budget,
) -> Result<Placement> {
    let specs: Vec<_> = definition.weights.iter().map(|weight| weight.tensor.clone()).collect();
    let trial = TrialHost(Storage::new(&specs, Backing::Unallocated)?.tensors().collect());
    let graph = trial_graph(definition, hparams, &trial)?;
    let mut readers: HashMap<_, Vec<Tensor<'_>>> = trial.0.iter().map(|weight| (weight.as_ptr(), Vec::new())).collect();
    for node in graph.nodes() {
        for source in node.sources() {
            if let Some(nodes) = readers.get_mut(&source.as_ptr()) {
                nodes.push(node);
            }
        }
    }
    let uses = definition.weights.iter().zip(&trial.0);
    let uses: Vec<_> =
        uses.map(|(spec, weight)| WeightUse { spec, weight, nodes: &readers[&weight.as_ptr()] }).collect();

    let compile = |(pattern, buffer_type): &(String, BufferType)| match regress::Regex::new(pattern) {
        Ok(pattern) => Ok((pattern, *buffer_type)),
        Err(error) => Err(anyhow!("the tensor override '{pattern}' is no regular expression: {error}")),
    };
    let chooser = Chooser {
        devices,
        params,
        mapped,
        overrides: params.tensor_buft_overrides.iter().map(compile).collect::<Result<_>>()?,
        repacked: if params.devices.use_extra_bufts { devices.cpu.extra_buffer_types() } else { Vec::new() },
    };
    let choices: Vec<Choice> = uses.iter().map(|weight_use| chooser.choose(weight_use)).collect();

    // By name, so that a tied matrix counts once. A table that is left on disk does not count.
    let mut host_bytes = HashMap::new();
    for (weight_use, choice) in uses.iter().zip(&choices) {
        let is_on_disk = weight_use.spec.lazy && weight_use.weight.bytes() >= params.lazy_from;
        if choice.buffer_type.is_host() && !is_on_disk {
            host_bytes.insert(&weight_use.spec.tensor.name, weight_use.weight.bytes());
        }
    }
    Ok(repack_within(budget(host_bytes.values().sum()), &uses, &choices))
}

fn repack_within(mut budget: Budget, uses: &[WeightUse<'_>], choices: &[Choice]) -> Placement {
    let is_table = |at: usize| uses[at].is_only_read_by(&[Op::GET_ROWS]);
    let is_experts = |at: usize| uses[at].is_only_read_by(&[Op::MUL_MAT_ID]);
    let mut weights: Vec<_> = (0..uses.len())
        .map(|at| WeightPlacement { buffer_type: choices[at].buffer_type, sparse: is_table(at) })
        .collect();

    // Every token reads the dense matrices, so they have the first claim. A table follows the matrix tied to it.
    let mut order: Vec<usize> = (0..uses.len()).collect();
    order.sort_by_key(|&at| (is_table(at), is_experts(at)));
    let mut repacked = HashMap::new();
    for at in order {
        let weight_use = &uses[at];
        let name = &weight_use.spec.tensor.name;
        // When memory is short, the page cache keeps the experts that are used most, and copies would keep any.
        let wanted = if budget.model_fits || !is_experts(at) { choices[at].repacked } else { None };
        if let Some(&shared) = repacked.get(name)
            && (wanted == Some(shared) || is_table(at) && weight_use.is_supported_in(shared))
        {
            weights[at].buffer_type = shared;
        } else if let Some(wanted) = wanted
            && budget.take(weight_use.weight.bytes(), wanted.alloc_size(weight_use.weight))
        {
            weights[at].buffer_type = wanted;
            repacked.insert(name, wanted);
        }
    }
    Placement { weights, budget }
}
