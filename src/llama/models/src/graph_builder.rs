//! Building one graph: what blocks may ask of the runtime, and how they declare inputs.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt::Display;

use ggml_client::{Device, Element, Graph, Port, Scheduler, Stored, Tensor};

use crate::blocks::{CachedExperts, Pooling, RowSum};
use crate::{
    Carried, CompressedKvLayerId, DeviceTable, Drafting, Encoded, History, KvLayerId, RopeOptions, SeqGroup, Span,
    StateSlot, TargetTensor, Traits, Ubatch, Weight,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Encode,
    Decode,
}

/// What a micro-batch's entries are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputKind {
    Tokens,
    Embeddings,
    Mixed,
}

/// All that a graph depends on, of a micro-batch and the memory. Runs with equal outlines share one graph.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GraphKey {
    pub stage: Stage,
    pub input_kind: InputKind,
    pub carried: Carried,
    pub n_tokens: usize,
    pub n_outputs: usize,
    pub groups: Vec<SeqGroup>,
    /// For each cache.
    pub spans: Vec<Vec<Span>>,
    /// The rows that the encoder left.
    pub n_encoded: usize,
}

impl GraphKey {
    /// So many tokens of one sequence, with no cache, and as many rows from an encoder.
    pub fn for_prefill(stage: Stage, n_tokens: usize, n_outputs: usize) -> Self {
        let groups = vec![SeqGroup { first: 0, n_seqs: 1, n_seq_tokens: n_tokens }];
        let (feed, carried) = (InputKind::Tokens, Carried::Nothing);
        Self { stage, input_kind: feed, carried, n_tokens, n_outputs, groups, spans: Vec::new(), n_encoded: n_tokens }
    }
}

/// All that a graph depends on, of its context's settings.
#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    pub flash_attention: bool,
    pub embeddings: bool,
    pub pooling: Pooling,
    /// The positions that one sequence has room for.
    pub n_ctx_seq: usize,
    pub rope: RopeOptions,
    /// The layers whose inputs the caller wants. One past the last stands for the last one's output.
    pub tapped_layers: Vec<usize>,
    pub drafting: Drafting,
}

impl Options {
    /// Whether a batch gives one embedding for each sequence.
    pub fn pools(&self) -> bool {
        self.embeddings && self.pooling != Pooling::None
    }
}

/// One adapter's change to a weight: `scale * b * a`.
pub struct LoraWeights<'a> {
    pub a: &'a Stored,
    pub b: &'a Stored,
    pub scale: f32,
}

/// One layer's part of a cache.
pub struct KvView<'a> {
    /// Which cache: an index into [`GraphKey::spans`].
    pub cache: usize,
    /// Both are `[heads * size, cells, streams]`.
    pub keys: &'a Stored,
    pub values: Option<&'a Stored>,
    /// In each stream of values, the cells are the innermost dimension.
    pub transposed: bool,
    /// Hadamard matrices that spread outliers before keys and values are quantized.
    pub key_rotation: Option<&'a Stored>,
    pub value_rotation: Option<&'a Stored>,
}

/// One layer's summaries.
pub struct CompressedKvView<'a> {
    /// `[width, rows, sequences]`.
    pub rows: &'a Stored,
    /// The ingredients of the last tokens, `[width, ring, sequences]`. A token's row is its position modulo `ring`.
    pub compressor_states: [&'a Stored; 2],
    pub rotation: Option<&'a Stored>,
}

/// What the runtime offers while a graph is built.
pub trait Host {
    fn weight(&self, weight: Weight) -> &Stored;

    fn adapters(&self, weight: Weight) -> Vec<LoraWeights<'_>>;

    /// The control vector to add after a layer.
    fn control_vector(&self, layer: usize) -> Option<&Stored>;

    /// `None` if this graph keeps nothing.
    fn kv_layer(&self, slot: KvLayerId) -> Option<KvView<'_>>;

    /// The table that a slot is a part of, as `[width, rows]`. Each sequence has a run of rows: its state, and
    /// then those that it can be taken back to.
    fn recurrent_state(&self, slot: StateSlot) -> Option<&Stored>;

    /// The device that a layer's nodes should stay on, where the scheduler might choose a neighbour's.
    fn layer_device(&self, layer: usize) -> Option<Device>;

