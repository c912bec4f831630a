//! xAI's Grok.

use crate::architectures::prelude::*;

/// The defaults are Grok 1's, whose files state none of these.
pub fn build(model: &Scope<'_>) -> Assembled {
    let keys = model.keys;
    let norm = NormKind::rms(model)?;
    let ramp = RopeRequest::ramp(model.keys)?;
    let rope = RopeRequest {
        ext_factor: keys.optional("rope.scaling.yarn_ext_factor")?.filter(|&factor| factor >= 0.0),
        attn_factor: keys.optional("rope.scaling.yarn_attn_factor")?,
        beta_fast: ramp.beta_fast.or(Some(8.0)),
        ..ramp
    };
    model.set_rope_defaults(rope);
    let scale = keys.or("attention.output_scale", 128f32.sqrt().recip())?;
    let soft_cap = keys.or("attn_logit_softcapping", 30.0)?;
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec { scale: Some(scale), soft_cap, ..AttentionSpec::rotary(layer, Neox)? };
        let mut experts = MoeSpec::of(layer)?.activated(Activation::Gelu).load(layer)?;
        experts.shared =
            layer.offers("ffn_up.weight").then(|| FeedForward::geglu(layer).map(Block::boxed)).transpose()?;
        let balance = times(if experts.shared.is_some() { 0.5f32.sqrt() } else { 1.0 });
        let mut block = Layer::pre_norm(layer, norm, attention.load(layer)?, (experts, balance))?;
        block.mixing[0].after = Some(norm.named(layer, "attn_output_norm")?);
        let last = if layer.has("layer_output_norm.weight") { "layer_output_norm" } else { "post_ffw_norm" };
        block.pointwise[0].after = Some(norm.named(layer, last)?);
        Ok(block)
    })?;
    decoder.embedding.scale = keys.or("embedding_scale", 6144f32.sqrt())?;
    Transformer { logit_scale: keys.or("logit_scale", 3f32.sqrt().recip())?, ..decoder }.capped(model, 0.0)?.boxed()
}
