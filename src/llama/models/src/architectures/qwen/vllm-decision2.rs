//! vLLM's decision model on Qwen 3.

use super::decision::{Questions, decider};
use super::qwen3::qwen3_decoder;
use crate::architectures::prelude::*;

/// Compares the last row of each option with that of the question.
pub fn build(model: &Scope<'_>) -> Assembled {
    let own = model.within("decision.");
    let norm = NormKind::layer(model)?;
    let n_embd = model.hparams.n_embd;
    let size = own.shape("key.weight").map_or(n_embd, |shape| shape[1]);
    let side = |norm_name, linear, hidden, bias| {
        let matrices =
            [Linear::plain(&own, linear, [n_embd, size])?, Linear::load(&own, hidden, [n_embd, size], bias)?];
        anyhow::Ok((norm.named(&own, norm_name)?, matrices))
    };
    let sides = [
        side("option_norm", "key", "option_mlp", Bias::Required)?,
        side("query_norm", "query", "query_mlp", Bias::Unusual)?,
    ];
    let scorer = Linear::plain(&own, "scorer_out", [size, 1])?;
    let head = step(move |builder, hidden| {
        let [[keys, own], [query, shared]] = [0, 1].map(|side| {
            let rows =
                builder.input(format_args!("inp_decision_{side}"), [[hidden.dim(1), 1][side]], move |source, out| {
                    let Questions { questions, options } = Questions::single(source.ubatch).unwrap_or_default();
                    out.fill(0);
                    for (row, span) in out.iter_mut().zip([&options, &questions][side]) {
                        *row = span.rows.end as i32 - 1;
                    }
                });
            let (norm, matrices) = &sides[side];
            Linear::apply_all(matrices.each_ref(), builder, norm.forward(builder, hidden.get_rows(rows)), None)
        });
        (keys * query).sum_rows() * (size as f32).sqrt().recip()
            + scorer.forward(builder, (own + shared).unary(Unary::GELU_ERF))
    });
    decider(model, qwen3_decoder(model)?, head, Questions::single)
}
