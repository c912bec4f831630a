//! Several residual streams in place of one. Between layers, each entry's streams lie together in one row.

use anyhow::{Result, ensure};
use ggml_client::{Tensor, Unary};

use super::{Block, Linear, NormKind, Route, step};
use crate::{GraphBuilder, Scope, Weight};

pub fn stream_mean(x: Tensor<'_>, streams: usize) -> Tensor<'_> {
    Route::sum(x.unflatten(0, x.dim(0) / streams)) * (streams as f32).recip()
}

/// Declares the file's number of streams, and returns it with the step that starts each as a copy of the embedding.
pub fn spread_streams(model: &Scope<'_>) -> Result<(usize, impl Block + use<>)> {
    let streams = model.size("hyper_connection.count")?;
    model.set_n_residual_streams(streams);
    Ok((streams, step(move |_, x| x.repeat([streams * x.dim(0), x.dim(1)]))))
}

/// What a hyper-connection does beside reading from the streams.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mixing {
    ReadOnly,
    /// It writes with shares up to this, and the streams stay apart.
    Apart(f32),
    /// It mixes them by a doubly stochastic matrix.
    Stochastic,
    /// The same, by the matrix's transpose, and with weights for reading that may reach 0.
    Transposed,
}

/// A hyper-connection: weights for reading, writing and mixing, which the streams themselves decide.
#[derive(Clone, Copy)]
pub struct Connection {
    logits: (NormKind, Linear),
    base: Weight,
    scale: Weight,
    mixing: Mixing,
    streams: usize,
    epsilon: f32,
    rounds: i32,
}

impl Connection {
    /// Its tensors' names start with `prefix`.
    pub fn load(scope: &Scope<'_>, prefix: &str, norm: NormKind, mixing: Mixing) -> Result<Self> {
        let (own, streams) = (scope.within(prefix), scope.size("hyper_connection.count")?);
        let (n_parts, n_logits) = match mixing {
            Mixing::ReadOnly => (1, streams),
            Mixing::Apart(_) => (2, 2 * streams),
            Mixing::Stochastic | Mixing::Transposed => (3, (2 + streams) * streams),
        };
        ensure!(n_parts < 3 || streams == 4, "only 4 streams can be mixed, not {streams}");
        Ok(Self {
            logits: (norm, Linear::plain(&own, "fn", [streams * scope.hparams.n_embd, n_logits])?),
            base: own.weight("base.weight", [n_logits])?,
            scale: own.weight("scale.weight", [n_parts])?,
            mixing,
            streams,
            epsilon: scope.keys.get("hyper_connection.epsilon")?,
            rounds: if n_parts == 3 { scope.keys.get("hyper_connection.sinkhorn_iterations")? } else { 0 },
        })
    }

    fn sigmoids<'g>(&self, pass: &GraphBuilder<'g>, logits: Tensor<'g>, part: usize) -> Tensor<'g> {
        let [logits, base] = [logits, pass.weight(self.base)].map(|it| it.narrow(0, part * self.streams, self.streams));
        (logits * pass.weight(self.scale).narrow(0, part, 1) + base).unary(Unary::SIGMOID)
    }

    /// Runs `branch` on the streams, `[width, streams, entries]`, and the weights for reading them.
    pub fn apply<'g>(
        &self,
        pass: &GraphBuilder<'g>,
        x: Tensor<'g>,
        branch: impl FnOnce(Tensor<'g>, Tensor<'g>) -> Tensor<'g>,
    ) -> Tensor<'g> {
        let (logits, streams) = (self.logits.forward(pass, x), x.unflatten(0, x.dim(0) / self.streams));
        let least = if self.mixing == Mixing::Transposed { 0.0 } else { self.epsilon };
        let result = branch(streams, self.sigmoids(pass, logits, 0).scale_bias(1.0, least));
        let matrix = || logits.dsv4_hc_comb(pass.weight(self.scale), pass.weight(self.base), self.epsilon, self.rounds);
        let (most, least, matrix) = match self.mixing {
            Mixing::ReadOnly => return result,
            Mixing::Apart(most) => (most, self.epsilon, None),
            Mixing::Stochastic => (2.0, 0.0, Some(matrix())),
            Mixing::Transposed => (2.0, 0.0, Some(matrix().transpose().cont())),
        };
        streams.dsv4_hc_post(result, self.sigmoids(pass, logits, 1).scale_bias(most, least), matrix).flatten_rows()
    }

    pub fn around(self, branch: impl Block) -> impl Block {
        step(move |pass, x| self.apply(pass, x, |streams, weights| branch.forward(pass, streams.dsv4_hc_pre(weights))))
    }

    /// A layer with a connection and a norm around each of its two branches.
    pub fn layer<M: Block, F: Block>(
        layer: &Scope<'_>,
        norm: NormKind,
        mixing: Mixing,
        mixer: M,
        feed_forward: F,
    ) -> Result<impl Block + use<M, F>> {
        let first = Self::load(layer, "hc_attn_", norm, mixing)?.around((norm.named(layer, "attn_norm")?, mixer));
        Ok((first, Self::load(layer, "hc_ffn_", norm, mixing)?.around((norm.named(layer, "ffn_norm")?, feed_forward))))
    }

    /// The step that makes one stream of them all, after the last layer.
    pub fn closing(model: &Scope<'_>, norm: NormKind) -> Result<impl Block + use<>> {
        Ok(Self::load(model, "output_hc_", norm, Mixing::ReadOnly)?.around(step(|_, x| x)))
    }
}

/// Earlier states of the stream, `[width, states, entries]`, which later branches attend over.
pub struct Bank;

impl Bank {
    const NAME: &str = "the banked streams";

    pub fn all<'g>(pass: &GraphBuilder<'g>) -> Tensor<'g> {
        pass.recall(Self::NAME)
    }

    pub fn set<'g>(pass: &GraphBuilder<'g>, all: Tensor<'g>) {
        pass.remember(Self::NAME, all);
    }

    /// Adds a state, which may be the `first`.
    pub fn push<'g>(pass: &GraphBuilder<'g>, x: Tensor<'g>, first: bool) {
        Self::set(pass, if first { x.unflatten(1, 1) } else { Self::with(pass, x) });
    }

    /// The banked states, and then `x`.
    pub fn with<'g>(pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        Self::all(pass).concat(x.unflatten(1, 1), 1)
    }

    /// The states' sum, weighed by a soft-max of how each one's direction agrees with `query`.
    pub fn attend<'g>(states: Tensor<'g>, query: Tensor<'g>, epsilon: f32) -> Tensor<'g> {
        states.dsv4_hc_pre(
            (states.rms_norm(epsilon) * query).sum_rows().reshape([states.dim(1), states.dim(2)]).soft_max(),
        )
    }
}
