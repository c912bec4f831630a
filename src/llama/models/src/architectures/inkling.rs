//! Inkling 2: short convolutions around every branch, learned scores for distances, and a bank of earlier states.

use super::prelude::*;

pub const ALL: Family = &[("inkling2", |model| inkling(model, false)), ("inkling2_loop", |model| inkling(model, true))];

const EPSILON: f32 = 1e-6;
/// The states of the pass before, for a layer that is run again.
const LAST_PASS: &str = "the last pass's states";

/// Attends over normalised states, `[width, states, entries]`, with one of several queries.
fn blend<'g>(states: Tensor<'g>, queries: Tensor<'g>, which: usize) -> Tensor<'g> {
    let ([width, count, n, _], normed) = (states.shape(), states.rms_norm(EPSILON));
    let scores = (normed * queries.cast(Type::F32).narrow(1, which, 1)).sum_rows().reshape([count, n]);
    normed.dsv4_hc_pre((scores * (width as f32).sqrt().recip()).soft_max())
}

/// Shortens each head that is longer than `limit`.
fn clip(limit: f32) -> impl Block {
    step(move |pass, x| {
        let lengths = x.sqr().sum_rows().sqrt().scale_bias(1.0, EPSILON);
        x * (pass.graph.filled(lengths.shape(), limit) / lengths).clamp(0.0, 1.0)
    })
}

/// Adds a convolution of the last few entries to each. A second one may have taps that the layer's input decides.
struct Smoothing {
    tail: Tail,
    kernel: Weight,
    taps: usize,
    dynamic: Option<Linear>,
}

impl Smoothing {
    fn load(layer: &Scope<'_>, name: &str, channels: usize, heads: Option<usize>) -> Result<Self> {
        let taps = layer.size("shortconv.l_cache")?;
        ensure!((2..=64).contains(&taps), "a convolution cannot have {taps} taps");
        let dynamic =
            heads.map(|heads| Linear::plain(layer, &format!("{name}_proj"), [layer.hparams.n_embd, taps * heads]));
        let kernel = layer.weight(&format!("{name}.weight"), [taps, channels])?;
        Ok(Self { tail: Tail::load(layer, taps - 1, channels), kernel, taps, dynamic: dynamic.transpose()? })
    }

    fn apply<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, input: Tensor<'g>) -> Tensor<'g> {
        let dynamic = self.dynamic.map(|matrix| matrix.forward(pass, input).unflatten(0, self.taps));
        let convolved = by_group(pass, |group| {
            let steps = self.tail.extend(pass, group, x);
            let terms =
                dynamic.into_iter().flat_map(|taps| (0..self.taps).map(move |lag| (lag, taps))).map(|(lag, taps)| {
                    let lagged = steps.narrow(0, self.taps - 1 - lag, group.n_seq_tokens).transpose();
                    let by_head =
                        lagged.reshape([x.dim(0) / taps.dim(1), taps.dim(1), group.n_seq_tokens, group.n_seqs]);
                    (by_head * in_group(taps, group, 2).narrow(0, lag, 1)).flatten_rows()
                });
            terms.fold(steps.ssm_conv(pass.weight(self.kernel)), |sum, term| sum + term)
        });
        (x + convolved) * ((self.taps * (1 + usize::from(dynamic.is_some())) + 1) as f32).sqrt().recip()
    }
}

impl Block for Smoothing {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.apply(pass, x, x)
    }
}

struct RelativeAttention {
    attention: Attention,
    matrices: [Linear; 3],
    smoothings: [Smoothing; 2],
    /// From the input to `[size, heads, entries]`, and from that to a score for each distance.
    relative: (Steps, Weight),
    sinks: Linear,
}

