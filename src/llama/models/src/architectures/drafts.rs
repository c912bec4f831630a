//! Small models that draft tokens from what a target model has computed: EAGLE-3, DFlash and Gemma 4's assistant.

use std::sync::Arc;

use super::compressed::{self, WindowedAttention};
use super::draft_heads::{self, DraftHead, Drafted};
use super::prelude::*;

pub const ALL: Family = &[("eagle3", eagle), ("dflash", dflash), ("gemma4-assistant", assistant)];

/// A draft's token table and output matrix. What its file lacks, it borrows from the target.
#[derive(Clone, Copy)]
pub struct Vocabulary {
    shape: [usize; 2],
    tokens: Option<Weight>,
    head: Option<Linear>,
    /// If the draft predicts only some tokens: which those are, and their number.
    subset: Option<Weight>,
    pub predicted: usize,
}

impl Vocabulary {
    fn load(model: &Scope<'_>) -> Result<Self> {
        let (shape @ [width, vocab], listed) =
            ([model.hparams.n_embd, model.hparams.n_vocab], model.shape("d2t").map(|shape| shape[0]));
        let rows = model.shape("token_embd.weight").map_or(vocab, |shape| shape[1].max(vocab));
        let (tokens, predicted) =
            (model.at(Site::Input).optional("token_embd.weight", [width, rows])?, listed.unwrap_or(vocab));
        let head = Linear::optional(model, "output", [width, predicted], Bias::Unusual)?;
        model.set_token_embd(tokens);
        if tokens.is_none() || head.is_none() {
            model.borrow_target_weights();
        }
        let subset = listed.map(|len| model.indices("d2t", [len], Type::I64, vocab)).transpose()?;
        Ok(Self { shape, tokens, head, subset, predicted })
    }

    pub fn embed<'g>(self, pass: &GraphBuilder<'g>, ids: Tensor<'g>) -> Tensor<'g> {
        self.tokens.map_or_else(|| pass.lent(TargetTensor::TokenEmbd, self.shape), |own| pass.weight(own)).get_rows(ids)
    }

    /// A logit for each token that is predicted.
    fn project<'g>(self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let Some(head) = self.head else {
            let logits = pass
                .lent(TargetTensor::Output, [self.shape[0], self.predicted])
                .mul_mat(x)
                .narrow(0, 0, self.predicted)
                .contiguous();
            return pass
                .host
                .target_tensor(TargetTensor::OutputScale)
                .map_or(logits, |scale| logits * pass.graph.import(scale));
        };
        head.forward(pass, x)
    }

    /// Puts those logits in their places among all tokens. The others get `rest`.
    pub fn widen<'g>(self, pass: &GraphBuilder<'g>, logits: Tensor<'g>, rest: f32) -> Tensor<'g> {
        let Some(subset) = self.subset else { return logits };
        let all = pass.graph.filled([1, self.shape[1], logits.dim(1)], rest);
        all.set_rows(logits.unflatten(0, 1), pass.weight(subset)).flatten_rows()
    }
}

/// Declares the target's layers, each so wide, and returns the matrix that reads them.
fn feature_matrix(model: &Scope<'_>, width: usize) -> Result<(usize, Linear)> {
    let layers: Vec<i32> = model.keys.required_list("target_layers")?;
    let all = layers.len() * width;
    model.require_target_features(layers, all);
    Ok((all, Linear::plain(model, "fc", [all, model.hparams.n_embd])?))
}

/// What an encoder gives: its states, and no logits.
fn encoded<'g>(pass: &GraphBuilder<'g>, states: Tensor<'g>) -> Output<'g> {
    pass.hand_over(states);
    Output { hidden: pass.only_outputs([states])[0], logits: None }
}

/// One layer, which reads a token and the state of the one before. That comes from the encoder, or from the layer.
struct Eagle {
    encoder: (Option<Norm>, Linear),
    vocabulary: Vocabulary,
    layer: Stack,
    norm: Norm,
}

