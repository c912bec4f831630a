//! Tensor parallelism: which slice of each weight and cache a device holds.
//!
//! Attention is divided by heads and feed-forward blocks by hidden units, so that each block ends in one sum over the
//! devices. The output matrix is divided by tokens. All else is whole on every device.

use std::collections::HashMap;

use ggml_client::{ShardSpec, TensorSpec};
use llama_models::{Definition, KvLayer, Site};

/// Kernels like a slice's width to be a multiple of this.
const GRAIN: usize = 32;

/// Whole units for each device, in proportion. What is left over goes to different devices as `turn` changes.
fn apportion(shares: &[f32], n_units: usize, turn: usize) -> Vec<usize> {
    let total: f64 = shares.iter().map(|&share| f64::from(share)).sum();
    let offset = ((turn % shares.len()) as f64 + 0.5) / shares.len() as f64;
    let (mut sum, mut dealt) = (0.0, 0);
    let count = |(index, &share): (usize, &f32)| {
        sum += f64::from(share);
        let part = if total > 0.0 { sum / total } else { (index + 1) as f64 / shares.len() as f64 };
        let end = (part * n_units as f64 + offset) as usize;
        end - std::mem::replace(&mut dealt, end)
    };
    shares.iter().enumerate().map(count).collect()
}

/// A tensor, its axis, and the lengths of that axis's segments.
type Cut = (String, usize, Vec<usize>);

struct Slicer<'a> {
    shares: &'a [f32],
    weights: HashMap<&'a str, &'a TensorSpec>,
    spreads: HashMap<String, ShardSpec>,
}

impl Slicer<'_> {
    fn get(&self, name: &str) -> Option<&TensorSpec> {
        self.weights.get(name).copied()
    }

    fn whole_axis(&self, name: String, axis: usize) -> Option<Cut> {
        let len = self.get(&name)?.shape[axis];
        Some((name, axis, vec![len]))
    }

    /// The rows of a matrix and of its bias.
    fn rows(name: &str, segments: Vec<usize>) -> [Cut; 2] {
        [(format!("{name}.weight"), 1, segments.clone()), (format!("{name}.bias"), 0, segments)]
    }

    fn all_rows(&self, name: &str) -> impl Iterator<Item = Cut> + use<> {
        self.get(&format!("{name}.weight")).map(|it| Self::rows(name, vec![it.shape[1]])).into_iter().flatten()
    }

    /// Cuts tensors alike, between `n_parts` parts that each must stay together, such as heads. The columns of `last`
    /// are cut too, and decide how many parts make whole blocks. Nothing is cut unless all can be.
    fn cut(&mut self, mut cuts: Vec<Cut>, last: Option<&str>, n_parts: usize, turn: usize) {
        let last = last.and_then(|name| self.get(name));
        let (columns, grain) = last.map_or((n_parts, 1), |it| (it.shape[0], it.ty.block_len().max(GRAIN)));
        cuts.extend(last.map(|it| (it.name.clone(), 0, vec![columns])));
        let is_even = |n_units: &usize| n_parts.is_multiple_of(*n_units) && columns.is_multiple_of(n_units * grain);
        let Some(n_units) = (1..=n_parts.min(columns / grain)).rev().find(is_even) else { return };
        if cuts.iter().flat_map(|(.., segments)| segments).any(|len| !len.is_multiple_of(n_parts)) {
            return;
        }
        let counts = apportion(self.shares, n_units, turn);
        for (name, axis, segments) in cuts {
            let slices = |len: &usize| counts.iter().map(|count| len / n_units * count).collect();
            self.spreads.insert(name, ShardSpec::Sliced { axis, segments: segments.iter().map(slices).collect() });
        }
    }

    fn attention(&mut self, cache: &KvLayer) {
        let (layer, keys) = (cache.layer, cache.n_head_kv * cache.head_dim_k);
        let name = |part: &str| format!("blk.{layer}.attn_{part}");
        let mut cuts: Vec<Cut> = ["q", "q_b", "gate"].iter().flat_map(|part| self.all_rows(&name(part))).collect();
        cuts.extend(self.whole_axis(name("sinks.weight"), 0));
        let n_parts = match (cache.head_dim_v.map(|size| cache.n_head_kv * size), self.get(&name("k_b.weight"))) {
            // All heads of latent attention read one small cache, so every device has that.
            (_, Some(by_head)) => {
                cuts.extend(["k_b.weight", "v_b.weight"].iter().filter_map(|part| self.whole_axis(name(part), 2)));
                by_head.shape[2]
            }
            (Some(values), None) => {
                let fused = self.get(&name("qkv.weight")).and_then(|it| it.shape[1].checked_sub(keys + values));
                if fused.is_none() && self.get(&name("k.weight")).is_none_or(|it| it.shape[1] != keys) {
                    return;
                }
                cuts.extend(
                    fused.into_iter().flat_map(|queries| Self::rows(&name("qkv"), vec![queries, keys, values])),
                );
                cuts.extend(["k", "v"].iter().flat_map(|part| self.all_rows(&name(part))));
                cuts.extend(
                    [("k", keys), ("v", values)].map(|(part, len)| (format!("cache_{part}_l{layer}"), 0, vec![len])),
                );
                cache.n_head_kv
            }
            (None, None) => return,
        };
        self.cut(cuts, Some(&name("output.weight")), n_parts, layer);
    }

    fn feed_forward(&mut self, layer: usize, suffix: &str) {
        let name = |part: &str| format!("blk.{layer}.ffn_{part}{suffix}");
        let down = name("down") + ".weight";
        let Some(hidden) = self.get(&down).map(|it| it.shape[0]).filter(|&hidden| hidden > 0) else { return };
        let rows = |part: &&str| {
            let rows = self.get(&(name(part) + ".weight"))?.shape[1];
            Some(Self::rows(&name(part), if rows == 2 * hidden { vec![hidden; 2] } else { vec![rows] }))
        };
        self.cut(["gate", "up", "gate_up"].iter().filter_map(rows).flatten().collect(), Some(&down), hidden, layer);
        if suffix == "_exps" && self.spreads.contains_key(&down) {
            self.spreads.insert(name("down") + ".bias", ShardSpec::Addend);
        }
    }
}

