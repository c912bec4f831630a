//! Heads that score the options of questions. The scores are the embeddings.

use std::ops::Range;

use super::prelude::*;

pub const ALL: Family = &[("clef", clef), ("vllm-decision2", vllm)];

/// A question asks for yes or no, for a choice, or for a score. In a batch they are 1 to 3, and an option is 4.
const QUESTION_TYPES: usize = 3;
const OPTION: i32 = 4;

/// How many of the layers are the encoder's, if a head has the others.
pub fn encoder_layers(model: &Scope<'_>) -> Result<Option<usize>> {
    let count = model.keys.or::<usize>("decision.block_count", 0)?;
    ensure!(count < model.hparams.n_layer, "a decision head cannot have {count} of the layers");
    Ok((count > 0).then(|| model.hparams.n_layer - count))
}

/// Gives an encoder the layers from `first` on as a head, which scores each entry once for each type of question.
pub fn with_typed_head(model: &Scope<'_>, mut encoder: Transformer, first: usize, barrier: Barrier) -> Assembled {
    let (norm, width, mut head) = (NormKind::layer(model)?, model.hparams.n_embd, Steps::default());
    for layer in (first..model.hparams.n_layer).map(|index| model.layer(index)) {
        let spec =
            AttentionSpec { fused: true, cached: false, output_bias: Bias::Required, ..AttentionSpec::of(&layer) };
        let mut attention = spec.load(&layer)?;
        attention.scores.barrier = barrier;
        head.push(Layer::pre_norm(
            &layer,
            norm,
            attention,
            FeedForwardSpec::ungated(&layer, Activation::Relu).load(&layer)?,
        )?);
    }
    head.push((norm.named(model, "cls.norm")?, Linear::biased(model, "cls", [width, width])?));
    head.push((activation(Unary::GELU_ERF), Linear::biased(model, "cls.output", [width, 1])?));
    let types = model.weight("token_types.weight", [width, QUESTION_TYPES])?;
    model.set_n_embd_out(QUESTION_TYPES);
    let all_types = step(move |pass, x| {
        // Every run needs every row.
        pass.enter(pass.layer(), false);
        let scores = |which| head.forward(pass, x + pass.weight(types).cast(Type::F32).narrow(1, which, 1));
        (1..QUESTION_TYPES).fold(scores(0), |all, which| all.concat(scores(which), 0))
    });
    encoder.layers.0.push((encoder.norm.take(), all_types).boxed());
    encoder.boxed()
}

/// The spans that a batch marks, among its outputs.
#[derive(Default)]
struct Questions {
    /// Each one's type.
    questions: Vec<(usize, Range<usize>)>,
    /// Each one's question.
    options: Vec<(usize, Range<usize>)>,
}

impl Questions {
    fn marked(batch: &Ubatch) -> Self {
        let (mut found, mut start) = (Self::default(), 0);
        for run in batch
            .outputs
            .chunk_by(|&a, &b| batch.tokens[a].decision_order == batch.tokens[b].decision_order && a + 1 == b)
        {
            let span = start..start + run.len();
            start = span.end;
            match batch.tokens[run[0]].decision_order {
                0 => {}
                OPTION => found.options.push((found.questions.len().wrapping_sub(1), span)),
                kind => found.questions.push((kind as usize - 1, span)),
            }
        }
        found
    }

    /// `None` unless there is one sequence, in which every question has options and every option a question.
    fn complete(batch: &Ubatch) -> Option<Self> {
        let found = Self::marked(batch);
        let mut owners: Vec<usize> = found.options.iter().map(|&(question, _)| question).collect();
        owners.dedup();
        let is_text = batch.tokens.iter().all(|entry| entry.token.is_some() || entry.decision_order == 0);
        let valid = !owners.is_empty() && owners.into_iter().eq(0..found.questions.len());
        (valid && is_text && batch.seq_ranges().count() == 1).then_some(found)
    }

