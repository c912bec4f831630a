//! Which layers are cached, and how the budget is divided.

use ggml_client::{Device, Graph, Storage, Stored, TensorSpec, Type};
use llama_models::Site;

use crate::model::Body;
use crate::storage::distinct;

/// In the order of a group's banks.
const MATRICES: [&str; 4] = ["ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"];

pub struct LayerWeights {
    pub index: usize,
    pub matrices: Vec<Stored>,
    /// Their biases and scales that lie on the host too.
    pub scales_and_biases: Vec<Stored>,
}

/// Layers of one device whose experts have the same types and shapes, and so can take each other's slots.
pub struct LayerGroup {
    pub device: Device,
    pub layers: Vec<LayerWeights>,
}

/// A layer group's share of the budget.
#[derive(Clone, Copy)]
pub struct BudgetShare {
    /// The device's share of the layers, and the sum of those of all devices that cache any.
    pub share: f64,
    pub all_shares: f64,
    /// The bytes of the layer group's experts, and of all that the device caches.
    pub bytes: usize,
    pub device_bytes: usize,
}

impl BudgetShare {
    pub fn of(self, budget: usize) -> usize {
        (budget as f64 * self.share / self.all_shares * self.bytes as f64 / self.device_bytes as f64) as usize
    }
}

pub fn expert_bytes(matrices: &Stored) -> usize {
    matrices.bytes() / matrices.shape()[2]
}

fn types_and_shapes(layer: &LayerWeights) -> Vec<(Type, [usize; 4])> {
    layer.matrices.iter().map(|it| (it.ty(), it.shape())).collect()
}

impl LayerGroup {
    /// Those of the first layer.
    pub fn matrices(&self) -> &[Stored] {
        &self.layers[0].matrices
    }

    pub fn n_expert(&self) -> usize {
        self.matrices()[0].shape()[2]
    }

    pub fn bytes(&self) -> usize {
        self.layers.len() * self.matrices().iter().map(Stored::bytes).sum::<usize>()
    }

    /// One for each matrix. A spare slot comes last, since some kernels read past the last expert.
    pub fn banks(&self, n_slots: usize) -> Vec<TensorSpec> {
        let bank = |matrices: &Stored| {
            let [inputs, outputs, ..] = matrices.shape();
            TensorSpec::new(format!("moe_cache.{}", matrices.name()), matrices.ty(), [inputs, outputs, n_slots + 1])
        };
        self.matrices().iter().map(bank).collect()
    }

    /// The most slots that fit in `budget` beside the zero slots.
    pub fn slots_within(&self, budget: usize, n_zero_slots: usize) -> usize {
        let alignment = self.device.buffer_type().alignment();
        let size = |n_slots: usize| -> usize {
            let padded = |it: &Stored| (expert_bytes(it) * (n_slots + n_zero_slots + 1)).next_multiple_of(alignment);
            self.matrices().iter().map(padded).sum()
        };
        (1..=self.layers.len() * self.n_expert()).take_while(|&n_slots| size(n_slots) <= budget).count()
    }

    /// Whether the device can multiply by such experts.
    pub fn is_supported(&self) -> ggml_client::Result<bool> {
        let banks = Storage::new(&self.banks(self.n_expert()), ggml_client::Backing::Unallocated)?;
        let suits = |graph: &Graph, bank: Stored| {
            let x = graph.input(Type::F32, [bank.shape()[0]]);
            let ids = graph.input(Type::I32, [1]);
            let node = graph.import(&bank).mul_mat_id(x, ids);
            // SAFETY: the bank was made in this function, so no other thread has it.
            unsafe { self.device.supports_with(&[node], &bank, self.device.buffer_type()) }
        };
        Ok(Graph::build(32, |graph| banks.tensors().all(|bank| suits(graph, bank)))?.1)
    }
}

/// The layers that belong to a device, and have all their experts in host memory.
pub fn layer_groups(body: &Body) -> Vec<LayerGroup> {
    let named = body.definition.weights.iter().zip(&body.weights);
    let named: std::collections::HashMap<_, _> = named.map(|(spec, it)| (&spec.tensor.name, it)).collect();
    let on_host = |weight: &Stored| weight.storage().buffer_type().is_host();
    let mut layer_groups: Vec<LayerGroup> = Vec::new();
    for index in 0..body.devices.n_layer_all() {
        let find = |kind: &'static str| {
            let named = &named;
            MATRICES
                .iter()
                .filter_map(move |name| named.get(&format!("blk.{index}.{name}.{kind}")))
                .map(|&it| it.clone())
        };
        let scales_and_biases = find("bias").chain(find("scale")).filter(on_host).collect();
        let layer = LayerWeights { index, matrices: find("weight").collect(), scales_and_biases };
        let device = body.devices.device_of(Site::Layer(index));
        if layer.matrices.is_empty() || !layer.matrices.iter().all(on_host) || device == body.devices.cpu {
            continue;
        }
        match layer_groups
            .iter_mut()
            .find(|it| it.device == device && types_and_shapes(&it.layers[0]) == types_and_shapes(&layer))
        {
            Some(layer_group) => layer_group.layers.push(layer),
            None => layer_groups.push(LayerGroup { device, layers: vec![layer] }),
        }
    }
    layer_groups
}

/// Devices divide the budget as they do the layers, and a device's layer groups all cache the same part of their
/// experts.
pub fn budget_shares(layer_groups: &[LayerGroup], share_of: impl Fn(Device) -> f64) -> Vec<BudgetShare> {
    let devices = distinct(layer_groups.iter().map(|layer_group| layer_group.device));
    let total: f64 = devices.iter().map(|&device| share_of(device)).sum();
    let budget_share = |layer_group: &LayerGroup| {
        let (share, all_shares) =
            if total > 0.0 { (share_of(layer_group.device), total) } else { (1.0, devices.len() as f64) };
        let device_bytes =
            layer_groups.iter().filter(|other| other.device == layer_group.device).map(LayerGroup::bytes).sum();
        BudgetShare { share, all_shares, bytes: layer_group.bytes(), device_bytes }
    };
    layer_groups.iter().map(budget_share).collect()
}
