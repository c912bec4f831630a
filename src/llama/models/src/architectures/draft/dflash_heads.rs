//! The heads of DFlash's variants, which tie together the tokens of a block that was drafted at once.
//!
//! DFlash 2 and LiLiCorr hand over a lattice. Each position's row has its candidates, and then for each candidate of
//! the position before a score for each of its own. The first position holds the anchor token, and has zeros.

use super::dflash2::PairSelector;
use super::dspark::Markov;
use super::lilicorr::Correlator;
use super::target::Vocabulary;
use crate::architectures::prelude::*;

/// What the layers made of a ubatch. All have a row for each token.
pub struct Drafted<'g> {
    pub hidden: Tensor<'g>,
    /// What a confidence is read from.
    pub summary: Tensor<'g>,
    pub logits: Tensor<'g>,
}

pub trait DraftHead: Send + Sync {
    /// The final logits, and the states to hand over.
    fn refine<'g>(&self, builder: &GraphBuilder<'g>, drafted: Drafted<'g>) -> (Tensor<'g>, Option<Tensor<'g>>);
}

pub fn load_head(model: &Scope<'_>, vocabulary: Vocabulary) -> Result<(DraftVariant, Option<Box<dyn DraftHead>>)> {
    let stated = |key| model.keys.optional::<usize>(key).map(|it| it.is_some());
    let (variant, head): (_, Option<Box<dyn DraftHead>>) = if model.has("markov_w1.weight") {
        (DraftVariant::DSpark, Some(Box::new(Markov::load(model, vocabulary)?)))
    } else if model.has("selector_hidden.weight") || model.is_synthetic() && stated("selector_rank")? {
        (DraftVariant::DFlash2, Some(Box::new(PairSelector::load(model)?)))
    } else if stated("lilicorr.hidden_size")? {
        (DraftVariant::LiLiCorr, Some(Box::new(Correlator::load(model, vocabulary)?)))
    } else {
        (DraftVariant::DFlash, None)
    };
    let candidates = model.keys.or("selector_top_k", 0)?;
    model.set_draft_variant(variant, candidates);
    Ok((variant, head))
}

/// The token that each of a group's blocks starts from.
pub fn anchors<'g>(builder: &GraphBuilder<'g>, group: SeqGroup) -> Tensor<'g> {
    builder.per_seq("inp_anchors", group, 1, |_, tokens, out| out[0] = tokens[0].token.unwrap_or(0))
}

/// A group's rows for all positions but the first, as `[size, n_draft * blocks]`.
pub fn drafted_rows(x: Tensor<'_>, group: SeqGroup) -> Tensor<'_> {
    in_group(x, group, 1)
        .narrow(1, 1, group.n_seq_tokens - 1)
        .reshape([x.dim(0), (group.n_seq_tokens - 1) * group.n_seqs])
}

/// The elements of each row that `columns` name.
pub fn elements<'g>(x: Tensor<'g>, columns: Tensor<'g>) -> Tensor<'g> {
    x.unflatten(0, 1).get_rows(columns).flatten_rows()
}

/// Each row's best tokens, best first.
pub fn candidates(logits: Tensor<'_>, count: usize) -> Tensor<'_> {
    let best = logits.top_k(count);
    elements(best, elements(logits, best).argsort_top_k(count))
}

/// From `[candidates, n_draft * blocks]` and `[candidates, candidates, n_draft, blocks]` to rows that are so wide.
pub fn lattice<'g>(tokens: Tensor<'g>, scores: Tensor<'g>, n_embd: usize) -> Tensor<'g> {
    let [count, _, n_draft, blocks] = scores.shape();
    let rows = tokens.cast(Type::F32).unflatten(1, n_draft).concat(scores.flatten_rows(), 0);
    tokens.graph().filled([n_embd, 1, blocks], 0.0).concat(rows.pad([n_embd - count * (count + 1), 0, 0, 0]), 1)
}

pub fn candidate_count(model: &Scope<'_>, key: &str) -> Result<usize> {
    let count = model.size(key)?;
    ensure!(
        count * (count + 1) <= model.hparams.n_embd && count <= model.hparams.n_vocab,
        "a lattice cannot have {count} candidates"
    );
    Ok(count)
}