    /// `None` unless there is one sequence, with one question and some options.
    fn single(batch: &Ubatch) -> Option<Self> {
        Some(Self::marked(batch))
            .filter(|it| it.questions.len() == 1 && !it.options.is_empty() && batch.seq_ranges().count() == 1)
    }
}

/// A backbone, and a head that makes a column of scores from its outputs. Row `i` is for the `i`th option.
struct Decider {
    body: Transformer,
    head: Box<dyn Block>,
    read: fn(&Ubatch) -> Option<Questions>,
}

impl Network for Decider {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>) -> Output<'g> {
        let (hidden, read) = (self.body.forward(pass).hidden, self.read);
        if hidden.dim(1) == 0 {
            return Output { hidden: hidden.narrow(0, 0, 1).cont(), logits: None };
        }
        // Marks that make no sense give no numbers.
        let factors = pass.input("inp_is_option", [1, hidden.dim(1)], move |step, out| {
            let (found, is_marked) =
                (read(step.ubatch), step.ubatch.tokens.iter().any(|entry| entry.decision_order != 0));
            out.fill(if found.is_none() && is_marked { f32::NAN } else { 0.0 });
            out[..found.map_or(0, |found| found.options.len())].fill(1.0);
        });
        Output { hidden: self.head.forward(pass, hidden) * factors, logits: None }
    }
}

fn decider(
    model: &Scope<'_>,
    body: Transformer,
    head: impl Block + 'static,
    read: fn(&Ubatch) -> Option<Questions>,
) -> Assembled {
    model.set_n_embd_out(1);
    model.ignore(&["cls.output."]);
    Ok(Box::new(Decider { body: Transformer { head: None, ..body }, head: head.boxed(), read }))
}

/// Compares the last row of each option with that of the question.
fn vllm(model: &Scope<'_>) -> Assembled {
    let (own, norm, width) = (model.within("decision."), NormKind::layer(model)?, model.hparams.n_embd);
    let size = own.shape("key.weight").map_or(width, |shape| shape[1]);
    let side = |norm_name, linear, hidden, bias| {
        let matrices = [Linear::plain(&own, linear, [width, size])?, Linear::load(&own, hidden, [width, size], bias)?];
        anyhow::Ok((norm.named(&own, norm_name)?, matrices))
    };
    let sides = [
        side("option_norm", "key", "option_mlp", Bias::Required)?,
        side("query_norm", "query", "query_mlp", Bias::Unusual)?,
    ];
    let scorer = Linear::plain(&own, "scorer_out", [size, 1])?;
    let head = step(move |pass, hidden| {
        let [[keys, own], [query, shared]] = [0, 1].map(|side| {
            let rows = pass.input(format_args!("inp_decision_{side}"), [[hidden.dim(1), 1][side]], move |step, out| {
                let Questions { questions, options } = Questions::single(step.ubatch).unwrap_or_default();
                out.fill(0);
                out.iter_mut()
                    .zip([&options, &questions][side])
                    .for_each(|(row, (_, span))| *row = span.end as i32 - 1);
            });
            let (norm, matrices) = &sides[side];
            Linear::apply_all(matrices.each_ref(), pass, norm.forward(pass, hidden.get_rows(rows)), None)
        });
        (keys * query).sum_rows() * (size as f32).sqrt().recip()
            + scorer.forward(pass, (own + shared).unary(Unary::GELU_ERF))
    });
    decider(model, super::qwen::qwen3_decoder(model)?, head, Questions::single)
}

/// Attention between rows that are no entries of the batch.
struct HeadAttention {
    norm: Norm,
    matrices: [Linear; 4],
    heads: usize,
}

impl HeadAttention {
    fn load(scope: &Scope<'_>, norm: NormKind, size: usize) -> Result<Self> {
        let [q, k, v, o] = ["q", "k", "v", "o"].map(|name| Linear::biased(scope, name, [size, size]));
        Ok(Self {
            norm: norm.load(scope, "norm", size)?,
            matrices: [q?, k?, v?, o?],
            heads: scope.size("decision.head_count")?,
        })
    }

