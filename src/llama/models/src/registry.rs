//! From an architecture's name to its definition, and from that to a graph.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::sync::LazyLock;

use anyhow::{Context, Result, bail};
use ggml_client::{Port, Tensor};

use crate::architectures::{NAMES, UNMIXED, implemented};
use crate::blocks::{Pooler, Pooling};
use crate::scope::Declarations;
use crate::{CacheLayer, Dimensions, Input, Pass, Scope, Source, StateLayer, Traits, WeightSpec};

/// Converters write these beside weights, for kernels and caches that may not be in use.
const OPTIONAL_SUFFIXES: [&str; 3] = [".input_scale", ".k_scale", ".v_scale"];

/// What a network makes of a micro-batch. Both have a row for each output.
pub struct Output<'g> {
    pub hidden: Tensor<'g>,
    pub logits: Option<Tensor<'g>>,
}

pub trait Network: Send + Sync {
    fn forward<'g>(&self, pass: &Pass<'g>) -> Output<'g>;

    /// How the hidden rows become embeddings.
    fn pooler(&self) -> &Pooler {
        Pooler::PLAIN
    }
}

/// One of the architectures that llama.cpp names. The number is its `llm_arch`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Architecture(usize);

fn names() -> &'static [CString] {
    static LIST: LazyLock<Vec<CString>> =
        LazyLock::new(|| NAMES.split_whitespace().filter_map(|name| CString::new(name).ok()).collect());
    &LIST
}

impl Architecture {
    pub fn count() -> usize {
        names().len()
    }

    pub fn from_ordinal(ordinal: usize) -> Option<Self> {
        (ordinal < Self::count()).then_some(Self(ordinal))
    }

    pub fn from_name(name: &str) -> Option<Self> {
        names().iter().position(|known| known.to_bytes() == name.as_bytes()).map(Self)
    }

    pub fn ordinal(self) -> usize {
        self.0
    }

    pub fn c_name(self) -> &'static CStr {
        &names()[self.0]
    }

    pub fn name(self) -> &'static str {
        self.c_name().to_str().expect("the names are ASCII")
    }

    pub fn is_implemented(self) -> bool {
        implemented().any(|(known, _)| *known == self.name())
    }

    /// Whether one batch may hold both tokens and vectors.
    pub fn takes_mixed_batches(self) -> bool {
        !UNMIXED.contains(&self.name())
    }

    /// Assembles the network, and checks that it accounts for every tensor of the source.
    pub fn define(self, source: &Source<'_>, dims: &Dimensions) -> Result<Definition> {
        let name = self.name();
        let entry = implemented().find(|(known, _)| *known == name);
        let (_, assemble) = entry.with_context(|| format!("the architecture '{name}' is not supported"))?;
        let output_width = source.keys.optional("embedding_length_out")?.filter(|&it| it > 0).unwrap_or(dims.width);
        let traits = Traits { input_width: dims.width, output_width, ..Traits::default() };
        let declarations = RefCell::new(Declarations { traits, ..Declarations::default() });
        let model = Scope::new(source, dims, &declarations);
        (dims.layers..dims.blocks()).for_each(|block| model.layer(block).ignore(&[""]));
        let network = assemble(&model)?;
        let Declarations { weights, ignored, caches, states, mut traits } = declarations.into_inner();
        traits.recurrent = !states.is_empty() && caches.is_empty();
        traits.hybrid = !states.is_empty() && !caches.is_empty();

        let used: HashSet<&str> = weights.iter().map(|weight| weight.tensor.name.as_str()).collect();
        let expected = |tensor: &str| {
            used.contains(tensor)
                || ignored.iter().any(|start| tensor.starts_with(start))
                || OPTIONAL_SUFFIXES.iter().any(|suffix| tensor.ends_with(suffix))
        };
        if let Some(stray) = source.tensors.keys().filter(|tensor| !source.synthetic && !expected(tensor)).min() {
            bail!("the tensor '{stray}' has no place in a '{name}' model with these settings");
        }
        Ok(Definition { network, weights, caches, states, traits })
    }
}

/// A network, and what it needs.
pub struct Definition {
    network: Box<dyn Network>,
    /// A tensor is listed once for each use, since uses may lie on different devices.
    pub weights: Vec<WeightSpec>,
    pub caches: Vec<CacheLayer>,
    pub states: Vec<StateLayer>,
    pub traits: Traits,
}

/// The ways into and out of a graph.
pub struct Ports {
    pub inputs: Vec<Input>,
    /// `[vocabulary, outputs]`.
    pub logits: Option<Port>,
    /// A row for each output, or with pooling for each slice.
    pub embeddings: Option<Port>,
    /// What an encoder leaves for its decoder.
    pub encoded: Option<Port>,
    /// The inputs of the tapped layers, with a row for each entry.
    pub taps: Vec<(usize, Port)>,
}

impl Definition {
    /// The tensors that a graph will most likely fit in.
    pub fn graph_size(&self) -> usize {
        1024 + 12 * self.weights.len()
    }

    pub fn build(&self, pass: Pass<'_>) -> Ports {
        let Output { hidden, logits } = self.network.forward(&pass);
        let options = pass.options;
        let for_decoder = self.traits.cross_attention && logits.is_none();
        let pooled = options.embeddings && options.pooling != Pooling::None;
        let embeddings = match options.embeddings {
            true => Some(self.network.pooler().apply(&pass, hidden).output()),
            false => for_decoder.then(|| hidden.output()),
        };
        let logits = logits.filter(|_| !pooled).map(Tensor::output);
        hidden.emit();
        let encoded = for_decoder.then(|| hidden.output());
        Ports { inputs: pass.inputs.take(), logits, embeddings, encoded, taps: pass.taps.take() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinals_are_those_of_llm_arch() {
        let ordinal = |name| Architecture::from_name(name).map(Architecture::ordinal);
        assert_eq!(
            [ordinal("clip"), ordinal("llama"), ordinal("gpt2"), ordinal("lama")],
            [Some(0), Some(1), Some(7), None]
        );
        assert!(UNMIXED.iter().all(|name| ordinal(name).is_some()));
    }
}
