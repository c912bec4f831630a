//! A stack of layers between an embedding and a head.

use anyhow::{Result, ensure};
use ggml_client::Tensor;

use super::{Block, Embedding, Linear, Norm, NormKind, Pooler, Stack, step};
use crate::{Network, Output, Pass, Scope};

pub struct Transformer {
    pub embedding: Embedding,
    pub layers: Stack,
    pub norm: Option<Norm>,
    pub head: Option<Box<dyn Block>>,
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

    /// Token embeddings, and the layers that `load` makes.
    pub fn bare<B: Block + 'static>(model: &Scope<'_>, load: impl FnMut(&Scope<'_>) -> Result<B>) -> Result<Self> {
        Ok(Self::new(Embedding::load(model)?, Stack::load(model, model.dims.layers, load)?))
    }

    /// With a final norm too.
    pub fn encoder<B: Block + 'static>(
        model: &Scope<'_>,
        norm: NormKind,
        load: impl FnMut(&Scope<'_>) -> Result<B>,
    ) -> Result<Self> {
        Ok(Self { norm: Some(norm.named(model, "output_norm")?), ..Self::bare(model, load)? })
    }

    /// A language model: with a final norm and logits.
    pub fn decoder<B: Block + 'static>(
        model: &Scope<'_>,
        norm: NormKind,
        load: impl FnMut(&Scope<'_>) -> Result<B>,
    ) -> Result<Self> {
        Self::encoder(model, norm, load)?.with_head(model)
    }

    pub fn with_head(self, model: &Scope<'_>) -> Result<Self> {
        Ok(Self { head: Some(Linear::head(model)?.boxed()), ..self })
    }

    /// With a head that may predict only the first or the last of the tokens. The others get minus infinity.
    pub fn with_partial_head(self, model: &Scope<'_>, last: bool) -> Result<Self> {
        let (width, vocab) = (model.dims.width, model.dims.vocab);
        let Some([_, rows, ..]) = model.shape("output.weight").filter(|shape| shape[1] != vocab) else {
            return self.with_head(model);
        };
        ensure!(rows < vocab, "the output matrix has {rows} rows for {vocab} tokens");
        let widen = step(move |_, logits| {
            let others = impossible(logits, vocab - rows);
            if last { others.concat(logits, 0) } else { logits.concat(others, 0) }
        });
        Ok(Self { head: Some((Linear::plain(model, "output", [width, rows])?, widen).boxed()), ..self })
    }

    /// With the limit on the logits that the file gives, or `default`.
    pub fn capped(self, model: &Scope<'_>, default: f32) -> Result<Self> {
        Ok(Self { logit_cap: model.keys.or("final_logit_softcapping", default)?, ..self })
    }

    pub fn boxed(self) -> Result<Box<dyn Network>> {
        Ok(Box::new(self))
    }
}

/// So many logits of minus infinity for each row of `logits`.
fn impossible(logits: Tensor<'_>, count: usize) -> Tensor<'_> {
    logits.narrow(0, 0, 1).copy().pad([count - 1, 0, 0, 0]).affine(0.0, f32::NEG_INFINITY)
}

impl Network for Transformer {
    fn forward<'g>(&self, pass: &Pass<'g>) -> Output<'g> {
        let x = self.layers.forward(pass, self.embedding.forward(pass));
        let hidden = self.norm.map_or(x, |norm| norm.forward(pass, x).named("result_norm"));
        let logits =
            self.head.as_ref().map(|head| (head.forward(pass, hidden) * self.logit_scale).soft_cap(self.logit_cap));
        Output { hidden, logits: logits.map(|logits| logits.named("result_output")) }
    }

    fn pooler(&self) -> &Pooler {
        &self.pooler
    }
}
