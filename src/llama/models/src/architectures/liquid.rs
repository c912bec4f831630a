//! Liquid AI's models, in which most layers mix tokens by a short convolution.

use super::decision::{encoder_layers, with_typed_head};
use super::mamba::attends;
use super::prelude::*;

pub const ALL: Family = &[("lfm2", lfm2), ("lfm2moe", lfm2), ("lfm3", lfm3)];

/// A convolution between two gates.
fn gated(layer: &Scope<'_>, convolution: impl Block + 'static) -> Result<Box<dyn Block>> {
    let width = layer.hparams.n_embd;
    let input = Linear::plain(layer, "shortconv.in_proj", [width, 3 * width])?;
    let gated = step(move |pass, x| {
        let [before, after, x] = input.forward(pass, x).split([width; 3]);
        after * convolution.forward(pass, before * x)
    });
    Ok((gated, Linear::plain(layer, "shortconv.out_proj", [width, width])?).boxed())
}

fn short_convolution(layer: &Scope<'_>, centred: bool) -> Result<Box<dyn Block>> {
    let shape = [layer.keys.get("shortconv.l_cache")?, layer.hparams.n_embd];
    let convolution = Convolution::load(layer, "shortconv.conv", shape, Bias::Unusual)?;
    gated(layer, step(move |pass, x| convolution.apply(pass, x, centred)))
}

/// An encoder under a decision head. What it makes of an image or a sound does not depend on the text.
fn lfm2_deciding(model: &Scope<'_>, n_layers: usize) -> Assembled {
    let norm = NormKind::rms(model)?;
    let layers = Stack::load(model, n_layers, |layer| {
        let mixer = if attends(layer) {
            let mut attention =
                AttentionSpec { cached: false, ..AttentionSpec::rotary(layer, Neox)? }.normed(norm).load(layer)?;
            attention.scores.barrier = Barrier::TextFromMedia;
            attention.boxed()
        } else {
            let kernel =
                layer.weight("shortconv.conv.weight", [layer.size("shortconv.l_cache")?, model.hparams.n_embd])?;
            gated(layer, step(move |pass, x| depthwise(pass, x, pass.weight(kernel), true)))?
        };
        Layer::pre_norm(layer, norm, mixer, FeedForward::swiglu(layer)?)
    })?;
    let encoder = Transformer {
        norm: Some(norm.named(model, "token_embd_norm")?),
        ..Transformer::new(Embedding::load(model)?, layers)
    };
    with_typed_head(model, encoder, n_layers, Barrier::Kinds)
}

fn lfm2(model: &Scope<'_>) -> Assembled {
    if let Some(n_layers) = encoder_layers(model)? {
        return lfm2_deciding(model, n_layers);
    }
    let (norm, window) = (NormKind::rms(model)?, Windows::size(model, 0)?.map(Swa::Sliding));
    model.set_swa(window);
    let body = Transformer::bare(model, |layer| {
        let mixer = match attends(layer) {
            true => AttentionSpec { window, ..AttentionSpec::rotary(layer, Neox)? }.normed(norm).load(layer)?.boxed(),
            false => short_convolution(layer, !model.hparams.causal)?,
        };
        let router = RouterSpec { preference: Bias::Optional, ..RouterSpec::of(layer) }.gated_by_file(layer)?;
        Layer::pre_norm(layer, norm, mixer, ExpertsSpec { router, ..ExpertsSpec::of(layer)? }.load_or_dense(layer)?)
    })?;
    let (norm, pooler) = (Some(norm.named(model, "token_embd_norm")?), Pooler::load(model, None)?);
    Transformer { norm, pooler, ..body.with_head(model)? }.boxed()
}

fn lfm3(model: &Scope<'_>) -> Assembled {
    let (norm, windows) = (NormKind::rms(model)?, Windows::sliding(model, 0)?);
    // A decision model reads a batch at once, and still looks only back through its windows.
    if !model.hparams.causal {
        model.disable_memory();
        model.set_non_causal_layers(NonCausalLayers::Full);
    }
    Transformer::decoder(model, norm, |layer| {
        let mixer = if attends(layer) {
            let spec = AttentionSpec::rotary(layer, Neox)?.normed(norm).gated(GateSpan::Head);
            spec.within(layer, windows.at(layer), WindowRope::Local)?.load(layer)?.boxed()
        } else {
            short_convolution(layer, false)?
        };
        let mut own = Layer::pre_norm(layer, norm, mixer, FeedForward::swiglu(layer)?)?;
        own.mixing[0].after = norm.if_present(layer, "post_attention_norm")?;
        own.pointwise[0].after = norm.if_present(layer, "post_ffw_norm")?;
        Ok(own)
    })?
    .boxed()
}
