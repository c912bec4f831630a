//! Mistral Large 4: sparse MLA with scalable softmax (SSMax).

use crate::architectures::prelude::*;

/// Multiplies each head of the queries by its own linear function of the position's logarithm.
fn ssmax(scope: &Scope<'_>, name: &str, n_head: usize) -> Result<impl Block + use<>> {
    let slope = scope.weight(&format!("{name}.weight"), [n_head])?;
    let offset = scope.weight(&format!("{name}.bias"), [n_head])?;
    Ok(step(move |builder, q| {
        let log_pos = builder.per_token("inp_log_position", |token| (token.positions[0] as f32).ln_1p());
        let factors =
            log_pos.unflatten(0, 1).repeat([n_head, q.dim(2)]) * builder.weight(slope) + builder.weight(offset);
        q * factors.unflatten(0, 1)
    }))
}

/// Some layers have no RoPE, and some read the KV cache of an earlier one.
pub fn build(model: &Scope<'_>) -> Assembled {
    let hparams = model.hparams;
    let norm = NormKind::rms(model)?;
    let layer_norm = NormKind::layer(model)?;
    let multiplier = model.keys.or("rope.scaling.yarn_log_multiplier", 0.0)?;
    model.set_yarn_mscale(1.0, multiplier);
    model.ignore_scales("output");
    let mut earlier: Vec<Sdpa> = Vec::new();
    let decoder = Transformer::decoder(model, norm, |layer| {
        layer.ignore_scales("attn_q");
        let has_rope = layer.setting("attention.rope_pattern")?.unwrap_or(true);
        let rope = has_rope.then_some(Rope::load(layer, Normal)?);
        let source = layer.setting::<usize>("attention.kv_source_map")?.filter(|&source| source != layer.index());
        let source = source
            .map(|it| earlier.get(it).copied().context("a layer reads the KV cache of a later one"))
            .transpose()?;
        let [qk_rope_dim, padding] = if has_rope { [hparams.n_rot, 0] } else { [0, hparams.n_rot] };
        let spec = MlaSpec { q_lora_rank: 0, qk_rope_dim, padding, source, ..MlaSpec::of(layer, norm, rope)? };
        let mut attention = spec.load(layer)?;
        attention.query_steps.push(ssmax(layer, "attn_ssmax", spec.n_head)?);
        make_sparse(layer, &mut attention, || {
            let own = layer.within("indexer.");
            let epsilon = layer_norm.epsilon();
            let mut indexer =
                LightningIndexerSpec { q_lora_rank: hparams.n_embd, rope, epsilon, rotation: Rotation::Always }
                    .load(layer)?;
            indexer.queries.prepend(layer_norm.named(&own, "q_norm")?);
            indexer.queries.push(ssmax(&own, "ssmax", layer.size("attention.indexer.head_count")?)?);
            Ok(indexer)
        })?;
        earlier.push(attention.sdpa);
        let mut experts = MoeSpec::from_file(layer, Gating::Softmax)?;
        experts.router.selection_bias = Bias::Unusual;
        Layer::pre_norm(layer, norm, attention, experts.load_or_dense(layer)?)
    })?;
    decoder.capped(model, 0.0)?.boxed()
}
