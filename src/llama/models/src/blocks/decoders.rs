//! Whole decoders that several families have, with a few settings open.

use anyhow::Result;

use super::{
    Activation, AttentionSpec, Bias, Embedding, FeedForward, FeedForwardSpec, Gating, Layer, MoeSpec, NormKind,
    RopeMode, RouterSpec, Stack, Transformer, moe_or_dense_ignoring_unused,
};
use crate::{Assembled, Scope};

/// Llama's pre-norm layers with SwiGLU, and the attention that `attention` describes.
pub fn dense_decoder(
    model: &Scope<'_>,
    attention: impl Fn(&Scope<'_>, NormKind) -> Result<AttentionSpec>,
) -> Result<Transformer> {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        Layer::pre_norm(layer, norm, attention(layer, norm)?.load(layer)?, FeedForward::swiglu(layer)?)
    })
}

/// Llama without biases, with RoPE in the given mode.
pub fn plain_decoder(model: &Scope<'_>, mode: RopeMode) -> Assembled {
    dense_decoder(model, |layer, _| AttentionSpec::rotary(layer, mode))?.boxed()
}

/// LayerNorm, RoPE, biases, and an FFN without a gate, as in StarCoder 2.
pub fn layer_norm_decoder(
    model: &Scope<'_>,
    mode: RopeMode,
    activation: Activation,
    embedding: Embedding,
) -> Result<Transformer> {
    let norm = NormKind::layer(model)?;

    let layers = Stack::load(model, model.hparams.n_layer, |layer| {
        let attention = AttentionSpec { output_bias: Bias::Optional, ..AttentionSpec::rotary(layer, mode)? };
        Layer::pre_norm(layer, norm, attention.load(layer)?, FeedForwardSpec::ungated(layer, activation).load(layer)?)
    })?;
    Transformer { norm: Some(norm.named(model, "output_norm")?), ..Transformer::new(embedding, layers) }
        .with_head(model)
}

/// A decoder with QK-norm, and experts as the file describes them.
pub fn moe_decoder(model: &Scope<'_>, gating: Gating) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec::rotary(layer, RopeMode::Neox)?.normed(norm);
        Layer::pre_norm(
            layer,
            norm,
            attention.load(layer)?,
            moe_or_dense_ignoring_unused(layer, MoeSpec::from_file(layer, gating)?)?,
        )
    })?
    .boxed()
}

/// A decoder with QK-norm and MoE. `load` adjusts each layer's attention, and describes its experts.
pub fn qk_norm_moe_decoder(
    model: &Scope<'_>,
    load: impl Fn(&Scope<'_>, AttentionSpec) -> Result<(AttentionSpec, MoeSpec)>,
) -> Assembled {
    let norm = NormKind::rms(model)?;

    Transformer::decoder(model, norm, |layer| {
        let (attention, experts) = load(layer, AttentionSpec::rotary(layer, RopeMode::Neox)?.normed(norm))?;
        Layer::pre_norm(layer, norm, attention.load(layer)?, experts.load_or_dense(layer)?)
    })?
    .boxed()
}

/// A diffusion language model, which refines all its tokens at once and so has no KV cache. Those with MoE have QK-norm
/// too. `normalize` is for the experts' weights.
pub fn diffusion_decoder(model: &Scope<'_>, mode: RopeMode, normalize: bool) -> Assembled {
    let norm = NormKind::rms(model)?;

    model.ignore(&["output.bias", "rope_freqs.weight"]);
    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["attn_output.bias", "ffn_gate.bias", "ffn_up.bias", "ffn_down.bias"]);
        let attention = AttentionSpec { cached: false, ..AttentionSpec::rotary(layer, mode)? };
        if model.hparams.n_expert == 0 {
            return Layer::pre_norm(layer, norm, attention.load(layer)?, FeedForward::swiglu(layer)?);
        }
        let experts = MoeSpec { router: RouterSpec { normalize, ..RouterSpec::of(layer) }, ..MoeSpec::of(layer)? };
        Layer::pre_norm(layer, norm, attention.normed(norm).load(layer)?, experts.load(layer)?)
    })?
    .boxed()
}
