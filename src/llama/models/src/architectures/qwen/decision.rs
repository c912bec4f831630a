//! What the decision models on Qwen share. They score the options of questions, and the scores are the embeddings.

use std::ops::Range;

use crate::architectures::prelude::*;

/// The `decision_order` of an option's tokens. Those of questions are 1 to [`QUESTION_TYPES`].
const OPTION: i32 = 4;

/// Adjacent outputs with one mark.
pub struct MarkedSpan {
    /// For a question its type, and for an option the index of its question.
    pub label: usize,
    pub rows: Range<usize>,
}

/// The spans that a batch marks, among its outputs.
#[derive(Default)]
pub struct Questions {
    pub questions: Vec<MarkedSpan>,

    pub options: Vec<MarkedSpan>,
}

impl Questions {
    fn marked(batch: &Ubatch) -> Self {
        let mut found = Self::default();
        let mut start = 0;
        for run in batch
            .outputs
            .chunk_by(|&a, &b| batch.tokens[a].decision_order == batch.tokens[b].decision_order && a + 1 == b)
        {
            let span = start..start + run.len();
            start = span.end;
            match batch.tokens[run[0]].decision_order {
                0 => {}
                OPTION => found.options.push(MarkedSpan { label: found.questions.len().wrapping_sub(1), rows: span }),
                kind => found.questions.push(MarkedSpan { label: kind as usize - 1, rows: span }),
            }
        }
        found
    }

    /// `None` unless there is one sequence, in which every question has options and every option a question.
    pub fn complete(batch: &Ubatch) -> Option<Self> {
        let found = Self::marked(batch);
        let mut owners: Vec<usize> = found.options.iter().map(|option| option.label).collect();
        owners.dedup();
        let is_text = batch.tokens.iter().all(|token| token.token.is_some() || token.decision_order == 0);
        let valid = !owners.is_empty() && owners.into_iter().eq(0..found.questions.len());
        (valid && is_text && batch.seq_ranges().count() == 1).then_some(found)
    }

    /// `None` unless there is one sequence, with one question and some options.
    pub fn single(batch: &Ubatch) -> Option<Self> {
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
    fn forward<'g>(&self, builder: &GraphBuilder<'g>) -> Output<'g> {
        let hidden = self.body.forward(builder).hidden;
        let read = self.read;
        if hidden.dim(1) == 0 {
            return Output { hidden: hidden.narrow(0, 0, 1).cont(), logits: None };
        }
        // Marks that make no sense give no numbers.
        let factors = builder.input("inp_is_option", [1, hidden.dim(1)], move |source, out| {
            let found = read(source.ubatch);
            let is_marked = source.ubatch.tokens.iter().any(|token| token.decision_order != 0);
            out.fill(if found.is_none() && is_marked { f32::NAN } else { 0.0 });
            out[..found.map_or(0, |found| found.options.len())].fill(1.0);
        });
        Output { hidden: self.head.forward(builder, hidden) * factors, logits: None }
    }
}

pub fn decider(
    model: &Scope<'_>,
    body: Transformer,
    head: impl Block + 'static,
    read: fn(&Ubatch) -> Option<Questions>,
) -> Assembled {
    model.set_n_embd_out(1);
    model.ignore(&["cls.output."]);
    Ok(Box::new(Decider { body: Transformer { head: None, ..body }, head: head.boxed(), read }))
}
