//! What blocks load from, and what they declare while they do.

use std::cell::{RefCell, RefMut};
use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ggml_client::{TensorSpec, Type};

use crate::{
    CompressedKvLayer, CompressedKvLayerId, FromValue, Hparams, Keys, KvLayer, KvLayerId, RecurrentLayer, Shard,
    ShardAxis, ShardGroup, StatePart, StateSlot, Traits,
};

/// A model before it has an architecture.
pub struct Source<'a> {
    pub keys: Keys<'a>,
    pub tensors: &'a HashMap<String, TensorSpec>,
    /// There is no file: the caller will fill whichever tensors the architecture asks for. Those in `tensors` only
    /// give their types.
    pub synthetic: bool,
    /// Whether the MTP layers are wanted.
    pub with_mtp: bool,
}

/// Where in the model a weight is used, which decides its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    Input,
    Layer(usize),
    Output,
}

/// An index into [`Definition::weights`](crate::Definition::weights).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Weight(pub usize);

pub struct WeightSpec {
    pub tensor: TensorSpec,
    pub site: Site,
    /// A table so large that its rows may be left on disk until they are needed.
    pub lazy: bool,
    /// If the elements are indices: the length of what they point into.
    pub bound: Option<usize>,
    /// Its values, if they follow from the metadata and are no tensor of the file.
    pub constant: Option<Constant>,
}

pub enum Constant {
    Hadamard,
    Values(Arc<[f32]>),
}

#[derive(Default)]
pub(crate) struct Declarations {
    pub weights: Vec<WeightSpec>,
    pub ignored: Vec<String>,
    pub kv_layers: Vec<KvLayer>,
    pub recurrent_layers: Vec<RecurrentLayer>,
    pub compressed_kv_layers: Vec<CompressedKvLayer>,
    pub shards: Vec<Shard>,
    pub traits: Traits,
}

/// A part of a model: the whole, or one layer. Tensor names are relative to it.
#[derive(Clone)]
pub struct Scope<'a> {
    pub keys: Keys<'a>,
    pub hparams: &'a Hparams,
    pub site: Site,
    prefix: String,
    /// The block whose tensors these are, if the prefix is just that of one of the model's blocks.
    block: Option<usize>,
    /// The prefix of the layer that this one is run again as.
    repeat: Option<String>,
    source: &'a Source<'a>,
    declarations: &'a RefCell<Declarations>,
}

impl<'a> Scope<'a> {
    pub(crate) fn new(source: &'a Source<'a>, hparams: &'a Hparams, declarations: &'a RefCell<Declarations>) -> Self {
        Self {
            keys: source.keys,
            hparams,
            site: Site::Output,
            prefix: String::new(),
            block: None,
            repeat: None,
            source,
            declarations,
        }
    }

    /// This scope, for weights that are used elsewhere.
    pub fn at(&self, site: Site) -> Self {
        Self { site, ..self.clone() }
    }

    /// The scope of the tensors whose names go on with `prefix`.
    pub fn within(&self, prefix: &str) -> Self {
        Self { prefix: format!("{}{prefix}", self.prefix), block: None, ..self.clone() }
    }

    /// The scope of the tensors that belong to no layer, though still for use here.
    pub fn shared(&self) -> Self {
        Self { prefix: String::new(), block: None, ..self.clone() }
    }

    pub fn layer(&self, index: usize) -> Self {
        let block = (self.prefix.is_empty() && index < self.hparams.n_layer_all()).then_some(index);
        Self { block, site: Site::Layer(index), ..self.within(&format!("blk.{index}.")) }
    }

    /// This layer, to be run in the place of another. That one may have its own `.scale` tensors for the matrices.
    pub fn repeated_as(&self, other: &Self) -> Self {
        Self { repeat: Some(other.prefix.clone()), ..self.at(other.site) }
    }

    /// The scope that has the `.scale` tensors of this one's matrices.
    pub(crate) fn scale_scope(&self, name: &str) -> Self {
        let own = self.repeat.clone().map(|prefix| Self { prefix, ..self.clone() });
        own.filter(|own| own.offers(name)).unwrap_or_else(|| self.clone())
    }

