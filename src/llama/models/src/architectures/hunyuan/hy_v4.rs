//! Hunyuan 4: gated, sparse MLA with sinks, and hyper-connections.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let keys = model.keys;
    let norm = NormKind::rms(model)?;
    let (_, expand) = expand_streams(model)?;
    let mixing = HcMixing::Apart(keys.get("hyper_connection.magnitude")?);
    model.ignore_scales("output");
    let decoder = Transformer::decoder(model, norm, |layer| {
        layer.ignore_scales("attn_gate");
        let rope = Rope::load(layer, Normal)?;
        let spec = MlaSpec { sinks: true, ..MlaSpec::of(layer, norm, Some(rope))? };
        let mut attention = spec.load(layer)?;
        attention.gate = Some(sigmoid_gate(layer, attention.attn_out_width())?);
        if keys.or::<usize>("attention.indexer.top_k", 0)? > 0 {
            let rope =
                Some(Rope { offset: layer.size("attention.indexer.key_length")?.saturating_sub(rope.n_rot), ..rope });
            let indexer = LightningIndexerSpec {
                q_lora_rank: spec.q_lora_rank,
                rope,
                epsilon: norm.epsilon(),
                rotation: Rotation::Never,
            };
            make_sparse(layer, &mut attention, || indexer.load(layer))?;
        }
        let mut experts = MoeSpec::from_file(layer, Gating::Sigmoid)?;
        experts.expert.activation = Activation::silu_within(layer, "swiglu_clamp_exp", Activation::ClampedSilu)?;
        HyperConnection::layer(layer, norm, mixing, attention, experts.load_or_dense(layer)?)
    })?;
    Transformer { open: Steps::of(expand), close: Steps::of(HyperConnection::closing(model, norm)?), ..decoder }.boxed()
}
