//! Liquid AI's models, in which most layers mix tokens by a short convolution.

use super::mamba::attends;
use super::prelude::*;

pub const ALL: Family = &[("lfm2", lfm2), ("lfm2moe", lfm2), ("lfm3", lfm3)];

/// A convolution between two gates.
fn short_convolution(layer: &Scope<'_>, centred: bool) -> Result<Box<dyn Block>> {
    let (width, taps) = (layer.dims.width, layer.keys.get("shortconv.l_cache")?);
    let input = Linear::plain(layer, "shortconv.in_proj", [width, 3 * width])?;
    let convolution = Convolution::load(layer, "shortconv.conv", [taps, width], Bias::Unusual)?;
    let gated = step(move |pass, x| {
        let [before, after, x] = input.forward(pass, x).split([width; 3]);
        after * convolution.apply(pass, before * x, centred)
    });
    Ok((gated, Linear::plain(layer, "shortconv.out_proj", [width, width])?).boxed())
}

fn lfm2(model: &Scope<'_>) -> Assembled {
    let (norm, window) = (NormKind::rms(model)?, Windows::size(model, 0)?.map(Window::Sliding));
    ensure!(model.keys.or("decision.block_count", 0)? == 0_usize, "decision heads are not supported");
    model.declare(|traits| traits.window = window);
    let body = Transformer::bare(model, |layer| {
        let mixer = match attends(layer) {
            true => AttentionSpec { window, ..AttentionSpec::rotary(layer, Halves)? }.normed(norm).load(layer)?.boxed(),
            false => short_convolution(layer, !model.dims.causal)?,
        };
        let router = RouterSpec { preference: Bias::Optional, ..RouterSpec::of(layer) }.gated_by_file(layer)?;
        Layer::pre_norm(layer, norm, mixer, ExpertsSpec { router, ..ExpertsSpec::of(layer)? }.load_or_dense(layer)?)
    })?;
    let (norm, pooler) = (Some(norm.named(model, "token_embd_norm")?), Pooler::load(model, None)?);
    Transformer { norm, pooler, ..body.with_head(model)? }.boxed()
}

fn lfm3(model: &Scope<'_>) -> Assembled {
    let (norm, windows) = (NormKind::rms(model)?, Windows::sliding(model, 0)?);
    ensure!(model.dims.causal, "decision heads are not supported");
    Transformer::decoder(model, norm, |layer| {
        let mixer = if attends(layer) {
            let spec = AttentionSpec::rotary(layer, Halves)?.normed(norm).gated(GateSpan::Head);
            let mut spec = spec.within(layer, windows.at(layer), WindowRope::Trained)?;
            spec.rope.iter_mut().filter(|_| spec.window.is_some()).for_each(|rope| rope.factors = [None; 2]);
            spec.load(layer)?.boxed()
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
