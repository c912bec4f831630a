//! Models that run their layers several times. Each run has caches of its own.

use super::prelude::*;

pub const ALL: Family = &[("nanbeige", nanbeige), ("hrm_text", hierarchical)];

fn nanbeige(model: &Scope<'_>) -> Assembled {
    let (norm, n_layers) = (NormKind::rms(model)?, model.hparams.n_layer);
    let n_runs = model.keys.or::<usize>("num_loops", 1)?.max(1);
    let final_norm = norm.named(model, "output_norm")?;
    let between = (!model.keys.or("skip_loop_final_norm", false)?).then_some(final_norm);
    let layers = Stack::load(model, n_layers.saturating_mul(n_runs), |slot| {
        let layer = &model.layer(slot.index() % n_layers).at(slot.site);
        let own = Layer::pre_norm(
            layer,
            norm,
            AttentionSpec::rotary(layer, Normal)?.load(layer)?,
            FeedForward::swiglu(layer)?,
        )?;
        Ok((between.filter(|_| slot.index() > 0 && slot.index().is_multiple_of(n_layers)), own))
    })?;
    Transformer { norm: Some(final_norm), ..Transformer::new(Embedding::load(model)?, layers) }
        .with_head(model)?
        .boxed()
}

/// Two stacks, each with a state. Both read the sum of the states: the fast one several times, and then the slow.
fn hierarchical(model: &Scope<'_>) -> Assembled {
    const STATES: [&str; 2] = ["the fast state", "the slow state"];
    let (keys, norm) = (model.keys, NormKind::rms(model)?.bare());
    let (depth, fast_runs): (usize, usize) = (keys.get("hrm.layers_per_stack")?, keys.get("hrm.l_cycles")?);
    let n_layers = depth.saturating_mul(keys.get("hrm.h_cycles")?).saturating_mul(fast_runs + 1);
    let first_state = model.at(Site::Layer(0)).weight("hrm.z_l_init", [model.hparams.n_embd])?;
    let layers = Stack::load(model, n_layers, |slot| {
        let (index, run) = (slot.index(), slot.index() / depth);
        let slow = usize::from(run % (fast_runs + 1) == fast_runs);
        // A run may have factors of its own for attention's four matrices, and for no others.
        let block = model.layer(slow * depth + index % depth).at(slot.site);
        let spec = AttentionSpec::rotary(slot, Neox)?;
        let mut attention = spec.load(&block.repeated_as(slot))?;
        attention.gate = Some(super::linear::sigmoid_gate(&block, spec.heads * spec.value_size)?);
        let own =
            Layer::new(Residual::pre_norm(norm, attention), Residual::pre_norm(norm, FeedForward::swiglu(&block)?));
        Ok(step(move |pass, mut x| {
            if index == 0 {
                pass.remember(STATES[0], pass.weight(first_state));
                pass.remember(STATES[1], x);
            }
            if index.is_multiple_of(depth) {
                x = pass.recall(STATES[1]) + pass.recall(STATES[0]);
            }
            x = own.forward(pass, x);
            if (index + 1).is_multiple_of(depth) {
                x = norm.forward(pass, x);
                pass.remember(STATES[slow], x);
            }
            x
        }))
    })?;
    (0..n_layers).for_each(|slot| model.layer(slot).ignore_factors("attn_gate ffn_gate ffn_up ffn_down"));
    let embedding = Embedding { scale: keys.factor("embedding_scale")?, ..Embedding::load(model)? };
    Transformer::new(embedding, layers).with_head(model)?.boxed()
}
