//! What blocks load from, and what they declare while they do.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use ggml_client::{TensorSpec, Type};

use crate::blocks::Rope;
use crate::{Dimensions, Keys, Window};

/// A model before it has an architecture.
pub struct Source<'a> {
    pub keys: Keys<'a>,
    pub tensors: &'a HashMap<String, TensorSpec>,
    /// There is no file: the caller will fill whichever tensors the architecture asks for. Those in `tensors` only
    /// give their types.
    pub synthetic: bool,
}

/// Where in the model a weight is used, which decides its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    Input,
    Layer(usize),
    Output,
}

/// An index into [`Definition::weights`](crate::Definition::weights).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Weight(pub usize);

pub struct WeightSpec {
    pub tensor: TensorSpec,
    pub site: Site,
    /// A table so large that its rows may be left on disk until they are needed.
    pub lazy: bool,
}

/// An index into [`Definition::caches`](crate::Definition::caches).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSlot(pub usize);

/// The keys and values that one layer keeps of each token.
pub struct CacheLayer {
    pub layer: usize,
    /// Tokens that have left [`Traits::window`] may be forgotten.
    pub windowed: bool,
    pub heads: usize,
    pub key_size: usize,
    /// `None` if the values are a part of the keys.
    pub value_size: Option<usize>,
    /// How the keys were turned, so that they can be moved to other positions.
    pub rope: Option<Rope>,
}

/// What the runtime and its callers must know of an architecture. Blocks fill in most of it.
#[derive(Clone, Debug, Default)]
pub struct Traits {
    pub has_encoder: bool,
    pub lacks_decoder: bool,
    pub recurrent: bool,
    pub hybrid: bool,
    pub diffusion: bool,
    pub decoder_start: Option<i32>,
    /// The widths of the vectors that a batch may hold in place of tokens, and of the embeddings that come out.
    pub input_width: usize,
    pub output_width: usize,
    /// The first position that the model has no embedding for.
    pub position_limit: Option<usize>,
    /// One of the `GGML_ROPE_TYPE_*` values.
    pub rope_mode: Option<i32>,
    pub window: Option<Window>,
    /// Some attention has to see its scores, so it cannot be one fused node.
    pub explicit_scores: bool,
    /// No attention may be one fused node, so values are cached as separate products want them.
    pub lacks_flash_attention: bool,
    /// The decoder attends to what the encoder gave.
    pub cross_attention: bool,
    pub token_table: Option<Weight>,
}

impl Traits {
    /// The positions that each token has: four under M-RoPE.
    pub fn n_positions(&self) -> usize {
        if self.rope_mode.is_some_and(|mode| mode & ggml_abi::GGML_ROPE_TYPE_MROPE != 0) { 4 } else { 1 }
    }
}

#[derive(Default)]
pub(crate) struct Declarations {
    pub weights: Vec<WeightSpec>,
    pub ignored: Vec<String>,
    pub caches: Vec<CacheLayer>,
    pub traits: Traits,
}

/// A part of a model: the whole, or one layer. Tensor names are relative to it.
#[derive(Clone)]
pub struct Scope<'a> {
    pub keys: Keys<'a>,
    pub dims: &'a Dimensions,
    pub site: Site,
    prefix: String,
    source: &'a Source<'a>,
    declarations: &'a RefCell<Declarations>,
}

impl<'a> Scope<'a> {
    pub(crate) fn new(source: &'a Source<'a>, dims: &'a Dimensions, declarations: &'a RefCell<Declarations>) -> Self {
        Self { keys: source.keys, dims, site: Site::Output, prefix: String::new(), source, declarations }
    }

    /// This scope, for weights that are used elsewhere.
    pub fn at(&self, site: Site) -> Self {
        Self { site, ..self.clone() }
    }

    /// The scope of the tensors whose names go on with `prefix`.
    pub fn within(&self, prefix: &str) -> Self {
        Self { prefix: format!("{}{prefix}", self.prefix), ..self.clone() }
    }

    /// The scope of the tensors that belong to no layer, though still for use here.
    pub fn shared(&self) -> Self {
        Self { prefix: String::new(), ..self.clone() }
    }

    pub fn layer(&self, index: usize) -> Self {
        self.within(&format!("blk.{index}.")).at(Site::Layer(index))
    }

    /// The layer's number, or 0 outside the layers.
    pub fn index(&self) -> usize {
        if let Site::Layer(index) = self.site { index } else { 0 }
    }

    /// This layer's entry in one of the lists of [`Dimensions`]. Layers past the list's end are like its last.
    pub fn of(&self, per_layer: &[usize]) -> usize {
        per_layer.get(self.index()).or(per_layer.last()).copied().unwrap_or(0)
    }

    /// Whether the file has this tensor.
    pub fn has(&self, name: &str) -> bool {
        self.source.tensors.contains_key(&format!("{}{name}", self.prefix))
    }

    pub fn weight<const N: usize>(&self, name: &str, shape: [usize; N]) -> Result<Weight> {
        let mut tensor = TensorSpec::new(format!("{}{name}", self.prefix), Type::F32, shape);
        let (name, found) = (&tensor.name, self.source.tensors.get(&tensor.name));
        if !self.source.synthetic {
            let actual = found.with_context(|| format!("the tensor '{name}' is missing"))?.shape;
            let rank = actual.iter().rposition(|&len| len != 1).map_or(0, |last| last + 1).max(N);
            ensure!(actual == tensor.shape, "the tensor '{name}' has the shape {:?}, not {shape:?}", &actual[..rank]);
        }
        tensor.ty = found.map_or(Type::F32, |found| found.ty);
        ensure!(tensor.bytes().is_some_and(|bytes| bytes > 0), "the tensor '{name}' cannot have the shape {shape:?}");
        let weights = &mut self.declarations.borrow_mut().weights;
        weights.push(WeightSpec { tensor, site: self.site, lazy: false });
        Ok(Weight(weights.len() - 1))
    }

    /// A weight that files may lack. A model that is made without a file has it.
    pub fn optional<const N: usize>(&self, name: &str, shape: [usize; N]) -> Result<Option<Weight>> {
        let wanted = self.has(name) || self.source.synthetic && !shape.contains(&0);
        wanted.then(|| self.weight(name, shape)).transpose()
    }

    /// A weight that exists only where a file has it.
    pub fn if_present<const N: usize>(&self, name: &str, shape: [usize; N]) -> Result<Option<Weight>> {
        self.has(name).then(|| self.weight(name, shape)).transpose()
    }

    /// Whether [`optional`](Self::optional) would give a weight.
    pub fn offers(&self, name: &str) -> bool {
        self.source.synthetic || self.has(name)
    }

    /// Lets files have tensors whose names start so, and leaves them on disk.
    pub fn ignore(&self, start: &str) {
        self.declarations.borrow_mut().ignored.push(format!("{}{start}", self.prefix));
    }

    pub fn read_lazily(&self, table: Weight) {
        self.declarations.borrow_mut().weights[table.0].lazy = true;
    }

    pub fn cache(&self, layer: CacheLayer) -> CacheSlot {
        let caches = &mut self.declarations.borrow_mut().caches;
        caches.push(layer);
        CacheSlot(caches.len() - 1)
    }

    pub fn declare(&self, change: impl FnOnce(&mut Traits)) {
        change(&mut self.declarations.borrow_mut().traits);
    }
}
