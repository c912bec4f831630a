//! Inkling 2: short convolutions around every branch, learned scores for distances, and attention residuals.

use crate::architectures::prelude::*;

const EPSILON: f32 = 1e-6;

/// The states of the pass before, for a layer that is run again.
#[derive(Clone, Copy, Debug, PartialEq)]
struct LastPassStates;

impl TensorKey for LastPassStates {}

/// Attends over normalised states, `[n_embd, states, n_tokens]`, with one of several queries.
fn blend<'g>(states: Tensor<'g>, queries: Tensor<'g>, which: usize) -> Tensor<'g> {
    let [n_embd, count, n_tokens, _] = states.shape();
    let normed = states.rms_norm(EPSILON);
    let scores = (normed * queries.cast(Type::F32).narrow(1, which, 1)).sum_rows().reshape([count, n_tokens]);
    normed.dsv4_hc_pre((scores * (n_embd as f32).sqrt().recip()).soft_max())
}

/// Shortens each head that is longer than `limit`.
fn clip(limit: f32) -> impl Block {
    step(move |builder, x| {
        let lengths = x.sqr().sum_rows().sqrt().scale_bias(1.0, EPSILON);
        x * (builder.graph.filled(lengths.shape(), limit) / lengths).clamp(0.0, 1.0)
    })
}

/// Adds a convolution of the last few tokens to each. A second one may have taps that the layer's input decides.
struct ShortConv {
    conv_state: ConvState,
    kernel: Weight,
    d_conv: usize,
    dynamic: Option<Linear>,
}

impl ShortConv {
    fn load(layer: &Scope<'_>, name: &str, channels: usize, n_head: Option<usize>) -> Result<Self> {
        let d_conv = layer.size("shortconv.l_cache")?;
        ensure!((2..=64).contains(&d_conv), "a convolution cannot have {d_conv} taps");
        let dynamic =
            n_head.map(|n_head| Linear::plain(layer, &format!("{name}_proj"), [layer.hparams.n_embd, d_conv * n_head]));
        let kernel = layer.weight(&format!("{name}.weight"), [d_conv, channels])?;
        Ok(Self {
            conv_state: ConvState::load(layer, d_conv - 1, channels),
            kernel,
            d_conv,
            dynamic: dynamic.transpose()?,
        })
    }

    fn apply<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>, input: Tensor<'g>) -> Tensor<'g> {
        let dynamic = self.dynamic.map(|matrix| matrix.forward(builder, input).unflatten(0, self.d_conv));
        let convolved = by_group(builder, |group| {
            let steps = self.conv_state.extend(builder, group, x);
            let mut sum = steps.ssm_conv(builder.weight(self.kernel));
            if let Some(kernel) = dynamic {
                let n_head = kernel.dim(1);
                for lag in 0..self.d_conv {
                    let lagged = steps.narrow(0, self.d_conv - 1 - lag, group.n_seq_tokens).transpose();
                    let by_head = lagged.reshape([x.dim(0) / n_head, n_head, group.n_seq_tokens, group.n_seqs]);
                    sum = sum + (by_head * in_group(kernel, group, 2).narrow(0, lag, 1)).flatten_rows();
                }
            }
            sum
        });
        (x + convolved) * ((self.d_conv * (1 + usize::from(dynamic.is_some())) + 1) as f32).sqrt().recip()
    }
}

impl Block for ShortConv {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.apply(builder, x, x)
    }
}

struct RelativeAttention {
    attention: Attention,
    matrices: [Linear; 3],
    short_convs: [ShortConv; 2],
    /// From the input to `[size, n_head, n_tokens]`, and from that to a score for each distance.
    relative: Steps,
    relative_bias: Weight,
    sinks: Linear,
}

