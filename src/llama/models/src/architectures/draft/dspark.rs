//! The head of DSpark, a variant of `dflash`.

use super::dflash_heads::{DraftHead, Drafted, anchors};
use super::target::Vocabulary;
use crate::architectures::prelude::*;

/// Position by position, the likeliest token of the one before moves the logits.
pub struct Markov {
    vocabulary: Vocabulary,
    table: Weight,
    output: Linear,
    confidence: Option<Linear>,
    /// A gated recurrence through the block.
    cell: Option<Linear>,
    /// Whether the first position is drafted from too.
    from_anchor: bool,
}

impl Markov {
    pub fn load(model: &Scope<'_>, vocabulary: Vocabulary) -> Result<Self> {
        let n_embd = model.hparams.n_embd;
        let rank = model.shape("markov_w1.weight").map_or(0, |shape| shape[0]);
        Ok(Self {
            vocabulary,
            table: model.weight("markov_w1.weight", [rank, model.hparams.n_vocab])?,
            output: Linear::plain(model, "markov_w2", [rank, vocabulary.predicted])?,
            confidence: Linear::optional(model, "conf_proj", [n_embd + rank, 1], Bias::Unusual)?,
            cell: Linear::optional(model, "joint_proj", [n_embd + 2 * rank, 3 * rank], Bias::Required)?,
            from_anchor: model.keys.or("sample_from_anchor", true)?,
        })
    }

    /// Each position's logits, with its confidence after them.
    fn walk<'g>(&self, builder: &GraphBuilder<'g>, drafted: &Drafted<'g>, group: SeqGroup) -> Tensor<'g> {
        let mut before = anchors(builder, group);
        let mut state = None;
        let positions = (0..group.n_seq_tokens).map(|index| {
            let [hidden, summary, logits] = [drafted.hidden, drafted.summary, drafted.logits]
                .map(|it| in_group(it, group, 1).narrow(1, index, 1).flatten_rows());
            if index == 0 && !self.from_anchor {
                return logits.concat(logits.narrow(0, 0, 1), 0).unflatten(1, 1);
            }
            let mut link = builder.weight(self.table).get_rows(before);
            if let Some(cell) = self.cell {
                let old = state.unwrap_or_else(|| builder.graph.filled(link.shape(), 0.0));
                let [keep, new, output] =
                    cell.forward(builder, old.concat(link, 0).concat(hidden, 0)).split([link.dim(0); 3]);
                let new = new.unary(Unary::TANH);
                state = Some(new + keep.unary(Unary::SIGMOID) * (old - new));
                link = output.unary(Unary::TANH);
            }
            let logits = logits + self.vocabulary.widen(builder, self.output.forward(builder, link), 0.0);
            before = logits.argmax();
            let confidence =
                self.confidence.map_or(logits.narrow(0, 0, 1), |it| it.forward(builder, summary.concat(link, 0)));
            logits.concat(confidence, 0).unflatten(1, 1)
        });
        positions.reduce(|all, next| all.concat(next, 1)).expect("a block has a position")
    }
}

impl DraftHead for Markov {
    fn refine<'g>(&self, builder: &GraphBuilder<'g>, drafted: Drafted<'g>) -> (Tensor<'g>, Option<Tensor<'g>>) {
        let [logits, confidence] =
            by_group(builder, |group| self.walk(builder, &drafted, group)).split([drafted.logits.dim(0), 1]);
        (logits, self.confidence.map(|_| confidence.unary(Unary::SIGMOID).repeat(drafted.hidden.shape())))
    }
}