impl Network for Eagle {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>) -> Output<'g> {
        if pass.key.stage == Stage::Encode {
            return encoded(pass, self.encoder.forward(pass, pass.features()));
        }
        let Output { hidden, .. } = encoded(pass, self.layer.run(pass, pass.states(), pass.hands_over_all()));
        let hidden = self.norm.forward(pass, hidden);
        Output {
            hidden,
            logits: Some(self.vocabulary.widen(pass, self.vocabulary.project(pass, hidden), f32::NEG_INFINITY)),
        }
    }
}

fn eagle(model: &Scope<'_>) -> Assembled {
    let (keys, width, norm, vocabulary) =
        (model.keys, model.hparams.n_embd, NormKind::rms(model)?, Vocabulary::load(model)?);
    let (features, matrix) = feature_matrix(model, model.size("target_hidden_size")?)?;
    let before =
        keys.or("norm_before_fc", false)?.then(|| norm.load(model, "enc.output_norm", features)).transpose()?;
    let keeps_normed = keys.or("norm_before_residual", false)?;
    ensure!(model.hparams.n_layer == 1, "an EAGLE-3 model has one layer, not {}", model.hparams.n_layer);
    model.require_hidden_states(width);
    let layer = Stack::load(model, 1, |layer| {
        let spec = AttentionSpec::rotary(layer, Normal)?;
        let attention =
            spec.load_around(layer, Projections::load(layer, 2 * width, spec.widths(), Bias::Unusual, false)?)?;
        let (token_norm, state_norm) = (norm.named(layer, "attn_norm")?, norm.named(layer, "attn_norm_2")?);
        let mixing = step(move |pass, states| {
            let (tokens, normed) = (vocabulary.embed(pass, Embedding::ids(pass)), state_norm.forward(pass, states));
            let mixed = attention.forward(pass, token_norm.forward(pass, tokens).concat(normed, 0));
            pass.crop([mixed + if keeps_normed { normed } else { states }])[0]
        });
        Ok((mixing, Residual::pre_norm(norm.named(layer, "ffn_norm")?, FeedForward::swiglu(layer)?)))
    })?;
    Ok(Box::new(Eagle { encoder: (before, matrix), vocabulary, layer, norm: norm.named(model, "output_norm")? }))
}

/// Drafts a block of tokens at once. Its cache is filled from the target's features, which it takes as vectors.
struct DFlash {
    encoder: (Linear, Norm),
    /// Each puts its input's keys and values in one layer's cache.
    stores: Steps,
    vocabulary: Vocabulary,
    open: Steps,
    layers: Stack,
    close: Steps,
    norm: Norm,
    /// Whether the head reads the rows before their norm.
    reads_early: bool,
    /// A factor and a limit.
    logit_range: [f32; 2],
    block_size: usize,
    head: Option<Box<dyn DraftHead>>,
}

impl Network for DFlash {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>) -> Output<'g> {
        if pass.key.stage == Stage::Encode || pass.key.input_kind != InputKind::Tokens {
            return encoded(pass, self.stores.forward(pass, self.encoder.forward(pass, pass.features())));
        }
        let x = self.open.forward(pass, self.vocabulary.embed(pass, Embedding::ids(pass)));
        let early = self.close.forward(pass, self.layers.run(pass, x, true));
        let hidden = self.norm.forward(pass, early);
        let logits = |hidden| {
            let logits = (self.vocabulary.project(pass, hidden) * self.logit_range[0]).soft_cap(self.logit_range[1]);
            self.vocabulary.widen(pass, logits, f32::NEG_INFINITY)
        };
        let head =
            self.head.as_ref().filter(|_| pass.key.groups.iter().all(|group| group.n_seq_tokens <= self.block_size));
        let Some(head) = head else {
            let [hidden] = pass.only_outputs([hidden]);
            return Output { hidden, logits: Some(logits(hidden)) };
        };
        let summary = if self.reads_early { early } else { hidden };
        let (logits, states) = head.refine(pass, Drafted { hidden, summary, logits: logits(hidden) });
        states.into_iter().for_each(|states| pass.hand_over(states));
        let [hidden, logits] = pass.only_outputs([hidden, logits]);
        Output { hidden, logits: Some(logits) }
    }
}

