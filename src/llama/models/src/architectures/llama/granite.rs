//! IBM's Granite: Llama with a factor on the embeddings, the attention scores, each branch and the logits.

use super::plain::dense_or_experts;
use crate::architectures::prelude::*;

pub fn granite_moe(model: &Scope<'_>) -> Assembled {
    let (keys, norm) = (model.keys, NormKind::rms(model)?);
    let scale = keys.optional("attention.scale")?.filter(|&scale| scale != 0.0);
    let (branch_scale, shared_hidden) =
        (keys.factor("residual_scale")?, keys.or("expert_shared_feed_forward_length", 0)?);
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let rope = Some(Rope::load(layer, RopeMode::Adjacent)?);
        let attention = AttentionSpec { rope, scale, output_bias: Bias::Optional, ..AttentionSpec::of(layer) };
        let layer = Layer::pre_norm(layer, norm, attention.load(layer)?, dense_or_experts(layer, shared_hidden)?)?;
        Ok(layer.with_branch_scale(branch_scale))
    })?;
    decoder.embedding.scale = keys.factor("embedding_scale")?;
    decoder.logit_scale = keys.get::<f32>("logit_scale")?.recip();
    Ok(Box::new(decoder))
}
