//! Multi-token prediction: one more layer, which reads a token and the state of the token before it.

use anyhow::Result;
use ggml_client::Tensor;

use super::{Block, Embedding, Linear, Norm, NormKind, Steps};
use crate::{GraphBuilder, Scope, Site};

/// What it lacks of the last three, it takes from the model.
pub struct Predictor {
    index: usize,
    token_norm: Norm,
    state_norm: (NormKind, crate::Weight),
    join: Linear,
    layer: Box<dyn Block>,
    embedding: Option<Embedding>,
    pub finish: Option<Steps>,
    pub head: Option<Linear>,
}

impl Predictor {
    pub fn load(block: &Scope<'_>, norm: NormKind, layer: Box<dyn Block>) -> Result<Self> {
        let (own, width) = (block.within("nextn."), block.hparams.n_embd);
        let mut state_width = width;
        // With several streams, each may have weights of its own.
        if let Some(shape) = own.shape("hnorm.weight") {
            state_width = shape.iter().product::<usize>().next_multiple_of(width);
        }
        let last_norm = match norm.if_present(block, "layer_output_norm")? {
            Some(last_norm) if !own.has("shared_head_norm.weight") => Some(last_norm),
            _ => own.offers("shared_head_norm.weight").then(|| norm.named(&own, "shared_head_norm")).transpose()?,
        };
        let (table, head) = ("embed_tokens.weight", "shared_head_head");
        Ok(Self {
            index: block.index(),
            token_norm: norm.named(&own, "enorm")?,
            state_norm: (norm, own.reshaped("hnorm.weight", [state_width])?),
            join: Linear::plain(&own, "eh_proj", [2 * width, width])?,
            layer,
            embedding: own.has(table).then(|| Embedding::named(&own, table)).transpose()?,
            finish: last_norm.map(Steps::of),
            head: (own.has("shared_head_head.weight"))
                .then(|| Linear::plain(&own.at(Site::Output), head, [width, block.hparams.n_vocab]))
                .transpose()?,
        })
    }

    /// The layer's result. `embedding` is the model's.
    pub fn run<'g>(&self, pass: &GraphBuilder<'g>, embedding: &Embedding) -> Tensor<'g> {
        let tokens = self.embedding.as_ref().unwrap_or(embedding).forward(pass);
        pass.enter(Some(self.index), !pass.hands_over_all());
        let ([width, n, ..], (norm, gain)) = (tokens.shape(), self.state_norm);
        let (states, gain) = (norm.forward(pass, pass.states().unflatten(0, width)), pass.weight(gain));
        let tokens = self.token_norm.forward(pass, tokens).unflatten(1, 1);
        let tokens = if states.dim(1) > 1 { tokens.repeat(states.shape()) } else { tokens };
        let both = tokens.concat(states * gain.reshape([width, gain.n_elements() / width]), 0);
        let joined = self.join.forward(pass, both.reshape([2 * width, states.dim(1) * n]));
        let x = self.layer.forward(pass, joined.reshape([states.dim(1) * width, n]));
        pass.enter(None, false);
        x
    }
}
