//! Clef, a decision model on Qwen 3.5.

use super::decision::{MarkedSpan, Questions, decider};
use super::qwen3next::hybrid_decoder;
use crate::architectures::prelude::*;

/// Attention between rows that are not tokens of the batch.
struct HeadAttention {
    norm: Norm,
    matrices: [Linear; 4],
    n_head: usize,
}

impl HeadAttention {
    fn load(scope: &Scope<'_>, norm: NormKind, dim: usize) -> Result<Self> {
        let [q, k, v, o] = ["q", "k", "v", "o"].map(|name| Linear::biased(scope, name, [dim, dim]));
        Ok(Self {
            norm: norm.load(scope, "norm", dim)?,
            matrices: [q?, k?, v?, o?],
            n_head: scope.size("decision.head_count")?,
        })
    }

    /// Adds to `x` what it finds in `memory`, or else in itself. `mask` has one row.
    fn apply<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        x: Tensor<'g>,
        memory: Option<Tensor<'g>>,
        mask: Option<Tensor<'g>>,
    ) -> Tensor<'g> {
        let normed = self.norm.forward(builder, x);
        let dim = x.dim(0) / self.n_head;
        let [q, k, v] = [0, 1, 2].map(|part| {
            let input = if part == 0 { normed } else { memory.unwrap_or(normed) };
            self.matrices[part].forward(builder, input).unflatten(0, dim).permute([0, 2, 1, 3])
        });
        let scores = k.mul_mat(q) * (dim as f32).sqrt().recip();
        let mixed = v.transpose().cont().mul_mat(mask.map_or(scores, |mask| scores + mask).soft_max());
        x + self.matrices[3].forward(builder, mixed.permute([0, 2, 1, 3]).reshape(x.shape()))
    }
}

/// In the first layers options read the text. In the others questions read each other, and then the text.
struct HeadLayer {
    own: Option<HeadAttention>,
    memory_norm: Option<Norm>,
    cross: HeadAttention,
    feed_forward: Residual,
}

impl HeadLayer {
    fn load(model: &Scope<'_>, index: usize, routes: bool, size: usize) -> Result<Self> {
        let block = model.within(&format!("dec.blk.{index}."));
        let norm = NormKind::layer(model)?;
        let n_ff = block.shape("ffn_up.weight").map_or(size, |shape| shape[1]);
        let feed_forward =
            FeedForwardSpec { n_embd: size, n_ff, ..FeedForwardSpec::ungated(&block, Activation::GeluErf) };
        Ok(Self {
            own: (!routes).then(|| HeadAttention::load(&block.within("attn_"), norm, size)).transpose()?,
            memory_norm: routes.then(|| norm.load(&block, "cross_attn_norm_kv", size)).transpose()?,
            cross: HeadAttention::load(&block.within("cross_attn_"), norm, size)?,
            feed_forward: Residual::pre_norm(norm.load(&block, "ffn_norm", size)?, feed_forward.load(&block)?),
        })
    }

    fn apply<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>, memory: Tensor<'g>, mask: Tensor<'g>) -> Tensor<'g> {
        let x = self.own.as_ref().map_or(x, |own| own.apply(builder, x, None, Some(mask)));
        self.feed_forward
            .forward(builder, self.cross.apply(builder, x, Some(self.memory_norm.forward(builder, memory)), None))
    }
}

/// An input that depends on a batch's questions. Without any, it is all zeros.
fn of_questions<'g, T: ggml_client::Element + Default>(
    builder: &GraphBuilder<'g>,
    name: &str,
    shape: [usize; 2],
    fill: impl Fn(Questions, &mut [T]) + Send + 'static,
) -> Tensor<'g> {
    builder.input(name, shape, move |source, out| {
        out.fill(T::default());
        if let Some(found) = Questions::complete(source.ubatch) {
            fill(found, out);
        }
    })
}

