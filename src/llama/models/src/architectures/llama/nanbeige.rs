//! Nanbeige, which may run its layers several times. Each run has its own KV cache.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let n_layer = model.hparams.n_layer;
    let n_runs = model.keys.or::<usize>("num_loops", 1)?.max(1);
    let final_norm = norm.named(model, "output_norm")?;
    let between = (!model.keys.or("skip_loop_final_norm", false)?).then_some(final_norm);
    let layers = Stack::load(model, n_layer.saturating_mul(n_runs), |slot| {
        let layer = &model.layer(slot.index() % n_layer).at(slot.site);
        let block = Layer::pre_norm(
            layer,
            norm,
            AttentionSpec::rotary(layer, Normal)?.load(layer)?,
            FeedForward::swiglu(layer)?,
        )?;
        let starts_again = slot.index() > 0 && slot.index().is_multiple_of(n_layer);
        Ok((if starts_again { between } else { None }, block))
    })?;
    Transformer { norm: Some(final_norm), ..Transformer::new(Embedding::load(model)?, layers) }
        .with_head(model)?
        .boxed()
}