impl RelativeAttention {
    fn load(layer: &Scope<'_>, norm: NormKind, spec: AttentionSpec) -> Result<Self> {
        let (keys, AttentionSpec { width, heads, kv_heads, key_size, window, .. }) = (layer.keys, spec);
        let mut attention = spec.load(layer)?;
        let Projections::Split(matrices) = attention.projections else {
            anyhow::bail!("the projections cannot be fused")
        };
        let (size, limit) = (layer.size("attention.relative_length")?, keys.get("attention.qk_clip")?);
        let extent = window.map_or_else(|| layer.size("attention.relative_extent"), |window| Ok(window.size()))?;
        let (floor, growth): (usize, f32) =
            (layer.size("attention.log_scale_floor")?, keys.get("attention.log_scale_alpha")?);
        let sharpen = || {
            let factor = move |entry: &BatchToken| {
                1.0 + growth * ((entry.positions[0] as f32 + 1.0) / floor as f32).max(1.0).ln()
            };
            window
                .is_none()
                .then(|| step(move |pass, x| x * pass.per_token("attn_scale", factor).reshape([1, 1, x.dim(2)])))
        };
        let gain = |name, size| layer.weight(name, [size, heads]).map(|gain| times_weight(Some(gain)));
        attention.heads[0].push(((gain("attn_q_clip.weight", key_size)?, clip(limit)), sharpen()));
        attention.heads[1].push(clip(limit));
        attention.heads[2].push(norm);
        attention.scores.distances = Some(extent);
        let mut relative = Steps::of((
            Linear::plain(layer, "attn_rel", [width, size * heads])?,
            step(move |_, x| x.unflatten(0, size)),
        ));
        relative.push(((gain("attn_rel_clip.weight", size)?, clip(keys.get("attention.relative_clip")?)), sharpen()));
        let smoothing = |name| Smoothing::load(layer, name, kv_heads * key_size, window.is_none().then_some(kv_heads));
        Ok(Self {
            attention,
            matrices,
            smoothings: [smoothing("attn_k_conv")?, smoothing("attn_v_conv")?],
            relative: (relative, layer.weight("attn_rel_bias.weight", [size, extent])?),
            sinks: Linear::plain(layer, "attn_sink_proj", [width, heads])?,
        })
    }

