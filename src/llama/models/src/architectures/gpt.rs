//! GPT-2, and the decoders that kept its layer norms and biases.

use super::prelude::*;

pub const ALL: Family = &[
    ("gpt2", gpt2),
    ("starcoder", gpt2),
    ("gptneox", neox),
    ("bloom", bloom),
    ("falcon", falcon),
    ("mpt", mpt),
    ("jais", jais),
    ("starcoder2", |model| rotary(model, Activation::Gelu)?.boxed()),
    ("jais2", |model| rotary(model, Activation::ReluSquared)?.boxed()),
    ("nemotron", |model| rotary(model, Activation::ReluSquared)?.boxed()),
    ("pockettts", |model| rotary_with(model, Normal, Activation::Gelu, Embedding::load(model)?)?.boxed()),
    ("codeshell", codeshell),
    ("orion", orion),
    ("stablelm", stablelm),
    ("dbrx", dbrx),
];

/// One matrix for queries, keys and values, and biases throughout.
fn biased(spec: AttentionSpec) -> AttentionSpec {
    AttentionSpec { fused: true, output_bias: Bias::Optional, ..spec }
}

fn gelu(layer: &Scope<'_>) -> Result<FeedForward> {
    FeedForwardSpec::ungated(layer, Activation::Gelu).load(layer)
}

fn classic(model: &Scope<'_>, max_bias: f32) -> Result<Transformer> {
    let norm = NormKind::layer(model)?;
    Transformer::decoder(model, norm, |layer| {
        Layer::pre_norm(
            layer,
            norm,
            AttentionSpec { max_bias, ..biased(AttentionSpec::of(layer)) }.load(layer)?,
            gelu(layer)?,
        )
    })
}

fn gpt2(model: &Scope<'_>) -> Assembled {
    let decoder = classic(model, 0.0)?;
    Transformer { embedding: decoder.embedding.with_positions(model)?, ..decoder }.boxed()
}

fn bloom(model: &Scope<'_>) -> Assembled {
    let mut decoder = classic(model, 8.0)?;
    decoder.embedding.norm = Some(NormKind::layer(model)?.named(&model.at(Site::Layer(0)), "token_embd_norm")?);
    decoder.boxed()
}

fn neox(model: &Scope<'_>) -> Assembled {
    let (norm, parallel) = (NormKind::layer(model)?, model.keys.get("use_parallel_residual")?);
    Transformer::decoder(model, norm, |layer| {
        let (attention, feed_forward) = (biased(AttentionSpec::rotary(layer, Neox)?).load(layer)?, gelu(layer)?);
        if parallel {
            let second_norm = Some(norm.named(layer, "ffn_norm")?);
            return Ok(Parallel { second_norm, ..Parallel::load(layer, norm, attention, feed_forward)? }.boxed());
        }
        Ok(Layer::pre_norm(layer, norm, attention, feed_forward)?.boxed())
    })?
    .boxed()
}

/// The larger models have a second norm, which is attention's.
fn falcon(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec { fused: true, bias: Bias::Unusual, ..AttentionSpec::rotary(layer, Neox)? };
        let feed_forward = FeedForwardSpec { bias: Bias::Unusual, ..FeedForwardSpec::ungated(layer, Activation::Gelu) };
        let one = Parallel::load(layer, norm, attention.load(layer)?, feed_forward.load(layer)?)?;
        Ok(match norm.if_present(layer, "attn_norm_2")? {
            Some(own) => Parallel { norm: own, second_norm: Some(one.norm), ..one },
            None => one,
        })
    })?
    .boxed()
}

