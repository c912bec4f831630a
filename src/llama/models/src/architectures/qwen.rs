//! Alibaba's Qwen 1 to 3, with their vision and speech variants.

use super::llama::plain;
use super::prelude::*;

pub const ALL: Family = &[
    ("qwen", qwen),
    ("qwen2", |model| plain(model, Neox)),
    ("qwen2vl", qwen2_vision),
    ("qwen2moe", qwen2_experts),
    ("qwen3", qwen3),
    ("qwen3moe", qwen3),
    ("qwen3vl", qwen3_vision),
    ("qwen3vlmoe", qwen3_vision),
    ("qwen3tts", qwen3_vision),
    ("grovemoe", grove),
    ("sensenova_u1", sensenova),
];

fn qwen(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec { fused: true, ..AttentionSpec::rotary(layer, Neox)? };
        // The file counts the gate's units and the others together.
        let feed_forward = FeedForwardSpec { hidden: layer.of(&model.hparams.n_ff) / 2, ..FeedForwardSpec::of(layer) };
        Layer::pre_norm(layer, norm, attention.load(layer)?, feed_forward.load(layer)?)
    })?
    .boxed()
}

fn qwen2_vision(model: &Scope<'_>) -> Assembled {
    model.ignore(&["output.bias"]);
    plain(model, RopeMode::MRope)
}

fn qwen2_experts(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let router = RouterSpec { normalize: false, ..RouterSpec::of(layer) };
        let experts = ExpertsSpec { router, shared_gate: true, ..ExpertsSpec::of(layer)?.with_shared(layer)? };
        Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Neox)?.load(layer)?, experts.load(layer)?)
    })?
    .boxed()
}

/// Qwen 3's feed-forward block: dense, or experts in a model that has them.
pub fn feed_forward(layer: &Scope<'_>) -> Result<Box<dyn Block>> {
    Ok(if layer.hparams.n_expert == 0 {
        FeedForward::swiglu(layer)?.boxed()
    } else {
        ExpertsSpec::of(layer)?.load(layer)?.boxed()
    })
}

fn qwen3_layer(layer: &Scope<'_>, norm: NormKind, mode: RopeMode) -> Result<Layer> {
    Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, mode)?.normed(norm).load(layer)?, feed_forward(layer)?)
}

pub fn qwen3_decoder(model: &Scope<'_>) -> Result<Transformer> {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| qwen3_layer(layer, norm, Neox))
}

fn qwen3(model: &Scope<'_>) -> Assembled {
    Transformer { pooler: Pooler::load(model, Classifier::of_answers(model)?)?, ..qwen3_decoder(model)? }.boxed()
}

/// An image's vectors carry more features, which are added after each of the first layers.
fn qwen3_vision(model: &Scope<'_>) -> Assembled {
    let (norm, depth) = (NormKind::rms(model)?, model.keys.or::<usize>("n_deepstack_layers", 0)?);
    ensure!(depth < model.hparams.n_layer, "image features cannot go {depth} layers deep");
    model.set_n_embd_inp(model.hparams.n_embd * (1 + depth));
    let body = Transformer::encoder(model, norm, |layer| {
        let features = (1..=depth).contains(&layer.index()).then(|| Embedding::deep_features(layer.index()));
        Ok((features, qwen3_layer(layer, norm, RopeMode::IMRope)?))
    })?;
    Transformer { pooler: Pooler::load(model, Classifier::of_answers(model)?)?, ..body.with_partial_head(model, true)? }
        .boxed()
}

/// Each group of experts shares a small one, which runs whenever a member does.
fn grove(model: &Scope<'_>) -> Assembled {
    let (norm, keys) = (NormKind::rms(model)?, model.keys);
    let (group_len, group_scale): (usize, f32) = (keys.get("experts_per_group")?, keys.get("expert_group_scale")?);
    ensure!(group_len > 0, "a group of experts cannot be empty");
    Transformer::decoder(model, norm, |layer| {
        let (spec, n_groups) = (ExpertsSpec::of(layer)?, model.hparams.n_expert / group_len);
        let hidden =
            keys.optional("expert_chunk_feed_forward_length")?.filter(|&it| it > 0).unwrap_or(model.hparams.head_dim_k);
        let small = FeedForwardSpec { hidden, suffix: "_chexps", ..spec.expert }.load_stacked(layer, n_groups)?;
        let small_router = RouterSpec { used: spec.router.used.min(n_groups), ..spec.router }.load(layer)?;
        let experts = spec.load(layer)?;
        let both = step(move |pass, x| {
            let logits = experts.router.logits.forward(pass, x);
            let mixed = experts.follow(pass, x, experts.router.route_logits(pass, logits, |ids| ids));
            let route = small_router
                .route_logits(pass, logits, |ids| (ids.cast(Type::F32) * (group_len as f32).recip()).cast(Type::I32));
            mixed + Route::sum(small.apply(pass, mixed.unflatten(1, 1), Some(route.ids)) * route.weights) * group_scale
        });
        Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Neox)?.normed(norm).load(layer)?, both)
    })?
    .boxed()
}

/// Half of each head turns with time, and a quarter each with height and width, which are 0 for text.
fn sensenova(model: &Scope<'_>) -> Assembled {
    let (size, spatial_base) = (model.hparams.head_dim_k, model.keys.get("rope.freq_base_spatial")?);
    let halves = NormKind::RmsOfRuns(NormKind::rms(model)?.epsilon(), size / 2);
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let rope = Rope { mode: Neox, ..Rope::load(layer, RopeMode::MRope)?.plain() };
        let turn = move || {
            step(move |pass, x| {
                (0..3).fold(x, |x, axis| {
                    let on_axis = move |entry: &BatchToken| {
                        if axis > 0 && entry.token.is_some() { 0 } else { entry.positions[axis] }
                    };
                    let own = match axis {
                        0 => Rope { dims: size / 2, ..rope },
                        _ => Rope { dims: size / 4, offset: (axis + 1) * size / 4, base: Some(spatial_base), ..rope },
                    };
                    own.rotate(pass, x, pass.per_token(["inp_time", "inp_height", "inp_width"][axis], on_axis))
                })
            })
        };
        let mut attention = AttentionSpec::of(layer).normed(halves).load(layer)?;
        attention.heads[..2].iter_mut().for_each(|steps| steps.push(turn()));
        Layer::pre_norm(layer, norm, attention, FeedForward::swiglu(layer)?)
    })?
    .boxed()
}
