//! From an architecture's name to its definition, and from that to a graph.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::CStr;

use anyhow::{Context, Result, bail, ensure};
use ggml_client::{Port, Tensor};

use crate::architectures::{ARCHITECTURES, Row};
use crate::blocks::{Pooler, Pooling};
use crate::scope::Declarations;
use crate::{
    CompressedKvLayer, GraphBuilder, Hparams, Input, KvLayer, MemoryNeeds, RecurrentLayer, Scope, Shard, Source,
    Traits, Weight, WeightSpec, folding,
};

/// Converters write these beside weights, for kernels and caches that may not be in use.
const OPTIONAL_SUFFIXES: [&str; 3] = [".input_scale", ".k_scale", ".v_scale"];

/// What a network makes of a ubatch. Both have a row for each output.
pub struct Output<'g> {
    pub hidden: Tensor<'g>,
    pub logits: Option<Tensor<'g>>,
}

pub trait Network: Send + Sync {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>) -> Output<'g>;

    /// How the hidden rows become embeddings.
    fn pooler(&self) -> &Pooler {
        Pooler::PLAIN
    }
}

/// What an architecture's builder returns.
pub(crate) type Assembled = Result<Box<dyn Network>>;

/// One of the architectures that llama.cpp names. The number is its `llm_arch`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Architecture(usize);

impl Architecture {
    pub fn count() -> usize {
        ARCHITECTURES.len()
    }

    pub fn from_ordinal(ordinal: usize) -> Option<Self> {
        (ordinal < Self::count()).then_some(Self(ordinal))
    }

    pub fn from_name(name: &str) -> Option<Self> {
        ARCHITECTURES.iter().position(|row| row.name.to_bytes() == name.as_bytes()).map(Self)
    }

    fn row(self) -> &'static Row {
        &ARCHITECTURES[self.0]
    }

    pub fn ordinal(self) -> usize {
        self.0
    }

    pub fn c_name(self) -> &'static CStr {
        self.row().name
    }

    pub fn name(self) -> &'static str {
        self.c_name().to_str().expect("the names are ASCII")
    }

    pub fn is_implemented(self) -> bool {
        self.row().build.is_some()
    }

    /// Whether one batch may hold both tokens and embeddings.
    pub fn takes_mixed_batches(self) -> bool {
        self.row().traits.supports_mixed_batch
    }

    /// The hyperparameters of a model of this architecture.
    pub fn hparams(self, source: &Source<'_>, n_vocab: usize) -> Result<Hparams> {
        let mut hparams = Hparams::read(source.keys, n_vocab)?;
        if let Some(adjust) = self.row().adjust_hparams {
            adjust(source, &mut hparams)?;
        }
        Ok(hparams)
    }

    /// Assembles the layers, or the MTP layers. Weights, shards and ignored names add to `all`.
    fn assemble(
        self,
        source: &Source<'_>,
        hparams: &Hparams,
        is_mtp: bool,
        all: &mut Declarations,
    ) -> Result<Definition> {
        let name = self.name();
        let build = self.row().build.with_context(|| format!("the architecture '{name}' is not supported"))?;
        let arch = self.row().traits;
        let n_embd_out = source.keys.optional("embedding_length_out")?.filter(|&it| it > 0).unwrap_or(hparams.n_embd);

        all.traits = Traits {
            n_embd_inp: hparams.n_embd,
            n_embd_out,
            is_mtp,
            arch,
            memory: MemoryNeeds {
                supports_rollback: arch.supports_rollback && hparams.causal,
                ..MemoryNeeds::default()
            },
            ..Traits::default()
        };
        let declarations = RefCell::new(std::mem::take(all));
        let model = Scope::new(source, hparams, &declarations);
        for block in hparams.n_layer..hparams.n_layer_all() {
            model.layer(block).ignore(&[""]);
        }
        let network = build(&model)?;
        let Declarations {
            weights,
            ignored,
            mut kv_layers,
            mut recurrent_layers,
            compressed_kv_layers,
            shards,
            mut traits,
        } = declarations.into_inner();
        all.weights = weights;
        all.ignored = ignored;
        all.shards = shards;
        if traits.memory.is_disabled {
            kv_layers.clear();
            recurrent_layers.clear();
        }
        traits.memory.is_recurrent = !recurrent_layers.is_empty() && kv_layers.is_empty();
        let has_other_state = !recurrent_layers.is_empty() || !traits.memory.compressions.is_empty();
        traits.memory.is_hybrid = has_other_state && !kv_layers.is_empty();
        if is_mtp {
            traits.draft.state_width = Some(traits.n_embd_out);
        }
        let n_cls_out = hparams.n_cls_out();
        Ok(Definition {
            network,
            weights: Vec::new(),
            shards: Vec::new(),
            kv_layers,
            recurrent_layers,
            compressed_kv_layers,
            traits,
            mtp: None,
            n_cls_out,
        })
    }

    /// Assembles the network, and checks that it accounts for every tensor of the source.
    pub fn define(self, source: &Source<'_>, hparams: &Hparams) -> Result<Definition> {
        let name = self.name();
        let has = |start: String| source.synthetic || source.tensors.keys().any(|tensor| tensor.starts_with(&start));
        let has_mtp = self.row().traits.supports_mtp
            && hparams.n_layer_nextn > 0
            && has(format!("blk.{}.nextn.", hparams.n_layer));
        // The MTP layers may come in a file of their own.
        let only_mtp = has_mtp && !has("blk.0.".into());
        let mut all = Declarations::default();
        let mut definition = self.assemble(source, hparams, only_mtp, &mut all)?;
        if has_mtp && !only_mtp && source.with_mtp {
            definition.mtp = Some(Box::new(self.assemble(source, hparams, true, &mut all)?));
        }
        let Declarations { mut weights, ignored, shards, .. } = all;

        let used: HashSet<&str> = weights.iter().map(|weight| weight.tensor.name.as_str()).collect();
        let expected = |tensor: &str| {
            used.contains(tensor)
                || ignored.iter().any(|start| tensor.starts_with(start))
                || OPTIONAL_SUFFIXES.iter().any(|suffix| tensor.ends_with(suffix))
        };
        if !source.synthetic
            && !only_mtp
            && let Some(stray) = source.tensors.keys().filter(|tensor| !expected(tensor)).min()
        {
            bail!("the tensor '{stray}' has no place in a '{name}' model with these settings");
        }
        let needs_q8_activations = needs_q8_activations(source, &weights)?;
        let folds = folding::declare(source, self.row().traits, &mut weights)?;
        for traits in [&mut definition.traits].into_iter().chain(definition.mtp.as_mut().map(|it| &mut it.traits)) {
            traits.needs_q8_activations = needs_q8_activations.clone();
            traits.folds = folds.clone();
        }
        Ok(Definition { weights, shards, ..definition })
    }
}

