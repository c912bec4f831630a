//! Nemotron-H and `nemotron_h_moe`: each layer is Mamba-2, attention or an FFN.

use crate::architectures::prelude::*;

fn nemotron_experts(layer: &Scope<'_>) -> Result<Moe> {
    layer.ignore(&["ffn_gate_exps.weight"]);
    let n_expert = layer.shape("ffn_gate_inp.weight").map_or(layer.hparams.n_expert, |shape| shape[1]);
    let router = RouterSpec { n_expert, gating: Gating::Sigmoid, ..RouterSpec::from_file(layer, Gating::Sigmoid)? };
    let spec = MoeSpec { router, ..MoeSpec::of(layer)?.with_shared(layer)? };
    spec.activated(Activation::ReluSquared).in_latent_space(layer)?.load(layer)
}

/// Each layer has one branch, of one of three kinds. An MTP layer has two.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::Rms(NormKind::rms(model).or_else(|_| NormKind::layer(model))?.epsilon());
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let attention = || AttentionSpec { output_bias: Bias::Optional, ..AttentionSpec::of(layer) }.load(layer);
        if model.is_mtp() {
            layer.ignore(&["ffn_norm.weight"]);
            return Ok(Layer::pre_norm(layer, norm, attention()?, nemotron_experts(layer)?)?.boxed());
        }
        let branch = match layer.of(&model.hparams.n_ff) {
            0 if is_attention_layer(layer) => attention()?.boxed(),
            0 => Mamba2::load(layer, norm)?.boxed(),
            _ if model.hparams.n_expert == 0 => {
                FeedForwardSpec::ungated(layer, Activation::ReluSquared).load(layer)?.boxed()
            }
            _ => nemotron_experts(layer)?.boxed(),
        };
        Ok(Residual::pre_norm(norm.named(layer, "attn_norm")?, branch).boxed())
    })?;
    for (mtp_layer, index) in decoder.mtp_layers.iter_mut().zip(model.hparams.n_layer..) {
        let last_norm = norm.named(&model.layer(index).within("nextn."), "shared_head_norm")?;
        mtp_layer.finish = Some(Steps::of(Norm { kind: NormKind::layer(model)?, ..last_norm }));
    }
    decoder.boxed()
}
