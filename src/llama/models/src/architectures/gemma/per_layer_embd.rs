//! Per-layer embeddings (PLE), in Gemma 3n and Gemma 4.

use crate::architectures::prelude::*;

/// A small embedding for each layer and token: a row of a table, mixed with a projection of the token's embedding.
#[derive(Clone, Copy)]
pub struct PerLayerEmbd {
    n_embd_per_layer: usize,
    table: Option<Weight>,
    projection: Linear,
    norm: Norm,
}

impl PerLayerEmbd {
    pub fn load(model: &Scope<'_>, norm: NormKind, n_embd_per_layer: usize, with_table: bool) -> Result<Self> {
        let hparams = model.hparams;
        let first = model.at(Site::Layer(0));
        let load_table = || {
            model
                .at(Site::Input)
                .weight("per_layer_token_embd.weight", [n_embd_per_layer * hparams.n_layer, hparams.n_vocab])
        };
        let table = with_table.then(load_table).transpose()?;
        if let Some(table) = table {
            model.read_lazily(table);
        }
        let projection =
            Linear::plain(&first, "per_layer_model_proj", [hparams.n_embd, n_embd_per_layer * hparams.n_layer])?;
        Ok(Self {
            n_embd_per_layer,
            table,
            projection,
            norm: norm.load(&first, "per_layer_proj_norm", n_embd_per_layer)?,
        })
    }

    /// `[n_embd_per_layer, n_layer, n_tokens]`.
    fn all<'g>(&self, builder: &GraphBuilder<'g>) -> Tensor<'g> {
        builder.once("inp_per_layer", || {
            let embedded = builder.saved(FirstLayerInput);
            let rows = self.table.map(|it| {
                (builder.weight(it).get_rows(Embedding::ids(builder)) * (self.n_embd_per_layer as f32).sqrt()).emit()
            });
            let projected = self.projection.forward(builder, embedded) * (embedded.dim(0) as f32).sqrt().recip();
            let projected = self.norm.forward(builder, projected.unflatten(0, self.n_embd_per_layer));
            rows.map_or(projected, |rows| (projected + rows.unflatten(0, self.n_embd_per_layer)) * 0.5f32.sqrt())
        })
    }

    /// A block that gates this layer's embedding by its input, and projects it to `n_embd`.
    pub fn gate(self, layer: &Scope<'_>, norm: NormKind) -> Result<impl Block + use<>> {
        let index = layer.index();
        let n_embd = layer.hparams.n_embd;
        let gate = Linear::plain(layer, "inp_gate", [n_embd, self.n_embd_per_layer])?;
        let widen = (Linear::plain(layer, "proj", [self.n_embd_per_layer, n_embd])?, norm.named(layer, "post_norm")?);
        Ok(step(move |builder, x| {
            let own = self.all(builder).narrow(1, index, 1).flatten_rows();
            widen.forward(builder, gate.forward(builder, x).unary(Unary::GELU) * own)
        }))
    }
}
