//! Multi-token prediction (MTP, NextN): one more layer, which reads a token and the previous token's hidden state.

use anyhow::Result;
use ggml_client::Tensor;

use super::{Block, Embedding, Linear, Norm, NormKind, Steps};
use crate::{GraphBuilder, Scope, Site};

/// If it has no embedding, final norm or head of its own, it uses the model's.
pub struct MtpLayer {
    index: usize,
    enorm: Norm,
    hnorm: NormKind,
    hnorm_weight: crate::Weight,
    eh_proj: Linear,
    layer: Box<dyn Block>,
    embedding: Option<Embedding>,
    pub finish: Option<Steps>,
    pub head: Option<Linear>,
}

impl MtpLayer {
    pub fn load(block: &Scope<'_>, norm: NormKind, layer: Box<dyn Block>) -> Result<Self> {
        let own = block.within("nextn.");
        let n_embd = block.hparams.n_embd;
        let mut state_width = n_embd;
        // With several streams, each may have weights of its own.
        if let Some(shape) = own.shape("hnorm.weight") {
            state_width = shape.iter().product::<usize>().next_multiple_of(n_embd);
        }
        let last_norm = match norm.if_present(block, "layer_output_norm")? {
            Some(last_norm) if !own.has("shared_head_norm.weight") => Some(last_norm),
            _ => own.offers("shared_head_norm.weight").then(|| norm.named(&own, "shared_head_norm")).transpose()?,
        };
        let table = "embed_tokens.weight";
        let head = "shared_head_head";
        Ok(Self {
            index: block.index(),
            enorm: norm.named(&own, "enorm")?,
            hnorm: norm,
            hnorm_weight: own.reshaped("hnorm.weight", [state_width])?,
            eh_proj: Linear::plain(&own, "eh_proj", [2 * n_embd, n_embd])?,
            layer,
            embedding: own.has(table).then(|| Embedding::named(&own, table)).transpose()?,
            finish: last_norm.map(Steps::of),
            head: (own.has("shared_head_head.weight"))
                .then(|| Linear::plain(&own.at(Site::Output), head, [n_embd, block.hparams.n_vocab]))
                .transpose()?,
        })
    }

    /// The layer's result. `embedding` is the model's.
    pub fn run<'g>(&self, builder: &GraphBuilder<'g>, embedding: &Embedding) -> Tensor<'g> {
        let tokens = self.embedding.as_ref().unwrap_or(embedding).forward(builder);
        builder.enter(Some(self.index), !builder.hands_over_all());
        let [n_embd, n_tokens, ..] = tokens.shape();

        let states = self.hnorm.forward(builder, builder.states().unflatten(0, n_embd));
        let gain = builder.weight(self.hnorm_weight);
        let tokens = self.enorm.forward(builder, tokens).unflatten(1, 1);
        let tokens = if states.dim(1) > 1 { tokens.repeat(states.shape()) } else { tokens };
        let both = tokens.concat(states * gain.reshape([n_embd, gain.n_elements() / n_embd]), 0);
        let joined = self.eh_proj.forward(builder, both.reshape([2 * n_embd, states.dim(1) * n_tokens]));
        let x = self.layer.forward(builder, joined.reshape([states.dim(1) * n_embd, n_tokens]));
        builder.enter(None, false);
        x
    }
}
