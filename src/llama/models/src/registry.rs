//! From an architecture's name to its definition, and from that to a graph.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use ggml_client::{Port, Tensor};

use crate::architectures::{NAMES, PREDICTING, REVERSIBLE, UNMIXED, adjust_dimensions, implemented};
use crate::blocks::{Pooler, Pooling};
use crate::scope::Declarations;
use crate::{
    ArchTraits, CompressedKvLayer, GraphBuilder, Hparams, Input, KvLayer, MemoryNeeds, RecurrentLayer, Scope, Source,
    Traits, Weight, WeightSpec, folding,
};

/// Converters write these beside weights, for kernels and caches that may not be in use.
const OPTIONAL_SUFFIXES: [&str; 3] = [".input_scale", ".k_scale", ".v_scale"];

/// What a network makes of a micro-batch. Both have a row for each output.
pub struct Output<'g> {
    pub hidden: Tensor<'g>,
    pub logits: Option<Tensor<'g>>,
}

pub trait Network: Send + Sync {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>) -> Output<'g>;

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

    /// The sizes of a model of this architecture.
    pub fn hparams(self, source: &Source<'_>, vocab: usize) -> Result<Hparams> {
        let mut dims = Hparams::read(source.keys, vocab)?;
        adjust_dimensions(self.name(), source, &mut dims)?;
        Ok(dims)
    }

    /// Assembles the layers, or the blocks that predict further tokens. Weights and ignored names add to `all`.
    fn assemble(
        self,
        source: &Source<'_>,
        dims: &Hparams,
        predicts: bool,
        all: &mut Declarations,
    ) -> Result<Definition> {
        let name = self.name();
        let entry = implemented().find(|(known, _)| *known == name);
        let (_, assemble) = entry.with_context(|| format!("the architecture '{name}' is not supported"))?;
        let output_width = source.keys.optional("embedding_length_out")?.filter(|&it| it > 0).unwrap_or(dims.n_embd);
        let reversible = REVERSIBLE.contains(&name) && dims.causal;
        let is_diffusion = ["dream", "llada", "llada-moe", "rnd1"].contains(&name);
        all.traits = Traits {
            n_embd_inp: dims.n_embd,
            n_embd_out: output_width,
            is_mtp: predicts,
            arch: ArchTraits {
                has_encoder: ["t5", "t5encoder", "eagle3", "dflash"].contains(&name),
                has_decoder: name != "t5encoder",
                is_diffusion,
                is_bidirectional: is_diffusion || ["gemma-embedding", "gemma-embedding2"].contains(&name),
                supports_flash_attn: !["grok", "wavtokenizer-dec"].contains(&name),
                overflows_f16: [
                    "mistral4", "glm4", "glm4moe", "jais2", "nemotron", "mellum", "flint", "laguna", "maple",
                ]
                .contains(&name),
                ..ArchTraits::DECODER
            },
            memory: MemoryNeeds { supports_rollback: reversible, ..MemoryNeeds::default() },
            ..Traits::default()
        };
        let declarations = RefCell::new(std::mem::take(all));
        let model = Scope::new(source, dims, &declarations);
        (dims.n_layer..dims.n_layer_all()).for_each(|block| model.layer(block).ignore(&[""]));
        let network = assemble(&model)?;
        let Declarations { weights, ignored, mut caches, mut states, summaries, mut traits } =
            declarations.into_inner();
        (all.weights, all.ignored) = (weights, ignored);
        if traits.memory.is_disabled {
            (caches, states) = Default::default();
        }
        traits.memory.is_recurrent = !states.is_empty() && caches.is_empty();
        traits.memory.is_hybrid = !(states.is_empty() && traits.memory.compressions.is_empty() || caches.is_empty());
        if predicts {
            traits.draft.state_width = Some(traits.n_embd_out);
        }
        let n_cls_out = dims.n_cls_out();
        Ok(Definition {
            network,
            weights: Vec::new(),
            kv_layers: caches,
            recurrent_layers: states,
            compressed_kv_layers: summaries,
            traits,
            mtp: None,
            n_cls_out,
        })
    }

    /// Assembles the network, and checks that it accounts for every tensor of the source.
    pub fn define(self, source: &Source<'_>, dims: &Hparams) -> Result<Definition> {
        let name = self.name();
        let has = |start: String| source.synthetic || source.tensors.keys().any(|tensor| tensor.starts_with(&start));
        let predicts =
            PREDICTING.contains(&name) && dims.n_layer_nextn > 0 && has(format!("blk.{}.nextn.", dims.n_layer));
        // The blocks that predict further tokens may come in a file of their own.
        let only_predicts = predicts && !has("blk.0.".into());
        let mut all = Declarations::default();
        let mut definition = self.assemble(source, dims, only_predicts, &mut all)?;
        if predicts && !only_predicts && source.with_mtp {
            definition.mtp = Some(Box::new(self.assemble(source, dims, true, &mut all)?));
        }
        let Declarations { mut weights, ignored, .. } = all;

        let used: HashSet<&str> = weights.iter().map(|weight| weight.tensor.name.as_str()).collect();
        let expected = |tensor: &str| {
            used.contains(tensor)
                || ignored.iter().any(|start| tensor.starts_with(start))
                || OPTIONAL_SUFFIXES.iter().any(|suffix| tensor.ends_with(suffix))
        };
        if let Some(stray) =
            source.tensors.keys().filter(|tensor| !source.synthetic && !only_predicts && !expected(tensor)).min()
        {
            bail!("the tensor '{stray}' has no place in a '{name}' model with these settings");
        }
        let (needs_q8_activations, folds) =
            (needs_q8_activations(source, &weights)?, folding::declare(source, &mut weights)?);
        for traits in [&mut definition.traits].into_iter().chain(definition.mtp.as_mut().map(|it| &mut it.traits)) {
            (traits.needs_q8_activations, traits.folds) = (needs_q8_activations.clone(), folds.clone());
        }
        Ok(Definition { weights, ..definition })
    }
}