/// The weights that the file marks as unfit for activations of 4 bits.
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
    /// How the weights may be sharded under tensor parallelism.
    pub shards: Vec<Shard>,
    pub kv_layers: Vec<KvLayer>,
    pub recurrent_layers: Vec<RecurrentLayer>,
    pub compressed_kv_layers: Vec<CompressedKvLayer>,
    pub traits: Traits,
    /// The network of the MTP layers. Its weights are among this one's.
    pub mtp: Option<Box<Definition>>,
    /// How many scores rank pooling gives for a sequence.
    n_cls_out: usize,
}

/// The ways into and out of a graph.
pub struct Ports {
    pub inputs: Vec<Input>,
    /// `[n_vocab, outputs]`.
    pub logits: Option<Port>,
    /// A row for each output, or with pooling for each sequence.
    pub embeddings: Option<Port>,
    /// With mean pooling: the sum of each sequence's rows so far.
    pub sums: Option<Port>,
    /// What an encoder leaves for its decoder.
    pub encoded: Option<Port>,
    /// The inputs of the tapped layers, with a row for each token.
    pub taps: Vec<(usize, Port)>,
    /// The states that are handed over to a draft, in the caller's order.
    pub states: Option<Port>,
}

impl Definition {
    /// The tensors that a graph will most likely fit in.
    pub fn graph_size(&self) -> usize {
        1024 + 12 * self.weights.len()
    }

    fn embeddings<'g>(&self, builder: &GraphBuilder<'g>, hidden: Tensor<'g>) -> Tensor<'g> {
        let embeddings = self.network.pooler().apply(builder, hidden);
        // Without a classifier, the first values of an embedding would pass for scores.
        let has_classifier = || self.weights.iter().any(|weight| weight.tensor.name == "cls.output.weight");
        if builder.options.pooling == Pooling::Rank && embeddings.dim(0) != self.n_cls_out && !has_classifier() {
            builder.graph.fail("rank pooling needs a reranker, and this model has no classifier");
        }
        embeddings
    }

    pub fn build(&self, builder: GraphBuilder<'_>) -> Ports {
        let Output { hidden, logits } = self.network.forward(&builder);
        let options = builder.options;
        let for_decoder = self.traits.cross_attention && logits.is_none();
        let embeddings = if options.embeddings {
            Some(self.embeddings(&builder, hidden).output())
        } else {
            for_decoder.then(|| hidden.output())
        };
        let logits = if options.pools() { None } else { logits.map(Tensor::output) };
        hidden.emit();
        let encoded = for_decoder.then(|| hidden.output());
        Ports {
            inputs: builder.inputs.take(),
            logits,
            embeddings,
            sums: builder.sums.get(),
            encoded,
            taps: builder.taps.take(),
            states: builder.states.get(),
        }
    }
}
