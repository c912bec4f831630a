//! Mistral 3: Llama with an attention temperature that grows with the position. Earlier Mistrals are `llama`.

use crate::architectures::prelude::*;

/// The realtime models scale each FFN's input by a function of how far the text lags the audio.
fn delay_conditioning(layer: &Scope<'_>) -> Result<Option<impl Block + use<>>> {
    let Some(down) = Linear::as_found(layer, "ffn_norm_ada_down")? else { return Ok(None) };
    let up = Linear::as_found(layer, "ffn_norm_ada_up")?;
    let delay = layer.keys.or::<usize>("realtime_delay_tokens", 0)?;
    Ok(Some(step(move |builder, x| {
        let waves = builder.input("inp_delay", [x.dim(0)], move |_, out: &mut [f32]| {
            let half = out.len() / 2;
            for at in 0..half {
                let (sin, cos) = (delay as f64 * 10000f64.powf(-(at as f64) / half as f64)).sin_cos();
                out[at] = cos as f32;
                out[half + at] = sin as f32;
            }
        });
        x + x * up.forward(builder, down.forward(builder, waves).unary(Unary::GELU_ERF))
    })))
}

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let ramp = RopeRequest::ramp(model.keys)?;
    let multiplier = model.keys.or("rope.scaling.yarn_log_multiplier", 0.0)?;
    model.set_rope_defaults(ramp);
    model.set_yarn_mscale(1.0, multiplier);
    let temperature = Temperature::load(model)?.map(|it| Temperature { length: model.hparams.n_ctx_orig, ..it });
    Transformer::decoder(model, norm, |layer| {
        let spec = AttentionSpec { output_bias: Bias::Optional, ..AttentionSpec::rotary(layer, Normal)? };
        let mut attention = spec.load(layer)?;
        attention.head_steps[0].push(temperature);
        Layer::pre_norm(layer, norm, attention, (delay_conditioning(layer)?, dense_or_moe(layer)?))
    })?
    .boxed()
}
