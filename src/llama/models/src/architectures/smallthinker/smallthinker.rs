//! SmallThinker.

use crate::architectures::prelude::*;

/// The router reads the layer's input, so that experts can be fetched from disk during attention.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let swa = SwaPattern::size(model, 0)?.map(|_| Swa::Sliding(4096));
    let swa_pattern = SwaPattern::new(model, swa, 4, true)?;
    Transformer::decoder(model, norm, |layer| {
        let spec = AttentionSpec::rotary(layer, Neox)?.with_swa(layer, swa_pattern.at(layer), SwaRope::Trained)?;
        let spec = spec.rope_if(swa.is_none() || model.hparams.n_layer == 4 || !layer.index().is_multiple_of(4));
        let mixing = Residual::pre_norm(norm.named(layer, "attn_norm")?, spec.load(layer)?);
        let experts = MoeSpec { router: RouterSpec::of(layer).gated_by_file(layer)?, ..MoeSpec::of(layer)? };
        let before = norm.named(layer, "ffn_norm")?;
        let experts = experts.activated(Activation::Relu).load(layer)?;
        Ok(step(move |builder, x| {
            let [x, input] = builder.select_outputs_if_last([mixing.forward(builder, x), x]);
            experts.apply_route(builder, before.forward(builder, x), experts.router.route(builder, input)) + x
        }))
    })?
    .boxed()
}
