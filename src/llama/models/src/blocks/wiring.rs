//! Residual connections, layers, and the stack of them between an embedding and a head.

use anyhow::{Result, ensure};
use ggml_client::Tensor;

use super::{Block, Embedding, Linear, Norm, NormKind, Pooler};
use crate::{Network, Output, Pass, Scope};

/// `outer(x + scale * after(branch(before(x))))`.
pub struct Residual {
    pub before: Option<Norm>,
    pub branch: Box<dyn Block>,
    pub after: Option<Norm>,
    pub scale: f32,
    pub outer: Option<Norm>,
}

impl Residual {
    pub fn plain(branch: impl Block + 'static) -> Self {
        Self { before: None, branch: Box::new(branch), after: None, scale: 1.0, outer: None }
    }

    pub fn pre_norm(norm: Norm, branch: impl Block + 'static) -> Self {
        Self { before: Some(norm), ..Self::plain(branch) }
    }

    pub fn post_norm(branch: impl Block + 'static, norm: Norm) -> Self {
        Self { outer: Some(norm), ..Self::plain(branch) }
    }

    fn apply<'g>(&self, pass: &Pass<'g>, x: Tensor<'g>, crop: bool) -> Tensor<'g> {
        let terms = [self.branch.forward(pass, self.before.forward(pass, x)), x];
        let [change, x] = if crop { pass.crop(terms) } else { terms };
        self.outer.forward(pass, self.after.forward(pass, change) * self.scale + x)
    }
}

pub struct Layer {
    /// The steps in which entries depend on each other, or on their place in the micro-batch.
    pub mixing: Vec<Residual>,
    /// The steps after those, which the last layer takes for the outputs only.
    pub pointwise: Vec<Residual>,
}

impl Layer {
    /// The usual layer, with a norm before each of its two branches.
    pub fn pre_norm(
        layer: &Scope<'_>,
        norm: NormKind,
        mixer: impl Block + 'static,
        feed_forward: impl Block + 'static,
    ) -> Result<Self> {
        Ok(Self {
            mixing: vec![Residual::pre_norm(norm.load(layer, "attn_norm", layer.dims.width)?, mixer)],
            pointwise: vec![Residual::pre_norm(norm.load(layer, "ffn_norm", layer.dims.width)?, feed_forward)],
        })
    }

    /// A layer with a norm after each branch as well.
    pub fn sandwich(
        layer: &Scope<'_>,
        norm: NormKind,
        mixer: impl Block + 'static,
        feed_forward: impl Block + 'static,
    ) -> Result<Self> {
        let mut sandwich = Self::pre_norm(layer, norm, mixer, feed_forward)?;
        sandwich.mixing[0].after = Some(norm.load(layer, "post_attention_norm", layer.dims.width)?);
        sandwich.pointwise[0].after = Some(norm.load(layer, "post_ffw_norm", layer.dims.width)?);
        Ok(sandwich)
    }

    pub fn with_branch_scale(mut self, scale: f32) -> Self {
        self.mixing.iter_mut().chain(&mut self.pointwise).for_each(|step| step.scale = scale);
        self
    }
}

impl Block for Layer {
    fn forward<'g>(&self, pass: &Pass<'g>, mut x: Tensor<'g>) -> Tensor<'g> {
        for (at, step) in self.mixing.iter().enumerate() {
            x = pass.name(step.apply(pass, x, at + 1 == self.mixing.len()), "ffn_inp");
        }
        self.pointwise.iter().fold(x, |x, step| step.apply(pass, x, false))
    }
}

/// Layers, one after another. Its result has a row for each output.
pub struct Stack(pub Vec<Box<dyn Block>>);

impl Stack {
    pub fn load<B: Block + 'static>(
        model: &Scope<'_>,
        n_layers: usize,
        mut load: impl FnMut(&Scope<'_>) -> Result<B>,
    ) -> Result<Self> {
        ensure!((1..=crate::dimensions::MAX_LAYERS).contains(&n_layers), "a model cannot have {n_layers} layers");
        let boxed = |index| Ok(Box::new(load(&model.layer(index))?) as Box<dyn Block>);
        (0..n_layers).map(boxed).collect::<Result<_>>().map(Self)
    }
}

impl Block for Stack {
    fn forward<'g>(&self, pass: &Pass<'g>, mut x: Tensor<'g>) -> Tensor<'g> {
        let count = self.0.len();
        let last_is_tapped = pass.options.tapped_layers.contains(&count);
        for (index, layer) in self.0.iter().enumerate() {
            pass.tap(index, x);
            pass.enter(Some(index), index + 1 == count && !last_is_tapped);
            x = layer.forward(pass, x);
            x = pass.host.steering(index).map_or(x, |vector| x + pass.graph.import(vector));
            // Emitting each layer keeps ggml's recursive walk of the graph shallow.
            x = pass.name(x, "l_out").emit();
        }
        if last_is_tapped {
            pass.tap(count, x);
            pass.enter(None, true);
        }
        let [x] = pass.crop([x]);
        pass.enter(None, false);
        x
    }
}

pub struct Transformer {
    pub embedding: Embedding,
    pub layers: Stack,
    pub norm: Option<Norm>,
    pub head: Option<Linear>,
    pub logit_scale: f32,
    /// The limit of the logits, or 0.
    pub logit_cap: f32,
    pub pooler: Pooler,
}

impl Transformer {
    /// One with no final norm and no logits.
    pub fn new(embedding: Embedding, layers: Stack) -> Self {
        Self { embedding, layers, norm: None, head: None, logit_scale: 1.0, logit_cap: 0.0, pooler: Pooler::default() }
    }

    /// A language model: token embeddings, the layers that `load` makes, a final norm and logits.
    pub fn decoder<B: Block + 'static>(
        model: &Scope<'_>,
        norm: NormKind,
        load: impl FnMut(&Scope<'_>) -> Result<B>,
    ) -> Result<Self> {
        let body = Self::new(Embedding::load(model)?, Stack::load(model, model.dims.layers, load)?);
        Ok(Self {
            norm: Some(norm.load(model, "output_norm", model.dims.width)?),
            head: Some(Linear::head(model)?),
            ..body
        })
    }
}

impl Network for Transformer {
    fn forward<'g>(&self, pass: &Pass<'g>) -> Output<'g> {
        let x = self.layers.forward(pass, self.embedding.forward(pass));
        let hidden = self.norm.map_or(x, |norm| norm.forward(pass, x).named("result_norm"));
        let logits = self.head.map(|head| (head.forward(pass, hidden) * self.logit_scale).soft_cap(self.logit_cap));
        Output { hidden, logits: logits.map(|logits| logits.named("result_output")) }
    }

    fn pooler(&self) -> &Pooler {
        &self.pooler
    }
}