/// A graph has room for as many questions and options as its rows could make.
fn clef_head(model: &Scope<'_>) -> Result<impl Block + use<>> {
    let own = model.within("decision.");
    let norm = NormKind::layer(model)?;
    let n_embd = model.hparams.n_embd;
    let size = own.shape("proj_memory.weight").map_or(n_embd, |shape| shape[1]);
    let n_routing: usize = model.keys.get("decision.routing_block_count")?;
    let n_joint: usize = model.keys.get("decision.block_count")?;
    ensure!(n_routing + n_joint <= 512, "a decision head cannot have so many layers");
    let layers = (0..n_routing + n_joint)
        .map(|index| HeadLayer::load(model, index, index < n_routing, size))
        .collect::<Result<Vec<_>>>()?;
    let names = ["memory", "question", "option_question", "global", "option_context", "option_lexical"];
    let projections = names
        .iter()
        .map(|name| Linear::plain(&own, &format!("proj_{name}"), [n_embd, size]))
        .collect::<Result<Vec<_>>>()?;
    let norms = [
        norm.load(&own, "option_summary_norm", size)?,
        norm.load(&own, "field_norm", size)?,
        norm.load(&own, "option_norm", size)?,
    ];
    let first_norm = norm.named(&own, "hidden_norm")?;
    let words = Linear::head(&model.at(Site::Input))?.weight;
    let scales = own.weight("scales", [3])?;
    let types = model.weight("token_types.weight", [size, QUESTION_TYPES])?;
    let scorer = (
        (Linear::biased(&own, "scorer", [4 * size, size])?, activation(Unary::GELU_ERF)),
        Linear::biased(&own, "scorer_out", [size, 1])?,
    );
    Ok(step(move |builder, hidden| {
        let n_tokens = hidden.dim(1);
        let hidden = first_norm.forward(builder, hidden);
        let max_questions = n_tokens / 2 + 1;
        let project = |which: usize, x| projections[which].forward(builder, x);
        let means = move |spans: &[MarkedSpan], out: &mut [f32]| {
            for (span, row) in spans.iter().zip(out.chunks_exact_mut(n_tokens)) {
                row[span.rows.clone()].fill((span.rows.len() as f32).recip());
            }
        };
        let firsts = |spans: &[MarkedSpan], out: &mut [i32]| {
            for (out, span) in out.iter_mut().zip(spans) {
                *out = span.label as i32;
            }
        };
        let over_questions = of_questions(builder, "inp_questions", [n_tokens, max_questions], move |found, out| {
            means(&found.questions, out)
        });
        let over_options =
            of_questions(builder, "inp_options", [n_tokens, n_tokens], move |found, out| means(&found.options, out));
        let owners = of_questions(builder, "inp_owners", [n_tokens, 1], move |found, out| firsts(&found.options, out));
        let kinds =
            of_questions(builder, "inp_kinds", [max_questions, 1], move |found, out| firsts(&found.questions, out));
        let asked = of_questions(builder, "inp_asked", [max_questions, 1], |found, out| {
            out[found.questions.len()..].fill(f32::NEG_INFINITY)
        });
        let belonging = of_questions(builder, "inp_belonging", [n_tokens, max_questions], move |found, out| {
            out[..found.questions.len() * n_tokens].fill(f32::NEG_INFINITY);
            for (index, option) in found.options.iter().enumerate() {
                out[option.label * n_tokens + index] = 0.0;
            }
        });

        let memory = project(0, hidden);
        let last = hidden.narrow(1, n_tokens - 1, 1);
        let [questions, contexts] =
            [over_questions, over_options].map(|spans| hidden.transpose().cont().mul_mat(spans));
        let words = builder
            .weight(words)
            .get_rows(Embedding::ids(builder))
            .get_rows(builder.output_ids())
            .transpose()
            .cont()
            .mul_mat(over_options);
        let options = project(4, contexts) + project(5, words) + project(2, questions).get_rows(owners);
        let options = layers[..n_routing].iter().fold(options, |x, layer| layer.apply(builder, x, memory, asked));
        let fields = project(1, questions);
        let shares = (options.mul_mat(fields) * (size as f32).sqrt().recip() + belonging).soft_max();
        let fields = fields
            + norms[0].forward(builder, options.transpose().cont().mul_mat(shares))
            + project(3, last)
            + builder.weight(types).get_rows(kinds);
        let fields = layers[n_routing..].iter().fold(fields, |x, layer| layer.apply(builder, x, memory, asked));

        let field = norms[1].forward(builder, fields).get_rows(owners);
        let options = norms[2].forward(builder, options);
        let [prior, cosine] = [[words, (questions + last).get_rows(owners)], [field, options]]
            .map(|[a, b]| (a.l2_norm(1e-12) * b.l2_norm(1e-12)).sum_rows());
        let features =
            field.concat(options, 0).concat(field * options, 0).concat((field - options).unary(Unary::ABS), 0);
        let [of_prior, of_cosine, of_joint] = builder.weight(scales).split([1; 3]);
        prior * of_prior + (cosine * of_cosine + scorer.forward(builder, features)) * of_joint
    }))
}

/// Qwen 3.5, reading each batch afresh.
pub fn build(model: &Scope<'_>) -> Assembled {
    model.disable_memory();
    model.set_non_causal_layers(NonCausalLayers::None);
    decider(model, hybrid_decoder(model, RopeMode::IMRope, false, None)?, clef_head(model)?, Questions::complete)
}
