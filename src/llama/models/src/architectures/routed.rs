//! Decoders with full attention and experts, which differ in how those are routed.

use super::prelude::*;

pub const ALL: Family = &[
    ("dots1", |model| routed(model, Neox, true, Gating::Softmax)),
    ("bailingmoe", bailing),
    ("bailingmoe2", |model| routed(model, Neox, true, Gating::Sigmoid)),
    ("ernie4_5-moe", ernie),
    ("minimax-m2", minimax2),
    ("arctic", arctic),
    ("grok", grok),
    ("k2-horizon", horizon),
];

/// With experts as the file describes them. `normed` says whether the heads have norms.
pub fn routed(model: &Scope<'_>, mode: RopeMode, normed: bool, gating: Gating) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let attention =
            AttentionSpec { norm: normed.then_some((norm, NormSpan::Head)), ..AttentionSpec::rotary(layer, mode)? };
        Layer::pre_norm(
            layer,
            norm,
            attention.load(layer)?,
            experts_over_dense(layer, ExpertsSpec::from_file(layer, gating)?)?,
        )
    })?
    .boxed()
}

/// As [`ExpertsSpec::load_or_dense`], where a layer with experts may still have an unused dense block.
pub fn experts_over_dense(layer: &Scope<'_>, experts: ExpertsSpec) -> Result<Box<dyn Block>> {
    if ExpertsSpec::present(layer)? {
        layer.ignore(&["ffn_gate.", "ffn_up.", "ffn_down."]);
    }
    experts.load_or_dense(layer)
}

fn bailing(model: &Scope<'_>) -> Assembled {
    let (norm, size) = (NormKind::rms(model)?, model.hparams.n_rot);
    Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec { key_size: size, value_size: size, ..AttentionSpec::rotary(layer, Normal)? };
        let experts = ExpertsSpec::from_file(layer, Gating::Softmax)?;
        let router = RouterSpec { gating: Gating::Softmax, preference: Bias::Unusual, ..experts.router };
        Layer::pre_norm(layer, norm, attention.load(layer)?, ExpertsSpec { router, ..experts }.load(layer)?)
    })?
    .boxed()
}

fn ernie(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["attn_output.bias"]);
        let router = RouterSpec { preference: Bias::Optional, ..RouterSpec::of(layer) };
        let experts = ExpertsSpec { router, ..ExpertsSpec::from_file(layer, Gating::Softmax)? };
        Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Normal)?.load(layer)?, experts.load_or_dense(layer)?)
    })?
    .boxed()
}

fn minimax2(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec { norm: Some((norm, NormSpan::Row)), ..AttentionSpec::rotary(layer, Neox)? };
        let router = RouterSpec { gating: Gating::Sigmoid, preference: Bias::Required, ..RouterSpec::of(layer) };
        let experts = ExpertsSpec { router: router.gated_by_file(layer)?, ..ExpertsSpec::of(layer)? };
        Layer::pre_norm(layer, norm, attention.load(layer)?, experts.load(layer)?)
    })?
    .boxed()
}

/// A small dense layer, with experts beside the whole of it.
fn arctic(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let small = FeedForwardSpec { hidden: model.hparams.n_embd, ..FeedForwardSpec::of(layer) }.load(layer)?;
        let dense = Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Normal)?.load(layer)?, small)?;
        let experts = (norm.named(layer, "ffn_norm_exps")?, ExpertsSpec::of(layer)?.load(layer)?);
        Ok(step(move |pass, x| {
            let [x, input] = pass.crop([dense.mixing[0].forward(pass, x), x]);
            dense.pointwise[0].forward(pass, x) + experts.forward(pass, input)
        }))
    })?
    .boxed()
}

