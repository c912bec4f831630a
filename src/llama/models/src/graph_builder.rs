//! Building one graph: what blocks may ask of the runtime, and how they declare inputs.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt::{Debug, Display};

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

/// What a ubatch holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputKind {
    Tokens,
    Embeddings,
    Mixed,
}

/// What a graph depends on in a ubatch and the KV cache. Ubatches with equal keys share one graph.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GraphKey {
    pub stage: Stage,
    pub input_kind: InputKind,
    pub carried: Carried,
    pub n_tokens: usize,
    pub n_outputs: usize,
    pub groups: Vec<SeqGroup>,
    /// For each KV cache.
    pub spans: Vec<Vec<Span>>,
    /// The rows that the encoder left.
    pub n_encoded: usize,
}

impl GraphKey {
    /// So many tokens of one sequence, with no KV cache, and as many rows from an encoder.
    pub fn for_prefill(stage: Stage, n_tokens: usize, n_outputs: usize) -> Self {
        let groups = vec![SeqGroup { first: 0, n_seqs: 1, n_seq_tokens: n_tokens }];
        let feed = InputKind::Tokens;
        let carried = Carried::Nothing;
        Self { stage, input_kind: feed, carried, n_tokens, n_outputs, groups, spans: Vec::new(), n_encoded: n_tokens }
    }
}

/// What a graph depends on in its context's settings.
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

/// One LoRA adapter's change to a weight: `scale * b * a`.
pub struct LoraWeights<'a> {
    pub a: &'a Stored,
    pub b: &'a Stored,
    pub scale: f32,
}

/// One layer's part of a KV cache.
pub struct KvView<'a> {
    /// Which KV cache: an index into [`GraphKey::spans`].
    pub cache: usize,
    /// Both are `[n_head * size, n_cells, n_streams]`.
    pub keys: &'a Stored,
    pub values: Option<&'a Stored>,
    /// In each stream of values, the cells are the innermost dimension.
    pub transposed: bool,
    /// Hadamard matrices that spread outliers before keys and values are quantized.
    pub key_rotation: Option<&'a Stored>,
    pub value_rotation: Option<&'a Stored>,
}

/// One layer's compressed KV.
pub struct CompressedKvView<'a> {
    /// `[width, rows, n_seqs]`.
    pub rows: &'a Stored,
    /// The compressor's values and logits for the last tokens, each `[width, ring, n_seqs]`. A token's row is its
    /// position modulo `ring`.
    pub compressor_states: [&'a Stored; 2],
    pub rotation: Option<&'a Stored>,
}

/// What the runtime offers while a graph is built.
pub trait Host {
    fn weight(&self, weight: Weight) -> &Stored;

    fn adapters(&self, weight: Weight) -> Vec<LoraWeights<'_>>;

    /// The control vector to add after a layer.
    fn control_vector(&self, layer: usize) -> Option<&Stored>;

    /// `None` if this graph has no KV cache.
    fn kv_layer(&self, slot: KvLayerId) -> Option<KvView<'_>>;

    /// The table that a recurrent state is a part of, as `[width, rows]`. Each sequence has adjacent rows: its state,
    /// and then those that it can be rolled back to.
    fn recurrent_state(&self, slot: StateSlot) -> Option<&Stored>;

    /// The device that a layer's nodes should stay on, where the scheduler might choose a neighbour's.
    fn layer_device(&self, layer: usize) -> Option<Device>;

    /// The MoE cache to read these matrices from, given `[n_expert_used, n_tokens]`.
    fn cached_experts(&self, _: Weight, _: [usize; 2]) -> Option<CachedExperts<'_>> {
        None
    }

    /// What stands for a weight of those experts on the KV cache's device.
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

/// What the KV cache and the recurrent state know once a ubatch has its cells.
pub trait MemoryView {
    /// Each token's cell, counting through all streams.
    fn cells(&self, cache: usize) -> &[usize];

