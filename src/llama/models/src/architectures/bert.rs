//! BERT and its successors, for embeddings and reranking.

use super::decision::{encoder_layers, with_typed_head};
use super::prelude::*;

pub const ALL: Family = &[
    ("bert", bert),
    ("nomic-bert", |model| nomic(model, true)),
    ("nomic-bert-moe", |model| nomic(model, false)),
    ("jina-bert-v2", jina2),
    ("jina-bert-v3", |model| nomic(model, false)),
    ("modern-bert", modern),
    ("neo-bert", neo),
    ("eurobert", euro),
];

fn uncached(spec: AttentionSpec) -> AttentionSpec {
    AttentionSpec { cached: false, ..spec }
}

/// The first design: a norm after each residual sum. `load` gives a layer's attention and feed-forward block.
fn post_norm(
    model: &Scope<'_>,
    load: impl Fn(&Scope<'_>, NormKind) -> Result<(AttentionSpec, Box<dyn Block>)>,
) -> Result<Transformer> {
    let norm = NormKind::layer(model)?;
    let mut embedding = Embedding::load(model)?.with_token_types(model)?;
    embedding.norm = Some(norm.named(&model.at(Site::Layer(0)), "token_embd_norm")?);
    let layers = Stack::load(model, model.hparams.n_layer, |layer| {
        let (spec, feed_forward) = load(layer, norm)?;
        let attention = AttentionSpec { output_bias: Bias::Optional, ..uncached(spec) }.load(layer)?;
        let mut mixing = Residual::post_norm(attention, norm.named(layer, "attn_output_norm")?);
        // Jina's models for code add the layer's input a second time.
        if let Some(again) = norm.if_present(layer, "attn_norm_2")? {
            mixing = Residual::post_norm(mixing, again);
        }
        Ok(Layer::new(mixing, Residual::post_norm(feed_forward, norm.named(layer, "layer_output_norm")?)))
    })?;
    Ok(Transformer { pooler: Pooler::load(model, Classifier::load(model)?)?, ..Transformer::new(embedding, layers) })
}

fn bert(model: &Scope<'_>) -> Assembled {
    let encoder = post_norm(model, |layer, _| {
        Ok((AttentionSpec::of(layer), FeedForwardSpec::ungated(layer, Activation::Gelu).load(layer)?.boxed()))
    })?;
    Transformer { embedding: encoder.embedding.with_positions(model)?, ..encoder }.boxed()
}

fn nomic(model: &Scope<'_>, gated: bool) -> Assembled {
    let period = model.keys.or::<usize>("moe_every_n_layers", 0)?;
    post_norm(model, |layer, _| {
        let feed_forward = if layer.index().checked_rem(period) == Some(1) {
            let (router, spec) = (RouterSpec { normalize: false, ..RouterSpec::of(layer) }, ExpertsSpec::of(layer)?);
            let expert = FeedForwardSpec { gate: Gate::None, activation: Activation::Gelu, ..spec.expert };
            ExpertsSpec { router, expert, ..spec }.load(layer)?.boxed()
        } else if gated {
            layer.ignore(&["ffn_up.bias", "ffn_down.bias"]);
            FeedForward::swiglu(layer)?.boxed()
        } else {
            FeedForwardSpec::ungated(layer, Activation::Gelu).load(layer)?.boxed()
        };
        Ok((AttentionSpec::rotary(layer, Neox)?, feed_forward))
    })?
    .boxed()
}

fn jina2(model: &Scope<'_>) -> Assembled {
    post_norm(model, |layer, norm| {
        let spec = FeedForwardSpec::ungated(layer, Activation::Gelu);
        let gate = match layer.shape("ffn_up.weight") {
            _ if layer.offers("ffn_gate.weight") => Gate::Separate,
            Some([_, rows, ..]) if rows != spec.hidden => Gate::Fused,
            _ => Gate::None,
        };
        layer.ignore(&["ffn_gate.bias"]);
        let norm = layer.has("attn_q_norm.weight").then_some((norm, NormSpan::Row));
        Ok((
            AttentionSpec { max_bias: 8.0, norm, ..AttentionSpec::of(layer) },
            FeedForwardSpec { gate, ..spec }.load(layer)?.boxed(),
        ))
    })?
    .boxed()
}

/// Norms before the branches, and a window in two layers of three.
fn modern(model: &Scope<'_>) -> Assembled {
    let (norm, before_head) = (NormKind::layer(model)?, encoder_layers(model)?);
    let windows = Windows::new(model, Windows::size(model, 0)?.map(Swa::Symmetric), 3, true)?;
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
        let attention = attention.within(layer, windows.at(layer), WindowRope::Local)?.load(layer)?;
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
        return with_typed_head(model, encoder, first, Barrier::Questions);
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

fn neo(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let body = Transformer::bare(model, |layer| {
        let attention =
            AttentionSpec { fused: true, bias: Bias::Unusual, ..uncached(AttentionSpec::rotary(layer, Normal)?) };
        Layer::pre_norm(layer, norm, attention.load(layer)?, FeedForward::fused_swiglu(layer)?)
    })?;
    let pooler = Pooler::load(model, Classifier::load(model)?)?;
    Transformer { norm: Some(norm.named(&model.within("enc."), "output_norm")?), pooler, ..body }.boxed()
}

fn euro(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::encoder(model, norm, |layer| {
        Layer::pre_norm(
            layer,
            norm,
            uncached(AttentionSpec::rotary(layer, Neox)?).load(layer)?,
            FeedForward::swiglu(layer)?,
        )
    })?
    .boxed()
}