    /// The cache to read the experts of these matrices from, when so many are used by each of so many entries.
    fn cached_experts(&self, _: Weight, _: [usize; 2]) -> Option<CachedExperts<'_>> {
        None
    }

    /// What stands for a weight of those experts on the cache's device.
    fn cached_weight(&self, _: Weight) -> Option<&Stored> {
        None
    }

    fn compressed_kv(&self, _: CompressedKvLayerId) -> Option<CompressedKvView<'_>> {
        None
    }

    fn device_table(&self, _: DeviceTable) -> Option<&Stored> {
        None
    }

    fn target_tensor(&self, _: TargetTensor) -> Option<&Stored> {
        None
    }
}

/// What the memory knows once a micro-batch has its cells.
pub trait MemoryView {
    /// Each entry's cell, counting through all streams.
    fn cells(&self, cache: usize) -> &[usize];

    fn history(&self, cache: usize, sequence: usize) -> History<'_>;

    /// The row that a sequence's recurrent state is read from.
    fn state_row(&self, sequence: usize) -> usize;

    /// The row that its new state is written to. Those of the tokens before go to the rows that follow.
    fn next_state_row(&self, sequence: usize) -> usize;

    /// The token that lies so many before an entry's own, and `Some(None)` if that is a vector.
    fn token_before(&self, entry: &crate::BatchToken, distance: usize) -> Option<Option<i32>>;
}

/// What inputs are filled from, before each run.
pub struct InputSource<'a> {
    pub ubatch: &'a Ubatch,
    pub causal: bool,
    pub memory: &'a dyn MemoryView,
    pub encoded: &'a Encoded,
    /// For mean pooling: by sequence, what the batch's earlier micro-batches have added up.
    pub sums: &'a HashMap<usize, RowSum>,
}

