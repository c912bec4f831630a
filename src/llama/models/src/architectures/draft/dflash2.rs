//! The head of DFlash 2, a variant of `dflash`.

use super::dflash_heads::{DraftHead, Drafted, anchors, candidate_count, candidates, drafted_rows, elements, lattice};
use crate::architectures::prelude::*;

/// A pair of tokens scores by a product of their embeddings and the position's state.
pub struct PairSelector {
    count: usize,
    /// For the earlier token, and the later.
    tables: [Weight; 2],
    gate: Linear,
}

impl PairSelector {
    pub fn load(model: &Scope<'_>) -> Result<Self> {
        let rank = model.size("selector_rank")?;
        let table = |name| model.weight(name, [rank, model.hparams.n_vocab]);
        Ok(Self {
            count: candidate_count(model, "selector_top_k")?,
            tables: [table("selector_predecessor.weight")?, table("selector_successor.weight")?],
            gate: Linear::plain(model, "selector_hidden", [model.hparams.n_embd, rank])?,
        })
    }
}

impl DraftHead for PairSelector {
    fn refine<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        Drafted { hidden, logits, .. }: Drafted<'g>,
    ) -> (Tensor<'g>, Option<Tensor<'g>>) {
        let rows = by_group(builder, |group| {
            let count = self.count;
            let n_draft = group.n_seq_tokens - 1;
            let blocks = group.n_seqs;
            if n_draft == 0 {
                return builder.graph.filled([hidden.dim(0), blocks], 0.0);
            }
            let own = drafted_rows(logits, group);
            let tokens = candidates(own, count);
            let gate = self.gate.forward(builder, drafted_rows(hidden, group));
            let rank = gate.dim(0);
            let [earlier, later] = self.tables.map(|table| builder.weight(table));
            let embed = |table: Tensor<'g>| {
                table.get_rows(tokens.reshape([tokens.n_elements()])).reshape([rank, count, n_draft, blocks])
            };
            let first = earlier
                .get_rows(anchors(builder, group))
                .reshape([rank, 1, 1, blocks])
                .repeat([rank, count, 1, blocks]);
            let before =
                first.concat(embed(earlier), 2).narrow(2, 0, n_draft) * gate.reshape([rank, 1, n_draft, blocks]);
            lattice(
                tokens,
                embed(later).mul_mat(before) + elements(own, tokens).reshape([count, 1, n_draft, blocks]),
                hidden.dim(0),
            )
        });
        (logits, Some(rows))
    }
}
