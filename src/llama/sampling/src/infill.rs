//! The infill sampler, for fill-in-the-middle: it goes on only while the model is fairly sure, and else picks EOG.

use std::sync::Arc;

use llama_tokenizer::Vocab;

use crate::{Candidate, Candidates, Sampler};

/// A token less likely than this is not worth writing.
const MIN_PROBABILITY: f32 = 0.2;

#[derive(Clone)]
pub struct Infill {
    pub vocab: Arc<Vocab>,
}

impl Infill {
    /// Of two tokens where one starts the other, the likelier takes the probability of both.
    fn merge_prefixes(&self, candidates: &mut [Candidate]) {
        let pieces: Vec<&[u8]> =
            candidates.iter().map(|it| self.vocab.piece(it.id, false).unwrap_or_default()).collect();
        let mut by_piece: Vec<usize> = (0..pieces.len()).collect();
        by_piece.sort_unstable_by_key(|&index| pieces[index]);
        let is_live = |candidate: &Candidate| candidate.logit > f32::NEG_INFINITY;
        for (short, &prefix) in pieces.iter().enumerate() {
            if prefix.is_empty() || !is_live(&candidates[short]) {
                continue;
            }
            let from = &by_piece[by_piece.partition_point(|&index| pieces[index] < prefix)..];
            let mut longer = from[..from.partition_point(|&index| pieces[index].starts_with(prefix))].to_vec();
            longer.sort_unstable();
            for long in longer {
                if long != short && is_live(&candidates[short]) && is_live(&candidates[long]) {
                    let (winner, loser) =
                        if candidates[long].p > candidates[short].p { (long, short) } else { (short, long) };
                    candidates[winner].p += std::mem::take(&mut candidates[loser].p);
                    candidates[loser].logit = f32::NEG_INFINITY;
                }
            }
        }
    }
}

impl Sampler for Infill {
    fn apply(&mut self, candidates: &mut Candidates) {
        if candidates.is_empty() {
            return;
        }
        candidates.sort();
        candidates.softmax();
        let is_eog = |candidate: &Candidate| self.vocab.is_eog(candidate.id);
        let share = |ending| candidates.iter().filter(|it| is_eog(it) == ending).map(|it| it.p).sum::<f32>();
        if 3.0 * share(true) * candidates.len() as f32 > share(false) {
            candidates.retain(is_eog);
            return candidates.normalize();
        }

        self.merge_prefixes(candidates);
        let n_likely = candidates.iter().filter(|it| !is_eog(it) && it.p >= MIN_PROBABILITY).count();
        if let (0, Some(id)) = (n_likely, self.vocab.special.eot.or(self.vocab.special.eos)) {
            candidates[0] = Candidate { id, logit: 1.0, p: 1.0 };
            return candidates.truncate(1);
        }
        for least in [MIN_PROBABILITY, 1.0 / (n_likely + 1) as f32] {
            candidates.retain(|candidate| candidate.p >= least || is_eog(candidate));
            candidates.normalize();
        }
    }
}
