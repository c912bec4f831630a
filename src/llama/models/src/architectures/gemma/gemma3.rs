//! Gemma 3: five layers with a sliding window to each one without, and norms on both sides of every branch.

use crate::architectures::prelude::*;

/// The 27B model, which alone has this many layers, scales its scores by another size than its heads'.
const LAYERS_OF_27B: usize = 62;

pub fn gemma3(model: &Scope<'_>) -> Assembled {
    let (dims, norm) = (model.dims, NormKind::rms(model)?);
    let windows = Windows::load(model, Window::Sliding, 6)?;
    let even_share = dims.width / dims.heads[0].max(1);
    let scale = (dims.layers == LAYERS_OF_27B).then(|| (even_share as f32).sqrt().recip());
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let window = windows.at(layer);
        let rope = Some(Rope::load(layer, RopeMode::Halves)?.for_window(layer, window)?);
        let attention = AttentionSpec { rope, window, scale, head_norm: Some(norm), ..AttentionSpec::of(layer) };
        let feed_forward = FeedForwardSpec { activation: Activation::Gelu, ..FeedForwardSpec::of(layer) };
        Layer::sandwich(layer, norm, attention.load(layer)?, feed_forward.load(layer)?)
    })?;
    decoder.embedding.token_scale = (dims.width as f32).sqrt();
    decoder.logit_cap = model.keys.or("final_logit_softcapping", 0.0)?;
    Ok(Box::new(decoder))
}