    /// Adds to `x` what it finds in `memory`, or else in itself. `mask` has one row.
    fn apply<'g>(
        &self,
        pass: &GraphBuilder<'g>,
        x: Tensor<'g>,
        memory: Option<Tensor<'g>>,
        mask: Option<Tensor<'g>>,
    ) -> Tensor<'g> {
        let (normed, size) = (self.norm.forward(pass, x), x.dim(0) / self.heads);
        let [q, k, v] = [0, 1, 2].map(|part| {
            let input = memory.filter(|_| part > 0).unwrap_or(normed);
            self.matrices[part].forward(pass, input).unflatten(0, size).permute([0, 2, 1, 3])
        });
        let scores = k.mul_mat(q) * (size as f32).sqrt().recip();
        let mixed = v.transpose().cont().mul_mat(mask.map_or(scores, |mask| scores + mask).soft_max());
        x + self.matrices[3].forward(pass, mixed.permute([0, 2, 1, 3]).reshape(x.shape()))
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
        let (block, norm) = (model.within(&format!("dec.blk.{index}.")), NormKind::layer(model)?);
        let hidden = block.shape("ffn_up.weight").map_or(size, |shape| shape[1]);
        let feed_forward =
            FeedForwardSpec { width: size, hidden, ..FeedForwardSpec::ungated(&block, Activation::GeluErf) };
        Ok(Self {
            own: (!routes).then(|| HeadAttention::load(&block.within("attn_"), norm, size)).transpose()?,
            memory_norm: routes.then(|| norm.load(&block, "cross_attn_norm_kv", size)).transpose()?,
            cross: HeadAttention::load(&block.within("cross_attn_"), norm, size)?,
            feed_forward: Residual::pre_norm(norm.load(&block, "ffn_norm", size)?, feed_forward.load(&block)?),
        })
    }

    fn apply<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, memory: Tensor<'g>, mask: Tensor<'g>) -> Tensor<'g> {
        let x = self.own.as_ref().map_or(x, |own| own.apply(pass, x, None, Some(mask)));
        self.feed_forward.forward(pass, self.cross.apply(pass, x, Some(self.memory_norm.forward(pass, memory)), None))
    }
}

/// An input that depends on a batch's questions. Without any, it is all zeros.
fn of_questions<'g, T: ggml_client::Element + Default>(
    pass: &GraphBuilder<'g>,
    name: &str,
    shape: [usize; 2],
    fill: impl Fn(Questions, &mut [T]) + Send + 'static,
) -> Tensor<'g> {
    pass.input(name, shape, move |step, out| {
        out.fill(T::default());
        Questions::complete(step.ubatch).into_iter().for_each(|found| fill(found, out));
    })
}

