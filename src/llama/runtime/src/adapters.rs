//! LoRA adapters and control vectors, which a context applies without changing the model.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use ggml_client::{Backing, BufferType, Stored, TensorSpec, Type};
use ggml_gguf::Header;
use llama_models::{Keys, LoraWeights, Site, Weight};

use crate::storage::{allocate, log_size, storages, synchronize, zeroed};
use crate::{Model, ModelFile};

/// A LoRA adapter: factors A and B for some of a model's matrices.
pub struct Lora {
    pub header: Header,
    /// For an activated LoRA (aLoRA): the invocation tokens, from which on it should apply.
    pub invocation_tokens: Vec<i32>,
    alpha: f32,
    /// By the index of the model's weight.
    factors: HashMap<usize, [Stored; 2]>,
}

/// Whether A and B multiply to a weight's shape. Those of the token embeddings are laid out for `get_rows`.
fn shapes_match(weight: [usize; 4], a: [usize; 4], b: [usize; 4], is_token_embd: bool) -> bool {
    let [inputs, outputs, experts, _] = weight;
    let rank = b[0];
    if is_token_embd {
        rank > 0 && a == [rank, outputs, 1, 1] && b == [rank, inputs, 1, 1]
    } else {
        rank > 0 && a == [inputs, rank, experts, 1] && b == [rank, outputs, experts, 1]
    }
}

impl Lora {
    pub fn load(model: &Model, file: ModelFile) -> Result<Self> {
        let body = model.allocated_body()?;
        let keys = Keys { header: &file.header, architecture: "" };
        let expected =
            [("general.type", "adapter"), ("adapter.type", "lora"), ("general.architecture", &model.architecture_name)];
        for (key, wanted) in expected {
            let found = keys.or(key, String::new())?;
            ensure!(found == wanted, "this is no LoRA adapter for the model: '{key}' is '{found}', not '{wanted}'");
        }
        let mut uses: HashMap<&str, Vec<usize>> = HashMap::new();
        for (index, weight) in body.definition.weights.iter().enumerate() {
            uses.entry(&weight.tensor.name).or_default().push(index);
        }

        let mut specs = Vec::new();
        let mut targets = Vec::new();
        for a in file.tensors().iter().map(|tensor| &tensor.spec) {
            let name = match a.name.rsplit_once(".lora_") {
                Some((name, "a")) if !name.is_empty() => name,
                Some((_, "a")) => continue,
                Some((name, "b")) => {
                    // It is loaded with its A, which must exist.
                    file.tensor(&format!("{name}.lora_a"))?;
                    continue;
                }
                _ if a.name.ends_with("_norm.weight") => continue,
                _ => bail!("the tensor '{}' is no factor of an adapter", a.name),
            };
            let b = &file.tensor(&format!("{name}.lora_b"))?.spec;
            let Some(mut indices) = uses.get(name).cloned() else {
                // The file may hold a matrix that nothing computes with, as in a layer that shares another's KV cache.
                let unused = model.file.tensor(name).ok();
                let unused = unused.with_context(|| format!("the model has no tensor '{name}' to adapt"))?;
                ensure!(
                    shapes_match(unused.spec.shape, a.shape, b.shape, false),
                    "the factors of '{name}' are for another model"
                );
                continue;
            };
            // A LoRA of the token embeddings does not reach an output matrix that is tied to it.
            let is_token_embd = name == "token_embd.weight";
            if is_token_embd {
                indices.retain(|&index| body.definition.weights[index].site == Site::Input);
                indices.retain(|&index| !model.traits.folds.contains_key(&Weight(index)));
            }
            let weight = &body.weights[*indices.first().with_context(|| format!("'{name}' cannot be adapted"))?];
            ensure!(
                shapes_match(weight.shape(), a.shape, b.shape, is_token_embd),
                "the factors of '{name}' are for another model"
            );
            let buffer_type =
                weight.storage().buffer_type().device().map_or_else(BufferType::cpu, |it| it.buffer_type());
            specs.extend([(buffer_type, a.clone()), (buffer_type, b.clone())]);
            targets.push(indices);
        }

        let tensors = allocate(&specs, Backing::Unfilled)?;
        for ((_, spec), tensor) in specs.iter().zip(&tensors) {
            let mut data = zeroed(tensor.bytes())?;
            file.read(file.tensor(&spec.name)?, 0, &mut data)?;
            tensor.write(0, &data);
        }
        synchronize(&tensors)?;
        for storage in storages(&tensors).iter() {
            log_size(storage.buffer_name(), "LoRA", storage.bytes());
        }
        let pairs = targets.into_iter().zip(tensors.as_chunks::<2>().0);
        Ok(Self {
            factors: pairs.flat_map(|(indices, pair)| indices.into_iter().map(|index| (index, pair.clone()))).collect(),
            alpha: keys.or("adapter.lora.alpha", 0.0)?,
            invocation_tokens: keys.list("adapter.alora.invocation_tokens")?.unwrap_or_default(),
            header: file.header,
        })
    }
}

/// The adapters that one context applies.
#[derive(Default)]
pub(crate) struct Adapters {
    loras: Vec<(Arc<Lora>, f32)>,
    /// The vector to add after a layer.
    control_vector: HashMap<usize, Stored>,
}

impl Adapters {
    pub fn has_loras(&self) -> bool {
        !self.loras.is_empty()
    }

    /// Returns whether anything changed.
    pub fn set_loras(&mut self, mut loras: Vec<(Arc<Lora>, f32)>) -> bool {
        loras.retain(|&(_, scale)| scale != 0.0);
        let identity = |(lora, scale): &(Arc<Lora>, f32)| (Arc::as_ptr(lora), *scale);
        let changed = !self.loras.iter().map(identity).eq(loras.iter().map(identity));
        self.loras = loras;
        changed
    }

    /// `vectors` has one for each layer from the second on.
    pub fn set_control_vector(&mut self, model: &Model, vectors: &[f32], layers: RangeInclusive<i32>) -> Result<()> {
        let body = model.allocated_body()?;
        let n_embd = model.hparams.n_embd;
        let listed = (1..model.hparams.n_layer).zip(vectors.chunks_exact(n_embd));
        let chosen: Vec<_> = listed.filter(|&(layer, _)| layers.contains(&(layer as i32))).collect();
        let spec = |&(layer, _): &(usize, &[f32])| {
            let buffer_type = body.devices.device_of(Site::Layer(layer)).buffer_type();
            (buffer_type, TensorSpec::new(format!("direction.{layer}"), Type::F32, [n_embd]))
        };
        let tensors = allocate(&chosen.iter().map(spec).collect::<Vec<_>>(), Backing::Unfilled)?;
        for ((_, vector), tensor) in chosen.iter().zip(&tensors) {
            tensor.write(0, vector);
        }
        synchronize(&tensors)?;
        self.control_vector = chosen.iter().map(|&(layer, _)| layer).zip(tensors).collect();
        Ok(())
    }

    pub fn lora_weights(&self, weight: Weight) -> Vec<LoraWeights<'_>> {
        let changes = self.loras.iter().filter_map(|(lora, scale)| {
            let [a, b] = lora.factors.get(&weight.0)?;
            let scale = if lora.alpha == 0.0 { *scale } else { scale * lora.alpha / b.shape()[0] as f32 };
            Some(LoraWeights { a, b, scale })
        });
        changes.collect()
    }

    pub fn control_vector(&self, layer: usize) -> Option<&Stored> {
        self.control_vector.get(&layer)
    }
}
