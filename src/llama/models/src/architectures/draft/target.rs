//! What draft models take from their target: its vocabulary and its layers' inputs.

use crate::architectures::prelude::*;

/// A draft's token table and output matrix. What its file lacks, it borrows from the target.
#[derive(Clone, Copy)]
pub struct Vocabulary {
    shape: [usize; 2],
    tokens: Option<Weight>,
    head: Option<Linear>,
    /// If the draft predicts only some tokens: which those are, and their number.
    subset: Option<Weight>,
    pub predicted: usize,
}

impl Vocabulary {
    pub fn load(model: &Scope<'_>) -> Result<Self> {
        let shape @ [n_embd, n_vocab] = [model.hparams.n_embd, model.hparams.n_vocab];
        let listed = model.shape("d2t").map(|shape| shape[0]);
        let rows = model.shape("token_embd.weight").map_or(n_vocab, |shape| shape[1].max(n_vocab));
        let tokens = model.at(Site::Input).optional("token_embd.weight", [n_embd, rows])?;
        let predicted = listed.unwrap_or(n_vocab);
        let head = Linear::optional(model, "output", [n_embd, predicted], Bias::Unusual)?
            .map(|head| head.shard_as_output(model));
        model.set_token_embd(tokens);
        if tokens.is_none() || head.is_none() {
            model.borrow_target_weights();
        }
        let subset = listed.map(|len| model.indices("d2t", [len], Type::I64, n_vocab)).transpose()?;
        Ok(Self { shape, tokens, head, subset, predicted })
    }

    pub fn embed<'g>(self, builder: &GraphBuilder<'g>, ids: Tensor<'g>) -> Tensor<'g> {
        self.tokens
            .map_or_else(|| builder.target_tensor(TargetTensor::TokenEmbd, self.shape), |own| builder.weight(own))
            .get_rows(ids)
    }

    /// A logit for each token that is predicted.
    pub fn project<'g>(self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let Some(head) = self.head else {
            let logits = builder
                .target_tensor(TargetTensor::Output, [self.shape[0], self.predicted])
                .mul_mat(x)
                .narrow(0, 0, self.predicted)
                .contiguous();
            return builder
                .host
                .target_tensor(TargetTensor::OutputScale)
                .map_or(logits, |scale| logits * builder.graph.import(scale));
        };
        head.forward(builder, x)
    }

    /// Puts those logits in their places among all tokens. The others get `rest`.
    pub fn widen<'g>(self, builder: &GraphBuilder<'g>, logits: Tensor<'g>, rest: f32) -> Tensor<'g> {
        let Some(subset) = self.subset else { return logits };
        let all = builder.graph.filled([1, self.shape[1], logits.dim(1)], rest);
        all.set_rows(logits.unflatten(0, 1), builder.weight(subset)).flatten_rows()
    }
}

/// Declares the target's layers, each so wide, and returns the matrix that reads them.
pub fn feature_matrix(model: &Scope<'_>, n_embd: usize) -> Result<(usize, Linear)> {
    let layers: Vec<i32> = model.keys.required_list("target_layers")?;
    let all = layers.len() * n_embd;
    model.require_target_features(layers, all);
    Ok((all, Linear::plain(model, "fc", [all, model.hparams.n_embd])?))
}

/// What an encoder gives: its states, and no logits.
pub fn encoded<'g>(builder: &GraphBuilder<'g>, states: Tensor<'g>) -> Output<'g> {
    builder.hand_over(states);
    Output { hidden: builder.select_outputs([states])[0], logits: None }
}
