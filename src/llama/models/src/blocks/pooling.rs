//! From hidden rows to the embeddings that a caller gets.

use anyhow::{Result, bail};
use ggml_client::{Tensor, Unary};

use super::{Bias, Block, Linear, Norm, in_group};
use crate::{GraphBuilder, Keys, Scope, SeqGroup};

/// How a sequence's rows become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// They do not: each output keeps its row.
    None,
    Mean,
    First,
    Last,
    /// One row goes through the classifier.
    Rank,
}

impl Pooling {
    /// In the order of their numbers in files and in C.
    pub const ALL: [Self; 5] = [Self::None, Self::Mean, Self::First, Self::Last, Self::Rank];

    pub fn read(keys: Keys<'_>, key: &str) -> Result<Option<Self>> {
        let Some(number) = keys.optional::<i32>(key)?.filter(|&number| number != -1) else { return Ok(None) };
        match Self::ALL.get(number as usize) {
            Some(&pooling) => Ok(Some(pooling)),
            None => bail!("the pooling type {number} is unknown"),
        }
    }
}

/// The head of a reranker.
pub struct Classifier {
    /// Whether it reads the mean of the rows, and not the one row that has seen them all.
    pub averages: bool,
    pub dense: Option<Linear>,
    pub activation: Unary,
    pub norm: Option<Norm>,
    pub output: Option<Linear>,
    pub softmax: bool,
}

impl Classifier {
    /// The head of a decoder that was tuned to answer yes or no.
    pub fn of_answers(model: &Scope<'_>) -> Result<Option<Self>> {
        let output = Linear::as_found(model, "cls.output")?;
        Ok(output.map(|_| Self {
            averages: false,
            dense: None,
            activation: Unary::TANH,
            norm: None,
            output,
            softmax: true,
        }))
    }

    pub fn load(model: &Scope<'_>) -> Result<Option<Self>> {
        let width = model.hparams.n_embd;
        let dense_width = model.shape("cls.weight").map_or(width, |shape| shape[1]);
        let dense = Linear::optional(model, "cls", [width, dense_width], Bias::Optional)?;
        let output = Linear::optional(model, "cls.output", [width, model.hparams.n_cls_out()], Bias::Optional)?;
        let activation = match model.keys.optional::<String>("classifier.activation")?.as_deref() {
            None | Some("tanh") => Unary::TANH,
            Some("gelu") => Unary::GELU_ERF,
            Some("silu") => Unary::SILU,
            Some(other) => bail!("the classifier activation '{other}' is unknown"),
        };
        let averages = Pooling::read(model.keys, "classifier.pooling_type")? == Some(Pooling::Mean);
        let classifier = Self { averages, dense, activation, norm: None, output, softmax: false };
        Ok((averages || dense.is_some() || output.is_some()).then_some(classifier))
    }
}

impl Block for Classifier {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let x =
            self.dense.map_or(x, |dense| self.norm.forward(builder, dense.forward(builder, x).unary(self.activation)));
        let scores = self.output.forward(builder, x);
        if self.softmax { scores.soft_max() } else { scores }
    }
}

#[derive(Default)]
pub struct Pooler {
    pub classifier: Option<Classifier>,
    /// Applied last, as in sentence-transformers.
    pub projections: Vec<Linear>,
}

impl Pooler {
    pub const PLAIN: &'static Self = &Self { classifier: None, projections: Vec::new() };

    /// With the projections that the file has.
    pub fn load(model: &Scope<'_>, classifier: Option<Classifier>) -> Result<Self> {
        let projections = [Linear::as_found(model, "dense_2")?, Linear::as_found(model, "dense_3")?];
        Ok(Self { classifier, projections: projections.into_iter().flatten().collect() })
    }

    /// `hidden` has a row for every token, in the caller's order. With pooling, the result has one for each sequence.
    pub(crate) fn apply<'g>(&self, builder: &GraphBuilder<'g>, hidden: Tensor<'g>) -> Tensor<'g> {
        let pooling = builder.options.pooling;
        let pooled = match pooling {
            Pooling::None => hidden,
            Pooling::Mean => means(builder, hidden),
            Pooling::First | Pooling::Last => ends(builder, hidden, pooling),
            Pooling::Rank if self.classifier.as_ref().is_some_and(|it| it.averages) => {
                self.classifier.forward(builder, means(builder, hidden))
            }
            Pooling::Rank => self.classifier.forward(builder, ends(builder, hidden, pooling)),
        };
        self.projections.iter().fold(pooled, |x, projection| projection.forward(builder, x)).named("result_embd_pooled")
    }
}

/// Each token's row among the outputs.
fn output_rows(outputs: &[usize]) -> Vec<i32> {
    let mut rows = vec![0; outputs.len()];
    for (&index, row) in outputs.iter().zip(0..) {
        rows[index] = row;
    }
    rows
}

/// The sum of some of a sequence's rows.
#[derive(Clone)]
pub struct RowSum {
    pub values: Vec<f32>,
    pub n_rows: usize,
}

/// The mean of each sequence so far. Rows are added one by one to the sum that earlier ubatches left, so the bits
/// depend neither on where the batch is cut nor on the other sequences.
fn means<'g>(builder: &GraphBuilder<'g>, hidden: Tensor<'g>) -> Tensor<'g> {
    let order = builder.input("inp_mean", [builder.n_tokens()], |source, out| {
        out.copy_from_slice(&output_rows(&source.ubatch.outputs))
    });
    let by_seq = hidden.get_rows(order);
    let width = hidden.dim(0);
    let sum = |&group: &SeqGroup| {
        let earlier = builder.per_seq("inp_earlier_sum", group, width, |source, tokens, out| {
            match source.sums.get(&tokens[0].seq_id()) {
                Some(sum) => out.copy_from_slice(&sum.values),
                None => out.fill(0.0),
            }
        });
        let rows = earlier.reshape([width, 1, group.n_seqs]).concat(in_group(by_seq, group, 1), 1);
        rows.transpose().cont().cumsum().narrow(0, group.n_seq_tokens, 1).reshape([width, group.n_seqs])
    };
    let sums = builder.key.groups.iter().map(sum).reduce(|all, next| all.concat(next, 1)).unwrap_or(hidden);
    builder.sums.set(Some(sums.output()));
    let shares = builder.input("inp_mean_share", [1, sums.dim(1)], |source, out| {
        for (share, range) in out.iter_mut().zip(source.ubatch.seq_ranges()) {
            let earlier = source.sums.get(&source.ubatch.tokens[range.start].seq_id()).map_or(0, |sum| sum.n_rows);
            *share = ((earlier + range.len()) as f32).recip();
        }
    });
    sums * shares
}

fn ends<'g>(builder: &GraphBuilder<'g>, hidden: Tensor<'g>, pooling: Pooling) -> Tensor<'g> {
    let n_seqs = builder.key.groups.iter().map(|group| group.n_seqs).sum();
    hidden.get_rows(builder.input("inp_cls", [n_seqs], move |source, out| {
        let rows = output_rows(&source.ubatch.outputs);
        let last = pooling == Pooling::Last || pooling == Pooling::Rank && source.causal;
        for (out, range) in out.iter_mut().zip(source.ubatch.seq_ranges()) {
            *out = rows[if last { range.end - 1 } else { range.start }];
        }
    }))
}