/// By the tensors' names.
pub(super) fn spreads(definition: &Definition, n_blocks: usize, shares: &[f32]) -> HashMap<String, ShardSpec> {
    let on_devices = definition.weights.iter().filter(|weight| weight.site != Site::Input);
    let weights = on_devices.map(|weight| (weight.tensor.name.as_str(), &weight.tensor)).collect();
    let mut slicer = Slicer { shares, weights, spreads: HashMap::new() };
    definition.kv_layers.iter().for_each(|cache| slicer.attention(cache));
    for layer in 0..n_blocks {
        ["", "_exps", "_shexp", "_chexps"].iter().for_each(|suffix| slicer.feed_forward(layer, suffix));
    }
    if let Some(name) = ["output", "token_embd"].into_iter().find(|name| slicer.all_rows(name).next().is_some()) {
        let n_tokens = slicer.weights[format!("{name}.weight").as_str()].shape[1];
        let mut cuts: Vec<Cut> = slicer.all_rows(name).collect();
        cuts[1].0 = "output.bias".into();
        slicer.cut(cuts, None, n_tokens, 0);
    }
    slicer.spreads
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_go_in_proportion_and_the_odd_one_in_turn() {
        assert_eq!([0, 1].map(|turn| apportion(&[3.0, 1.0], 8, turn)), [[6, 2], [6, 2]]);
        assert_eq!([0, 1].map(|turn| apportion(&[1.0, 1.0], 3, turn)), [[1, 2], [2, 1]]);
        assert_eq!([0, 1, 2].map(|turn| apportion(&[0.0; 3], 1, turn)), [[0, 0, 1], [0, 1, 0], [1, 0, 0]]);
        assert_eq!(apportion(&[1.0, 0.0, 1.0], 4, 2), [2, 0, 2]);
    }
}
