//! HRM-Text, a hierarchical reasoning model. Each run of a layer has its own KV cache.

use crate::architectures::prelude::*;

/// The paper's `z_L` and `z_H`: the states of the fast and the slow stack.
#[derive(Clone, Copy, Debug, PartialEq)]
enum HrmState {
    Low,
    High,
}

impl TensorKey for HrmState {}

/// Two stacks, each with a state. Both read the sum of the states: the fast one several times, and then the slow.
pub fn build(model: &Scope<'_>) -> Assembled {
    let keys = model.keys;
    let norm = NormKind::rms(model)?.bare();
    let depth: usize = keys.get("hrm.layers_per_stack")?;
    let fast_runs: usize = keys.get("hrm.l_cycles")?;
    let n_layer = depth.saturating_mul(keys.get("hrm.h_cycles")?).saturating_mul(fast_runs + 1);
    let first_state = model.at(Site::Layer(0)).weight("hrm.z_l_init", [model.hparams.n_embd])?;
    let layers = Stack::load(model, n_layer, |slot| {
        let index = slot.index();
        let run = slot.index() / depth;
        let slow = usize::from(run % (fast_runs + 1) == fast_runs);
        // A run may have `.scale` tensors of its own for attention's four matrices, and for no others.
        let block = model.layer(slow * depth + index % depth).at(slot.site);
        let spec = AttentionSpec::rotary(slot, Neox)?;
        let mut attention = spec.load(&block.repeated_as(slot))?;
        attention.gate = Some(sigmoid_gate(&block, spec.n_head * spec.head_dim_v)?);
        let own =
            Layer::new(Residual::pre_norm(norm, attention), Residual::pre_norm(norm, FeedForward::swiglu(&block)?));
        Ok(step(move |builder, mut x| {
            if index == 0 {
                builder.save(HrmState::Low, builder.weight(first_state));
                builder.save(HrmState::High, x);
            }
            if index.is_multiple_of(depth) {
                x = builder.saved(HrmState::High) + builder.saved(HrmState::Low);
            }
            x = own.forward(builder, x);
            if (index + 1).is_multiple_of(depth) {
                x = norm.forward(builder, x);
                builder.save(if slow == 1 { HrmState::High } else { HrmState::Low }, x);
            }
            x
        }))
    })?;
    for slot in 0..n_layer {
        model.layer(slot).ignore_scales("attn_gate ffn_gate ffn_up ffn_down");
    }
    let embedding = Embedding { scale: keys.factor("embedding_scale")?, ..Embedding::load(model)? };
    Transformer::new(embedding, layers).with_head(model)?.boxed()
}