impl RelativeAttention {
    fn load(layer: &Scope<'_>, norm: NormKind, spec: AttentionSpec) -> Result<Self> {
        let keys = layer.keys;
        let AttentionSpec { n_embd, n_head, n_head_kv, head_dim_k, swa, .. } = spec;
        let mut attention = spec.load(layer)?;
        let Projections::Split(matrices) = attention.projections else { bail!("the projections cannot be fused") };
        let size = layer.size("attention.relative_length")?;
        let limit = keys.get("attention.qk_clip")?;
        let extent = swa.map_or_else(|| layer.size("attention.relative_extent"), |swa| Ok(swa.size()))?;
        let floor: usize = layer.size("attention.log_scale_floor")?;
        let growth: f32 = keys.get("attention.log_scale_alpha")?;
        let sharpen = || {
            let factor = move |token: &BatchToken| {
                1.0 + growth * ((token.positions[0] as f32 + 1.0) / floor as f32).max(1.0).ln()
            };
            swa.is_none()
                .then(|| step(move |builder, x| x * builder.per_token("attn_scale", factor).reshape([1, 1, x.dim(2)])))
        };
        let gain = |name, size| layer.weight(name, [size, n_head]).map(|gain| times_weight(Some(gain)));
        attention.head_steps[0].push(((gain("attn_q_clip.weight", head_dim_k)?, clip(limit)), sharpen()));
        attention.head_steps[1].push(clip(limit));
        attention.head_steps[2].push(norm);
        attention.sdpa.distances = Some(extent);
        let mut relative = Steps::of((
            Linear::plain(layer, "attn_rel", [n_embd, size * n_head])?,
            step(move |_, x| x.unflatten(0, size)),
        ));
        relative.push(((gain("attn_rel_clip.weight", size)?, clip(keys.get("attention.relative_clip")?)), sharpen()));
        let short_conv =
            |name| ShortConv::load(layer, name, n_head_kv * head_dim_k, swa.is_none().then_some(n_head_kv));
        Ok(Self {
            attention,
            matrices,
            short_convs: [short_conv("attn_k_conv")?, short_conv("attn_v_conv")?],
            relative,
            relative_bias: layer.weight("attn_rel_bias.weight", [size, extent])?,
            sinks: Linear::plain(layer, "attn_sink_proj", [n_embd, n_head])?,
        })
    }

