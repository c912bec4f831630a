//! T5 and Flan-T5: an encoder, and a decoder that attends to it. Positions are a learned bias on the scores.

use crate::architectures::prelude::*;

struct T5 {
    encoder: Transformer,
    decoder: Transformer,
}

impl Network for T5 {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>) -> Output<'g> {
        match builder.key.stage {
            Stage::Encode => self.encoder.forward(builder),
            Stage::Decode => self.decoder.forward(builder),
        }
    }
}

pub fn build(model: &Scope<'_>) -> Assembled {
    let decoder_start = model.keys.optional("decoder_start_token_id")?;
    model.set_decoder_start(decoder_start);
    let encoder = half(model, Stage::Encode)?;
    let decoder = half(model, Stage::Decode)?.with_head(model)?;
    Ok(Box::new(T5 { encoder, decoder }))
}

pub fn build_encoder(model: &Scope<'_>) -> Assembled {
    model.ignore(&["output."]);
    half(model, Stage::Encode)?.boxed()
}

fn half(model: &Scope<'_>, stage: Stage) -> Result<Transformer> {
    let n_embd = model.hparams.n_embd;
    let norm = NormKind::rms(model)?;
    let decodes = stage == Stage::Decode;
    let half = model.within(if decodes { "dec." } else { "enc." });
    let n_layer =
        if decodes { model.keys.or("decoder_block_count", model.hparams.n_layer)? } else { model.hparams.n_layer };
    let mut position_bias = None;
    let layers = Stack::load(&half, n_layer, |layer| {
        // Most files have a table in the first layer only, which serves them all.
        let own = RelativeBias::load(layer, !decodes)?;
        position_bias = position_bias.or(own);
        let spec = AttentionSpec { scale: Some(1.0), output_name: "attn_o", ..AttentionSpec::of(layer) };
        let attention = AttentionSpec { cached: decodes, position_bias: own.or(position_bias), ..spec };
        let mut mixing = vec![Residual::pre_norm(norm.load(layer, "attn_norm", n_embd)?, attention.load(layer)?)];
        if decodes {
            let cross = layer.within("cross_");
            cross.ignore(&["attn_rel_b."]);
            mixing.push(Residual::pre_norm(norm.load(&cross, "attn_norm", n_embd)?, spec.load_cross(&cross)?));
        }
        let feed_forward = if layer.offers("ffn_gate.weight") {
            FeedForwardSpec { activation: Activation::Gelu, ..FeedForwardSpec::of(layer) }
        } else {
            FeedForwardSpec { activation: Activation::Relu, gate: Gate::None, ..FeedForwardSpec::of(layer) }
        };
        let feed_forward = Residual::pre_norm(norm.load(layer, "ffn_norm", n_embd)?, feed_forward.load(layer)?);
        Ok(Layer { mixing, pointwise: vec![feed_forward] })
    })?;
    let norm = Some(norm.load(&half, "output_norm", n_embd)?);
    Ok(Transformer { norm, ..Transformer::new(Embedding::load(model)?, layers) })
}
