//! Choosing the kind of memory for each weight.
//!
//! No table says what a weight is for. A trial graph shows the nodes that read it, and each device is asked about those.

use std::collections::HashMap;

use anyhow::{Result, anyhow};
use ggml_abi::ggml_backend_dev_type as Kind;
use ggml_client::{Backing, BufferType, Device, Graph, Op, Storage, Stored, Tensor};
use llama_models::blocks::Pooling;
use llama_models::{
    CacheSlot, CacheView, Definition, Dimensions, Drafting, Host, LowRank, Options, Outline, Pass, RopeOptions, Stage,
    StateSlot, Weight, WeightSpec,
};

use super::{Devices, LoadParams};

/// The batch that devices are asked about.
const TRIAL_ENTRIES: usize = 512;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Place {
    pub buffer_type: BufferType,
    /// Only some rows are read for a token, so the others need not be in memory.
    pub sparse: bool,
}

/// Weights with no memory, and nothing else.
struct Trial(Vec<Stored>);

impl Host for Trial {
    fn weight(&self, weight: Weight) -> &Stored {
        &self.0[weight.0]
    }

    fn adapters(&self, _: Weight) -> Vec<LowRank<'_>> {
        Vec::new()
    }

    fn steering(&self, _: usize) -> Option<&Stored> {
        None
    }

    fn cache(&self, _: CacheSlot) -> Option<CacheView<'_>> {
        None
    }

    fn state(&self, _: StateSlot) -> Option<&Stored> {
        None
    }

    fn home(&self, _: usize) -> Option<Device> {
        None
    }
}

fn trial_graph(definition: &Definition, dims: &Dimensions, trial: &Trial) -> Result<Graph> {
    let (rope, tapped_layers) = (RopeOptions::new(dims, &definition.traits, &Default::default()), Vec::new());
    let options = Options {
        flash_attention: true,
        embeddings: true,
        pooling: Pooling::None,
        sequence_room: 0,
        rope,
        tapped_layers,
        drafting: Default::default(),
    };
    let stages = [Stage::Decode, Stage::Encode].into_iter().take(1 + usize::from(definition.traits.has_encoder));
    let describe = |graph: &Graph| {
        for outline in stages.clone().map(|stage| Outline::of_prompt(stage, TRIAL_ENTRIES, TRIAL_ENTRIES)) {
            definition.build(Pass::new(graph, trial, &outline, &options, &definition.traits));
        }
        let further = definition.predictor.as_deref().or(Some(definition).filter(|it| it.traits.predicts));
        for (network, predictor) in further.into_iter().cycle().zip(0..dims.next_token_layers) {
            let outline = Outline::of_prompt(Stage::Decode, TRIAL_ENTRIES, TRIAL_ENTRIES);
            let options = Options { drafting: Drafting { predictor, ..options.drafting }, ..options.clone() };
            network.build(Pass::new(graph, trial, &outline, &options, &network.traits));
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

struct Chooser<'a> {
    devices: &'a Devices,
    params: &'a LoadParams,
    mapped: bool,
    overrides: Vec<(regress::Regex, BufferType)>,
    /// Memory in which a matrix has a layout of its own.
    repacked: Vec<BufferType>,
    /// Repacked weights cannot be paged out, so they get no more than this.
    repack_room: usize,
}

impl Chooser<'_> {
    fn choose(&mut self, usage: &Usage<'_>) -> BufferType {
        let name = &usage.spec.tensor.name;
        if usage.spec.constant.is_some() {
            return self.devices.home(usage.spec.site).buffer_type();
        }
        match self.overrides.iter().find(|(pattern, _)| pattern.find(name).is_some()) {
            Some(&(_, wanted)) if wanted != BufferType::cpu() => wanted,
            Some(_) => self.on_host(usage),
            None => self.on_device(usage).unwrap_or_else(|| self.on_host(usage)),
        }
    }

    fn on_device(&self, usage: &Usage<'_>) -> Option<BufferType> {
        let device = Some(self.devices.home(usage.spec.site)).filter(|&home| home != self.devices.cpu)?;
        let split = self.devices.row_split(device).filter(|_| usage.is_matrix());
        let extra = device.extra_buffer_types().into_iter().filter(|_| usage.is_matrix());
        split.into_iter().chain([device.buffer_type()]).chain(extra).find(|&it| usage.suits(it))
    }

    fn on_host(&mut self, usage: &Usage<'_>) -> BufferType {
        let plain = BufferType::cpu();
        if !usage.is_matrix() {
            return plain;
        }
        let helpers = Device::of_kind(Kind::ACCEL).map(Device::buffer_type);
        if let Some(helper) = helpers.filter(|&it| it != plain).find(|&it| usage.suits(it)) {
            return helper;
        }
        // A device fetches host weights for a large batch, which it cannot do once they are repacked.
        if self.params.devices.pin && !self.devices.accelerators.is_empty() {
            match self.devices.pinned() {
                Some(pinned) => return if self.mapped { plain } else { pinned },
                None if usage.only_by(&[Op::MUL_MAT_ID]) => return plain,
                None => {}
            }
        }
        let room = self.repack_room.checked_sub(usage.weight.bytes());
        let repacked = room.zip(self.repacked.iter().copied().find(|&it| usage.suits(it)));
        repacked.map_or(plain, |(room, buffer_type)| {
            self.repack_room = room;
            buffer_type
        })
    }
}

/// A place for each of the definition's weights.
pub(super) fn choose(
    definition: &Definition,
    dims: &Dimensions,
    devices: &Devices,
    params: &LoadParams,
    mapped: bool,
) -> Result<Vec<Place>> {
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
    let mut chooser = Chooser {
        devices,
        params,
        mapped,
        overrides: params.overrides.iter().map(compile).collect::<Result<_>>()?,
        repacked: if params.devices.repack { devices.cpu.extra_buffer_types() } else { Vec::new() },
        repack_room: if mapped { devices.cpu.properties().free_bytes / 4 * 3 } else { usize::MAX },
    };

    // Every token reads the dense matrices, so they have the first claim on the room, and tables follow their twins.
    let mut order: Vec<usize> = (0..usages.len()).collect();
    order.sort_by_key(|&at| (usages[at].only_by(&[Op::GET_ROWS]), usages[at].only_by(&[Op::MUL_MAT_ID])));
    let mut places = vec![Place { buffer_type: BufferType::cpu(), sparse: false }; usages.len()];
    let mut repacked = HashMap::new();
    for at in order {
        let (usage, sparse) = (&usages[at], usages[at].only_by(&[Op::GET_ROWS]));
        let twin = repacked.get(&usage.spec.tensor.name).copied().filter(|&it| sparse && usage.suits(it));
        let buffer_type = twin.unwrap_or_else(|| chooser.choose(usage));
        if chooser.repacked.contains(&buffer_type) {
            repacked.insert(&usage.spec.tensor.name, buffer_type);
        }
        places[at] = Place { buffer_type, sparse };
    }
    Ok(places)
}
