//! The head of LiLiCorr, a variant of `dflash`.

use super::dflash_heads::{DraftHead, Drafted, candidate_count, candidates, drafted_rows, elements, lattice};
use super::target::Vocabulary;
use crate::architectures::prelude::*;

/// A small transformer over all candidates of a block, and the state that the block's first token carries.
pub struct Correlator {
    vocabulary: Vocabulary,
    count: usize,
    n_draft: usize,
    /// From each candidate's token, its position's state, and how likely it is.
    token_proj: Option<Linear>,
    hidden_proj: Linear,
    likelihood: Steps,
    /// For the positions, and for the ranks within one.
    offsets: [Weight; 2],
    layers: Steps,
    anchor: (Linear, Norm),
    factors: Linear,
    /// For a token as the earlier of a pair, as the later, and for the anchor.
    ends: [Linear; 3],
    l2_epsilon: f32,
    scale: f32,
}

impl Correlator {
    pub fn load(model: &Scope<'_>, vocabulary: Vocabulary) -> Result<Self> {
        let own = model.within("lilicorr.");
        let n_embd = model.hparams.n_embd;
        let norm = NormKind::rms(model)?;
        let size = model.size("lilicorr.hidden_size")?;
        let factor_size = model.size("lilicorr.factor_dim")?;
        let n_layer = model.size("lilicorr.num_layers")?;
        let count = candidate_count(model, "lilicorr.candidate_topk")?;
        let n_draft = model.size("block_size")? - 1;
        ensure!(n_layer <= model.hparams.n_layer, "the head cannot have {n_layer} layers");
        model.require_hidden_states(n_embd);
        let mut layers = Steps::default();
        for index in 0..n_layer {
            layers.push(correlator_layer(model, index, size, count * n_draft)?);
        }
        layers.push(norm.load(&own, "output_norm", size)?);
        let block = model.layer(model.hparams.n_layer_all() + n_layer).at(Site::Output);
        let mut likelihood = Steps::of((
            NormKind::Layer(1e-5).load(&block, "ffn_norm", 5)?,
            Linear::biased(&block, "ffn_up", [5, size])?,
        ));
        likelihood.push((activation(Unary::SILU), Linear::biased(&block, "ffn_down", [size, size])?));
        let narrowing = |name| Linear::biased(&own, name, [n_embd, size]);
        let end = |name| Linear::biased(&own, name, [size, factor_size]);
        Ok(Self {
            vocabulary,
            count,
            n_draft,
            token_proj: (size != n_embd).then(|| narrowing("token_proj")).transpose()?,
            hidden_proj: narrowing("pass_hidden_proj")?,
            likelihood,
            offsets: [
                own.weight("slot_embedding.weight", [size, n_draft])?,
                own.weight("rank_embedding.weight", [size, count])?,
            ],
            layers,
            anchor: (narrowing("context_proj")?, norm.load(&own, "anchor_norm", size)?),
            factors: Linear::biased(&own, "factor_input_proj", [3 * size, size])?,
            ends: [end("out_head")?, end("in_head")?, end("anchor_out_head")?],
            l2_epsilon: model.keys.get("lilicorr.vector_eps")?,
            scale: model.keys.get("lilicorr.logit_scale")?,
        })
    }

