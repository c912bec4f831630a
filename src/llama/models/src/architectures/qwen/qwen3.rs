//! Qwen 3, dense or MoE. `qwen3vl`, `qwen3vlmoe` and `qwen3tts` add interleaved M-RoPE and DeepStack.

use crate::architectures::prelude::*;

/// Qwen 3's FFN: dense, or experts in a model that has them.
fn feed_forward(layer: &Scope<'_>) -> Result<Box<dyn Block>> {
    Ok(if layer.hparams.n_expert == 0 {
        FeedForward::swiglu(layer)?.boxed()
    } else {
        MoeSpec::of(layer)?.load(layer)?.boxed()
    })
}

fn qwen3_layer(layer: &Scope<'_>, norm: NormKind, mode: RopeMode) -> Result<Layer> {
    Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, mode)?.normed(norm).load(layer)?, feed_forward(layer)?)
}

pub fn qwen3_decoder(model: &Scope<'_>) -> Result<Transformer> {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| qwen3_layer(layer, norm, Neox))
}

pub fn build(model: &Scope<'_>) -> Assembled {
    Transformer { pooler: Pooler::load(model, Classifier::of_answers(model)?)?, ..qwen3_decoder(model)? }.boxed()
}

/// DeepStack: an image's embeddings carry more features, which are added after each of the first layers.
pub fn build_vl(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let depth = model.keys.or::<usize>("n_deepstack_layers", 0)?;
    ensure!(depth < model.hparams.n_layer, "image features cannot go {depth} layers deep");
    model.set_n_embd_inp(model.hparams.n_embd * (1 + depth));
    let body = Transformer::encoder(model, norm, |layer| {
        let features = (1..=depth).contains(&layer.index()).then(|| Embedding::deepstack(layer.index()));
        Ok((features, qwen3_layer(layer, norm, RopeMode::IMRope)?))
    })?;
    Transformer { pooler: Pooler::load(model, Classifier::of_answers(model)?)?, ..body.with_partial_head(model, true)? }
        .boxed()
}
