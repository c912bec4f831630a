//! From a micro-batch to the first layer's input.

use anyhow::Result;
use ggml_client::Tensor;

use super::{Block, Norm, step};
use crate::{GraphBuilder, InputKind, LoraWeights, Scope, Site, Weight};

pub struct Embedding {
    pub tokens: Weight,
    /// A factor for tokens, which leaves vectors from the caller as they are.
    pub token_scale: f32,
    /// A factor for both.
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

    /// The caller's vectors, with rows of zeros for tokens. They may be wider than the model.
    pub fn vectors<'g>(pass: &GraphBuilder<'g>) -> Tensor<'g> {
        let shape = [pass.traits.n_embd_inp, pass.n_tokens()];
        pass.input("inp_embd", shape, |step, out| out.copy_from_slice(&step.ubatch.embd))
    }

    /// Each entry's token, or 0 for a vector.
    pub fn ids<'g>(pass: &GraphBuilder<'g>) -> Tensor<'g> {
        pass.per_token("inp_tokens", |entry| entry.token.unwrap_or(0))
    }

    /// A step that adds the `index`th part of each vector. An image encoder puts features for later layers there.
    pub fn deep_features(index: usize) -> impl Block {
        step(move |pass, x| match pass.key.input_kind {
            InputKind::Tokens => x,
            _ => x + Self::vectors(pass).narrow(0, index * x.dim(0), x.dim(0)),
        })
    }

    fn look_up<'g>(&self, pass: &GraphBuilder<'g>) -> Tensor<'g> {
        self.rows(pass, Self::ids(pass))
    }

    /// The rows of some tokens.
    pub fn rows<'g>(&self, pass: &GraphBuilder<'g>, ids: Tensor<'g>) -> Tensor<'g> {
        let stored = pass.weight(self.tokens).get_rows(ids);
        let mut rows = pass.traits.folds.get(&self.tokens).map_or(stored, |fold| fold.restore(pass, stored));
        for LoraWeights { a, b, scale } in pass.host.adapters(self.tokens) {
            rows = rows + pass.graph.import(b).mul_mat(pass.graph.import(a).get_rows(ids)) * scale;
        }
        rows * self.token_scale
    }

    pub fn forward<'g>(&self, pass: &GraphBuilder<'g>) -> Tensor<'g> {
        let vectors = || Self::vectors(pass).narrow(0, 0, pass.host.weight(self.tokens).shape()[0]);
        let mut x = match pass.key.input_kind {
            InputKind::Tokens => self.look_up(pass),
            InputKind::Embeddings => vectors().cont(),
            InputKind::Mixed => {
                let is_token = pass.per_token("inp_is_token", |entry| f32::from(entry.token.is_some()));
                self.look_up(pass) * is_token.reshape([1, pass.n_tokens()]) + vectors()
            }
        } * self.scale;
        if let Some(types) = self.token_types {
            x = x + pass.weight(types).get_rows(pass.input("inp_token_type", [1], |_, out| out.fill(0i32)));
        }
        if let Some(positions) = self.positions {
            x = x + pass.weight(positions).get_rows(pass.positions());
        }
        // Emitted first, the look-ups form one run on the CPU, where their tables lie.
        self.norm.forward(pass, x.named("embd").emit())
    }
}
