//! EmbeddingGemma. The first version is built on Gemma 3, and the second on Gemma 4.

use super::gemma3::gemma3_body;
use super::gemma4::gemma4_body;
use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    model.ignore(&["output."]);
    let swa_pattern = SwaPattern::new(model, SwaPattern::size(model, 0)?.map(Swa::Symmetric), 6, false)?;
    gemma3_body(model, &swa_pattern, false)?.boxed()
}

pub fn build_v2(model: &Scope<'_>) -> Assembled {
    model.disable_memory();
    let n_embd = model.hparams.n_embd;
    let swa_pattern = SwaPattern::new(model, SwaPattern::size(model, 0)?.map(Swa::Symmetric), 6, false)?;
    let projection = Linear::plain(model, "output", [n_embd, model.keys.or("embedding_length_out", n_embd)?])?
        .shard_as_output(model);
    Transformer {
        pooler: Pooler { classifier: None, projections: vec![projection] },
        ..gemma4_body(model, swa_pattern, false)?
    }
    .boxed()
}
