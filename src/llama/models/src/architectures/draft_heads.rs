//! The heads of DFlash's variants, which tie together the tokens of a block that was drafted at once.
//!
//! DFlash 2 and LiLiCorr hand over a lattice. Each place's row has its candidates, and then for each candidate of the
//! place before a score for each of its own. The first place holds the token that the block starts from, and has zeros.

use super::drafts::Vocabulary;
use super::prelude::*;

/// What the layers made of a micro-batch. All have a row for each entry.
pub struct Drafted<'g> {
    pub hidden: Tensor<'g>,
    /// What a confidence is read from.
    pub summary: Tensor<'g>,
    pub logits: Tensor<'g>,
}

pub trait DraftHead: Send + Sync {
    /// The final logits, and the states to hand over.
    fn refine<'g>(&self, pass: &GraphBuilder<'g>, drafted: Drafted<'g>) -> (Tensor<'g>, Option<Tensor<'g>>);
}

pub fn load(model: &Scope<'_>, vocabulary: Vocabulary) -> Result<(DraftVariant, Option<Box<dyn DraftHead>>)> {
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
fn anchors<'g>(pass: &GraphBuilder<'g>, group: SeqGroup) -> Tensor<'g> {
    pass.per_seq("inp_anchors", group, 1, |_, entries, out| out[0] = entries[0].token.unwrap_or(0))
}

/// DSpark's: place by place, the likeliest token of the one before moves the logits.
struct Markov {
    vocabulary: Vocabulary,
    table: Weight,
    output: Linear,
    confidence: Option<Linear>,
    /// A gated recurrence through the block.
    cell: Option<Linear>,
    /// Whether the first place is drafted from too.
    from_anchor: bool,
}

impl Markov {
    fn load(model: &Scope<'_>, vocabulary: Vocabulary) -> Result<Self> {
        let (width, rank) = (model.hparams.n_embd, model.shape("markov_w1.weight").map_or(0, |shape| shape[0]));
        Ok(Self {
            vocabulary,
            table: model.weight("markov_w1.weight", [rank, model.hparams.n_vocab])?,
            output: Linear::plain(model, "markov_w2", [rank, vocabulary.predicted])?,
            confidence: Linear::optional(model, "conf_proj", [width + rank, 1], Bias::Unusual)?,
            cell: Linear::optional(model, "joint_proj", [width + 2 * rank, 3 * rank], Bias::Required)?,
            from_anchor: model.keys.or("sample_from_anchor", true)?,
        })
    }

    /// Each place's logits, with its confidence after them.
    fn walk<'g>(&self, pass: &GraphBuilder<'g>, drafted: &Drafted<'g>, group: SeqGroup) -> Tensor<'g> {
        let (mut before, mut state) = (anchors(pass, group), None);
        let places = (0..group.n_seq_tokens).map(|place| {
            let [hidden, summary, logits] = [drafted.hidden, drafted.summary, drafted.logits]
                .map(|it| in_group(it, group, 1).narrow(1, place, 1).flatten_rows());
            if place == 0 && !self.from_anchor {
                return logits.concat(logits.narrow(0, 0, 1), 0).unflatten(1, 1);
            }
            let mut link = pass.weight(self.table).get_rows(before);
            if let Some(cell) = self.cell {
                let old = state.unwrap_or_else(|| pass.graph.filled(link.shape(), 0.0));
                let [keep, new, output] =
                    cell.forward(pass, old.concat(link, 0).concat(hidden, 0)).split([link.dim(0); 3]);
                let new = new.unary(Unary::TANH);
                (state, link) = (Some(new + keep.unary(Unary::SIGMOID) * (old - new)), output.unary(Unary::TANH));
            }
            let logits = logits + self.vocabulary.widen(pass, self.output.forward(pass, link), 0.0);
            before = logits.argmax();
            let confidence =
                self.confidence.map_or(logits.narrow(0, 0, 1), |it| it.forward(pass, summary.concat(link, 0)));
            logits.concat(confidence, 0).unflatten(1, 1)
        });
        places.reduce(|all, next| all.concat(next, 1)).expect("a block has a place")
    }
}

