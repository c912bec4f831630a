//! From a ubatch to the first layer's input.

use anyhow::{Result, ensure};
use ggml_client::Tensor;

use super::{Block, Norm, step};
use crate::{GraphBuilder, InputKind, LoraWeights, MAX_SEQUENCES, Scope, Site, Weight};

/// BERT's segment embeddings. The C API has no way to give a token's type.
#[derive(Clone, Copy)]
pub struct TokenTypes {
    table: Weight,
    /// The tokens that follow the first of these in their sequence have type 1: they are the second text of a pair.
    /// All others have type 0.
    separator: Option<i32>,
}

impl TokenTypes {
    fn rows<'g>(self, builder: &GraphBuilder<'g>) -> Tensor<'g> {
        let types = match self.separator {
            None => builder.input("inp_token_type", [1], |_, out| out.fill(0i32)),
            Some(separator) => builder.input("inp_token_type", [builder.n_tokens()], move |source, out| {
                let tokens = &source.ubatch.tokens;
                let mut first_separator = [i32::MAX; MAX_SEQUENCES];
                for token in tokens.iter().filter(|token| token.token == Some(separator)) {
                    let first = &mut first_separator[token.seq_id()];
                    *first = token.positions[0].min(*first);
                }
                for (out, token) in out.iter_mut().zip(tokens) {
                    *out = i32::from(token.positions[0] > first_separator[token.seq_id()]);
                }
            }),
        };
        builder.weight(self.table).get_rows(types)
    }
}

pub struct Embedding {
    pub tokens: Weight,
    /// A scale for tokens only, and not for the caller's embeddings.
    pub token_scale: f32,
    /// A scale for both.
    pub scale: f32,
    pub token_types: Option<TokenTypes>,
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

    /// Adds a learned row for each token's type.
    pub fn with_token_types(self, model: &Scope<'_>) -> Result<Self> {
        let n_types = model.keys.get("tokenizer.ggml.token_type_count")?;
        let table = model.at(Site::Input).optional("token_types.weight", [model.hparams.n_embd, n_types])?;
        let separator = model.keys.optional("tokenizer.ggml.guanaco.segment_separator_id")?;
        ensure!(separator.is_none() || n_types >= 2, "a pair of texts needs two token types, not {n_types}");
        Ok(Self { token_types: table.map(|table| TokenTypes { table, separator }), ..self })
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
            x = x + types.rows(builder);
        }
        if let Some(positions) = self.positions {
            x = x + builder.weight(positions).get_rows(builder.positions());
        }
        // Emitted first, the look-ups form one split on the CPU, where their tables are.
        self.norm.forward(builder, x.named("embd").emit())
    }
}