    /// Each query has a sink of its own, which is a sink of 0 once that has been taken from all its scores.
    fn apply<'g>(&self, pass: &GraphBuilder<'g>, inputs: [Tensor<'g>; 3]) -> Tensor<'g> {
        let table = pass
            .weight(self.relative.1)
            .cast(Type::F32)
            .pad([0, 1, 0, 0])
            .mul_mat(self.relative.0.forward(pass, inputs[0]));
        pass.remember(
            Scores::DISTANCE_SCORES,
            (table - self.sinks.forward(pass, inputs[0]).unflatten(0, 1)).transpose().cont(),
        );
        let [q, k, v] = [0, 1, 2].map(|part| self.matrices[part].forward(pass, inputs[part]));
        let projected = [q, self.smoothings[0].apply(pass, k, inputs[1]), self.smoothings[1].apply(pass, v, inputs[2])];
        self.attention.attend(pass, inputs[0], projected)
    }
}

/// In a later pass, mixes into one of a layer's four inputs a message from the pass before.
fn control(layer: &Scope<'_>, which: usize) -> Result<impl Block + use<>> {
    let (own, width) = (layer.within(&format!("loop_{}_ctrl_", ["q", "k", "v", "ffn"][which])), layer.hparams.n_embd);
    let (queries, rank) = (layer.weight("loop_msg_query.weight", [width, 4])?, layer.size("loop.gate_rank")?);
    let down = Linear::plain(&own, "down", [2 * width, rank])?;
    let gates = [Linear::plain(&own, "gain", [rank, width])?, Linear::plain(&own, "forget", [rank, width])?];
    Ok(step(move |pass, x| {
        let message = blend(pass.recall(LAST_PASS), pass.weight(queries), which);
        let low = down.forward(pass, x.rms_norm(EPSILON).concat(message.rms_norm(EPSILON), 0));
        let [gain, forget] = gates.map(|gate| gate.forward(pass, low).unary(Unary::TANH));
        x - forget * x + gain * message
    }))
}

/// `block` has the settings, and `layer` the same tensors and the place of this run.
fn layer(block: &Scope<'_>, layer: &Scope<'_>, window: Option<Swa>, period: usize) -> Result<Box<dyn Block>> {
    let (keys, dims, norm, index) = (block.keys, block.hparams, NormKind::rms(block)?, block.index());
    let spec = AttentionSpec { window, bias: Bias::Unusual, ..AttentionSpec::of(block) }.gated(GateSpan::Element);
    let attention = RelativeAttention::load(layer, norm, spec)?;
    let [after_attention, after_experts] =
        ["attn_post_conv", "ffn_post_conv"].map(|name| Smoothing::load(layer, name, dims.n_embd, None));
    // In a saved state, every layer's tail is as long as the longest.
    let lacking = dims.n_head_kv.iter().max().map_or(0, |most| most - spec.kv_heads);
    layer.state(StatePart::Conv, 2 * lacking * spec.key_size * (attention.smoothings[0].taps - 1));

    let names = window.map_or(["attn_q_inp_norm", "attn_k_inp_norm", "attn_v_inp_norm"], |_| ["attn_norm"; 3]);
    let before = |which, name| {
        anyhow::Ok(((layer.index() != index).then(|| control(layer, which)).transpose()?, norm.named(layer, name)?))
    };
    let inputs = [before(0, names[0])?, before(1, names[1])?, before(2, names[2])?];
    let n_queries = if window.is_some() { 1 } else { 3 };
    let queries = (index > 0).then(|| layer.weight("attn_res_query.weight", [dims.n_embd, n_queries])).transpose()?;
    let activation =
        Activation::Situ { beta: keys.get("activation.situ_beta")?, limit: keys.get("activation.situ_linear_beta")? };
    let router =
        RouterSpec { gating: Gating::Sigmoid, normalize: true, ..RouterSpec::from_file(block, Gating::Sigmoid)? };
    let experts = ExpertsSpec { router, ..ExpertsSpec::of(block)? }.activated(activation).load(layer)?;
    let (pointwise, query) =
        ((before(3, "ffn_norm")?, (experts, after_experts?)), layer.weight("ffn_res_query.weight", [dims.n_embd])?);
    let after_attention = after_attention?;
    let own = step(move |pass, x| {
        let read = |which| queries.map_or(x, |queries| blend(Bank::with(pass, x), pass.weight(queries), which));
        let first = read(0);
        let inputs =
            [0, 1, 2].map(|part| inputs[part].forward(pass, if part % n_queries == 0 { first } else { read(part) }));
        let (mixed, banks) =
            (after_attention.forward(pass, attention.apply(pass, inputs)), index.is_multiple_of(period));
        if banks {
            Bank::push(pass, x, index == 0);
        }
        let x = if banks { mixed } else { x + mixed };
        x + pointwise.forward(pass, blend(Bank::with(pass, x), pass.weight(query), 0))
    });
    Ok(own.boxed())
}

/// With `looped`, a run of layers is repeated from the same start, and reads what the pass before made of it.
fn inkling(model: &Scope<'_>, looped: bool) -> Assembled {
    let (dims, norm, windows) = (model.hparams, NormKind::rms(model)?, Windows::sliding(model, 0)?);
    let (period, padded) =
        (model.size("attn_res.block_size")?, model.keys.or("vocab_size", dims.n_vocab)?.max(dims.n_vocab));
    let [start, end, count] = match looped {
        true => [model.size("loop.start")?, model.size("loop.end")?, model.size("loop.count")?],
        false => [0, dims.n_layer, 1],
    };
    let aligned = !looped || start.is_multiple_of(period) && end.is_multiple_of(period);
    ensure!(start < end && end <= dims.n_layer && aligned, "layers {start} to {end} cannot be repeated");
    (start..end).filter(|_| looped).for_each(|index| model.layer(index).ignore(&["loop_"]));
    let mut layers = Stack::load(model, dims.n_layer + (count - 1) * (end - start), |slot| {
        let index = slot.index().checked_sub(dims.n_layer).map_or(slot.index(), |again| start + again % (end - start));
        let (block, n_before) = (model.layer(index), start / period);
        let restart = step(move |pass, x| {
            let (all, n_banked) = (Bank::with(pass, x), Bank::all(pass).dim(1));
            pass.remember(LAST_PASS, all.narrow(1, n_before + 1, n_banked - n_before));
            Bank::set(pass, all.narrow(1, 0, n_before));
            all.narrow(1, n_before, 1).flatten_rows().contiguous()
        });
        let restarts = index == start && slot.index() != index;
        Ok((restarts.then_some(restart), layer(&block, &block.at(slot.site), windows.at(&block), period)?))
    })?;
    // The repeats have the last caches, and run before the layers that follow the loop.
    layers.0[end..].rotate_left(dims.n_layer - end);
    let query = model.weight("output_res_query.weight", [dims.n_embd])?;
    let last = layers
        .0
        .pop()
        .map(|last| (last, step(move |pass, x| blend(Bank::with(pass, x), pass.weight(query), 0))).boxed());
    layers.0.extend(last);

    let (token_norm, vocab) = (norm.named(&model.at(Site::Layer(0)), "token_embd_norm")?, dims.n_vocab);
    let open =
        step(move |pass, x| if pass.key.input_kind == InputKind::Tokens { token_norm.forward(pass, x) } else { x });
    let head = (
        Linear::plain(model, "output", [dims.n_embd, padded])?,
        step(move |_, logits| logits.narrow(0, 0, vocab).contiguous()),
    );
    let body = Transformer::new(Embedding::sized(model, "token_embd.weight", padded)?, layers);
    let decoder = Transformer {
        open: Steps::of(open),
        norm: Some(norm.named(model, "output_norm")?),
        head: Some(head.boxed()),
        ..body
    };
    decoder.capped(model, 0.0)?.boxed()
}
