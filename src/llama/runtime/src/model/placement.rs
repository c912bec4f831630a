//! Choosing the kind of memory for each weight.
//!
//! No table says what a weight is for. A trial graph shows the nodes that read it, and each device is asked about those.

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

/// The batch that devices are asked about.
const TRIAL_ENTRIES: usize = 512;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Place {
    pub buffer_type: BufferType,
    /// Only some rows are read for a token, so the others need not be in memory.
    pub sparse: bool,
}

pub(super) struct Placement {
    /// One for each of the definition's weights.
    pub places: Vec<Place>,
    /// What repacking has left.
    pub budget: Budget,
}

/// Weights with no memory, and nothing else.
struct Trial(Vec<Stored>);

impl Host for Trial {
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

fn trial_graph(definition: &Definition, dims: &Hparams, trial: &Trial) -> Result<Graph> {
    let (rope, tapped_layers) = (RopeOptions::new(dims, &definition.traits, &Default::default()), Vec::new());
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
        for outline in stages.clone().map(|stage| GraphKey::for_prefill(stage, TRIAL_ENTRIES, TRIAL_ENTRIES)) {
            definition.build(GraphBuilder::new(graph, trial, &outline, &options, &definition.traits));
        }
        let further = definition.mtp.as_deref().or(Some(definition).filter(|it| it.traits.is_mtp));
        for (network, predictor) in further.into_iter().cycle().zip(0..dims.n_layer_nextn) {
            let outline = GraphKey::for_prefill(Stage::Decode, TRIAL_ENTRIES, TRIAL_ENTRIES);
            let options =
                Options { drafting: Drafting { mtp_layer: predictor, ..options.drafting }, ..options.clone() };
            network.build(GraphBuilder::new(graph, trial, &outline, &options, &network.traits));
        }
    };
    Ok(Graph::build(definition.graph_size(), describe)?.0)
}

/// A weight, with the nodes that read it.
struct Usage<'a> {
    spec: &'a WeightSpec,
    weight: &'a Stored,
    nodes: &'a [Tensor<'a>],
}

impl Usage<'_> {
    fn only_by(&self, ops: &[Op]) -> bool {
        let is_first = |node: &Tensor<'_>| node.sources().next().is_some_and(|first| first.is(self.weight));
        !self.nodes.is_empty() && self.nodes.iter().all(|node| ops.contains(&node.op()) && is_first(node))
    }

    fn is_matrix(&self) -> bool {
        self.only_by(&[Op::MUL_MAT, Op::MUL_MAT_ID])
    }

    fn suits(&self, buffer_type: BufferType) -> bool {
        buffer_type.device().is_some_and(|device| device.supports_with(self.nodes, self.weight, buffer_type))
    }
}

/// The memory for a weight, and the repacked memory that would be faster if there is room.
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
    /// Memory in which a matrix has a layout of its own.
    repacked: Vec<BufferType>,
}

impl Chooser<'_> {
    fn choose(&self, usage: &Usage<'_>) -> Choice {
        let name = &usage.spec.tensor.name;
        if usage.spec.constant.is_some() {
            return self.devices.home(usage.spec.site).buffer_type().into();
        }
        match self.overrides.iter().find(|(pattern, _)| pattern.find(name).is_some()) {
            Some(&(_, wanted)) if wanted != BufferType::cpu() => wanted.into(),
            Some(_) => self.on_host(usage),
            None => self.on_device(usage).map_or_else(|| self.on_host(usage), Choice::from),
        }
    }

    fn on_device(&self, usage: &Usage<'_>) -> Option<BufferType> {
        let device = Some(self.devices.home(usage.spec.site)).filter(|&home| home != self.devices.cpu)?;
        let split = self.devices.row_split(device).filter(|_| usage.is_matrix());
        let extra = device.extra_buffer_types().into_iter().filter(|_| usage.is_matrix());
        split.into_iter().chain([device.buffer_type()]).chain(extra).find(|&it| usage.suits(it))
    }

    fn on_host(&self, usage: &Usage<'_>) -> Choice {
        let plain = BufferType::cpu();
        if !usage.is_matrix() {
            return plain.into();
        }
        let helpers = Device::of_kind(Kind::ACCEL).map(Device::buffer_type);
        if let Some(helper) = helpers.filter(|&it| it != plain).find(|&it| usage.suits(it)) {
            return helper.into();
        }
        // A device fetches host weights for a large batch, which it cannot do once they are repacked.
        if self.params.devices.pin && !self.devices.accelerators.is_empty() {
            match self.devices.pinned() {
                Some(pinned) => return Choice::from(if self.mapped { plain } else { pinned }),
                None if usage.only_by(&[Op::MUL_MAT_ID]) => return plain.into(),
                None => {}
            }
        }
        Choice { buffer_type: plain, repacked: self.repacked.iter().copied().find(|&it| usage.suits(it)) }
    }
}

