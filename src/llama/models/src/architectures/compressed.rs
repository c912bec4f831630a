//! DeepSeek 4 and 4.1. A layer sees a short window, and beyond it summaries of runs of tokens, or the best of those.

use std::sync::Arc;

use anyhow::{Context, bail};

use super::prelude::*;

pub const ALL: Family = &[("deepseek4", deepseek4), ("deepseek41", deepseek41)];

/// In version 4.1, one layer picks blocks of summaries, and later indexers look only within those.
#[derive(Clone, Copy)]
struct Candidates {
    block: usize,
    /// The blocks to pick, in the layer that does.
    count: Option<usize>,
    run: usize,
}

impl Candidates {
    fn apply<'g>(self, pass: &GraphBuilder<'g>, group: SeqGroup, scores: Tensor<'g>) -> Tensor<'g> {
        let (Self { block, run, .. }, [n_columns, len, _, slices]) = (self, scores.shape());
        let (name, n_blocks) = (format!("the candidates for {}", group.first), n_columns.div_ceil(block));
        let Some(count) = self.count else { return scores + pass.recall(name) };
        let newest = pass.per_seq("inp_newest_block", group, n_blocks * len, move |_, entries, out| {
            out.fill(0f32);
            for (query, row) in entries.iter().zip(out.chunks_exact_mut(n_blocks)) {
                let last = ((query.positions[0] as usize + 1) / run).checked_sub(1);
                last.and_then(|last| row.get_mut(last / block)).into_iter().for_each(|bonus| *bonus = 1e30);
            }
        });
        let padded = match n_blocks * block - n_columns {
            0 => scores,
            lacking => scores.concat(closed(pass.graph, [lacking, len, 1, slices]), 0),
        };
        let best = padded.max_pool(block) + newest.reshape([n_blocks, len, 1, slices]);
        let picked = open(closed(pass.graph, best.shape()), best.top_k(count.min(n_blocks)));
        let by_column = picked.reshape([1, n_blocks, len, slices]).repeat([block, n_blocks, len, slices]);
        pass.remember(name, by_column.reshape(padded.shape()).narrow(0, 0, n_columns));
        scores
    }
}

/// Picks the summaries that each query may see.
struct Picker {
    queries: Linear,
    head_weights: Linear,
    rope: Rope,
    /// Its keys are the last `size` elements of these rows.
    keys: Summaries,
    size: usize,
    limit: usize,
    candidates: Option<Candidates>,
}

impl Picker {
    fn load(layer: &Scope<'_>, rope: Rope, keys: Summaries, candidates: Option<Candidates>) -> Result<Self> {
        let (own, setting) = (layer.within("indexer."), |name| layer.size(&format!("attention.indexer.{name}")));
        let (heads, size, limit) = (setting("head_count")?, setting("key_length")?, setting("top_k")?);
        let queries = Linear::plain(&own, "attn_q_b", [layer.size("attention.q_lora_rank")?, heads * size])?;
        let head_weights = Linear::plain(&own, "proj", [layer.hparams.n_embd, heads])?;
        Ok(Self { queries, head_weights, rope, keys, size, limit, candidates })
    }

