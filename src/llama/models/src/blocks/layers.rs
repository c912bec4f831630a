//! Residual connections, layers, and the stack of them.

use anyhow::{Result, ensure};
use ggml_client::Tensor;

use super::{Block, Norm, NormKind};
use crate::{GraphBuilder, Scope, TensorKey};

/// `outer(kept * x + scale * after(branch(before(x))))`.
pub struct Residual {
    pub before: Option<Norm>,
    pub branch: Box<dyn Block>,
    pub after: Option<Norm>,
    pub scale: f32,
    pub kept: f32,
    pub outer: Option<Norm>,
}

impl Residual {
    pub fn plain(branch: impl Block + 'static) -> Self {
        Self { before: None, branch: Box::new(branch), after: None, scale: 1.0, kept: 1.0, outer: None }
    }

    pub fn pre_norm(norm: Norm, branch: impl Block + 'static) -> Self {
        Self { before: Some(norm), ..Self::plain(branch) }
    }

    pub fn post_norm(branch: impl Block + 'static, norm: Norm) -> Self {
        Self { outer: Some(norm), ..Self::plain(branch) }
    }

    fn apply<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>, is_last_mixer: bool) -> Tensor<'g> {
        let terms = [self.branch.forward(builder, self.before.forward(builder, x)), x];
        let [change, x] = if is_last_mixer { builder.select_outputs_if_last(terms) } else { terms };
        self.outer.forward(builder, self.after.forward(builder, change) * self.scale + x * self.kept)
    }
}

pub struct Layer {
    /// The steps in which tokens depend on each other, or on their place in the ubatch.
    pub mixing: Vec<Residual>,
    /// The steps after those, which the last layer takes for the outputs only.
    pub pointwise: Vec<Residual>,
}

impl Layer {
    pub fn new(mixing: Residual, pointwise: Residual) -> Self {
        Self { mixing: vec![mixing], pointwise: vec![pointwise] }
    }

    /// The usual layer, with a norm before each of its two branches. Files have three names for the second.
    pub fn pre_norm(
        layer: &Scope<'_>,
        norm: NormKind,
        mixer: impl Block + 'static,
        feed_forward: impl Block + 'static,
    ) -> Result<Self> {
        let names = ["ffn_norm", "post_attention_norm", "attn_output_norm"];
        let second = names.into_iter().find(|name| layer.offers(&format!("{name}.weight"))).unwrap_or(names[0]);
        let mixing = Residual::pre_norm(norm.named(layer, "attn_norm")?, mixer);
        Ok(Self::new(mixing, Residual::pre_norm(norm.named(layer, second)?, feed_forward)))
    }

    /// A layer with a norm after each branch as well.
    pub fn sandwich(
        layer: &Scope<'_>,
        norm: NormKind,
        mixer: impl Block + 'static,
        feed_forward: impl Block + 'static,
    ) -> Result<Self> {
        Self::pre_norm(layer, norm, mixer, feed_forward)?.with_norms_after(layer, norm)
    }

    /// A layer with a norm after each branch, and none before.
    pub fn norm_after(
        layer: &Scope<'_>,
        norm: NormKind,
        mixer: impl Block + 'static,
        feed_forward: impl Block + 'static,
    ) -> Result<Self> {
        Self::new(Residual::plain(mixer), Residual::plain(feed_forward)).with_norms_after(layer, norm)
    }

    pub fn with_norms_after(mut self, layer: &Scope<'_>, norm: NormKind) -> Result<Self> {
        self.mixing[0].after = Some(norm.named(layer, "post_attention_norm")?);
        self.pointwise[0].after = Some(norm.named(layer, "post_ffw_norm")?);
        Ok(self)
    }

    pub fn with_branch_scale(mut self, scale: f32) -> Self {
        for residual in self.mixing.iter_mut().chain(&mut self.pointwise) {
            residual.scale = scale;
        }
        self
    }
}

impl Block for Layer {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, mut x: Tensor<'g>) -> Tensor<'g> {
        for (at, residual) in self.mixing.iter().enumerate() {
            x = builder.name(residual.apply(builder, x, at + 1 == self.mixing.len()), "ffn_inp");
        }
        self.pointwise.iter().fold(x, |x, residual| residual.apply(builder, x, false))
    }
}

/// A layer whose two branches both read its input, as in GPT-J.
pub struct Parallel {
    pub norm: Norm,
    pub mixer: Box<dyn Block>,
    /// Without one of its own, the FFN reads what the mixer does.
    pub second_norm: Option<Norm>,
    pub feed_forward: Box<dyn Block>,
}

impl Parallel {
    pub fn load(
        layer: &Scope<'_>,
        norm: NormKind,
        mixer: impl Block + 'static,
        feed_forward: impl Block + 'static,
    ) -> Result<Self> {
        let mixer = mixer.boxed();
        let feed_forward = feed_forward.boxed();
        Ok(Self { norm: norm.named(layer, "attn_norm")?, mixer, second_norm: None, feed_forward })
    }
}

impl Block for Parallel {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let normed = self.norm.forward(builder, x);
        let [mixed, normed, x] =
            builder.select_outputs_if_last([self.mixer.forward(builder, normed).emit(), normed, x]);
        self.feed_forward.forward(builder, self.second_norm.map_or(normed, |norm| norm.forward(builder, x))) + x + mixed
    }
}

/// The input of the first layer, which later ones may read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct FirstLayerInput;

impl TensorKey for FirstLayerInput {}

/// Layers, one after another. As a block, its result has a row for each output.
pub struct Stack(pub Vec<Box<dyn Block>>);

impl Stack {
    pub fn load<B: Block + 'static>(
        model: &Scope<'_>,
        n_layer: usize,
        mut load: impl FnMut(&Scope<'_>) -> Result<B>,
    ) -> Result<Self> {
        ensure!((1..=crate::hparams::MAX_LAYERS).contains(&n_layer), "a model cannot have {n_layer} layers");
        let boxed = |index| Ok(Box::new(load(&model.layer(index))?) as Box<dyn Block>);
        (0..n_layer).map(boxed).collect::<Result<_>>().map(Self)
    }

    /// Runs the layers. The last may drop the rows of tokens that are not outputs, unless `keep_rows`.
    pub fn run<'g>(&self, builder: &GraphBuilder<'g>, mut x: Tensor<'g>, keep_rows: bool) -> Tensor<'g> {
        let count = self.0.len();
        builder.save(FirstLayerInput, x);
        let keep_rows = keep_rows || builder.options.tapped_layers.contains(&count);
        for (index, layer) in self.0.iter().enumerate() {
            builder.tap(index, x);
            builder.enter(Some(index), index + 1 == count && !keep_rows);
            x = layer.forward(builder, x);
            x = builder.host.control_vector(index).map_or(x, |vector| x + builder.graph.import(vector));
            // Emitting each layer keeps ggml's recursive walk of the graph shallow.
            x = builder.name(x, "l_out").emit();
        }
        builder.tap(count, x);
        builder.enter(None, false);
        x
    }
}

impl Block for Stack {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        builder.select_outputs([self.run(builder, x, false)])[0]
    }
}

impl Block for Residual {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.apply(builder, x, false)
    }
}