    fn history(&self, cache: usize, seq_id: usize) -> History<'_>;

    /// The row that a sequence's recurrent state is read from.
    fn state_row(&self, seq_id: usize) -> usize;

    /// The row that its new state is written to. Those of the tokens before go to the rows that follow.
    fn next_state_row(&self, seq_id: usize) -> usize;

    /// The token `distance` before this one in its sequence, and `Some(None)` if that is an embedding.
    fn token_before(&self, token: &crate::BatchToken, distance: usize) -> Option<Option<i32>>;
}

/// What inputs are filled from, before each run.
pub struct InputSource<'a> {
    pub ubatch: &'a Ubatch,
    pub causal: bool,
    pub memory: &'a dyn MemoryView,
    pub encoded: &'a Encoded,
    /// For mean pooling: by sequence, what the batch's earlier ubatches have added up.
    pub sums: &'a HashMap<usize, RowSum>,
}

/// Fills one input of the loaded graph.
pub type Input = Box<dyn Fn(&mut Scheduler, &InputSource<'_>) + Send>;

/// Identifies a tensor that one layer leaves for later ones. A block or an architecture defines a type for each.
pub(crate) trait TensorKey: Any + Debug + PartialEq {}

struct SavedTensor<'g> {
    key: Box<dyn Any>,
    tensor: Tensor<'g>,
}

/// A graph under construction.
pub struct GraphBuilder<'g> {
    pub graph: &'g Graph,
    pub host: &'g dyn Host,
    pub key: &'g GraphKey,
    pub options: &'g Options,
    pub traits: &'g Traits,
    layer: Cell<Option<usize>>,
    /// Set from the start of the last layer until the rows that are not outputs have been dropped.
    may_select_outputs: Cell<bool>,
    outputs_selected: Cell<bool>,
    pub(crate) states: Cell<Option<Port>>,
    pub(crate) sums: Cell<Option<Port>>,
    by_name: RefCell<HashMap<String, Tensor<'g>>>,
    by_key: RefCell<Vec<SavedTensor<'g>>>,
    pub(crate) inputs: RefCell<Vec<Input>>,
    pub(crate) taps: RefCell<Vec<(usize, Port)>>,
}