    fn mask<'g>(&self, pass: &GraphBuilder<'g>, span: Span, q: Tensor<'g>, weights: Tensor<'g>) -> Tensor<'g> {
        let (Summarized { rows, mask }, group) = (self.keys.read(pass, span), span.queries);
        if mask.dim(0) <= self.limit {
            return mask;
        }
        let keys = rows.narrow(0, rows.dim(0) - self.size, self.size).permute([0, 2, 1, 3]);
        let weights = in_group(weights, group, 1).reshape([q.dim(1), group.n_seq_tokens, 1, group.n_seqs]);
        let scores = in_group(q, group, 2).lightning_indexer(keys, weights, mask);
        let picks = self.candidates.map_or(scores, |it| it.apply(pass, group, scores)).top_k(self.limit);
        // llama.cpp's Metal backend adds only tensors of one type.
        mask + open(closed(pass.graph, mask.shape()), picks).cast(mask.ty())
    }

    /// Remembers a mask for each node, for this layer and for later ones.
    fn pick<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, latent: Tensor<'g>) {
        let q =
            turn_ends(pass, self.rope, self.queries.forward(pass, latent).unflatten(0, self.size), pass.positions());
        let weights = self.head_weights.forward(pass, x) * ((self.size * q.dim(1)) as f32).sqrt().recip();
        let q = self.keys.rotate(pass, q);
        for &span in pass.key.spans.last().into_iter().flatten().filter(|_| self.keys.are_kept(pass)) {
            pass.remember(picks_name(span), self.mask(pass, span, q, weights));
        }
    }
}

fn picks_name(span: Span) -> String {
    format!("the picks for {}", span.queries.first)
}

/// Turns the last elements of each head.
fn turn_ends<'g>(pass: &GraphBuilder<'g>, rope: Rope, heads: Tensor<'g>, positions: Tensor<'g>) -> Tensor<'g> {
    Rope { offset: heads.dim(0).saturating_sub(rope.dims), ..rope }.rotate(pass, heads, positions)
}

/// What a layer sees beyond its window.
pub struct Far {
    summaries: Summaries,
    /// Steps that add to summaries, and leave their input as it is.
    makers: Steps,
    picker: Option<Picker>,
    selective: bool,
}

/// One key head, which serves as the values too.
pub struct WindowedAttention {
    size: usize,
    rope: Rope,
    latent: (Linear, Norm),
    queries: (Linear, Option<NormKind>),
    keys: (Linear, Norm),
    scores: Scores,
    far: Option<Far>,
    /// Each group of heads has its own matrix into a part of what the output matrix reads.
    groups: (Weight, [usize; 3]),
    output: Linear,
}

/// Layers with summaries have a base of their own, and only they are stretched.
fn rope(layer: &Scope<'_>, summarizes: bool) -> Result<Rope> {
    let rope = Rope::load(layer, Normal)?;
    layer.set_yarn_mscale(0.0, 0.0);
    Ok(if summarizes {
        Rope { base: Some(layer.keys.get("attention.compress_rope_freq_base")?), ..rope }
    } else {
        rope.plain()
    })
}

impl WindowedAttention {
    pub fn load(
        layer: &Scope<'_>,
        norm: NormKind,
        window: Swa,
        normed_queries: bool,
        far: Option<Far>,
    ) -> Result<Self> {
        let (width, size, heads) = (layer.hparams.n_embd, layer.hparams.head_dim_k, layer.of(&layer.hparams.n_head));
        let (rank, n_groups) = (layer.size("attention.q_lora_rank")?, layer.size("attention.output_group_count")?);
        let (rope, grouped) = (
            rope(layer, far.is_some())?,
            [heads * size / n_groups, layer.size("attention.output_lora_rank")?, n_groups],
        );
        layer.set_swa(Some(window));
        layer.require_gathered_swa_keys();
        let cached = AttentionSpec {
            kv_heads: 1,
            value_size: 0,
            window: Some(window),
            sinks: true,
            rotated: true,
            rope: Some(Rope { offset: size.saturating_sub(rope.dims), ..rope }),
            ..AttentionSpec::of(layer)
        };
        Ok(Self {
            size,
            rope,
            latent: (Linear::plain(layer, "attn_q_a", [width, rank])?, norm.load(layer, "attn_q_a_norm", rank)?),
            queries: (Linear::plain(layer, "attn_q_b", [rank, heads * size])?, normed_queries.then_some(norm)),
            keys: (Linear::plain(layer, "attn_kv", [width, size])?, norm.load(layer, "attn_kv_a_norm", size)?),
            scores: cached.load_scores(layer)?,
            far,
            groups: (layer.reshaped("attn_output_a.weight", grouped)?, grouped),
            output: Linear::plain(layer, "attn_output_b", [grouped[1] * n_groups, width])?,
        })
    }