    /// Each query has a sink of its own, which is a sink of 0 once that has been taken from all its scores.
    fn apply<'g>(&self, builder: &GraphBuilder<'g>, inputs: [Tensor<'g>; 3]) -> Tensor<'g> {
        let table = builder
            .weight(self.relative_bias)
            .cast(Type::F32)
            .pad([0, 1, 0, 0])
            .mul_mat(self.relative.forward(builder, inputs[0]));
        builder
            .save(DistanceScores, (table - self.sinks.forward(builder, inputs[0]).unflatten(0, 1)).transpose().cont());
        let [q, k, v] = [0, 1, 2].map(|part| self.matrices[part].forward(builder, inputs[part]));
        let projected =
            [q, self.short_convs[0].apply(builder, k, inputs[1]), self.short_convs[1].apply(builder, v, inputs[2])];
        self.attention.attend(builder, inputs[0], projected)
    }
}

/// In a later pass, mixes into one of a layer's four inputs a message from the pass before.
fn control(layer: &Scope<'_>, which: usize) -> Result<impl Block + use<>> {
    let own = layer.within(&format!("loop_{}_ctrl_", ["q", "k", "v", "ffn"][which]));
    let n_embd = layer.hparams.n_embd;
    let queries = layer.weight("loop_msg_query.weight", [n_embd, 4])?;
    let rank = layer.size("loop.gate_rank")?;
    let down = Linear::plain(&own, "down", [2 * n_embd, rank])?;
    let gates = [Linear::plain(&own, "gain", [rank, n_embd])?, Linear::plain(&own, "forget", [rank, n_embd])?];
    Ok(step(move |builder, x| {
        let message = blend(builder.saved(LastPassStates), builder.weight(queries), which);
        let low = down.forward(builder, x.rms_norm(EPSILON).concat(message.rms_norm(EPSILON), 0));
        let [gain, forget] = gates.map(|gate| gate.forward(builder, low).unary(Unary::TANH));
        x - forget * x + gain * message
    }))
}

/// `block` has the settings, and `layer` the same tensors and the place of this run.
fn layer(block: &Scope<'_>, layer: &Scope<'_>, swa: Option<Swa>, period: usize) -> Result<Box<dyn Block>> {
    let keys = block.keys;
    let hparams = block.hparams;
    let norm = NormKind::rms(block)?;
    let index = block.index();
    let spec = AttentionSpec { swa, bias: Bias::Unusual, ..AttentionSpec::of(block) }.gated(GateSpan::Element);
    let attention = RelativeAttention::load(layer, norm, spec)?;
    let [after_attention, after_experts] =
        ["attn_post_conv", "ffn_post_conv"].map(|name| ShortConv::load(layer, name, hparams.n_embd, None));
    // In a saved state, every layer's convolution state is as long as the longest.
    let lacking = hparams.n_head_kv.iter().max().map_or(0, |most| most - spec.n_head_kv);
    layer.recurrent_state(StatePart::Conv, 2 * lacking * spec.head_dim_k * (attention.short_convs[0].d_conv - 1));

    let names = swa.map_or(["attn_q_inp_norm", "attn_k_inp_norm", "attn_v_inp_norm"], |_| ["attn_norm"; 3]);
    let before = |which, name| {
        anyhow::Ok(((layer.index() != index).then(|| control(layer, which)).transpose()?, norm.named(layer, name)?))
    };
    let inputs = [before(0, names[0])?, before(1, names[1])?, before(2, names[2])?];
    let n_queries = if swa.is_some() { 1 } else { 3 };
    let queries =
        (index > 0).then(|| layer.weight("attn_res_query.weight", [hparams.n_embd, n_queries])).transpose()?;
    let activation =
        Activation::Situ { beta: keys.get("activation.situ_beta")?, limit: keys.get("activation.situ_linear_beta")? };
    let router =
        RouterSpec { gating: Gating::Sigmoid, normalize: true, ..RouterSpec::from_file(block, Gating::Sigmoid)? };
    let experts = MoeSpec { router, ..MoeSpec::of(block)? }.activated(activation).load(layer)?;
    let pointwise = (before(3, "ffn_norm")?, (experts, after_experts?));
    let query = layer.weight("ffn_res_query.weight", [hparams.n_embd])?;
    let after_attention = after_attention?;
    let own = step(move |builder, x| {
        let read =
            |which| queries.map_or(x, |queries| blend(AttnRes::with(builder, x), builder.weight(queries), which));
        let first = read(0);
        let inputs =
            [0, 1, 2].map(|part| inputs[part].forward(builder, if part % n_queries == 0 { first } else { read(part) }));
        let mixed = after_attention.forward(builder, attention.apply(builder, inputs));
        let starts_block = index.is_multiple_of(period);
        if starts_block {
            AttnRes::push(builder, x, index == 0);
        }
        let x = if starts_block { mixed } else { x + mixed };
        x + pointwise.forward(builder, blend(AttnRes::with(builder, x), builder.weight(query), 0))
    });
    Ok(own.boxed())
}

/// With `looped`, a run of layers is repeated from the same start, and reads what the pass before made of it.
fn inkling(model: &Scope<'_>, looped: bool) -> Assembled {
    let hparams = model.hparams;
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 0)?;
    let period = model.size("attn_res.block_size")?;
    let padded = model.keys.or("vocab_size", hparams.n_vocab)?.max(hparams.n_vocab);
    let [start, end, count] = if looped {
        [model.size("loop.start")?, model.size("loop.end")?, model.size("loop.count")?]
    } else {
        [0, hparams.n_layer, 1]
    };
    let aligned = !looped || start.is_multiple_of(period) && end.is_multiple_of(period);
    ensure!(start < end && end <= hparams.n_layer && aligned, "layers {start} to {end} cannot be repeated");
    if looped {
        for index in start..end {
            model.layer(index).ignore(&["loop_"]);
        }
    }
    let mut layers = Stack::load(model, hparams.n_layer + (count - 1) * (end - start), |slot| {
        let index =
            slot.index().checked_sub(hparams.n_layer).map_or(slot.index(), |again| start + again % (end - start));
        let block = model.layer(index);
        let n_before = start / period;
        let restart = step(move |builder, x| {
            let all = AttnRes::with(builder, x);
            let n_saved = AttnRes::all(builder).dim(1);
            builder.save(LastPassStates, all.narrow(1, n_before + 1, n_saved - n_before));
            AttnRes::set(builder, all.narrow(1, 0, n_before));
            all.narrow(1, n_before, 1).flatten_rows().contiguous()
        });
        let restarts = index == start && slot.index() != index;
        Ok((restarts.then_some(restart), layer(&block, &block.at(slot.site), swa_pattern.at(&block), period)?))
    })?;
    // The repeats have the last KV caches, and run before the layers that follow the loop.
    layers.0[end..].rotate_left(hparams.n_layer - end);
    let query = model.weight("output_res_query.weight", [hparams.n_embd])?;
    let last = layers
        .0
        .pop()
        .map(|last| (last, step(move |builder, x| blend(AttnRes::with(builder, x), builder.weight(query), 0))).boxed());
    layers.0.extend(last);

    let token_norm = norm.named(&model.at(Site::Layer(0)), "token_embd_norm")?;
    let n_vocab = hparams.n_vocab;
    let open = step(
        move |builder, x| if builder.key.input_kind == InputKind::Tokens { token_norm.forward(builder, x) } else { x },
    );
    let head = (
        Linear::plain(model, "output", [hparams.n_embd, padded])?.shard_as_output(model),
        step(move |_, logits| logits.narrow(0, 0, n_vocab).contiguous()),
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

pub fn build(model: &Scope<'_>) -> Assembled {
    inkling(model, false)
}

pub fn build_loop(model: &Scope<'_>) -> Assembled {
    inkling(model, true)
}
