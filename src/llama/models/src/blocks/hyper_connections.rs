//! Hyper-connections (HC and mHC): several residual streams in place of one. Between layers, a token's streams
//! are one row.

use anyhow::{Result, ensure};
use ggml_client::{Tensor, Unary};

use super::{Block, Layer, Linear, NormKind, Route, Steps, Transformer, step};
use crate::{Assembled, GraphBuilder, Scope, Weight};

pub fn stream_mean(x: Tensor<'_>, streams: usize) -> Tensor<'_> {
    Route::sum(x.unflatten(0, x.dim(0) / streams)) * (streams as f32).recip()
}

/// Declares the file's number of streams, and returns it with the step that starts each as a copy of the embedding.
pub fn expand_streams(model: &Scope<'_>) -> Result<(usize, impl Block + use<>)> {
    let streams = model.size("hyper_connection.count")?;
    model.set_n_residual_streams(streams);
    Ok((streams, step(move |_, x| x.repeat([streams * x.dim(0), x.dim(1)]))))
}

/// What a hyper-connection does beside reading from the streams.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HcMixing {
    ReadOnly,
    /// It writes with weights up to this, and does not mix the streams.
    Apart(f32),
    /// It mixes them by a doubly stochastic matrix.
    Stochastic,
    /// The same, by the matrix's transpose, and with weights for reading that may reach 0.
    Transposed,
}

/// A hyper-connection: weights for reading, writing and mixing, which the streams themselves decide.
#[derive(Clone, Copy)]
pub struct HyperConnection {
    logits: (NormKind, Linear),
    base: Weight,
    scale: Weight,
    mixing: HcMixing,
    streams: usize,
    epsilon: f32,
    sinkhorn_iters: i32,
}

impl HyperConnection {
    /// Its tensors' names start with `prefix`.
    pub fn load(scope: &Scope<'_>, prefix: &str, norm: NormKind, mixing: HcMixing) -> Result<Self> {
        let own = scope.within(prefix);
        let streams = scope.size("hyper_connection.count")?;
        let (n_parts, n_logits) = match mixing {
            HcMixing::ReadOnly => (1, streams),
            HcMixing::Apart(_) => (2, 2 * streams),
            HcMixing::Stochastic | HcMixing::Transposed => (3, (2 + streams) * streams),
        };
        ensure!(n_parts < 3 || streams == 4, "only 4 streams can be mixed, not {streams}");
        Ok(Self {
            logits: (norm, Linear::plain(&own, "fn", [streams * scope.hparams.n_embd, n_logits])?),
            base: own.weight("base.weight", [n_logits])?,
            scale: own.weight("scale.weight", [n_parts])?,
            mixing,
            streams,
            epsilon: scope.keys.get("hyper_connection.epsilon")?,
            sinkhorn_iters: if n_parts == 3 { scope.keys.get("hyper_connection.sinkhorn_iterations")? } else { 0 },
        })
    }

    fn sigmoids<'g>(&self, builder: &GraphBuilder<'g>, logits: Tensor<'g>, part: usize) -> Tensor<'g> {
        let [logits, base] =
            [logits, builder.weight(self.base)].map(|it| it.narrow(0, part * self.streams, self.streams));
        (logits * builder.weight(self.scale).narrow(0, part, 1) + base).unary(Unary::SIGMOID)
    }

    /// Runs `branch` on the streams, `[n_embd, n_streams, n_tokens]`, and the weights for reading them.
    pub fn apply<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        x: Tensor<'g>,
        branch: impl FnOnce(Tensor<'g>, Tensor<'g>) -> Tensor<'g>,
    ) -> Tensor<'g> {
        let logits = self.logits.forward(builder, x);
        let streams = x.unflatten(0, x.dim(0) / self.streams);
        let min_weight = if self.mixing == HcMixing::Transposed { 0.0 } else { self.epsilon };
        let result = branch(streams, self.sigmoids(builder, logits, 0).scale_bias(1.0, min_weight));
        let matrix = || {
            logits.dsv4_hc_comb(
                builder.weight(self.scale),
                builder.weight(self.base),
                self.epsilon,
                self.sinkhorn_iters,
            )
        };
        let (max_weight, min_weight, matrix) = match self.mixing {
            HcMixing::ReadOnly => return result,
            HcMixing::Apart(max_weight) => (max_weight, self.epsilon, None),
            HcMixing::Stochastic => (2.0, 0.0, Some(matrix())),
            HcMixing::Transposed => (2.0, 0.0, Some(matrix().transpose().cont())),
        };
        streams
            .dsv4_hc_post(result, self.sigmoids(builder, logits, 1).scale_bias(max_weight, min_weight), matrix)
            .flatten_rows()
    }

    pub fn around(self, branch: impl Block) -> impl Block {
        step(move |builder, x| {
            self.apply(builder, x, |streams, weights| branch.forward(builder, streams.dsv4_hc_pre(weights)))
        })
    }

    /// A layer with a connection and a norm around each of its two branches.
    pub fn layer<M: Block, F: Block>(
        layer: &Scope<'_>,
        norm: NormKind,
        mixing: HcMixing,
        mixer: M,
        feed_forward: F,
    ) -> Result<impl Block + use<M, F>> {
        let first = Self::load(layer, "hc_attn_", norm, mixing)?.around((norm.named(layer, "attn_norm")?, mixer));
        Ok((first, Self::load(layer, "hc_ffn_", norm, mixing)?.around((norm.named(layer, "ffn_norm")?, feed_forward))))
    }

    /// Merges the residual streams into one, after the last layer.
    pub fn closing(model: &Scope<'_>, norm: NormKind) -> Result<impl Block + use<>> {
        Ok(Self::load(model, "output_hc_", norm, HcMixing::ReadOnly)?.around(step(|_, x| x)))
    }
}

/// A layer with hyper-connections, or a plain one if it is an MTP layer, which has one residual stream.
pub fn hyper_connected_layer(
    layer: &Scope<'_>,
    norm: NormKind,
    mixing: HcMixing,
    mixer: impl Block + 'static,
    feed_forward: impl Block + 'static,
) -> Result<Box<dyn Block>> {
    Ok(if layer.is_mtp() {
        Layer::pre_norm(layer, norm, mixer, feed_forward)?.boxed()
    } else {
        HyperConnection::layer(layer, norm, mixing, mixer, feed_forward)?.boxed()
    })
}

/// With streams that start alike, and end in their mean.
pub fn with_averaged_streams(model: &Scope<'_>, decoder: Transformer) -> Assembled {
    if model.is_mtp() {
        return decoder.boxed();
    }
    let (streams, expand) = expand_streams(model)?;
    Transformer { open: Steps::of(expand), close: Steps::of(step(move |_, x| stream_mean(x, streams))), ..decoder }
        .boxed()
}
