//! GroveMoE.

use crate::architectures::prelude::*;

/// Each group of experts shares a small one, which runs whenever a member does.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let keys = model.keys;
    let group_len: usize = keys.get("experts_per_group")?;
    let group_scale: f32 = keys.get("expert_group_scale")?;
    ensure!(group_len > 0, "a group of experts cannot be empty");
    Transformer::decoder(model, norm, |layer| {
        let spec = MoeSpec::of(layer)?;
        let n_groups = model.hparams.n_expert / group_len;
        let n_ff =
            keys.optional("expert_chunk_feed_forward_length")?.filter(|&it| it > 0).unwrap_or(model.hparams.head_dim_k);
        let small = FeedForwardSpec { n_ff, suffix: "_chexps", ..spec.expert }.load_stacked(layer, n_groups)?;
        let small_router =
            RouterSpec { n_expert_used: spec.router.n_expert_used.min(n_groups), ..spec.router }.load(layer)?;
        let experts = spec.load(layer)?;
        let both = step(move |builder, x| {
            let logits = experts.router.logits.forward(builder, x);
            let mixed = experts.apply_route(builder, x, experts.router.route_logits(builder, logits, |ids| ids));
            let route = small_router.route_logits(builder, logits, |ids| {
                (ids.cast(Type::F32) * (group_len as f32).recip()).cast(Type::I32)
            });
            mixed
                + Route::sum(small.apply(builder, mixed.unflatten(1, 1), Some(route.ids)) * route.weights) * group_scale
        });
        Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Neox)?.normed(norm).load(layer)?, both)
    })?
    .boxed()
}
