//! Muse Glimmer and Muse Spark: gated attention with SWA.

use crate::architectures::prelude::*;

fn attention(layer: &Scope<'_>, norm: NormKind, swa_pattern: &SwaPattern) -> Result<Attention> {
    let spec = AttentionSpec::rotary(layer, Normal)?.normed(norm).gated(GateSpan::Element);
    let mut spec = spec.with_swa(layer, swa_pattern.at(layer), SwaRope::Trained)?.rope_if_swa();
    spec.rope = spec.rope.map(|rope| Rope { scale: Some(1.0), ..rope });
    spec.load(layer)
}

fn finish(model: &Scope<'_>, mut decoder: Transformer) -> Assembled {
    decoder.embedding.norm = Some(NormKind::rms(model)?.bare());
    decoder.logit_scale = model.keys.get("logit_scale")?;
    decoder.capped(model, 30.0)?.boxed()
}

pub fn build_glimmer(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 4)?;
    let decoder = Transformer::decoder(model, norm, |layer| {
        let block = Layer::pre_norm(layer, norm, attention(layer, norm, &swa_pattern)?, FeedForward::swiglu(layer)?)?;
        block.with_norms_after(layer, NormKind::Rms(1e-8))
    })?;
    finish(model, decoder)
}

/// `x * alpha + branch(x) * beta`, with a learned factor for each element.
fn blend<B: Block>(layer: &Scope<'_>, name: &str, branch: B) -> Result<impl Block + use<B>> {
    let [alpha, beta] =
        ["alpha", "beta"].map(|part| layer.weight(&format!("{name}_resid_{part}.weight"), [layer.hparams.n_embd]));
    let alpha = alpha?;
    let beta = beta?;
    Ok(step(move |builder, x| x * builder.weight(alpha) + branch.forward(builder, x) * builder.weight(beta)))
}

pub fn build_spark(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 4)?;
    let after = NormKind::Rms(model.keys.get("post_norm_epsilon")?);
    let decoder = Transformer::decoder(model, norm, |layer| {
        let mut attention = attention(layer, norm, &swa_pattern)?;
        attention.attn_out_steps.push(NormKind::GroupRms(norm.epsilon(), model.hparams.head_dim_v));
        let spec = MoeSpec { shared: None, ..MoeSpec::from_file(layer, Gating::Sigmoid)? }.in_latent_space(layer)?;
        let mut experts = spec.load(layer)?;
        let latent = spec.expert.n_embd;
        experts.before.push(norm.load(layer, "ffn_pre_exp_norm", latent)?);
        experts.each.push((times_weight(Some(layer.weight("ffn_post_exp_norm.weight", [latent])?)), after));
        experts.after.push((times_weight(Some(layer.weight("post_ffw_norm.weight", [model.hparams.n_embd])?)), after));
        let mixing = blend(layer, "attn", ((norm.named(layer, "attn_norm")?, attention), after))?;
        Ok((mixing, blend(layer, "ffn", (norm.named(layer, "ffn_norm")?, experts))?))
    })?;
    finish(model, decoder)
}
