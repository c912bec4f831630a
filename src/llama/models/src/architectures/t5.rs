//! T5 and Flan-T5: an encoder, and a decoder that attends to it. Positions are a learned bias on the scores.

use super::prelude::*;

pub const ALL: Family = &[("t5", t5), ("t5encoder", t5_encoder)];

struct T5 {
    encoder: Transformer,
    decoder: Transformer,
}

impl Network for T5 {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>) -> Output<'g> {
        match pass.key.stage {
            Stage::Encode => self.encoder.forward(pass),
            Stage::Decode => self.decoder.forward(pass),
        }
    }
}

fn t5(model: &Scope<'_>) -> Assembled {
    let decoder_start = model.keys.optional("decoder_start_token_id")?;
    model.set_decoder_start(decoder_start);
    let encoder = half(model, Stage::Encode)?;
    let decoder = half(model, Stage::Decode)?.with_head(model)?;
    Ok(Box::new(T5 { encoder, decoder }))
}

fn t5_encoder(model: &Scope<'_>) -> Assembled {
    model.ignore(&["output."]);
    half(model, Stage::Encode)?.boxed()
}

fn half(model: &Scope<'_>, stage: Stage) -> Result<Transformer> {
    let (width, norm, decodes) = (model.hparams.n_embd, NormKind::rms(model)?, stage == Stage::Decode);
    let half = model.within(if decodes { "dec." } else { "enc." });
    let n_layers =
        if decodes { model.keys.or("decoder_block_count", model.hparams.n_layer)? } else { model.hparams.n_layer };
    let mut position_bias = None;
    let layers = Stack::load(&half, n_layers, |layer| {
        // Most files have a table in the first layer only, which serves them all.
        let own = RelativeBias::load(layer, !decodes)?;
        position_bias = position_bias.or(own);
        let spec = AttentionSpec { scale: Some(1.0), output_name: "attn_o", ..AttentionSpec::of(layer) };
        let attention = AttentionSpec { cached: decodes, position_bias: own.or(position_bias), ..spec };
        let mut mixing = vec![Residual::pre_norm(norm.load(layer, "attn_norm", width)?, attention.load(layer)?)];
        if decodes {
            let cross = layer.within("cross_");
            cross.ignore(&["attn_rel_b."]);
            mixing.push(Residual::pre_norm(norm.load(&cross, "attn_norm", width)?, spec.load_cross(&cross)?));
        }
        let feed_forward = match layer.offers("ffn_gate.weight") {
            true => FeedForwardSpec { activation: Activation::Gelu, ..FeedForwardSpec::of(layer) },
            false => FeedForwardSpec { activation: Activation::Relu, gate: Gate::None, ..FeedForwardSpec::of(layer) },
        };
        let feed_forward = Residual::pre_norm(norm.load(layer, "ffn_norm", width)?, feed_forward.load(layer)?);
        Ok(Layer { mixing, pointwise: vec![feed_forward] })
    })?;
    let norm = Some(norm.load(&half, "output_norm", width)?);
    Ok(Transformer { norm, ..Transformer::new(Embedding::load(model)?, layers) })
}