    fn keys<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        turn_ends(pass, self.rope, self.keys.forward(pass, x).unflatten(1, 1), pass.positions())
    }

    /// Keeps the keys of `x`, which has no queries.
    pub fn store<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) {
        self.scores.store(pass, [self.keys(pass, x); 2]);
    }
}

impl Block for WindowedAttention {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let (latent, k) = (self.latent.forward(pass, x), self.keys(pass, x));
        let q = self.queries.1.forward(pass, self.queries.0.forward(pass, latent).unflatten(0, self.size));
        let q = turn_ends(pass, self.rope, q, pass.positions());
        if let Some(far) = &self.far {
            far.makers.forward(pass, x);
            if let Some(picker) = &far.picker {
                picker.pick(pass, x, latent);
            }
        }
        let mixed = self.scores.attend_with(pass, [q, k], |span| {
            let far = self.far.as_ref()?;
            let Summarized { rows, mask } = far.summaries.read(pass, span);
            let mask = if far.selective { pass.recall(picks_name(span)) } else { mask };
            Some([far.summaries.plain(pass, rows.narrow(0, 0, self.size)), mask])
        });
        // The values were turned as keys, which turning the other way undoes.
        let backwards = pass.per_token("inp_pos_back", |entry| -entry.positions[0]);
        let (mixed, (matrices, shape)) =
            (turn_ends(pass, self.rope, mixed.unflatten(0, self.size), backwards), self.groups);
        let by_group = mixed.reshape([shape[0], shape[2], x.dim(1)]).permute([0, 2, 1, 3]);
        self.output
            .forward(pass, pass.weight(matrices).reshape(shape).mul_mat(by_group).permute([0, 2, 1, 3]).flatten_rows())
    }
}