/// `budget` is told the bytes of the weights that stay in host memory.
pub(super) fn choose(
    definition: &Definition,
    dims: &Hparams,
    devices: &Devices,
    params: &LoadParams,
    mapped: bool,
    budget: impl FnOnce(usize) -> Budget,
) -> Result<Placement> {
    let specs: Vec<_> = definition.weights.iter().map(|weight| weight.tensor.clone()).collect();
    let trial = Trial(Storage::new(&specs, Backing::Nowhere)?.tensors().collect());
    let graph = trial_graph(definition, dims, &trial)?;
    let mut readers: HashMap<_, Vec<Tensor<'_>>> = trial.0.iter().map(|weight| (weight.as_ptr(), Vec::new())).collect();
    for node in graph.nodes() {
        node.sources().for_each(|source| _ = readers.get_mut(&source.as_ptr()).map(|nodes| nodes.push(node)));
    }
    let usages = definition.weights.iter().zip(&trial.0);
    let usages: Vec<_> =
        usages.map(|(spec, weight)| Usage { spec, weight, nodes: &readers[&weight.as_ptr()] }).collect();

    let compile = |(pattern, buffer_type): &(String, BufferType)| match regress::Regex::new(pattern) {
        Ok(pattern) => Ok((pattern, *buffer_type)),
        Err(error) => Err(anyhow!("the tensor override '{pattern}' is no regular expression: {error}")),
    };
    let chooser = Chooser {
        devices,
        params,
        mapped,
        overrides: params.overrides.iter().map(compile).collect::<Result<_>>()?,
        repacked: if params.devices.repack { devices.cpu.extra_buffer_types() } else { Vec::new() },
    };
    let choices: Vec<Choice> = usages.iter().map(|usage| chooser.choose(usage)).collect();

    // By name, so that a tied matrix counts once. A table that is left on disk does not count.
    let mut host_bytes = HashMap::new();
    for (usage, choice) in usages.iter().zip(&choices) {
        let is_on_disk = usage.spec.lazy && usage.weight.bytes() >= params.lazy_from;
        if choice.buffer_type.is_host() && !is_on_disk {
            host_bytes.insert(&usage.spec.tensor.name, usage.weight.bytes());
        }
    }
    Ok(repack_within(budget(host_bytes.values().sum()), &usages, &choices))
}

fn repack_within(mut budget: Budget, usages: &[Usage<'_>], choices: &[Choice]) -> Placement {
    let is_table = |at: usize| usages[at].only_by(&[Op::GET_ROWS]);
    let is_experts = |at: usize| usages[at].only_by(&[Op::MUL_MAT_ID]);
    let mut places: Vec<_> =
        (0..usages.len()).map(|at| Place { buffer_type: choices[at].buffer_type, sparse: is_table(at) }).collect();

    // Every token reads the dense matrices, so they have the first claim. A table follows the matrix tied to it.
    let mut order: Vec<usize> = (0..usages.len()).collect();
    order.sort_by_key(|&at| (is_table(at), is_experts(at)));
    let mut repacked = HashMap::new();
    for at in order {
        let usage = &usages[at];
        let name = &usage.spec.tensor.name;
        // When memory is short, the page cache keeps the experts that are used most, and copies would keep any.
        let wanted = choices[at].repacked.filter(|_| budget.model_fits || !is_experts(at));
        if let Some(&shared) = repacked.get(name)
            && (wanted == Some(shared) || is_table(at) && usage.suits(shared))
        {
            places[at].buffer_type = shared;
        } else if let Some(wanted) = wanted
            && budget.take(usage.weight.bytes())
        {
            places[at].buffer_type = wanted;
            repacked.insert(name, wanted);
        }
    }
    Placement { places, budget }
}