    /// The layer's number, or 0 outside the layers.
    pub fn index(&self) -> usize {
        if let Site::Layer(index) = self.site { index } else { 0 }
    }

    /// This layer's value in one of the lists of [`Hparams`]. Layers past the list's end are like its last.
    pub fn of(&self, per_layer: &[usize]) -> usize {
        per_layer.get(self.index()).or(per_layer.last()).copied().unwrap_or(0)
    }

    /// This layer's value of a key that has one for each layer, or one for all.
    pub fn setting<T: FromValue>(&self, key: &str) -> Result<Option<T>> {
        match self.keys.list(key)? {
            Some(values) => Ok(values.into_iter().nth(self.index())),
            None => self.keys.optional(key),
        }
    }

    /// A key that sizes something. It is small enough that products of a few cannot overflow.
    pub fn size(&self, key: &str) -> Result<usize> {
        let size: usize = self.keys.get(key)?;
        ensure!((1..1 << 20).contains(&size), "'{key}' cannot be {size}");
        Ok(size)
    }

    /// Whether this is the last of each `period` layers.
    pub fn ends_period(&self, period: usize) -> bool {
        (self.index() + 1).is_multiple_of(period)
    }

    /// The shape of a tensor, if the file has it and it is not ignored.
    pub fn shape(&self, name: &str) -> Option<[usize; 4]> {
        let name = format!("{}{name}", self.prefix);
        let found = self.source.tensors.get(&name);
        if self.declarations.borrow().ignored.contains(&name) { None } else { found.map(|tensor| tensor.shape) }
    }

    pub fn has(&self, name: &str) -> bool {
        self.shape(name).is_some()
    }

    /// Whether the model has no file, so that every tensor that is asked for exists.
    pub fn is_synthetic(&self) -> bool {
        self.source.synthetic
    }

    pub fn weight<const N: usize>(&self, name: &str, shape: [usize; N]) -> Result<Weight> {
        let mut tensor = TensorSpec::new(format!("{}{name}", self.prefix), Type::F32, shape);
        let name = &tensor.name;
        let found = self.source.tensors.get(&tensor.name);
        if !self.source.synthetic {
            let actual = found.with_context(|| format!("the tensor '{name}' is missing"))?.shape;
            let rank = actual.iter().rposition(|&len| len != 1).map_or(0, |last| last + 1).max(N);
            ensure!(actual == tensor.shape, "the tensor '{name}' has the shape {:?}, not {shape:?}", &actual[..rank]);
        }
        tensor.ty = found.map_or(Type::F32, |found| found.ty);
        ensure!(tensor.bytes().is_some_and(|bytes| bytes > 0), "the tensor '{name}' cannot have the shape {shape:?}");
        let weights = &mut self.declarations.borrow_mut().weights;
        weights.push(WeightSpec { tensor, site: self.site, lazy: false, bound: None, constant: None });
        Ok(Weight(weights.len() - 1))
    }

    /// A weight that files may lack. A model that is made without a file has it.
    pub fn optional<const N: usize>(&self, name: &str, shape: [usize; N]) -> Result<Option<Weight>> {
        let wanted = self.has(name) || self.offers(name) && !shape.contains(&0);
        wanted.then(|| self.weight(name, shape)).transpose()
    }

    /// A weight that exists only where a file has it.
    pub fn if_present<const N: usize>(&self, name: &str, shape: [usize; N]) -> Result<Option<Weight>> {
        self.has(name).then(|| self.weight(name, shape)).transpose()
    }

    /// Whether [`optional`](Self::optional) would give a weight.
    pub fn offers(&self, name: &str) -> bool {
        let ignored = || self.declarations.borrow().ignored.contains(&format!("{}{name}", self.prefix));
        self.has(name) || self.source.synthetic && !ignored()
    }

    /// Lets files have tensors whose names start so, and leaves them on disk.
    pub fn ignore(&self, starts: &[&str]) {
        self.declarations.borrow_mut().ignored.extend(starts.iter().map(|start| format!("{}{start}", self.prefix)));
    }