    /// `[size, candidates of a block, blocks]`.
    fn nodes<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        tokens: Tensor<'g>,
        probs: Tensor<'g>,
        hidden: Tensor<'g>,
    ) -> Tensor<'g> {
        let &Self { count, n_draft, .. } = self;
        let n_nodes = tokens.n_elements();
        let ranks = builder.input("inp_ranks", [2, count], move |_, out: &mut [f32]| {
            for (rank, pair) in out.chunks_exact_mut(2).enumerate() {
                pair.copy_from_slice(&[rank as f32 / (count.max(2) - 1) as f32, f32::from(rank == 0)]);
            }
        });
        let log_probs = probs.log();
        let [first, second, third] =
            [log_probs, probs, log_probs - log_probs.narrow(0, 0, 1)].map(|it| it.reshape([1, n_nodes]));
        let likelihood = self
            .likelihood
            .forward(builder, first.concat(second, 0).concat(third, 0).concat(ranks.repeat([2, n_nodes]), 0));
        let own =
            self.token_proj.forward(builder, self.vocabulary.embed(builder, tokens.reshape([n_nodes]))) + likelihood;
        let [by_position, by_rank] = self.offsets.map(|it| builder.weight(it).cast(Type::F32));
        let size = own.dim(0);
        let shared = (self.hidden_proj.forward(builder, hidden) + by_position).unflatten(1, 1);
        (own.unflatten(1, count) + shared + by_rank).reshape([size, count * n_draft, n_nodes / (count * n_draft)])
    }
}

impl DraftHead for Correlator {
    fn refine<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        Drafted { hidden, logits, .. }: Drafted<'g>,
    ) -> (Tensor<'g>, Option<Tensor<'g>>) {
        let Self { count, n_draft, .. } = *self;
        let whole = builder.key.carried != Carried::Nothing
            && builder.key.groups.iter().all(|group| group.n_seq_tokens == n_draft + 1);
        let score = |group: SeqGroup| {
            let own = drafted_rows(logits, group);
            let tokens = candidates(own, count);
            let x = self.layers.forward(
                builder,
                self.nodes(builder, tokens, elements(own.soft_max(), tokens), drafted_rows(hidden, group)),
            );
            let anchor = self.anchor.forward(builder, in_group(builder.states(), group, 1).narrow(1, 0, 1));
            let factors = self
                .factors
                .forward(builder, x.concat(anchor.repeat(x.shape()), 0).concat(x * anchor, 0))
                .unary(Unary::SILU);
            let end = |which: usize, x| self.ends[which].forward(builder, x).l2_norm(self.l2_epsilon);
            let [earlier, later] = [0, 1].map(|which| end(which, factors).unflatten(1, count));
            // The anchor is the one predecessor of the first position.
            let first = end(2, anchor).unflatten(1, 1).pad([0, count - 1, 0, 0]);
            lattice(tokens, later.mul_mat(first.concat(earlier, 2).narrow(2, 0, n_draft)) * self.scale, hidden.dim(0))
        };
        (logits, whole.then(|| by_group(builder, score)))
    }
}

/// Its input and result are `[size, candidates of a block, blocks]`.
fn correlator_layer(model: &Scope<'_>, index: usize, size: usize, nodes: usize) -> Result<impl Block + use<>> {
    let norm = NormKind::rms(model)?;
    let n_head = model.size("lilicorr.num_heads")?;
    let n_ff = model.size("lilicorr.mlp_hidden_size")?;
    let block = model.layer(model.hparams.n_layer_all() + index).at(Site::Output);
    let input = Linear::biased(model, &format!("lilicorr.layers.{index}.attn.in_proj"), [size, 3 * size])?;
    let bias = model.weight("lilicorr.attention_bias.bias", [nodes, nodes, n_head])?;
    let attention = step(move |builder, x| {
        let [q, k, v] =
            input.forward(builder, x).split([size; 3]).map(|it| it.unflatten(0, size / n_head).permute([0, 2, 1, 3]));
        let weights = (k.mul_mat(q) * ((size / n_head) as f32).sqrt().recip() + builder.weight(bias)).soft_max();
        v.transpose().cont().mul_mat(weights).permute([0, 2, 1, 3]).reshape(x.shape())
    });
    let feed_forward =
        FeedForwardSpec { n_embd: size, n_ff, ..FeedForwardSpec::ungated(&block, Activation::Silu) }.load(&block)?;
    let mixing = Residual::pre_norm(
        norm.load(&block, "attn_norm", size)?,
        (attention, Linear::biased(&block, "attn_output", [size, size])?),
    );
    Ok((mixing, Residual::pre_norm(norm.load(&block, "ffn_norm", size)?, feed_forward)))
}