/// DFlash 2 convolves each branch's input and result within the block, by taps that the input decides.
fn convolved(layer: &Scope<'_>, name: &str, branch: Box<dyn Block>) -> Result<Box<dyn Block>> {
    let (width, stated) = (layer.hparams.n_embd, layer.keys.or::<usize>("conv_kernel_size", 0)? > 0);
    if !stated || !layer.offers(&format!("{name}_conv_proj.weight")) {
        return Ok(branch);
    }
    let (taps, run) = (layer.size("conv_kernel_size")?, layer.size("conv_group_size")?);
    let fixed = layer.weight(&format!("{name}_conv_base"), [width, taps, 2])?;
    let varying = Linear::plain(layer, &format!("{name}_conv_proj"), [width, 2 * taps * (width / run)])?;
    let both = step(move |pass, x| {
        let (varying, n) = (varying.forward(pass, x).split([taps * (width / run); 2]), x.dim(1));
        let convolve = |x, side: usize| {
            let (earlier, shape) = (neighbours(pass, x, 1 - taps as isize..=0, false), [run, width / run, taps, n]);
            let kernel = varying[side].reshape([1, width / run, taps, n]).repeat(shape).reshape(earlier.shape());
            let kernel = kernel + pass.weight(fixed).narrow(2, side, 1);
            let term = |lag: usize| (earlier.narrow(1, taps - 1 - lag, 1) * kernel.narrow(1, lag, 1)).flatten_rows();
            (1..taps).fold(term(0), |sum, lag| sum + term(lag))
        };
        convolve(branch.forward(pass, convolve(x, 0)), 1)
    });
    Ok(both.boxed())
}

/// A step that hands its input to `store`, and leaves it as it is.
fn storing<A: Send + Sync>(
    attention: &Arc<A>,
    store: for<'g> fn(&A, &GraphBuilder<'g>, Tensor<'g>),
) -> impl Block + use<A> {
    let attention = attention.clone();
    step(move |pass, x| {
        store(&attention, pass, x);
        x
    })
}

/// A layer like Qwen 3's or Gemma 4's.
fn plain_layer(layer: &Scope<'_>, norm: NormKind, window: Option<Swa>, stores: &mut Steps) -> Result<Box<dyn Block>> {
    let keys = layer.keys;
    let has_sections =
        keys.list::<i32>("rope.dimension_sections")?.is_some_and(|it| it.iter().any(|&pairs| pairs != 0));
    let spec = AttentionSpec::rotary(layer, if has_sections { RopeMode::MRope } else { Neox })?.normed(norm);
    let scale = keys.optional("attention.scale")?.filter(|&scale| scale != 0.0);
    let spec = AttentionSpec { window, scale, bias: Bias::Unusual, ..spec }
        .turning_if(layer.setting("attention.rope_pattern")?.unwrap_or(true));
    let shares_keys = !layer.offers("attn_v.weight");
    let mut attention = if shares_keys {
        spec.load_around(layer, Projections::load_shared(layer, spec.width, spec.widths())?)
    } else {
        spec.load(layer)
    }?;
    attention.heads[2].push(shares_keys.then_some(norm));
    let attention = Arc::new(attention);
    stores.push(storing(&attention, Attention::store));
    let activation = match keys.optional::<String>("hidden_activation")?.as_deref() {
        None | Some("silu") => Activation::Silu,
        Some("gelu" | "gelu_pytorch_tanh") => Activation::Gelu,
        Some("swigluoai") => Activation::SteepSilu,
        Some(other) => anyhow::bail!("the activation '{other}' is unknown"),
    };
    let mixer = convolved(layer, "attn", (attention, times(keys.factor("attention.value_scale")?)).boxed())?;
    let feed_forward =
        convolved(layer, "ffn", FeedForwardSpec { activation, ..FeedForwardSpec::of(layer) }.load(layer)?.boxed())?;
    let mut own = Layer::pre_norm(layer, norm, mixer, feed_forward)?;
    own.mixing[0].after = norm.if_present(layer, "post_attention_norm")?;
    own.pointwise[0].after = norm.if_present(layer, "post_ffw_norm")?;
    Ok((own, times_weight(layer.if_present("layer_output_scale.weight", [1])?)).boxed())
}