/// Fills one input of the loaded graph.
pub type Input = Box<dyn Fn(&mut Scheduler, &InputSource<'_>) + Send>;

/// A graph under construction.
pub struct GraphBuilder<'g> {
    pub graph: &'g Graph,
    pub host: &'g dyn Host,
    pub key: &'g GraphKey,
    pub options: &'g Options,
    pub traits: &'g Traits,
    layer: Cell<Option<usize>>,
    /// Set from the start of the last layer until the rows that are no outputs have been dropped.
    may_crop: Cell<bool>,
    cropped: Cell<bool>,
    pub(crate) states: Cell<Option<Port>>,
    pub(crate) sums: Cell<Option<Port>>,
    shared: RefCell<Vec<(String, Tensor<'g>)>>,
    pub(crate) inputs: RefCell<Vec<Input>>,
    pub(crate) taps: RefCell<Vec<(usize, Port)>>,
}

impl<'g> GraphBuilder<'g> {
    pub fn new(
        graph: &'g Graph,
        host: &'g dyn Host,
        outline: &'g GraphKey,
        options: &'g Options,
        traits: &'g Traits,
    ) -> Self {
        let (layer, may_crop, cropped, states, sums, shared, inputs, taps) = Default::default();
        Self {
            graph,
            host,
            key: outline,
            options,
            traits,
            layer,
            may_crop,
            cropped,
            states,
            sums,
            shared,
            inputs,
            taps,
        }
    }

    pub fn n_tokens(&self) -> usize {
        self.key.n_tokens
    }

    pub fn weight(&self, weight: Weight) -> Tensor<'g> {
        self.graph.import(self.host.weight(weight))
    }

    /// The layer that is being built.
    pub fn layer(&self) -> Option<usize> {
        self.layer.get()
    }

    pub(crate) fn enter(&self, layer: Option<usize>, may_crop: bool) {
        self.layer.set(layer);
        self.may_crop.set(may_crop);
    }

    /// Names a node as tools expect: `attn_norm-3` in layer 3.
    pub fn name(&self, tensor: Tensor<'g>, name: &str) -> Tensor<'g> {
        match self.layer() {
            Some(layer) => tensor.named(format_args!("{name}-{layer}")),
            None => tensor.named(name),
        }
    }

    /// A tensor that is made once, however many layers ask for it by this name.
    pub fn shared(&self, name: impl Display, make: impl FnOnce() -> Tensor<'g>) -> Tensor<'g> {
        let name = name.to_string();
        if let Some(&(_, tensor)) = self.shared.borrow().iter().find(|(known, _)| *known == name) {
            return tensor;
        }
        let tensor = make().named(&name);
        self.shared.borrow_mut().push((name, tensor));
        tensor
    }

    /// Keeps a tensor for later layers to [`recall`](Self::recall).
    pub fn remember(&self, name: impl Display, tensor: Tensor<'g>) {
        self.shared.borrow_mut().push((name.to_string(), tensor));
    }

    /// What was last remembered under a name.
    pub fn recall(&self, name: impl Display) -> Tensor<'g> {
        let name = name.to_string();
        let found = self.shared.borrow().iter().rfind(|(known, _)| *known == name).map(|&(_, tensor)| tensor);
        found.unwrap_or_else(|| self.graph.fail(format!("no earlier layer has made '{name}'")))
    }

    /// A [`shared`](Self::shared) input, every element of which `fill` sets before each run.
    pub fn input<T: Element, const N: usize>(
        &self,
        name: impl Display,
        shape: [usize; N],
        fill: impl Fn(&InputSource<'_>, &mut [T]) + Send + 'static,
    ) -> Tensor<'g> {
        self.shared(name, || {
            let input = self.graph.input(T::TYPE, shape);
            let port = input.port();
            self.inputs.borrow_mut().push(Box::new(move |scheduler, step| scheduler.fill(port, |out| fill(step, out))));
            input
        })
    }

    /// An input with one value for each entry.
    pub fn per_token<T: Element>(
        &self,
        name: &str,
        value: impl Fn(&crate::BatchToken) -> T + Send + 'static,
    ) -> Tensor<'g> {
        self.input(name, [self.n_tokens()], move |step, out| {
            out.iter_mut().zip(&step.ubatch.tokens).for_each(|(out, entry)| *out = value(entry));
        })
    }

    /// An input with so many values for each of a group's slices.
    pub fn per_seq<T: Element>(
        &self,
        name: impl Display,
        group: SeqGroup,
        len: usize,
        fill: impl Fn(&InputSource<'_>, &[crate::BatchToken], &mut [T]) + Send + 'static,
    ) -> Tensor<'g> {
        self.input(format_args!("{name}_{}", group.first), [len * group.n_seqs], move |step, out| {
            for (slice, out) in group.seq_ranges().zip(out.chunks_exact_mut(len)) {
                fill(step, &step.ubatch.tokens[slice], out);
            }
        })
    }

    /// Every entry's first position, and then under M-RoPE their second, third and fourth.
    pub fn positions(&self) -> Tensor<'g> {
        let (n, swapped) = (self.n_tokens(), self.traits.rope.zyxt_order);
        self.input("inp_pos", [n * self.traits.n_positions()], move |step, out| {
            for (at, out) in out.iter_mut().enumerate() {
                let (entry, axis) = (&step.ubatch.tokens[at % n], at / n);
                *out = entry.positions[if swapped && entry.token.is_none() { [3, 1, 2, 0][axis] } else { axis }];
            }
        })
    }

    /// In the last layer, drops the rows of entries that are no outputs. A layer calls it once, on all that it still
    /// needs, as soon as no entry depends on another.
    pub fn crop<const N: usize>(&self, tensors: [Tensor<'g>; N]) -> [Tensor<'g>; N] {
        if self.may_crop.replace(false) { self.only_outputs(tensors) } else { tensors }
    }

    /// Drops the rows of entries that are no outputs, unless that has been done.
    pub fn only_outputs<const N: usize>(&self, tensors: [Tensor<'g>; N]) -> [Tensor<'g>; N] {
        if self.cropped.replace(true) { tensors } else { tensors.map(|tensor| tensor.get_rows(self.output_ids())) }
    }

    pub(crate) fn is_cropped(&self) -> bool {
        self.cropped.get()
    }

    pub(crate) fn output_ids(&self) -> Tensor<'g> {
        self.input("inp_out_ids", [self.key.n_outputs], |step, out| {
            out.iter_mut().zip(&step.ubatch.outputs).for_each(|(out, &entry)| *out = entry as i32);
        })
    }
}
