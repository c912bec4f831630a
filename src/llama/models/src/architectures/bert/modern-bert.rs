//! ModernBERT.

use super::bert::uncached;
use crate::architectures::prelude::*;

/// Pre-norm layers, with SWA in two of three.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    let before_head = encoder_layers(model)?;
    let swa_pattern = SwaPattern::new(model, SwaPattern::size(model, 0)?.map(Swa::Symmetric), 3, true)?;
    let activation = match model.keys.optional::<String>("hidden_activation")?.as_deref() {
        Some("silu" | "swish" | "swiglu") => Activation::Silu,
        Some("relu" | "reglu") => Activation::Relu,
        Some("gelu_pytorch_tanh" | "gelu_python_tanh" | "gelu_new" | "gelu_fast" | "gelu_accurate" | "geglu") => {
            Activation::Gelu
        }
        _ => Activation::GeluErf,
    };
    let layers = Stack::load(model, before_head.unwrap_or(model.hparams.n_layer), |layer| {
        let attention =
            AttentionSpec { fused: true, bias: Bias::Unusual, ..uncached(AttentionSpec::rotary(layer, Neox)?) };
        let attention = attention.with_swa(layer, swa_pattern.at(layer), SwaRope::Local)?.load(layer)?;
        let before = if layer.index() == 0 {
            norm.if_present(layer, "attn_norm")?
        } else {
            Some(norm.named(layer, "attn_norm")?)
        };
        let feed_forward =
            FeedForwardSpec { activation, gate: Gate::Fused, ..FeedForwardSpec::of(layer) }.load(layer)?;
        Ok(Layer::new(
            Residual { before, ..Residual::plain(attention) },
            Residual::pre_norm(norm.named(layer, "ffn_norm")?, feed_forward),
        ))
    })?;
    let mut encoder = Transformer::new(Embedding::load(model)?, layers);
    encoder.embedding.norm = Some(norm.named(&model.at(Site::Layer(0)), "token_embd_norm")?);
    encoder.norm = Some(norm.named(model, "output_norm")?);
    if let Some(first) = before_head {
        return with_decision_head(model, encoder, first, Barrier::Questions);
    }
    if let Some(mut classifier) = Classifier::load(model)? {
        classifier.averages |= Pooling::read(model.keys, "classifier.pooling_type")?.is_none();
        classifier.norm = norm.if_present(model, "cls.norm")?;
        if model.keys.optional::<String>("classifier.activation")?.is_none() {
            classifier.activation = Unary::GELU_ERF;
        }
        encoder.pooler.classifier = Some(classifier);
    }
    encoder.boxed()
}