/// The key that limits the shared expert. Files that lack it limit that like the others.
pub fn shared_limit_key(layer: &Scope<'_>) -> Result<&'static str> {
    Ok(layer.setting::<f32>("swiglu_clamp_shexp")?.map_or("swiglu_clamp_exp", |_| "swiglu_clamp_shexp"))
}

/// The first layers may look each token's experts up. Images may have preferences of their own.
fn experts(layer: &Scope<'_>, newer: bool) -> Result<impl Block + use<>> {
    let limited = |key| Activation::silu_within(layer, key, Activation::ClampedSilu);
    let mut spec = ExpertsSpec::from_file(layer, Gating::RootOfSoftplus)?.activated(limited(shared_limit_key(layer)?)?);
    let RouterSpec { count, used, .. } = spec.router;
    let hashed = !newer && layer.index() < layer.keys.or("hash_layer_count", 0)?;
    spec.expert.activation = limited("swiglu_clamp_exp")?;
    spec.router.normalize &= !newer || used > 1;
    spec.router.preference = if hashed { Bias::Never } else { Bias::Optional };
    let table =
        hashed.then(|| layer.indices("ffn_gate_tid2eid.weight", [used, layer.hparams.n_vocab], Type::I32, count));
    let (table, for_images, experts) =
        (table.transpose()?, layer.if_present("exp_probs_b_vl.bias", [count])?, spec.load(layer)?);
    Ok(step(move |pass, x| {
        let (router, text) = (&experts.router, pass.key.input_kind == InputKind::Tokens);
        let preference = for_images.filter(|_| !text).or(router.preference);
        let look_up =
            |ids| table.filter(|_| text).map_or(ids, |table| pass.weight(table).get_rows(Embedding::ids(pass)));
        experts.follow(pass, x, router.route_preferring(pass, router.logits.forward(pass, x), preference, look_up))
    }))
}

const READING: &str = "the weights for reading the streams";

/// From version 4.1 on, which is `newer`, each branch reads the streams as the one before decided.
pub fn layer(
    layer: &Scope<'_>,
    norm: NormKind,
    attention: impl Block + 'static,
    newer: bool,
) -> Result<Box<dyn Block>> {
    if !newer {
        return Ok(Connection::layer(layer, norm, Mixing::Stochastic, attention, experts(layer, false)?)?.boxed());
    }
    let half = |prefix, branch: Box<dyn Block>, first: bool| {
        let connection = Connection::load(layer, prefix, norm, Mixing::Stochastic)?;
        anyhow::Ok(step(move |pass, x| {
            connection.apply(pass, x, |streams, weights| {
                let input = if first {
                    streams.narrow(1, 0, 1).flatten_rows()
                } else {
                    streams.dsv4_hc_pre(pass.recall(READING))
                };
                pass.remember(READING, weights);
                branch.forward(pass, input)
            })
        }))
    };
    let mixing = half("hc_attn_", (norm.named(layer, "attn_norm")?, attention).boxed(), layer.index() == 0)?;
    Ok((mixing, half("hc_ffn_", (norm.named(layer, "ffn_norm")?, experts(layer, true)?).boxed(), false)?).boxed())
}

/// The step that makes one stream of them all.
pub fn closing(model: &Scope<'_>, norm: NormKind, newer: bool) -> Result<Steps> {
    let last_reading = step(|pass, x| {
        let weights =
            if pass.is_cropped() { pass.recall(READING).get_rows(pass.output_ids()) } else { pass.recall(READING) };
        x.unflatten(0, x.dim(0) / weights.dim(0)).dsv4_hc_pre(weights)
    });
    Ok(if newer { Steps::of(last_reading) } else { Steps::of(Connection::closing(model, norm)?) })
}

/// Declares the kinds of summaries, from each one's run and reach. The last kind is the indexer's.
fn declare(model: &Scope<'_>, kinds: [[usize; 2]; 3]) -> Result<([Compression; 3], Swa)> {
    let sizes = [model.hparams.head_dim_k, model.hparams.head_dim_k, model.size("attention.indexer.key_length")?];
    let kinds = [0, 1, 2].map(|at| {
        let [run, reach] = kinds[at];
        Compression { ratio: run, n_sources: reach, state_width: sizes[at] * reach / run }
    });
    let summaries = if model.predicts() { Vec::new() } else { kinds.to_vec() };
    model.set_compressions(summaries);
    model.set_swa_anchor(SwaAnchor::QueryAndBlock);
    model.ignore_factors("output");
    Ok((kinds, Swa::Sliding(model.size("attention.sliding_window")?)))
}

fn run_of(layer: &Scope<'_>) -> Result<usize> {
    layer.setting("attention.compress_ratios")?.context("the key 'attention.compress_ratios' lacks a layer")
}

/// Version 4's summaries, and the step that adds to them.
fn compressor(
    scope: &Scope<'_>,
    norm: NormKind,
    kind: (usize, Compression),
    rotation: Rotation,
) -> Result<(Summaries, impl Block + use<>)> {
    let (Compression { ratio: run, n_sources: reach, state_width: ingredient_width }, width) =
        (kind.1, scope.hparams.n_embd);
    let (size, rope) = (ingredient_width * run / reach, rope(scope, true)?);
    let matrices = [
        Linear::plain(scope, "kv", [width, ingredient_width])?,
        Linear::plain(scope, "gate", [width, ingredient_width])?,
    ];
    let (places, norm) = (scope.weight("ape.weight", [ingredient_width, run])?, norm.load(scope, "norm", size)?);
    let summaries = Summaries::load(scope, kind, size, rotation);
    let maker = step(move |pass, x| {
        let [values, logits] = Linear::apply_all(matrices.each_ref(), pass, x, None);
        let place = pass.per_token(&format!("inp_place_in_{run}"), move |entry| entry.positions[0] % run as i32);
        summaries.extend(pass, [values, logits + pass.weight(places).get_rows(place)], |sums, starts| {
            turn_ends(pass, rope, norm.forward(pass, sums).unflatten(1, 1), starts).flatten_rows()
        });
        x
    });
    Ok((summaries, maker))
}

fn deepseek4(model: &Scope<'_>) -> Assembled {
    let (norm, (streams, spread)) = (NormKind::rms(model)?, spread_streams(model)?);
    let (kinds, window) = declare(model, [[4, 8], [128, 128], [4, 8]])?;
    model.set_n_embd_out(streams * model.hparams.n_embd);
    let decoder = Transformer::decoder(model, norm, |scope| {
        let load = |prefix, kind, rotation| compressor(&scope.within(prefix), norm, (kind, kinds[kind]), rotation);
        let far = match run_of(scope)? {
            0 => None,
            run @ (4 | 128) if !model.predicts() => {
                let (summaries, maker) = load("attn_compressor_", usize::from(run == 128), Rotation::IfQuantized)?;
                let (keys, key_maker) =
                    (run == 4).then(|| load("indexer_compressor_", 2, Rotation::Always)).transpose()?.unzip();
                let picker = keys.map(|keys| Picker::load(scope, rope(scope, true)?, keys, None)).transpose()?;
                Some(Far { summaries, makers: Steps::of((maker, key_maker)), picker, selective: run == 4 })
            }
            other => bail!("block {} cannot sum up runs of {other} tokens", scope.index()),
        };
        layer(scope, norm, WindowedAttention::load(scope, norm, window, true, far)?, false)
    })?;
    Transformer { open: Steps::of(spread), close: closing(model, norm, false)?, hands_over_early: true, ..decoder }
        .boxed()
}

/// Version 4.1's summaries, each with its indexer's key after it, and the step that adds to them.
fn shared_compressor(
    layer: &Scope<'_>,
    norm: NormKind,
    kind: (usize, Compression),
) -> Result<(Summaries, impl Block + use<>)> {
    let (width, size, rope) = (layer.hparams.n_embd, layer.hparams.head_dim_k, rope(layer, true)?);
    let (own, indexer, key_size) =
        (layer.within("attn_compressor_"), layer.within("indexer."), layer.size("attention.indexer.key_length")?);
    let (values, own_norm) = (Linear::plain(&own, "kv", [width, size])?, norm.load(&own, "norm", size)?);
    let logits = (kind.1.ratio > 1).then(|| Linear::plain(&own, "gate", [width, size])).transpose()?;
    let keys = (Linear::plain(&indexer, "attn_k", [size, key_size])?, norm.load(&indexer, "k_norm", key_size)?);
    let summaries = Summaries::load(layer, kind, size + key_size, Rotation::Never);
    let maker = step(move |pass, x| {
        let logits = logits.map_or_else(|| pass.graph.filled([size, x.dim(1)], 0.0), |logits| logits.forward(pass, x));
        summaries.extend(pass, [values.forward(pass, x), logits], |sums, starts| {
            let sums = own_norm.forward(pass, sums);
            let [sums, keys] =
                [sums, keys.forward(pass, sums)].map(|it| turn_ends(pass, rope, it.unflatten(1, 1), starts));
            sums.concat(keys, 0).flatten_rows()
        });
        x
    });
    Ok((summaries, maker))
}

/// Adds to each stream what a table has for the last few tokens, as far as the stream agrees with it.
fn engram(layer: &Scope<'_>, norm: NormKind, streams: usize) -> Result<Option<impl Block + use<>>> {
    let Some(ngrams) = NGrams::load(layer)? else { return Ok(None) };
    let (width, spelling): (_, Arc<[i32]>) =
        (layer.hparams.n_embd, layer.keys.required_list("engram.token_map")?.into());
    let padding =
        *spelling.get(layer.keys.get::<usize>("engram.pad_token_id")?).context("the engram's padding is no token")?;
    let matrix = Linear::plain(layer, "engram_kv", [ngrams.width, width * (streams + 1)])?;
    let gain = layer.weight("engram_gate.weight", [width, streams])?;
    Ok(Some(step(move |pass, x| {
        if pass.key.input_kind != InputKind::Tokens {
            return x;
        }
        let spelling = spelling.clone();
        let rows = ngrams.look_up(pass, move |step, entry, tokens| {
            let earlier = (1..).map(|distance| step.memory.token_before(entry, distance).flatten());
            let spell = |token: Option<i32>| spelling.get(token? as usize).copied().filter(|&it| it != -1);
            tokens.fill(padding as u64);
            tokens
                .iter_mut()
                .zip([entry.token].into_iter().chain(earlier).map_while(spell))
                .for_each(|(out, it)| *out = it as u64);
        });
        let [keys, value] = matrix.forward(pass, rows).split([width * streams, width]);
        let [own, keys] = [x, keys].map(|it| it.unflatten(0, width));
        let shares =
            signed_root_gate(norm.forward(pass, own) * norm.forward(pass, keys) * pass.weight(gain).cast(Type::F32));
        own.dsv4_hc_post(value, shares.flatten_rows(), None).flatten_rows()
    })))
}

/// Only some layers make summaries, and only some pick among them. The others use the last that did.
fn deepseek41(model: &Scope<'_>) -> Assembled {
    let (keys, norm, (streams, spread)) = (model.keys, NormKind::rms(model)?, spread_streams(model)?);
    let (kinds, window) = declare(model, [[2, 2], [1, 1], [4, 8]])?;
    let makers: Vec<usize> = keys.required_list("attention.kv_source_layers")?;
    let pickers: Vec<usize> = keys.required_list("attention.indexer.source_layers")?;
    let first_picker = usize::try_from(keys.or("attention.indexer.candidate_source_layer", -1)?).ok();
    // The last summaries, their run, and whether they have been picked from.
    let mut last: Option<(Summaries, usize, bool)> = None;
    let decoder = Transformer::decoder(model, norm, |scope| {
        let (index, run) = (scope.index(), run_of(scope)?);
        ensure!(run <= 2, "layer {index} cannot sum up runs of {run} tokens");
        let mut load_far = || {
            let made = makers.contains(&index).then(|| shared_compressor(scope, norm, (2 - run, kinds[2 - run])));
            let (own, maker) = made.transpose()?.unzip();
            let source = own.map(|own| (own, run, false)).or(last);
            let (summaries, ..) = source
                .filter(|&(_, its_run, picked)| its_run == run && (picked || pickers.contains(&index)))
                .with_context(|| format!("layer {index} has no source of summaries and picks"))?;
            last = Some((summaries, run, true));
            let candidates = first_picker.filter(|&first| first <= index).map(|first| {
                let count = Some(scope.size("attention.indexer.candidate_top_k_blocks")?).filter(|_| first == index);
                anyhow::Ok(Candidates { block: scope.size("attention.indexer.candidate_block_size")?, count, run })
            });
            let load_picker = || Picker::load(scope, rope(scope, true)?, summaries, candidates.transpose()?);
            let picker = pickers.contains(&index).then(load_picker).transpose()?;
            anyhow::Ok(Far { summaries, makers: Steps::of(maker), picker, selective: true })
        };
        let attention =
            WindowedAttention::load(scope, norm, window, false, (run > 0).then(&mut load_far).transpose()?)?;
        // What a draft reads as a layer's input has that layer's engram in it.
        Ok((layer(scope, norm, attention, true)?, engram(&model.layer(index + 1), norm, streams)?))
    })?;
    let open = Steps::of((spread, engram(&model.layer(0), norm, streams)?));
    Transformer { open, close: closing(model, norm, true)?, ..decoder }.boxed()
}