/// A layer like Mistral Large 4's.
fn latent_layer(layer: &Scope<'_>, norm: NormKind, window: Swa, stores: &mut Steps) -> Result<Box<dyn Block>> {
    let spec = LatentSpec {
        query_rank: 0,
        window: Some(window),
        ..LatentSpec::of(layer, norm, Some(Rope::load(layer, Normal)?))?
    };
    let attention = Arc::new(spec.load(layer)?);
    stores.push(storing(&attention, |it, pass, x| {
        it.keys_and_values(pass, x).into_iter().for_each(|new| it.scores.store(pass, new))
    }));
    Ok(Layer::pre_norm(layer, norm, attention, FeedForward::swiglu(layer)?)?.boxed())
}

/// Puts a learned row in each place of a block but the first.
fn masked_places(model: &Scope<'_>, block_size: usize) -> Result<impl Block + use<>> {
    let rows = model.weight("mask_embd.weight", [model.hparams.n_embd, block_size.saturating_sub(1)])?;
    Ok(step(move |pass, x| {
        by_group(pass, |group| {
            let (own, masks) =
                (in_group(x, group, 1), || pass.weight(rows).cast(Type::F32).narrow(1, 0, group.n_seq_tokens - 1));
            match (2..=block_size).contains(&group.n_seq_tokens) {
                true => own.narrow(1, 0, 1).concat(masks().repeat([x.dim(0), group.n_seq_tokens - 1, group.n_seqs]), 1),
                false => own,
            }
        })
    }))
}

fn dflash(model: &Scope<'_>) -> Assembled {
    let (keys, norm, vocabulary) = (model.keys, NormKind::rms(model)?, Vocabulary::load(model)?);
    let encoder = (feature_matrix(model, model.hparams.n_embd)?.1, norm.named(model, "enc.output_norm")?);
    let (block_size, (variant, head)) = (keys.or("block_size", 0)?, draft_heads::load(model, vocabulary)?);
    let (has_streams, newer) =
        (keys.or::<usize>("hyper_connection.count", 0)? > 0, keys.or("hyper_connection.single_pass", false)?);
    let is_latent = !has_streams && keys.optional::<usize>("attention.kv_lora_rank")?.is_some();
    let [mut stores, mut open, mut close] = <[Steps; 3]>::default();
    let mut logit_range = [1.0, 0.0];
    // In the newer kinds, a whole block sees the window before its first token.
    let window = |anchored: bool| {
        let window = Swa::Sliding(model.size("attention.sliding_window")? + usize::from(anchored));
        let anchor = if anchored { SwaAnchor::Block } else { SwaAnchor::Query };
        model.set_swa(Some(window));
        model.set_swa_anchor(anchor);
        anyhow::Ok(window)
    };
    let layers = if has_streams {
        let window = window(newer)?;
        (open, close) = (Steps::of(spread_streams(model)?.1), compressed::closing(model, norm, newer)?);
        Stack::load(model, model.hparams.n_layer, |layer| {
            let attention = Arc::new(WindowedAttention::load(layer, norm, window, !newer, None)?);
            stores.push(storing(&attention, WindowedAttention::store));
            compressed::layer(layer, norm, attention, newer)
        })?
    } else if is_latent {
        let (window, multiplier) = (window(true)?, keys.or("rope.scaling.yarn_log_multiplier", 0.0)?);
        model.set_yarn_mscale(1.0, multiplier);
        open.push(masked_places(model, block_size)?);
        logit_range[1] = keys.or("final_logit_softcapping", 0.0)?;
        Stack::load(model, model.hparams.n_layer, |layer| latent_layer(layer, norm, window, &mut stores))?
    } else {
        let windows = Windows::sliding(model, 0)?;
        open.push(times(keys.factor("embedding_scale")?));
        if variant == DraftVariant::DFlash2 {
            logit_range = [keys.factor("logit_scale")?, keys.or("final_logit_softcapping", 0.0)?];
        }
        Stack::load(model, model.hparams.n_layer, |layer| plain_layer(layer, norm, windows.at(layer), &mut stores))?
    };
    let norm = norm.named(model, "output_norm")?;
    Ok(Box::new(DFlash {
        encoder,
        stores,
        vocabulary,
        open,
        layers,
        close,
        norm,
        reads_early: has_streams,
        logit_range,
        block_size,
        head,
    }))
}