impl DraftHead for Markov {
    fn refine<'g>(&self, pass: &GraphBuilder<'g>, drafted: Drafted<'g>) -> (Tensor<'g>, Option<Tensor<'g>>) {
        let [logits, confidence] =
            by_group(pass, |group| self.walk(pass, &drafted, group)).split([drafted.logits.dim(0), 1]);
        (logits, self.confidence.map(|_| confidence.unary(Unary::SIGMOID).repeat(drafted.hidden.shape())))
    }
}

/// A group's rows for all places but the first, as `[size, places * blocks]`.
fn drafted_places(x: Tensor<'_>, group: SeqGroup) -> Tensor<'_> {
    in_group(x, group, 1)
        .narrow(1, 1, group.n_seq_tokens - 1)
        .reshape([x.dim(0), (group.n_seq_tokens - 1) * group.n_seqs])
}

/// The elements of each row that `columns` name.
fn elements<'g>(x: Tensor<'g>, columns: Tensor<'g>) -> Tensor<'g> {
    x.unflatten(0, 1).get_rows(columns).flatten_rows()
}

/// Each row's best tokens, best first.
fn candidates(logits: Tensor<'_>, count: usize) -> Tensor<'_> {
    let best = logits.top_k(count);
    elements(best, elements(logits, best).argsort_top_k(count))
}

/// From `[candidates, places * blocks]` and `[candidates, candidates, places, blocks]` to rows that are so wide.
fn lattice<'g>(tokens: Tensor<'g>, scores: Tensor<'g>, width: usize) -> Tensor<'g> {
    let [count, _, places, blocks] = scores.shape();
    let rows = tokens.cast(Type::F32).unflatten(1, places).concat(scores.flatten_rows(), 0);
    tokens.graph().filled([width, 1, blocks], 0.0).concat(rows.pad([width - count * (count + 1), 0, 0, 0]), 1)
}

fn candidate_count(model: &Scope<'_>, key: &str) -> Result<usize> {
    let count = model.size(key)?;
    ensure!(
        count * (count + 1) <= model.hparams.n_embd && count <= model.hparams.n_vocab,
        "a lattice cannot have {count} candidates"
    );
    Ok(count)
}

/// DFlash 2's: a pair of tokens scores by a product of their embeddings and the place's state.
struct PairSelector {
    count: usize,
    /// For the earlier token, and the later.
    tables: [Weight; 2],
    gate: Linear,
}

impl PairSelector {
    fn load(model: &Scope<'_>) -> Result<Self> {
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
        pass: &GraphBuilder<'g>,
        Drafted { hidden, logits, .. }: Drafted<'g>,
    ) -> (Tensor<'g>, Option<Tensor<'g>>) {
        let rows = by_group(pass, |group| {
            let (count, places, blocks) = (self.count, group.n_seq_tokens - 1, group.n_seqs);
            if places == 0 {
                return pass.graph.filled([hidden.dim(0), blocks], 0.0);
            }
            let own = drafted_places(logits, group);
            let (tokens, gate) = (candidates(own, count), self.gate.forward(pass, drafted_places(hidden, group)));
            let (rank, [earlier, later]) = (gate.dim(0), self.tables.map(|table| pass.weight(table)));
            let embed = |table: Tensor<'g>| {
                table.get_rows(tokens.reshape([tokens.n_elements()])).reshape([rank, count, places, blocks])
            };
            let first =
                earlier.get_rows(anchors(pass, group)).reshape([rank, 1, 1, blocks]).repeat([rank, count, 1, blocks]);
            let before = first.concat(embed(earlier), 2).narrow(2, 0, places) * gate.reshape([rank, 1, places, blocks]);
            lattice(
                tokens,
                embed(later).mul_mat(before) + elements(own, tokens).reshape([count, 1, places, blocks]),
                hidden.dim(0),
            )
        });
        (logits, Some(rows))
    }
}

/// LiLiCorr's: a small transformer over all candidates of a block, and the state that the block's first entry carries.
struct Correlator {
    vocabulary: Vocabulary,
    count: usize,
    places: usize,
    /// From each candidate's token, its place's state, and how likely it is.
    inputs: (Option<Linear>, Linear, Steps),
    /// For the places, and for the ranks within one.
    offsets: [Weight; 2],
    layers: Steps,
    anchor: (Linear, Norm),
    factors: Linear,
    /// For a token as the earlier of a pair, as the later, and for the anchor.
    ends: [Linear; 3],
    least_length: f32,
    scale: f32,
}

/// Its input and result are `[size, candidates of a block, blocks]`.
fn correlator_layer(model: &Scope<'_>, index: usize, size: usize, nodes: usize) -> Result<impl Block + use<>> {
    let (norm, heads, hidden) =
        (NormKind::rms(model)?, model.size("lilicorr.num_heads")?, model.size("lilicorr.mlp_hidden_size")?);
    let block = model.layer(model.hparams.n_layer_all() + index).at(Site::Output);
    let input = Linear::biased(model, &format!("lilicorr.layers.{index}.attn.in_proj"), [size, 3 * size])?;
    let bias = model.weight("lilicorr.attention_bias.bias", [nodes, nodes, heads])?;
    let attention = step(move |pass, x| {
        let [q, k, v] =
            input.forward(pass, x).split([size; 3]).map(|it| it.unflatten(0, size / heads).permute([0, 2, 1, 3]));
        let weights = (k.mul_mat(q) * ((size / heads) as f32).sqrt().recip() + pass.weight(bias)).soft_max();
        v.transpose().cont().mul_mat(weights).permute([0, 2, 1, 3]).reshape(x.shape())
    });
    let feed_forward =
        FeedForwardSpec { width: size, hidden, ..FeedForwardSpec::ungated(&block, Activation::Silu) }.load(&block)?;
    let mixing = Residual::pre_norm(
        norm.load(&block, "attn_norm", size)?,
        (attention, Linear::biased(&block, "attn_output", [size, size])?),
    );
    Ok((mixing, Residual::pre_norm(norm.load(&block, "ffn_norm", size)?, feed_forward)))
}

impl Correlator {
    fn load(model: &Scope<'_>, vocabulary: Vocabulary) -> Result<Self> {
        let (own, width, norm) = (model.within("lilicorr."), model.hparams.n_embd, NormKind::rms(model)?);
        let (size, factor_size, n_layers) = (
            model.size("lilicorr.hidden_size")?,
            model.size("lilicorr.factor_dim")?,
            model.size("lilicorr.num_layers")?,
        );
        let (count, places) = (candidate_count(model, "lilicorr.candidate_topk")?, model.size("block_size")? - 1);
        ensure!(n_layers <= model.hparams.n_layer, "the head cannot have {n_layers} layers");
        model.require_hidden_states(width);
        let mut layers = Steps::default();
        for index in 0..n_layers {
            layers.push(correlator_layer(model, index, size, count * places)?);
        }
        layers.push(norm.load(&own, "output_norm", size)?);
        let block = model.layer(model.hparams.n_layer_all() + n_layers).at(Site::Output);
        let mut likelihood = Steps::of((
            NormKind::Layer(1e-5).load(&block, "ffn_norm", 5)?,
            Linear::biased(&block, "ffn_up", [5, size])?,
        ));
        likelihood.push((activation(Unary::SILU), Linear::biased(&block, "ffn_down", [size, size])?));
        let (narrowing, end) =
            (|name| Linear::biased(&own, name, [width, size]), |name| Linear::biased(&own, name, [size, factor_size]));
        Ok(Self {
            vocabulary,
            count,
            places,
            inputs: (
                (size != width).then(|| narrowing("token_proj")).transpose()?,
                narrowing("pass_hidden_proj")?,
                likelihood,
            ),
            offsets: [
                own.weight("slot_embedding.weight", [size, places])?,
                own.weight("rank_embedding.weight", [size, count])?,
            ],
            layers,
            anchor: (narrowing("context_proj")?, norm.load(&own, "anchor_norm", size)?),
            factors: Linear::biased(&own, "factor_input_proj", [3 * size, size])?,
            ends: [end("out_head")?, end("in_head")?, end("anchor_out_head")?],
            least_length: model.keys.get("lilicorr.vector_eps")?,
            scale: model.keys.get("lilicorr.logit_scale")?,
        })
    }

    /// `[size, candidates of a block, blocks]`.
    fn nodes<'g>(
        &self,
        pass: &GraphBuilder<'g>,
        tokens: Tensor<'g>,
        chances: Tensor<'g>,
        hidden: Tensor<'g>,
    ) -> Tensor<'g> {
        let (&Self { count, places, .. }, n) = (self, tokens.n_elements());
        let ranks = pass.input("inp_ranks", [2, count], move |_, out: &mut [f32]| {
            for (rank, pair) in out.chunks_exact_mut(2).enumerate() {
                pair.copy_from_slice(&[rank as f32 / (count.max(2) - 1) as f32, f32::from(rank == 0)]);
            }
        });
        let logarithms = chances.log();
        let [first, second, third] =
            [logarithms, chances, logarithms - logarithms.narrow(0, 0, 1)].map(|it| it.reshape([1, n]));
        let likelihood =
            self.inputs.2.forward(pass, first.concat(second, 0).concat(third, 0).concat(ranks.repeat([2, n]), 0));
        let own = self.inputs.0.forward(pass, self.vocabulary.embed(pass, tokens.reshape([n]))) + likelihood;
        let ([by_place, by_rank], size) = (self.offsets.map(|it| pass.weight(it).cast(Type::F32)), own.dim(0));
        let shared = (self.inputs.1.forward(pass, hidden) + by_place).unflatten(1, 1);
        (own.unflatten(1, count) + shared + by_rank).reshape([size, count * places, n / (count * places)])
    }
}

