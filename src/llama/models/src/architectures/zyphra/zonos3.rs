//! Zyphra's Zonos 3.

use crate::architectures::prelude::*;

fn zonos_feed_forward(layer: &Scope<'_>, norm: NormKind) -> Result<Box<dyn Block>> {
    if !MoeSpec::present(layer)? {
        return Ok(FeedForward::swiglu(layer)?.boxed());
    }
    let router = RouterSpec {
        gating: Gating::SoftmaxTopK,
        normalize: false,
        selection_bias: Bias::Required,
        ..RouterSpec::of(layer)
    };
    let experts = MoeSpec { router, ..MoeSpec::of(layer)? }.in_latent_space(layer)?.load(layer)?;
    Ok(step(move |builder, x| experts.apply_route(builder, x, experts.router.route(builder, norm.forward(builder, x))))
        .boxed())
}

/// There is no residual stream. Each branch attends over the results of all before it.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let head_norm = NormKind::Rms(1e-6);
    let reader = |scope: &Scope<'_>, name: &str, first: bool| {
        let query = scope.weight(&format!("{name}_res_score.weight"), [model.hparams.n_embd])?;
        anyhow::Ok(step(move |builder, x| {
            AttnRes::push(builder, x, first);
            AttnRes::attend(AttnRes::all(builder), builder.weight(query), norm.epsilon())
        }))
    };
    model.ignore(&["output.weight"]);
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let mixer = if is_recurrent_layer(layer, 1)? {
            gated_delta_net(layer, norm, false, 1e-6, Unary::SILU)?.boxed()
        } else {
            let spec = AttentionSpec::rotary(layer, Normal)?.gated(GateSpan::Head);
            let mut attention = spec.load(layer)?;
            attention.head_steps[0].prepend(head_norm.load_shaped(
                layer,
                "attn_q_norm",
                [spec.head_dim_k, spec.n_head],
            )?);
            attention.head_steps[1].prepend(head_norm);
            attention.boxed()
        };
        let mixing = (reader(layer, "attn", layer.index() == 0)?, (norm.named(layer, "attn_norm")?, mixer));
        let pointwise =
            (reader(layer, "ffn", false)?, (norm.named(layer, "ffn_norm")?, zonos_feed_forward(layer, norm)?));
        Ok((
            (mixing, pointwise),
            (layer.index() + 1 == model.hparams.n_layer).then(|| reader(model, "output", false)).transpose()?,
        ))
    })?;
    decoder.embedding.norm = Some(norm.bare());
    decoder.boxed()
}
