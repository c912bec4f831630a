//! A stack of layers between an embedding and a head.

use anyhow::{Result, ensure};
use ggml_client::Tensor;

use super::{Block, Embedding, Linear, Norm, NormKind, Pooler, Predictor, Stack, Steps, step};
use crate::{GraphBuilder, Network, Output, Scope};

pub struct Transformer {
    pub embedding: Embedding,
    /// Between the embedding and the first layer.
    pub open: Steps,
    pub layers: Stack,
    /// In a network that predicts further tokens, one of these runs in place of the layers.
    pub predictors: Vec<Predictor>,
    /// Between the last layer and the norm.
    pub close: Steps,
    /// Whether a draft gets the last layer's result, and not the norm's.
    pub hands_over_early: bool,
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
        let (open, predictors, close, hands_over_early) = Default::default();
        Self {
            embedding,
            open,
            layers,
            predictors,
            close,
            hands_over_early,
            norm: None,
            head: None,
            logit_scale: 1.0,
            logit_cap: 0.0,
            pooler: Pooler::default(),
        }
    }

    /// Token embeddings, and the layers that `load` makes.
    pub fn bare<B: Block + 'static>(model: &Scope<'_>, load: impl FnMut(&Scope<'_>) -> Result<B>) -> Result<Self> {
        Ok(Self::new(Embedding::load(model)?, Stack::load(model, model.hparams.n_layer, load)?))
    }

    /// The same, or if they are what is being assembled, the blocks that predict further tokens.
    pub fn layered<B: Block + 'static>(
        model: &Scope<'_>,
        norm: NormKind,
        mut load: impl FnMut(&Scope<'_>) -> Result<B>,
    ) -> Result<Self> {
        if !model.predicts() {
            return Self::bare(model, load);
        }
        let blocks = (model.hparams.n_layer..model.hparams.n_layer_all()).map(|index| model.layer(index));
        let predictors =
            blocks.map(|block| Predictor::load(&block, norm, load(&block)?.boxed())).collect::<Result<_>>()?;
        Ok(Self { predictors, ..Self::new(Embedding::load(model)?, Stack(Vec::new())) })
    }

    /// With a final norm too.
    pub fn encoder<B: Block + 'static>(
        model: &Scope<'_>,
        norm: NormKind,
        load: impl FnMut(&Scope<'_>) -> Result<B>,
    ) -> Result<Self> {
        Ok(Self { norm: Some(norm.named(model, "output_norm")?), ..Self::layered(model, norm, load)? })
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
        let (width, vocab) = (model.hparams.n_embd, model.hparams.n_vocab);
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
    logits.narrow(0, 0, 1).cont().pad([count - 1, 0, 0, 0]).scale_bias(0.0, f32::NEG_INFINITY)
}

impl Network for Transformer {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>) -> Output<'g> {
        let predictor = self.predictors.get(pass.options.drafting.mtp_layer);
        let x = match predictor {
            Some(predictor) => predictor.run(pass, &self.embedding),
            None => self.layers.run(pass, self.open.forward(pass, self.embedding.forward(pass)), pass.hands_over_all()),
        };
        let finish = |x| match predictor.and_then(|it| it.finish.as_ref()) {
            Some(own) => own.forward(pass, self.close.forward(pass, x)),
            None => self.norm.forward(pass, self.close.forward(pass, x)),
        };
        let hand_over = |x| {
            pass.hand_over(x);
            pass.only_outputs([x])[0]
        };
        let x = if pass.hands_over_all() { x } else { pass.only_outputs([x])[0] };
        let hidden =
            if self.hands_over_early { finish(hand_over(x)) } else { hand_over(finish(x)) }.named("result_norm");
        let own_head = predictor.and_then(|it| it.head.as_ref()).map(|head| head as &dyn Block);
        let logits = (own_head.or(self.head.as_deref()))
            .map(|head| (head.forward(pass, hidden) * self.logit_scale).soft_cap(self.logit_cap));
        Output { hidden, logits: logits.map(|logits| logits.named("result_output")) }
    }

    fn pooler(&self) -> &Pooler {
        &self.pooler
    }
}
