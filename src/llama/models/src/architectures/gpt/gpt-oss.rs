//! OpenAI's gpt-oss: attention sinks, SWA in every other layer, and MoE.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 2)?;
    let head_dim = model.hparams.n_rot;
    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["ffn_norm.weight"]);
        let attention = AttentionSpec::rotary(layer, Neox)?.with_swa(layer, swa_pattern.at(layer), SwaRope::Trained)?;
        let attention = AttentionSpec {
            head_dim_k: head_dim,
            head_dim_v: head_dim,
            sinks: true,
            output_bias: Bias::Required,
            ..attention
        };
        let router =
            RouterSpec { gating: Gating::SoftmaxTopK, normalize: false, bias: Bias::Required, ..RouterSpec::of(layer) };
        let spec = MoeSpec::of(layer)?.activated(Activation::SwigluOai);
        let experts = MoeSpec { router, expert: FeedForwardSpec { bias: Bias::Required, ..spec.expert }, ..spec };
        Layer::pre_norm(layer, norm, attention.load(layer)?, experts.load(layer)?)
    })?
    .boxed()
}
