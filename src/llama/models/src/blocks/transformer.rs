//! A stack of layers between an embedding and a head.

use anyhow::{Result, ensure};
use ggml_client::Tensor;

use super::{Block, Embedding, Linear, MtpLayer, Norm, NormKind, Pooler, Stack, Steps, step};
use crate::{GraphBuilder, Network, Output, Scope};

pub struct Transformer {
    pub embedding: Embedding,
    /// Between the embedding and the first layer.
    pub open: Steps,
    pub layers: Stack,
    /// In an MTP network, one of these runs in place of the layers.
    pub mtp_layers: Vec<MtpLayer>,
    /// Between the last layer and the norm.
    pub close: Steps,
    /// Whether a draft gets the last layer's result, and not the norm's.
    pub hands_over_early: bool,
    pub norm: Option<Norm>,
    pub head: Option<Box<dyn Block>>,
    pub logit_scale: f32,
    /// The soft cap of the logits, or 0.
    pub logit_cap: f32,
    pub pooler: Pooler,
}

impl Transformer {
    /// One with no final norm and no logits.
    pub fn new(embedding: Embedding, layers: Stack) -> Self {
        Self {
            embedding,
            open: Steps::default(),
            layers,
            mtp_layers: Vec::new(),
            close: Steps::default(),
            hands_over_early: false,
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

    /// The same, or the MTP layers if those are being assembled.
    pub fn layered<B: Block + 'static>(
        model: &Scope<'_>,
        norm: NormKind,
        mut load: impl FnMut(&Scope<'_>) -> Result<B>,
    ) -> Result<Self> {
        if !model.is_mtp() {
            return Self::bare(model, load);
        }
        let blocks = (model.hparams.n_layer..model.hparams.n_layer_all()).map(|index| model.layer(index));
        let mtp_layers =
            blocks.map(|block| MtpLayer::load(&block, norm, load(&block)?.boxed())).collect::<Result<_>>()?;
        Ok(Self { mtp_layers, ..Self::new(Embedding::load(model)?, Stack(Vec::new())) })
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
        let n_embd = model.hparams.n_embd;
        let n_vocab = model.hparams.n_vocab;
        let Some([_, rows, ..]) = model.shape("output.weight").filter(|shape| shape[1] != n_vocab) else {
            return self.with_head(model);
        };
        ensure!(rows < n_vocab, "the output matrix has {rows} rows for {n_vocab} tokens");
        let widen = step(move |_, logits| {
            let others = impossible(logits, n_vocab - rows);
            if last { others.concat(logits, 0) } else { logits.concat(others, 0) }
        });
        Ok(Self {
            head: Some((Linear::plain(model, "output", [n_embd, rows])?.shard_as_output(model), widen).boxed()),
            ..self
        })
    }

    /// With the soft cap on the logits that the file gives, or `default`.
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
    fn forward<'g>(&self, builder: &GraphBuilder<'g>) -> Output<'g> {
        let mtp_layer = self.mtp_layers.get(builder.options.drafting.mtp_layer);
        let x = match mtp_layer {
            Some(mtp_layer) => mtp_layer.run(builder, &self.embedding),
            None => self.layers.run(
                builder,
                self.open.forward(builder, self.embedding.forward(builder)),
                builder.hands_over_all(),
            ),
        };
        let finish = |x| match mtp_layer.and_then(|it| it.finish.as_ref()) {
            Some(own) => own.forward(builder, self.close.forward(builder, x)),
            None => self.norm.forward(builder, self.close.forward(builder, x)),
        };
        let hand_over = |x| {
            builder.hand_over(x);
            builder.select_outputs([x])[0]
        };
        let x = if builder.hands_over_all() { x } else { builder.select_outputs([x])[0] };
        let hidden =
            if self.hands_over_early { finish(hand_over(x)) } else { hand_over(finish(x)) }.named("result_norm");
        let own_head = mtp_layer.and_then(|it| it.head.as_ref()).map(|head| head as &dyn Block);
        let logits = (own_head.or(self.head.as_deref()))
            .map(|head| (head.forward(builder, hidden) * self.logit_scale).soft_cap(self.logit_cap));
        Output { hidden, logits: logits.map(|logits| logits.named("result_output")) }
    }

    fn pooler(&self) -> &Pooler {
        &self.pooler
    }
}