impl DraftHead for Correlator {
    fn refine<'g>(
        &self,
        pass: &GraphBuilder<'g>,
        Drafted { hidden, logits, .. }: Drafted<'g>,
    ) -> (Tensor<'g>, Option<Tensor<'g>>) {
        let Self { count, places, .. } = *self;
        let whole = pass.key.carried != Carried::Nothing
            && pass.key.groups.iter().all(|group| group.n_seq_tokens == places + 1);
        let score = |group: SeqGroup| {
            let own = drafted_places(logits, group);
            let tokens = candidates(own, count);
            let x = self.layers.forward(
                pass,
                self.nodes(pass, tokens, elements(own.soft_max(), tokens), drafted_places(hidden, group)),
            );
            let anchor = self.anchor.forward(pass, in_group(pass.states(), group, 1).narrow(1, 0, 1));
            let factors = self
                .factors
                .forward(pass, x.concat(anchor.repeat(x.shape()), 0).concat(x * anchor, 0))
                .unary(Unary::SILU);
            let end = |which: usize, x| self.ends[which].forward(pass, x).l2_norm(self.least_length);
            let [earlier, later] = [0, 1].map(|which| end(which, factors).unflatten(1, count));
            // The anchor is the one predecessor of the first place.
            let first = end(2, anchor).unflatten(1, 1).pad([0, count - 1, 0, 0]);
            lattice(tokens, later.mul_mat(first.concat(earlier, 2).narrow(2, 0, places)) * self.scale, hidden.dim(0))
        };
        (logits, whole.then(|| by_group(pass, score)))
    }
}
