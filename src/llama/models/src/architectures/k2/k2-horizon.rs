//! K2 Horizon.

use crate::architectures::prelude::*;

/// Attention whose values come from experts too, in the layers that have any.
fn horizon_attention(layer: &Scope<'_>, epsilon: f32, experts: RouterSpec) -> Result<Box<dyn Block>> {
    let mut spec = AttentionSpec { bias: Bias::Unusual, ..AttentionSpec::rotary(layer, Neox)? };
    let flat = layer.shape("attn_q_norm.weight").map(|shape| shape[1] == 1);
    let by_head = (NormKind::GroupRms(epsilon, spec.head_dim_k), QkNorm::Row);
    spec.norm = flat.map(|flat| if flat { by_head } else { (NormKind::Rms(epsilon), QkNorm::EachHead) });
    let n_expert = if MoeSpec::present(layer)? { layer.keys.or("attention.value_expert_count", 0)? } else { 0 };
    let mut attention = match n_expert {
        0 => spec.load(layer)?,
        _ => spec.load_around(layer, Projections::load_shared(layer, spec.n_embd, spec.widths())?)?,
    };
    // A softplus to the base 2.
    let softplus = step(|_, x| (x * std::f32::consts::LN_2).unary(Unary::SOFTPLUS) * std::f32::consts::LOG2_E);
    attention.gate = Linear::as_found(layer, "attn_gate")?
        .map(|matrix| (matrix.shard_rows(layer, layer.attention_shards()), softplus).boxed());
    if n_expert == 0 {
        return Ok(attention.boxed());
    }
    let router =
        RouterSpec { n_expert, n_expert_used: layer.keys.get("attention.value_expert_used_count")?, ..experts };
    let logits = Linear::load(layer, "attn_v_gate", [spec.n_embd, n_expert], Bias::Never)?.boxed();
    let router =
        Router::new(router, logits, Bias::Optional.load(layer, "attn_v_gate", [n_expert])?, ExpertGroups::default())?;
    let values = Linear::plain(layer, "attn_v_exps", [spec.n_embd, spec.widths()[2], n_expert])?;
    let routed = step(move |builder, x| {
        let [q, k, _] = attention.projections.apply(builder, x);
        let route = router.route(builder, x);
        let [each] = Linear::apply_all([&values], builder, x.unflatten(1, 1), Some(route.ids.into()));
        attention.attend(builder, x, [q, k, Route::sum(each.unary(Unary::SILU) * route.weights)])
    });
    Ok(routed.boxed())
}

pub fn build(model: &Scope<'_>) -> Assembled {
    let epsilon = NormKind::rms(model)?.epsilon();
    let ramp = RopeRequest::ramp(model.keys)?;
    let norm = NormKind::GroupRms(
        epsilon,
        model.hparams.n_embd / model.keys.or::<usize>("attention.group_norm_groups", 1)?.max(1),
    );
    model.set_rope_defaults(ramp);
    Transformer::decoder(model, norm, |layer| {
        let experts = MoeSpec::from_file(layer, Gating::Sigmoid)?;
        Layer::pre_norm(layer, norm, horizon_attention(layer, epsilon, experts.router)?, experts.load_or_dense(layer)?)
    })?
    .boxed()
}
