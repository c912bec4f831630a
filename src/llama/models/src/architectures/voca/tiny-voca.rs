//! Tiny Voca, a speech network that reads a whole utterance at once.

use crate::architectures::prelude::*;

/// Each FFN starts with a centred convolution.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    let n_embd = model.hparams.n_embd;
    model.ignore(&["output.weight"]);
    Transformer::decoder(model, norm, |layer| {
        let kernel = layer.weight("ssm_conv1d.weight", [7, n_embd])?;
        let bias = layer.weight("ssm_conv1d.bias", [n_embd])?;
        let convolution =
            step(move |builder, x| depthwise(builder, x, builder.weight(kernel), false) + builder.weight(bias));
        let feed_forward = (convolution, FeedForwardSpec::ungated(layer, Activation::GeluErf).load(layer)?);
        let attention =
            AttentionSpec { cached: false, output_bias: Bias::Required, ..AttentionSpec::rotary(layer, Normal)? };
        let mut block = Layer::pre_norm(layer, norm, attention.load(layer)?, feed_forward)?;
        block.mixing.append(&mut block.pointwise);
        Ok(block)
    })?
    .boxed()
}