    /// Lets files have a `.scale` for these matrices, which llama.cpp does not apply in this architecture.
    pub fn ignore_scales(&self, matrices: &str) {
        for name in matrices.split(' ') {
            self.ignore(&[&format!("{name}.scale")]);
        }
    }

    /// A weight whose elements a file may hold in any shape. Reshape it when it is used.
    pub fn reshaped<const N: usize>(&self, name: &str, shape: [usize; N]) -> Result<Weight> {
        let count = |shape: &[usize]| shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len));
        match self.shape(name) {
            Some(found) if count(&found) == count(&shape) => self.weight(name, found),
            _ => self.weight(name, shape),
        }
    }

    /// A table of integers of type `ty`, each of which is checked to be below `bound` when it is loaded.
    pub fn indices<const N: usize>(&self, name: &str, shape: [usize; N], ty: Type, bound: usize) -> Result<Weight> {
        let table = self.weight(name, shape)?;
        let spec = &mut self.declarations.borrow_mut().weights[table.0];
        ensure!(self.source.synthetic || spec.tensor.ty == ty, "the tensor '{}' is not {ty}", spec.tensor.name);
        spec.tensor.ty = ty;
        spec.bound = Some(bound);
        Ok(table)
    }

    /// Whether the MTP layers are being assembled, and not the main ones.
    pub fn is_mtp(&self) -> bool {
        self.declarations.borrow().traits.is_mtp
    }

    pub fn compressed_kv(&self, layer: CompressedKvLayer) -> CompressedKvLayerId {
        let compressed_kv_layers = &mut self.declarations.borrow_mut().compressed_kv_layers;
        compressed_kv_layers.push(layer);
        CompressedKvLayerId(compressed_kv_layers.len() - 1)
    }

    /// `None` outside the model's own blocks, where nothing is sharded.
    pub(crate) fn attention_shards(&self) -> Option<ShardGroup> {
        self.block.map(|layer| ShardGroup::Attention { layer })
    }

    pub(crate) fn ffn_shards(&self, suffix: &'static str) -> Option<ShardGroup> {
        self.block.map(|layer| ShardGroup::Ffn { layer, suffix })
    }

    /// Declares how a weight may be sharded under tensor parallelism.
    pub(crate) fn shard(&self, weight: Weight, group: Option<ShardGroup>, axis: ShardAxis) {
        if let Some(group) = group {
            self.declarations.borrow_mut().shards.push(Shard { weight, group, axis });
        }
    }

    /// The same, for an axis of the results that is one segment.
    pub(crate) fn shard_along(&self, weight: Weight, group: Option<ShardGroup>, axis: usize) {
        let len = self.declarations.borrow().weights[weight.0].tensor.shape[axis];
        self.shard(weight, group, ShardAxis::Outputs { axis, segments: vec![len] });
    }

    pub fn read_lazily(&self, table: Weight) {
        self.declarations.borrow_mut().weights[table.0].lazy = true;
    }

    pub fn kv_layer(&self, layer: KvLayer) -> KvLayerId {
        let kv_layers = &mut self.declarations.borrow_mut().kv_layers;
        kv_layers.push(layer);
        KvLayerId(kv_layers.len() - 1)
    }

    pub fn recurrent_state(&self, part: StatePart, width: usize) -> StateSlot {
        let recurrent_layers = &mut self.declarations.borrow_mut().recurrent_layers;
        let layer = self.index();
        if recurrent_layers.last().is_none_or(|last| last.layer != layer) {
            recurrent_layers.push(RecurrentLayer { layer, widths: [0; 3] });
        }
        let index = recurrent_layers.len() - 1;
        let offset = recurrent_layers[index].widths[part as usize];
        recurrent_layers[index].widths[part as usize] = offset.saturating_add(width);
        StateSlot { index, part, offset, width }
    }

    /// For the methods in `traits.rs`. Blocks declare what they need through those.
    pub(crate) fn traits(&self) -> RefMut<'_, Traits> {
        RefMut::map(self.declarations.borrow_mut(), |declarations| &mut declarations.traits)
    }
}