/// The weights that the file marks as unfit for inputs of 4 bits.
fn needs_q8_activations(source: &Source<'_>, weights: &[WeightSpec]) -> Result<HashSet<Weight>> {
    let Some(names) = source.keys.list::<String>("general.tensor_extra.name")? else { return Ok(HashSet::new()) };
    let fit: Vec<bool> = source.keys.required_list("general.tensor_extra.prec_a4")?;
    ensure!(fit.len() == names.len(), "the arrays in 'general.tensor_extra' differ in length");
    let unfit: HashSet<&String> = names.iter().zip(fit).filter_map(|(name, fit)| (!fit).then_some(name)).collect();
    Ok((0..weights.len()).filter(|&at| unfit.contains(&weights[at].tensor.name)).map(Weight).collect())
}

/// A network, and what it needs.
pub struct Definition {
    network: Box<dyn Network>,
    /// A tensor is listed once for each use, since uses may lie on different devices.
    pub weights: Vec<WeightSpec>,
    pub kv_layers: Vec<KvLayer>,
    pub recurrent_layers: Vec<RecurrentLayer>,
    pub compressed_kv_layers: Vec<CompressedKvLayer>,
    pub traits: Traits,
    /// The network that predicts further tokens. Its weights are among this one's.
    pub mtp: Option<Box<Definition>>,
    /// How many scores rank pooling gives for a sequence.
    n_cls_out: usize,
}

/// The ways into and out of a graph.
pub struct Ports {
    pub inputs: Vec<Input>,
    /// `[vocabulary, outputs]`.
    pub logits: Option<Port>,
    /// A row for each output, or with pooling for each slice.
    pub embeddings: Option<Port>,
    /// With mean pooling: for each slice, the sum of its sequence's rows so far.
    pub sums: Option<Port>,
    /// What an encoder leaves for its decoder.
    pub encoded: Option<Port>,
    /// The inputs of the tapped layers, with a row for each entry.
    pub taps: Vec<(usize, Port)>,
    /// The states that are handed over to a draft, in the caller's order.
    pub states: Option<Port>,
}

impl Definition {
    /// The tensors that a graph will most likely fit in.
    pub fn graph_size(&self) -> usize {
        1024 + 12 * self.weights.len()
    }

    fn embeddings<'g>(&self, pass: &GraphBuilder<'g>, hidden: Tensor<'g>) -> Tensor<'g> {
        let embeddings = self.network.pooler().apply(pass, hidden);
        // Without a classifier, the first values of an embedding would pass for scores.
        let has_classifier = || self.weights.iter().any(|weight| weight.tensor.name == "cls.output.weight");
        if pass.options.pooling == Pooling::Rank && embeddings.dim(0) != self.n_cls_out && !has_classifier() {
            pass.graph.fail("rank pooling needs a reranker, and this model has no classifier");
        }
        embeddings
    }

    pub fn build(&self, pass: GraphBuilder<'_>) -> Ports {
        let Output { hidden, logits } = self.network.forward(&pass);
        let options = pass.options;
        let for_decoder = self.traits.cross_attention && logits.is_none();
        let embeddings = match options.embeddings {
            true => Some(self.embeddings(&pass, hidden).output()),
            false => for_decoder.then(|| hidden.output()),
        };
        let logits = logits.filter(|_| !options.pools()).map(Tensor::output);
        hidden.emit();
        let encoded = for_decoder.then(|| hidden.output());
        Ports {
            inputs: pass.inputs.take(),
            logits,
            embeddings,
            sums: pass.sums.get(),
            encoded,
            taps: pass.taps.take(),
            states: pass.states.get(),
        }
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
        assert!([UNMIXED, PREDICTING, REVERSIBLE].concat().iter().all(|name| ordinal(name).is_some()));
    }
}