/// Gemma 4's layers with queries alone, which attend to the target's cache.
struct Assistant {
    /// That of the target's token table.
    shape: [usize; 2],
    input: Linear,
    layers: Stack,
    norm: Norm,
    head: Linear,
    state: Linear,
}

impl Network for Assistant {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>) -> Output<'g> {
        let tokens = match pass.key.input_kind {
            InputKind::Tokens => pass.lent(TargetTensor::TokenEmbd, self.shape).get_rows(Embedding::ids(pass)),
            _ => Embedding::vectors(pass),
        };
        let x = self.input.forward(pass, (tokens * (self.shape[0] as f32).sqrt()).concat(pass.states(), 0));
        let normed = self.norm.forward(pass, self.layers.run(pass, x, pass.hands_over_all()));
        pass.hand_over(self.state.forward(pass, normed));
        let [hidden] = pass.only_outputs([normed]);
        Output { hidden, logits: Some(self.head.forward(pass, hidden)) }
    }
}

fn assistant(model: &Scope<'_>) -> Assembled {
    let (dims, norm, windows, wide) =
        (model.hparams, NormKind::rms(model)?, Windows::sliding(model, 0)?, model.size("embedding_length_out")?);
    model.set_n_embd_inp(wide);
    model.require_hidden_states(wide);
    model.borrow_target_kv_cache();
    model.ignore(&["masked_embd_", "output.weight"]);
    let layers = Stack::load(model, dims.n_layer_all(), |layer| {
        let spec =
            AttentionSpec { scale: Some(1.0), cached: false, kv_heads: 1, ..AttentionSpec::rotary(layer, Neox)? };
        let spec = spec.within(layer, windows.at(layer), WindowRope::Local)?;
        let (size, scores) = (spec.key_size, spec.load_scores(layer)?);
        let queries =
            (Linear::plain(layer, "attn_q", [dims.n_embd, spec.heads * size])?, step(move |_, x| x.unflatten(0, size)));
        let queries = (queries, (norm.load(layer, "attn_q_norm", size)?, spec.rope));
        let slot = KvLayerId(spec.window.is_some().into());
        let attend = step(move |pass, q| match pass.host.kv_layer(slot) {
            Some(_) => Scores { cache: Some(slot), ..scores }.attend_again(pass, q, size),
            // A graph without a target shows where the weights are used.
            None => scores.attend(pass, [q; 3]),
        });
        let attention = ((queries, attend), Linear::plain(layer, "attn_output", [spec.heads * size, dims.n_embd])?);
        let own = Layer::sandwich(layer, norm, attention, FeedForward::geglu(layer)?)?;
        Ok((own, times_weight(Some(layer.weight("layer_output_scale.weight", [1])?))))
    })?;
    Ok(Box::new(Assistant {
        shape: [wide, dims.n_vocab],
        input: Linear::plain(&model.at(Site::Layer(0)), "nextn.pre_projection", [2 * wide, dims.n_embd])?,
        layers,
        norm: norm.named(model, "output_norm")?,
        head: Linear::head(model)?,
        state: Linear::plain(model, "nextn.post_projection", [dims.n_embd, wide])?,
    }))
}