/// A graph has room for as many questions and options as its rows could make.
fn clef_head(model: &Scope<'_>) -> Result<impl Block + use<>> {
    let (own, norm, width) = (model.within("decision."), NormKind::layer(model)?, model.hparams.n_embd);
    let size = own.shape("proj_memory.weight").map_or(width, |shape| shape[1]);
    let (n_routing, n_joint): (usize, usize) =
        (model.keys.get("decision.routing_block_count")?, model.keys.get("decision.block_count")?);
    ensure!(n_routing + n_joint <= 512, "a decision head cannot have so many layers");
    let layers = (0..n_routing + n_joint)
        .map(|index| HeadLayer::load(model, index, index < n_routing, size))
        .collect::<Result<Vec<_>>>()?;
    let names = ["memory", "question", "option_question", "global", "option_context", "option_lexical"];
    let projections = names
        .iter()
        .map(|name| Linear::plain(&own, &format!("proj_{name}"), [width, size]))
        .collect::<Result<Vec<_>>>()?;
    let norms = [
        norm.load(&own, "option_summary_norm", size)?,
        norm.load(&own, "field_norm", size)?,
        norm.load(&own, "option_norm", size)?,
    ];
    let (first_norm, words) = (norm.named(&own, "hidden_norm")?, Linear::head(&model.at(Site::Input))?.weight);
    let (scales, types) = (own.weight("scales", [3])?, model.weight("token_types.weight", [size, QUESTION_TYPES])?);
    let scorer = (
        (Linear::biased(&own, "scorer", [4 * size, size])?, activation(Unary::GELU_ERF)),
        Linear::biased(&own, "scorer_out", [size, 1])?,
    );
    Ok(step(move |pass, hidden| {
        let (hidden, n) = (first_norm.forward(pass, hidden), hidden.dim(1));
        let (most, project) = (n / 2 + 1, |which: usize, x| projections[which].forward(pass, x));
        let means = move |spans: &[(usize, Range<usize>)], out: &mut [f32]| {
            spans
                .iter()
                .zip(out.chunks_exact_mut(n))
                .for_each(|((_, span), row)| row[span.clone()].fill((span.len() as f32).recip()));
        };
        let firsts = |spans: &[(usize, Range<usize>)], out: &mut [i32]| {
            out.iter_mut().zip(spans).for_each(|(out, span)| *out = span.0 as i32)
        };
        let over_questions =
            of_questions(pass, "inp_questions", [n, most], move |found, out| means(&found.questions, out));
        let over_options = of_questions(pass, "inp_options", [n, n], move |found, out| means(&found.options, out));
        let owners = of_questions(pass, "inp_owners", [n, 1], move |found, out| firsts(&found.options, out));
        let kinds = of_questions(pass, "inp_kinds", [most, 1], move |found, out| firsts(&found.questions, out));
        let asked = of_questions(pass, "inp_asked", [most, 1], |found, out| {
            out[found.questions.len()..].fill(f32::NEG_INFINITY)
        });
        let belonging = of_questions(pass, "inp_belonging", [n, most], move |found, out| {
            out[..found.questions.len() * n].fill(f32::NEG_INFINITY);
            found.options.iter().enumerate().for_each(|(option, (question, _))| out[question * n + option] = 0.0);
        });

        let (memory, last) = (project(0, hidden), hidden.narrow(1, n - 1, 1));
        let [questions, contexts] =
            [over_questions, over_options].map(|spans| hidden.transpose().cont().mul_mat(spans));
        let words = pass
            .weight(words)
            .get_rows(Embedding::ids(pass))
            .get_rows(pass.output_ids())
            .transpose()
            .cont()
            .mul_mat(over_options);
        let options = project(4, contexts) + project(5, words) + project(2, questions).get_rows(owners);
        let options = layers[..n_routing].iter().fold(options, |x, layer| layer.apply(pass, x, memory, asked));
        let fields = project(1, questions);
        let shares = (options.mul_mat(fields) * (size as f32).sqrt().recip() + belonging).soft_max();
        let fields = fields
            + norms[0].forward(pass, options.transpose().cont().mul_mat(shares))
            + project(3, last)
            + pass.weight(types).get_rows(kinds);
        let fields = layers[n_routing..].iter().fold(fields, |x, layer| layer.apply(pass, x, memory, asked));

        let (field, options) = (norms[1].forward(pass, fields).get_rows(owners), norms[2].forward(pass, options));
        let [prior, cosine] = [[words, (questions + last).get_rows(owners)], [field, options]]
            .map(|[a, b]| (a.l2_norm(1e-12) * b.l2_norm(1e-12)).sum_rows());
        let features =
            field.concat(options, 0).concat(field * options, 0).concat((field - options).unary(Unary::ABS), 0);
        let [of_prior, of_cosine, of_joint] = pass.weight(scales).split([1; 3]);
        prior * of_prior + (cosine * of_cosine + scorer.forward(pass, features)) * of_joint
    }))
}

/// Qwen 3.5, reading each batch afresh.
fn clef(model: &Scope<'_>) -> Assembled {
    model.disable_memory();
    model.set_non_causal_layers(NonCausalLayers::None);
    decider(model, super::linear::qwen(model, RopeMode::IMRope, false, None)?, clef_head(model)?, Questions::complete)
}
