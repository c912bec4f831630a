//! Muse and Spark: windows, and a gate on attention's result.

use super::prelude::*;

pub const ALL: Family = &[("muse-glimmer", glimmer), ("muse-spark", muse_spark), ("spark2_5", spark)];

fn attention(layer: &Scope<'_>, norm: NormKind, windows: &Windows) -> Result<Attention> {
    let spec = AttentionSpec::rotary(layer, Normal)?.normed(norm).gated(GateSpan::Element);
    let mut spec = spec.within(layer, windows.at(layer), WindowRope::Trained)?.turning_in_windows();
    spec.rope = spec.rope.map(|rope| Rope { scale: Some(1.0), ..rope });
    spec.load(layer)
}

fn finish(model: &Scope<'_>, mut decoder: Transformer) -> Assembled {
    (decoder.embedding.norm, decoder.logit_scale) =
        (Some(NormKind::rms(model)?.bare()), model.keys.get("logit_scale")?);
    decoder.capped(model, 30.0)?.boxed()
}

fn glimmer(model: &Scope<'_>) -> Assembled {
    let (norm, windows) = (NormKind::rms(model)?, Windows::sliding(model, 4)?);
    let decoder = Transformer::decoder(model, norm, |layer| {
        let own = Layer::pre_norm(layer, norm, attention(layer, norm, &windows)?, FeedForward::swiglu(layer)?)?;
        own.with_norms_after(layer, NormKind::Rms(1e-8))
    })?;
    finish(model, decoder)
}

/// `x * alpha + branch(x) * beta`, with a learned factor for each element.
fn blend<B: Block>(layer: &Scope<'_>, name: &str, branch: B) -> Result<impl Block + use<B>> {
    let [alpha, beta] =
        ["alpha", "beta"].map(|part| layer.weight(&format!("{name}_resid_{part}.weight"), [layer.hparams.n_embd]));
    let (alpha, beta) = (alpha?, beta?);
    Ok(step(move |pass, x| x * pass.weight(alpha) + branch.forward(pass, x) * pass.weight(beta)))
}

fn muse_spark(model: &Scope<'_>) -> Assembled {
    let (norm, windows) = (NormKind::rms(model)?, Windows::sliding(model, 4)?);
    let after = NormKind::Rms(model.keys.get("post_norm_epsilon")?);
    let decoder = Transformer::decoder(model, norm, |layer| {
        let mut attention = attention(layer, norm, &windows)?;
        attention.mixed.push(NormKind::RmsOfRuns(norm.epsilon(), model.hparams.head_dim_v));
        let spec =
            ExpertsSpec { shared: None, ..ExpertsSpec::from_file(layer, Gating::Sigmoid)? }.in_latent_space(layer)?;
        let (mut experts, latent) = (spec.load(layer)?, spec.expert.width);
        experts.before.push(norm.load(layer, "ffn_pre_exp_norm", latent)?);
        experts.each.push((times_weight(Some(layer.weight("ffn_post_exp_norm.weight", [latent])?)), after));
        experts.after.push((times_weight(Some(layer.weight("post_ffw_norm.weight", [model.hparams.n_embd])?)), after));
        let mixing = blend(layer, "attn", ((norm.named(layer, "attn_norm")?, attention), after))?;
        Ok((mixing, blend(layer, "ffn", (norm.named(layer, "ffn_norm")?, experts))?))
    })?;
    finish(model, decoder)
}

fn spark(model: &Scope<'_>) -> Assembled {
    let (norm, windows) = (NormKind::rms(model)?, Windows::sliding(model, 4)?);
    Transformer::decoder(model, norm, |layer| {
        let spec = AttentionSpec::rotary(layer, Neox)?.gated(GateSpan::Head).within(
            layer,
            windows.at(layer),
            WindowRope::Trained,
        )?;
        Layer::pre_norm(layer, norm, spec.load(layer)?, FeedForward::geglu(layer)?)
    })?
    .boxed()
}
