//! The head that makes an encoder a decision model. Its scores are the embeddings.

use anyhow::{Result, ensure};
use ggml_client::{Type, Unary};

use super::{
    Activation, AttentionSpec, Barrier, Bias, Block, FeedForwardSpec, Layer, Linear, NormKind, Steps, Transformer,
    activation, step,
};
use crate::{Assembled, Scope};

/// A question asks for yes or no, for a choice, or for a score. In a batch they are 1 to 3, and an option is 4.
pub const QUESTION_TYPES: usize = 3;

/// How many of the layers are the encoder's, if a head has the others.
pub fn encoder_layers(model: &Scope<'_>) -> Result<Option<usize>> {
    let count = model.keys.or::<usize>("decision.block_count", 0)?;
    ensure!(count < model.hparams.n_layer, "a decision head cannot have {count} of the layers");
    Ok((count > 0).then(|| model.hparams.n_layer - count))
}

/// Gives an encoder the layers from `first` on as a head, which scores each token once for each type of question.
pub fn with_decision_head(model: &Scope<'_>, mut encoder: Transformer, first: usize, barrier: Barrier) -> Assembled {
    let norm = NormKind::layer(model)?;
    let n_embd = model.hparams.n_embd;
    let mut head = Steps::default();
    for layer in (first..model.hparams.n_layer).map(|index| model.layer(index)) {
        let spec =
            AttentionSpec { fused: true, cached: false, output_bias: Bias::Required, ..AttentionSpec::of(&layer) };
        let mut attention = spec.load(&layer)?;
        attention.sdpa.barrier = barrier;
        head.push(Layer::pre_norm(
            &layer,
            norm,
            attention,
            FeedForwardSpec::ungated(&layer, Activation::Relu).load(&layer)?,
        )?);
    }
    head.push((norm.named(model, "cls.norm")?, Linear::biased(model, "cls", [n_embd, n_embd])?));
    head.push((activation(Unary::GELU_ERF), Linear::biased(model, "cls.output", [n_embd, 1])?));
    let types = model.weight("token_types.weight", [n_embd, QUESTION_TYPES])?;
    model.set_n_embd_out(QUESTION_TYPES);
    let all_types = step(move |builder, x| {
        // The head runs several times, and each time needs every row.
        builder.enter(builder.layer(), false);
        let scores = |which| head.forward(builder, x + builder.weight(types).cast(Type::F32).narrow(1, which, 1));
        (1..QUESTION_TYPES).fold(scores(0), |all, which| all.concat(scores(which), 0))
    });
    encoder.layers.0.push((encoder.norm.take(), all_types).boxed());
    encoder.boxed()
}
