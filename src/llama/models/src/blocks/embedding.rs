//! From a ubatch to the first layer's input.

use anyhow::Result;
use ggml_client::Tensor;

use super::{Block, Norm, step};
use crate::{GraphBuilder, InputKind, LoraWeights, Scope, Site, Weight};

pub struct Embedding {
    pub tokens: Weight,
    /// A scale for tokens only, and not for the caller's embeddings.
    pub token_scale: f32,
    /// A scale for both.
    pub scale: f32,
    pub token_types: Option<Weight>,
    pub positions: Option<Weight>,
    pub norm: Option<Norm>,
}

impl Embedding {
    pub fn load(model: &Scope<'_>) -> Result<Self> {
        Self::named(model, "token_embd.weight")
    }

    pub fn named(model: &Scope<'_>, name: &str) -> Result<Self> {
        Self::sized(model, name, model.hparams.n_vocab)
    }

    /// From a table that may have more rows than there are tokens.
    pub fn sized(model: &Scope<'_>, name: &str, rows: usize) -> Result<Self> {
        let tokens = model.at(Site::Input).weight(name, [model.hparams.n_embd, rows])?;
        model.set_token_embd(Some(tokens));
        Ok(Self { tokens, token_scale: 1.0, scale: 1.0, token_types: None, positions: None, norm: None })
    }

    /// Adds a learned row for each position.
    pub fn with_positions(self, model: &Scope<'_>) -> Result<Self> {
        let table =
            model.at(Site::Input).weight("position_embd.weight", [model.hparams.n_embd, model.hparams.n_ctx_train])?;
        model.set_position_limit(model.hparams.n_ctx_train);
        Ok(Self { positions: Some(table), ..self })
    }

    /// Adds the row of the first type of token, which the C API gives no way to change.
    pub fn with_token_types(self, model: &Scope<'_>) -> Result<Self> {
        let shape = [model.hparams.n_embd, model.keys.get("tokenizer.ggml.token_type_count")?];
        Ok(Self { token_types: model.at(Site::Input).optional("token_types.weight", shape)?, ..self })
    }

    /// The caller's embeddings, with rows of zeros for tokens. They may be wider than `n_embd`.
    pub fn input_embd<'g>(builder: &GraphBuilder<'g>) -> Tensor<'g> {
        let shape = [builder.traits.n_embd_inp, builder.n_tokens()];
        builder.input("inp_embd", shape, |source, out| out.copy_from_slice(&source.ubatch.embd))
    }

    /// The token ids, with 0 for an embedding.
    pub fn ids<'g>(builder: &GraphBuilder<'g>) -> Tensor<'g> {
        builder.per_token("inp_tokens", |token| token.token.unwrap_or(0))
    }

    /// DeepStack: adds the `index`th part of each input embedding, where an image encoder puts features for later
    /// layers.
    pub fn deepstack(index: usize) -> impl Block {
        step(move |builder, x| match builder.key.input_kind {
            InputKind::Tokens => x,
            _ => x + Self::input_embd(builder).narrow(0, index * x.dim(0), x.dim(0)),
        })
    }

    fn look_up<'g>(&self, builder: &GraphBuilder<'g>) -> Tensor<'g> {
        self.rows(builder, Self::ids(builder))
    }

    /// The rows of some tokens.
    pub fn rows<'g>(&self, builder: &GraphBuilder<'g>, ids: Tensor<'g>) -> Tensor<'g> {
        let stored = builder.weight(self.tokens).get_rows(ids);
        let mut rows = builder.traits.folds.get(&self.tokens).map_or(stored, |fold| fold.restore(builder, stored));
        for LoraWeights { a, b, scale } in builder.host.adapters(self.tokens) {
            rows = rows + builder.graph.import(b).mul_mat(builder.graph.import(a).get_rows(ids)) * scale;
        }
        rows * self.token_scale
    }

    pub fn forward<'g>(&self, builder: &GraphBuilder<'g>) -> Tensor<'g> {
        let input_embd = || Self::input_embd(builder).narrow(0, 0, builder.host.weight(self.tokens).shape()[0]);
        let mut x = match builder.key.input_kind {
            InputKind::Tokens => self.look_up(builder),
            InputKind::Embeddings => input_embd().cont(),
            InputKind::Mixed => {
                let is_token = builder.per_token("inp_is_token", |token| f32::from(token.token.is_some()));
                self.look_up(builder) * is_token.reshape([1, builder.n_tokens()]) + input_embd()
            }
        } * self.scale;
        if let Some(types) = self.token_types {
            x = x + builder.weight(types).get_rows(builder.input("inp_token_type", [1], |_, out| out.fill(0i32)));
        }
        if let Some(positions) = self.positions {
            x = x + builder.weight(positions).get_rows(builder.positions());
        }
        // Emitted first, the look-ups form one split on the CPU, where their tables are.
        self.norm.forward(builder, x.named("embd").emit())
    }
}
