//! Kimi K3: KDA and MLA with attention residuals. `kimi-k31` adds sparse attention.

use crate::architectures::prelude::*;

fn kimi_feed_forward(layer: &Scope<'_>, norm: NormKind) -> Result<Box<dyn Block>> {
    let keys = layer.keys;
    let n_embd = layer.hparams.n_embd;
    let activation =
        Activation::Situ { beta: keys.get("activation.situ_beta")?, limit: keys.get("activation.situ_linear_beta")? };
    if !MoeSpec::present(layer)? {
        return Ok(FeedForwardSpec { activation, ..FeedForwardSpec::of(layer) }.load(layer)?.boxed());
    }
    let spec = MoeSpec::from_file(layer, Gating::Sigmoid)?.activated(activation);
    let n_embd_exp = keys.or("expert_latent_length", 0)?;
    if n_embd_exp == 0 {
        return Ok(spec.load(layer)?.boxed());
    }
    let mut experts =
        MoeSpec { expert: FeedForwardSpec { n_embd: n_embd_exp, ..spec.expert }, ..spec }.load_bare(layer)?;
    experts.before.push(Linear::plain(layer, "ffn_routed_down", [n_embd, n_embd_exp])?);
    experts.after.push(
        layer.offers("ffn_routed_norm.weight").then(|| norm.load(layer, "ffn_routed_norm", n_embd_exp)).transpose()?,
    );
    experts.after.push(Linear::plain(layer, "ffn_routed_up", [n_embd_exp, n_embd])?);
    Ok(experts.boxed())
}

/// Every few layers the residual stream is saved and starts anew. Each branch attends over the saved states and the
/// current one.
fn kimi(model: &Scope<'_>, is_sparse: bool) -> Assembled {
    let norm = NormKind::rms(model)?;
    let period: usize = model.keys.get("attn_res.block_size")?;
    let reader = |scope: &Scope<'_>, name: &str, wanted: bool| {
        let query = (period > 0)
            .then(|| scope.weight(&format!("{name}_res_score.weight"), [model.hparams.n_embd]))
            .transpose()?;
        let query = if wanted { query } else { None };
        anyhow::Ok(query.map(|query| {
            step(move |builder, x| AttnRes::attend(AttnRes::with(builder, x), builder.weight(query), norm.epsilon()))
        }))
    };
    model.ignore_scales("output");
    Transformer::decoder(model, norm, |layer| {
        let index = layer.index();
        layer.ignore_scales("attn_q attn_k attn_v attn_gate attn_output ssm_beta");
        layer.ignore_scales("ffn_gate ffn_up ffn_down ffn_gate_shexp ffn_up_shexp ffn_down_shexp");
        let mixer = if is_attention_layer(layer) {
            let spec = MlaSpec::of(layer, norm, None)?;
            let mut attention = spec.load(layer)?;
            if is_sparse {
                let epsilon = model.keys.or("attention.layer_norm_epsilon", 1e-5)?;
                let indexer = LightningIndexerSpec {
                    q_lora_rank: spec.q_lora_rank,
                    rope: None,
                    epsilon,
                    rotation: Rotation::Never,
                };
                make_sparse(layer, &mut attention, || indexer.load(layer))?;
            }
            let len = attention.attn_out_width();
            attention.gate = layer.offers("attn_gate.weight").then(|| sigmoid_gate(layer, len)).transpose()?;
            attention.boxed()
        } else {
            kda(layer, norm, KdaGates::LowRankDecay)?.boxed()
        };
        let mixing = (reader(layer, "attn", index > 0)?, (norm.named(layer, "attn_norm")?, mixer));
        let pointwise =
            (reader(layer, "ffn", true)?, (norm.named(layer, "ffn_norm")?, kimi_feed_forward(layer, norm)?));
        let block = step(move |builder, x| {
            let mixed = mixing.forward(builder, x);
            let starts_block = period > 0 && index.is_multiple_of(period);
            if starts_block {
                AttnRes::push(builder, x, index == 0);
            }
            let x = if starts_block { mixed } else { x + mixed };
            x + pointwise.forward(builder, x)
        });
        Ok((block, (index + 1 == model.hparams.n_layer).then(|| reader(model, "output", true)).transpose()?.flatten()))
    })?
    .boxed()
}

pub fn build(model: &Scope<'_>) -> Assembled {
    kimi(model, false)
}

pub fn build_k31(model: &Scope<'_>) -> Assembled {
    kimi(model, true)
}