/// The defaults are Grok 1's, whose files state none of these.
fn grok(model: &Scope<'_>) -> Assembled {
    let (keys, norm, ramp) = (model.keys, NormKind::rms(model)?, RopeRequest::ramp(model.keys)?);
    let rope = RopeRequest {
        ext_factor: keys.optional("rope.scaling.yarn_ext_factor")?.filter(|&factor| factor >= 0.0),
        attn_factor: keys.optional("rope.scaling.yarn_attn_factor")?,
        beta_fast: ramp.beta_fast.or(Some(8.0)),
        ..ramp
    };
    model.set_rope_defaults(rope);
    let (scale, soft_cap) =
        (keys.or("attention.output_scale", 128f32.sqrt().recip())?, keys.or("attn_logit_softcapping", 30.0)?);
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec { scale: Some(scale), soft_cap, ..AttentionSpec::rotary(layer, Neox)? };
        let mut experts = ExpertsSpec::of(layer)?.activated(Activation::Gelu).load(layer)?;
        experts.shared =
            layer.offers("ffn_up.weight").then(|| FeedForward::geglu(layer).map(Block::boxed)).transpose()?;
        let balance = times(if experts.shared.is_some() { 0.5f32.sqrt() } else { 1.0 });
        let mut own = Layer::pre_norm(layer, norm, attention.load(layer)?, (experts, balance))?;
        own.mixing[0].after = Some(norm.named(layer, "attn_output_norm")?);
        let last = if layer.has("layer_output_norm.weight") { "layer_output_norm" } else { "post_ffw_norm" };
        own.pointwise[0].after = Some(norm.named(layer, last)?);
        Ok(own)
    })?;
    decoder.embedding.scale = keys.or("embedding_scale", 6144f32.sqrt())?;
    Transformer { logit_scale: keys.or("logit_scale", 3f32.sqrt().recip())?, ..decoder }.capped(model, 0.0)?.boxed()
}

/// Attention whose values come from experts too, in the layers that have any.
fn horizon_attention(layer: &Scope<'_>, epsilon: f32, experts: RouterSpec) -> Result<Box<dyn Block>> {
    let mut spec = AttentionSpec { bias: Bias::Unusual, ..AttentionSpec::rotary(layer, Neox)? };
    let flat = layer.shape("attn_q_norm.weight").map(|shape| shape[1] == 1);
    let by_head = (NormKind::RmsOfRuns(epsilon, spec.key_size), NormSpan::Row);
    spec.norm = flat.map(|flat| if flat { by_head } else { (NormKind::Rms(epsilon), NormSpan::EachHead) });
    let count = if ExpertsSpec::present(layer)? { layer.keys.or("attention.value_expert_count", 0)? } else { 0 };
    let mut attention = match count {
        0 => spec.load(layer)?,
        _ => spec.load_around(layer, Projections::load_shared(layer, spec.width, spec.widths())?)?,
    };
    // A softplus to the base 2.
    let softplus = step(|_, x| (x * std::f32::consts::LN_2).unary(Unary::SOFTPLUS) * std::f32::consts::LOG2_E);
    attention.gate = Linear::as_found(layer, "attn_gate")?.map(|matrix| (matrix, softplus).boxed());
    if count == 0 {
        return Ok(attention.boxed());
    }
    let router = RouterSpec { count, used: layer.keys.get("attention.value_expert_used_count")?, ..experts };
    let logits = Linear::load(layer, "attn_v_gate", [spec.width, count], Bias::Never)?.boxed();
    let router = Router::new(router, logits, Bias::Optional.load(layer, "attn_v_gate", [count])?, [0; 2])?;
    let values = Linear::plain(layer, "attn_v_exps", [spec.width, spec.widths()[2], count])?;
    let routed = step(move |pass, x| {
        let ([q, k, _], route) = (attention.projections.apply(pass, x), router.route(pass, x));
        let [each] = Linear::apply_all([&values], pass, x.unflatten(1, 1), Some(route.ids.into()));
        attention.attend(pass, x, [q, k, Route::sum(each.unary(Unary::SILU) * route.weights)])
    });
    Ok(routed.boxed())
}

fn horizon(model: &Scope<'_>) -> Assembled {
    let (epsilon, ramp) = (NormKind::rms(model)?.epsilon(), RopeRequest::ramp(model.keys)?);
    let norm = NormKind::RmsOfRuns(
        epsilon,
        model.hparams.n_embd / model.keys.or::<usize>("attention.group_norm_groups", 1)?.max(1),
    );
    model.set_rope_defaults(ramp);
    Transformer::decoder(model, norm, |layer| {
        let experts = ExpertsSpec::from_file(layer, Gating::Sigmoid)?;
        Layer::pre_norm(layer, norm, horizon_attention(layer, epsilon, experts.router)?, experts.load_or_dense(layer)?)
    })?
    .boxed()
}
