//! Liquid AI's LFM2 and `lfm2moe`, in which most layers are a short convolution.

use crate::architectures::prelude::*;

/// A convolution between two gates.
fn gated(layer: &Scope<'_>, convolution: impl Block + 'static) -> Result<Box<dyn Block>> {
    let n_embd = layer.hparams.n_embd;
    let input = Linear::plain(layer, "shortconv.in_proj", [n_embd, 3 * n_embd])?;
    let gated = step(move |builder, x| {
        let [before, after, x] = input.forward(builder, x).split([n_embd; 3]);
        after * convolution.forward(builder, before * x)
    });
    Ok((gated, Linear::plain(layer, "shortconv.out_proj", [n_embd, n_embd])?).boxed())
}

pub fn short_convolution(layer: &Scope<'_>, centred: bool) -> Result<Box<dyn Block>> {
    let shape = [layer.keys.get("shortconv.l_cache")?, layer.hparams.n_embd];
    let convolution = CausalConv::load(layer, "shortconv.conv", shape, Bias::Unusual)?;
    gated(layer, step(move |builder, x| convolution.apply(builder, x, centred)))
}

/// An encoder under a decision head. What it makes of an image or a sound does not depend on the text.
fn decision_model(model: &Scope<'_>, n_layer: usize) -> Assembled {
    let norm = NormKind::rms(model)?;
    let layers = Stack::load(model, n_layer, |layer| {
        let mixer = if is_attention_layer(layer) {
            let mut attention =
                AttentionSpec { cached: false, ..AttentionSpec::rotary(layer, Neox)? }.normed(norm).load(layer)?;
            attention.sdpa.barrier = Barrier::TextFromMedia;
            attention.boxed()
        } else {
            let kernel =
                layer.weight("shortconv.conv.weight", [layer.size("shortconv.l_cache")?, model.hparams.n_embd])?;
            gated(layer, step(move |builder, x| depthwise(builder, x, builder.weight(kernel), true)))?
        };
        Layer::pre_norm(layer, norm, mixer, FeedForward::swiglu(layer)?)
    })?;
    let encoder = Transformer {
        norm: Some(norm.named(model, "token_embd_norm")?),
        ..Transformer::new(Embedding::load(model)?, layers)
    };
    with_decision_head(model, encoder, n_layer, Barrier::Kinds)
}

pub fn build(model: &Scope<'_>) -> Assembled {
    if let Some(n_layer) = encoder_layers(model)? {
        return decision_model(model, n_layer);
    }
    let norm = NormKind::rms(model)?;
    let swa = SwaPattern::size(model, 0)?.map(Swa::Sliding);
    model.set_swa(swa);
    let body = Transformer::bare(model, |layer| {
        let mixer = if is_attention_layer(layer) {
            AttentionSpec { swa, ..AttentionSpec::rotary(layer, Neox)? }.normed(norm).load(layer)?.boxed()
        } else {
            short_convolution(layer, !model.hparams.causal)?
        };
        let router = RouterSpec { selection_bias: Bias::Optional, ..RouterSpec::of(layer) }.gated_by_file(layer)?;
        Layer::pre_norm(layer, norm, mixer, MoeSpec { router, ..MoeSpec::of(layer)? }.load_or_dense(layer)?)
    })?;
    let norm = Some(norm.named(model, "token_embd_norm")?);
    let pooler = Pooler::load(model, None)?;
    Transformer { norm, pooler, ..body.with_head(model)? }.boxed()
}
