//! Gemma 4: per-layer embeddings, a shared KV cache, and in some models MoE.

use super::gemma::embedding_scale;
use super::per_layer_embd::PerLayerEmbd;
use super::shared_kv::SharedKv;
use crate::architectures::prelude::*;

/// A dense FFN and experts side by side, each between norms of its own.
fn dense_and_experts(layer: &Scope<'_>, norm: NormKind) -> Result<impl Block + use<>> {
    let dense = ((norm.named(layer, "ffn_norm")?, FeedForward::geglu(layer)?), norm.named(layer, "post_ffw_norm_1")?);
    let before = norm.named(layer, "pre_ffw_norm_2")?;
    let after = norm.named(layer, "post_ffw_norm_2")?;
    // Here that tensor scales the router's inputs, and not its results.
    let gain = layer.weight("ffn_gate_inp.scale", [layer.hparams.n_embd])?;
    layer.ignore(&["ffn_gate_inp.scale"]);
    let experts = MoeSpec::of(layer)?.activated(Activation::Gelu).load(layer)?;
    Ok(step(move |builder, x| {
        let route = experts
            .router
            .route(builder, norm.forward(builder, x) * (x.dim(0) as f32).sqrt().recip() * builder.weight(gain));
        dense.forward(builder, x)
            + after.forward(builder, experts.apply_route(builder, before.forward(builder, x), route))
    }))
}

/// All but the head. Only a `decoder` has tables for its layers.
pub fn gemma4_body(model: &Scope<'_>, swa_pattern: SwaPattern, decoder: bool) -> Result<Transformer> {
    let norm = NormKind::rms(model)?;
    let n_embd_per_layer = model.keys.get("embedding_length_per_layer_input")?;
    let inputs =
        (n_embd_per_layer > 0).then(|| PerLayerEmbd::load(model, norm, n_embd_per_layer, decoder)).transpose()?;
    let first_sharing = model.hparams.n_layer_all().saturating_sub(model.keys.or("attention.shared_kv_layers", 0)?);
    let mut shared_kv = SharedKv { swa_pattern, first_sharing, sources: [None; 2] };
    let mut body = Transformer::encoder(model, norm, |layer| {
        let mixing = Residual::pre_norm(norm.named(layer, "attn_norm")?, shared_kv.load(layer, norm)?);
        let pointwise = if MoeSpec::present(layer)? {
            Residual::plain(dense_and_experts(layer, norm)?)
        } else {
            Residual::pre_norm(norm.named(layer, "ffn_norm")?, FeedForward::geglu(layer)?)
        };
        let mut block = Layer::new(mixing, pointwise).with_norms_after(layer, norm)?;
        if let Some(inputs) = inputs {
            // The per-layer embeddings have a row for every token, so none can be dropped before them.
            block.mixing.append(&mut block.pointwise);
            block.mixing.push(Residual::plain(inputs.gate(layer, norm)?));
        }
        Ok((block, times_weight(layer.optional("layer_output_scale.weight", [1])?)))
    })?;
    body.embedding.token_scale = embedding_scale(model);
    Ok(body)
}

pub fn build(model: &Scope<'_>) -> Assembled {
    model.set_non_causal_layers(NonCausalLayers::Swa);
    gemma4_body(model, SwaPattern::sliding(model, 6)?, true)?.with_head(model)?.capped(model, 30.0)?.boxed()
}