impl<'g> GraphBuilder<'g> {
    pub fn new(
        graph: &'g Graph,
        host: &'g dyn Host,
        key: &'g GraphKey,
        options: &'g Options,
        traits: &'g Traits,
    ) -> Self {
        Self {
            graph,
            host,
            key,
            options,
            traits,
            layer: Cell::default(),
            may_select_outputs: Cell::default(),
            outputs_selected: Cell::default(),
            states: Cell::default(),
            sums: Cell::default(),
            by_name: RefCell::default(),
            by_key: RefCell::default(),
            inputs: RefCell::default(),
            taps: RefCell::default(),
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

    pub(crate) fn enter(&self, layer: Option<usize>, may_select_outputs: bool) {
        self.layer.set(layer);
        self.may_select_outputs.set(may_select_outputs);
    }

    /// Names a node as tools expect: `attn_norm-3` in layer 3.
    pub fn name(&self, tensor: Tensor<'g>, name: &str) -> Tensor<'g> {
        match self.layer() {
            Some(layer) => tensor.named(format_args!("{name}-{layer}")),
            None => tensor.named(name),
        }
    }

    /// The graph tensor of this name, which is made once, however many layers ask for it.
    pub fn once(&self, name: impl Display, make: impl FnOnce() -> Tensor<'g>) -> Tensor<'g> {
        let name = name.to_string();
        if let Some(&tensor) = self.by_name.borrow().get(&name) {
            return tensor;
        }
        let tensor = make().named(&name);
        self.by_name.borrow_mut().insert(name, tensor);
        tensor
    }

    /// Keeps a tensor for later layers.
    pub(crate) fn save(&self, key: impl TensorKey, tensor: Tensor<'g>) {
        self.by_key.borrow_mut().push(SavedTensor { key: Box::new(key), tensor });
    }

    /// The tensor that was last saved under a key.
    pub(crate) fn saved<K: TensorKey>(&self, key: K) -> Tensor<'g> {
        match self.by_key.borrow().iter().rfind(|saved| saved.key.downcast_ref() == Some(&key)) {
            Some(saved) => saved.tensor,
            None => self.graph.fail(format!("no earlier layer has made {key:?}")),
        }
    }

    /// An input that is made [`once`](Self::once), every element of which `fill` sets before each run.
    pub fn input<T: Element, const N: usize>(
        &self,
        name: impl Display,
        shape: [usize; N],
        fill: impl Fn(&InputSource<'_>, &mut [T]) + Send + 'static,
    ) -> Tensor<'g> {
        self.once(name, || {
            let input = self.graph.input(T::TYPE, shape);
            let port = input.port();
            self.inputs
                .borrow_mut()
                .push(Box::new(move |scheduler, source| scheduler.fill(port, |out| fill(source, out))));
            input
        })
    }

    /// An input with one value for each token.
    pub fn per_token<T: Element>(
        &self,
        name: &str,
        value: impl Fn(&crate::BatchToken) -> T + Send + 'static,
    ) -> Tensor<'g> {
        self.input(name, [self.n_tokens()], move |source, out| {
            for (out, token) in out.iter_mut().zip(&source.ubatch.tokens) {
                *out = value(token);
            }
        })
    }

    /// An input with `len` values for each of a group's sequences.
    pub fn per_seq<T: Element>(
        &self,
        name: impl Display,
        group: SeqGroup,
        len: usize,
        fill: impl Fn(&InputSource<'_>, &[crate::BatchToken], &mut [T]) + Send + 'static,
    ) -> Tensor<'g> {
        self.input(format_args!("{name}_{}", group.first), [len * group.n_seqs], move |source, out| {
            for (range, out) in group.seq_ranges().zip(out.chunks_exact_mut(len)) {
                fill(source, &source.ubatch.tokens[range], out);
            }
        })
    }

    /// Every token's first position, and then under M-RoPE their second, third and fourth.
    pub fn positions(&self) -> Tensor<'g> {
        let n_tokens = self.n_tokens();
        let swapped = self.traits.rope.zyxt_order;
        self.input("inp_pos", [n_tokens * self.traits.n_positions()], move |source, out| {
            for (at, out) in out.iter_mut().enumerate() {
                let token = &source.ubatch.tokens[at % n_tokens];
                let axis = at / n_tokens;
                *out = token.positions[if swapped && token.token.is_none() { [3, 1, 2, 0][axis] } else { axis }];
            }
        })
    }

    /// In the last layer, drops the rows of tokens that are not outputs. A layer calls it once, on all that it still
    /// needs, as soon as no token depends on another.
    pub fn select_outputs_if_last<const N: usize>(&self, tensors: [Tensor<'g>; N]) -> [Tensor<'g>; N] {
        if self.may_select_outputs.replace(false) { self.select_outputs(tensors) } else { tensors }
    }

    /// Drops the rows of tokens that are not outputs, unless that has been done.
    pub fn select_outputs<const N: usize>(&self, tensors: [Tensor<'g>; N]) -> [Tensor<'g>; N] {
        if self.outputs_selected.replace(true) {
            tensors
        } else {
            tensors.map(|tensor| tensor.get_rows(self.output_ids()))
        }
    }

    pub(crate) fn outputs_selected(&self) -> bool {
        self.outputs_selected.get()
    }

    pub(crate) fn output_ids(&self) -> Tensor<'g> {
        self.input("inp_out_ids", [self.key.n_outputs], |source, out| {
            for (out, &index) in out.iter_mut().zip(&source.ubatch.outputs) {
                *out = index as i32;
            }
        })
    }
}