fn mpt(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    let (clamp, max_bias) =
        (model.keys.or("attention.clamp_kqv", 0.0)?, model.keys.or("attention.max_alibi_bias", 0.0)?);
    let decoder = Transformer::decoder(model, norm, |layer| {
        let head_norm = layer.has("attn_q_norm.weight").then_some((norm, NormSpan::Row));
        if head_norm.is_none() {
            layer.ignore(&["attn_k_norm."]);
        }
        let attention = AttentionSpec { clamp, max_bias, norm: head_norm, ..biased(AttentionSpec::of(layer)) };
        let mut feed_forward = gelu(layer)?;
        if let Some(scales) = layer.if_present("ffn.act.scales", [layer.of(&model.hparams.n_ff)])? {
            feed_forward.inner.push(step(move |pass, x| x / pass.weight(scales)));
        }
        Layer::pre_norm(layer, norm, attention.load(layer)?, feed_forward)
    })?;
    if model.has("position_embd.weight") {
        return Transformer { embedding: decoder.embedding.with_positions(model)?, ..decoder }.boxed();
    }
    decoder.boxed()
}

fn jais(model: &Scope<'_>) -> Assembled {
    let (norm, max_bias) = (NormKind::layer(model)?, model.keys.or("attention.max_alibi_bias", 0.0)?);
    let scale = Some((model.hparams.head_dim_k as f32).recip());
    Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec { max_bias, scale, ..biased(AttentionSpec::of(layer)) };
        let feed_forward = FeedForwardSpec { bias: Bias::Required, ..FeedForwardSpec::of(layer) };
        Layer::pre_norm(layer, norm, attention.load(layer)?, feed_forward.load(layer)?)
    })?
    .boxed()
}

fn rotary_with(model: &Scope<'_>, mode: RopeMode, activation: Activation, embedding: Embedding) -> Result<Transformer> {
    let norm = NormKind::layer(model)?;

    let layers = Stack::load(model, model.hparams.n_layer, |layer| {
        let attention = AttentionSpec { output_bias: Bias::Optional, ..AttentionSpec::rotary(layer, mode)? };
        Layer::pre_norm(layer, norm, attention.load(layer)?, FeedForwardSpec::ungated(layer, activation).load(layer)?)
    })?;
    Transformer { norm: Some(norm.named(model, "output_norm")?), ..Transformer::new(embedding, layers) }
        .with_head(model)
}

fn rotary(model: &Scope<'_>, activation: Activation) -> Result<Transformer> {
    rotary_with(model, Neox, activation, Embedding::load(model)?)
}

/// Where the two tables are tied, it is the output's that files keep.
fn codeshell(model: &Scope<'_>) -> Assembled {
    let table = if model.offers("token_embd.weight") { "token_embd.weight" } else { "output.weight" };
    rotary_with(model, Neox, Activation::Gelu, Embedding::named(model, table)?)?.boxed()
}

fn orion(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    Transformer::decoder(model, norm, |layer| {
        Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Neox)?.load(layer)?, FeedForward::swiglu(layer)?)
    })?
    .boxed()
}

/// The 12B model has norms on its heads, and its branches side by side.
fn stablelm(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    Transformer::decoder(model, norm, |layer| {
        let head_norm = layer.has("attn_q_norm.weight").then_some((norm, NormSpan::EachHead));
        let attention = AttentionSpec { norm: head_norm, ..AttentionSpec::rotary(layer, Neox)? }.load(layer)?;
        Ok(match layer.offers("ffn_norm.weight") {
            true => Layer::pre_norm(layer, norm, attention, FeedForward::swiglu(layer)?)?.boxed(),
            false => Parallel::load(layer, norm, attention, FeedForward::swiglu(layer)?)?.boxed(),
        })
    })?
    .boxed()
}

fn dbrx(model: &Scope<'_>) -> Assembled {
    let (norm, clamp) = (NormKind::layer(model)?, model.keys.get("attention.clamp_kqv")?);
    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["ffn_norm.weight", "post_attention_norm.weight"]);
        let attention = AttentionSpec { fused: true, clamp, ..AttentionSpec::rotary(layer, Neox)? };
        Layer::pre_norm(layer, norm, attention.load(layer)?, ExpertsSpec::of(layer)?.load(layer)?)
    })?
    .boxed()
}
