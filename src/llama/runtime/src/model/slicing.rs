//! Tensor parallelism: which shard of each weight and of the KV cache a device holds.
//!
//! Blocks declare the axes (see [`llama_models::Shard`]). This file deals the heads and hidden units out to devices.

use std::collections::HashMap;

use ggml_client::{ShardSpec, TensorSpec};
use llama_models::{Definition, ShardAxis, ShardGroup, Site};

/// Kernels like a shard's width to be a multiple of this.
const ALIGNMENT: usize = 32;

/// Whole units for each device, in proportion. What is left over goes to different devices in different layers.
fn apportion(shares: &[f32], n_units: usize, layer: usize) -> Vec<usize> {
    let total: f64 = shares.iter().map(|&share| f64::from(share)).sum();
    let offset = ((layer % shares.len()) as f64 + 0.5) / shares.len() as f64;
    let mut counts = Vec::new();
    let mut sum = 0.0;
    let mut start = 0;
    for (index, &share) in shares.iter().enumerate() {
        sum += f64::from(share);
        let fraction = if total > 0.0 { sum / total } else { (index + 1) as f64 / shares.len() as f64 };
        let end = (fraction * n_units as f64 + offset) as usize;
        counts.push(end - start);
        start = end;
    }
    counts
}

/// A tensor to shard along an axis, which is made of segments of these lengths.
struct Cut {
    name: String,
    axis: usize,
    segments: Vec<usize>,
}

/// Where a group may be cut: between `n_parts` parts, and only at multiples of `alignment` of its `n_columns`.
#[derive(Clone, Copy)]
struct Granularity {
    n_parts: usize,
    n_columns: usize,
    alignment: usize,
}

impl Granularity {
    /// The most equal units that there can be.
    fn n_units(self) -> Option<usize> {
        let Self { n_parts, n_columns, alignment } = self;
        let fits = |n_units: usize| n_parts.is_multiple_of(n_units) && n_columns.is_multiple_of(n_units * alignment);
        (1..=n_parts.min(n_columns / alignment)).rev().find(|&n_units| fits(n_units))
    }
}

/// The tensors of one [`ShardGroup`].
#[derive(Default)]
struct Group {
    cuts: Vec<Cut>,
    addends: Vec<String>,
    granularity: Option<Granularity>,
}

impl Group {
    fn add(&mut self, tensor: &TensorSpec, axis: &ShardAxis) {
        let name = tensor.name.clone();
        match *axis {
            ShardAxis::Outputs { axis, ref segments } => self.cuts.push(Cut { name, axis, segments: segments.clone() }),
            ShardAxis::Inputs { n_parts } => {
                let n_columns = tensor.shape[0];
                let alignment = tensor.ty.block_len().max(ALIGNMENT);
                self.granularity = Some(Granularity { n_parts, n_columns, alignment });
                self.cuts.push(Cut { name, axis: 0, segments: vec![n_columns] });
            }
            ShardAxis::Addend => self.addends.push(name),
        }
    }

    /// Nothing is sharded unless all of the group can be.
    fn shard(self, shares: &[f32], layer: usize, specs: &mut HashMap<String, ShardSpec>) {
        let Some(granularity) = self.granularity else { return };
        let Some(n_units) = granularity.n_units() else { return };
        if self.cuts.iter().flat_map(|cut| &cut.segments).any(|len| !len.is_multiple_of(granularity.n_parts)) {
            return;
        }
        let counts = apportion(shares, n_units, layer);
        for Cut { name, axis, segments } in self.cuts {
            let shards = |len: &usize| counts.iter().map(|count| len / n_units * count).collect();
            specs.insert(name, ShardSpec::Sliced { axis, segments: segments.iter().map(shards).collect() });
        }
        for name in self.addends {
            specs.insert(name, ShardSpec::Addend);
        }
    }
}

/// The K and V tensors of a layer, if its heads have their own. `None` if the layer has no KV cache.
fn kv_cache_cuts(definition: &Definition, layer: usize) -> Option<Vec<Cut>> {
    let mut kv_layers = definition.kv_layers.iter().filter(|kv| kv.layer == layer).peekable();
    kv_layers.peek()?;
    let mut cuts = Vec::new();
    for kv in kv_layers.filter(|kv| !kv.is_indexer) {
        let Some(head_dim_v) = kv.head_dim_v else { continue };
        cuts.push(Cut { name: format!("cache_k_l{layer}"), axis: 0, segments: vec![kv.n_head_kv * kv.head_dim_k] });
        cuts.push(Cut { name: format!("cache_v_l{layer}"), axis: 0, segments: vec![kv.n_head_kv * head_dim_v] });
    }
    Some(cuts)
}

/// By tensor name. A tensor that is not listed is whole on every device.
pub(super) fn shard_specs(definition: &Definition, shares: &[f32]) -> HashMap<String, ShardSpec> {
    let mut groups: HashMap<ShardGroup, Group> = HashMap::new();
    for shard in &definition.shards {
        let weight = &definition.weights[shard.weight.0];
        if weight.site != Site::Input {
            groups.entry(shard.group).or_default().add(&weight.tensor, &shard.axis);
        }
    }
    let mut specs = HashMap::new();
    for (id, mut group) in groups {
        match id {
            // Attention without a KV cache stays whole.
            ShardGroup::Attention { layer } => {
                if let Some(cuts) = kv_cache_cuts(definition, layer) {
                    group.cuts.extend(cuts);
                    group.shard(shares, layer, &mut specs);
                }
            }
            ShardGroup::Ffn { layer, .. } => group.shard(shares, layer, &mut specs),
            // No sum follows, so the cut may be after any token.
            ShardGroup::Output => {
                let n_vocab = group.cuts[0].segments[0];
                group.granularity = Some(Granularity { n_parts: n_vocab, n_columns: n_vocab, alignment: 1 });
                group.shard(shares, 0, &mut specs);
            }
        }
    }
    specs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_go_in_proportion_and_the_odd_one_moves_with_the_layer() {
        assert_eq!([0, 1].map(|layer| apportion(&[3.0, 1.0], 8, layer)), [[6, 2], [6, 2]]);
        assert_eq!([0, 1].map(|layer| apportion(&[1.0, 1.0], 3, layer)), [[1, 2], [2, 1]]);
        assert_eq!([0, 1, 2].map(|layer| apportion(&[0.0; 3], 1, layer)), [[0, 0, 1], [0, 1, 0], [1, 0, 0]]);
        assert_eq!(apportion(&[1.0, 0.0, 1.0], 4, 2), [2, 0, 2]);
    }

    #[test]
    fn units_are_whole_heads_and_whole_quantization_blocks() {
        let n_units = |n_parts, n_columns, alignment| Granularity { n_parts, n_columns, alignment }.n_units();
        assert_eq!(n_units(8, 1024, 32), Some(8));
        assert_eq!(n_units(8, 1024, 256), Some(4));
        assert_eq!(n_units(2, 48, 32), None);
    }
}
