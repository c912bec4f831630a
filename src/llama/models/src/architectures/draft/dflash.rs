//! DFlash, a block diffusion draft model. Its variants differ in their heads.

use std::sync::Arc;

use super::dflash_heads::{DraftHead, Drafted, load_head};
use super::target::{Vocabulary, encoded, feature_matrix};
use crate::architectures::prelude::*;

/// Drafts a block of tokens at once. Its KV cache is filled from the target's features, which it takes as embeddings.
struct DFlash {
    encoder: (Linear, Norm),
    /// Each puts its input's keys and values in one layer's KV cache.
    stores: Steps,
    vocabulary: Vocabulary,
    open: Steps,
    layers: Stack,
    close: Steps,
    norm: Norm,
    /// Whether the head reads the rows before their norm.
    reads_early: bool,
    logit_scale: f32,
    /// The soft cap of the logits, or 0.
    logit_cap: f32,
    block_size: usize,
    head: Option<Box<dyn DraftHead>>,
}

impl Network for DFlash {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>) -> Output<'g> {
        if builder.key.stage == Stage::Encode || builder.key.input_kind != InputKind::Tokens {
            return encoded(builder, self.stores.forward(builder, self.encoder.forward(builder, builder.features())));
        }
        let x = self.open.forward(builder, self.vocabulary.embed(builder, Embedding::ids(builder)));
        let early = self.close.forward(builder, self.layers.run(builder, x, true));
        let hidden = self.norm.forward(builder, early);
        let logits = |hidden| {
            let logits = (self.vocabulary.project(builder, hidden) * self.logit_scale).soft_cap(self.logit_cap);
            self.vocabulary.widen(builder, logits, f32::NEG_INFINITY)
        };
        let fits_block = builder.key.groups.iter().all(|group| group.n_seq_tokens <= self.block_size);
        let head = if fits_block { self.head.as_ref() } else { None };
        let Some(head) = head else {
            let [hidden] = builder.select_outputs([hidden]);
            return Output { hidden, logits: Some(logits(hidden)) };
        };
        let summary = if self.reads_early { early } else { hidden };
        let (logits, states) = head.refine(builder, Drafted { hidden, summary, logits: logits(hidden) });
        if let Some(states) = states {
            builder.hand_over(states);
        }
        let [hidden, logits] = builder.select_outputs([hidden, logits]);
        Output { hidden, logits: Some(logits) }
    }
}

/// DFlash 2 convolves each branch's input and result within the block, by taps that the input decides.
fn convolved(layer: &Scope<'_>, name: &str, branch: Box<dyn Block>) -> Result<Box<dyn Block>> {
    let n_embd = layer.hparams.n_embd;
    let stated = layer.keys.or::<usize>("conv_kernel_size", 0)? > 0;
    if !stated || !layer.offers(&format!("{name}_conv_proj.weight")) {
        return Ok(branch);
    }
    let d_conv = layer.size("conv_kernel_size")?;
    let group_size = layer.size("conv_group_size")?;
    let fixed = layer.weight(&format!("{name}_conv_base"), [n_embd, d_conv, 2])?;
    let varying = Linear::plain(layer, &format!("{name}_conv_proj"), [n_embd, 2 * d_conv * (n_embd / group_size)])?;
    let both = step(move |builder, x| {
        let varying = varying.forward(builder, x).split([d_conv * (n_embd / group_size); 2]);
        let n_tokens = x.dim(1);
        let convolve = |x, side: usize| {
            let earlier = neighbours(builder, x, 1 - d_conv as isize..=0, false);
            let shape = [group_size, n_embd / group_size, d_conv, n_tokens];
            let kernel = varying[side]
                .reshape([1, n_embd / group_size, d_conv, n_tokens])
                .repeat(shape)
                .reshape(earlier.shape());
            let kernel = kernel + builder.weight(fixed).narrow(2, side, 1);
            let term = |lag: usize| (earlier.narrow(1, d_conv - 1 - lag, 1) * kernel.narrow(1, lag, 1)).flatten_rows();
            (1..d_conv).fold(term(0), |sum, lag| sum + term(lag))
        };
        convolve(branch.forward(builder, convolve(x, 0)), 1)
    });
    Ok(both.boxed())
}

/// A step that hands its input to `store`, and leaves it as it is.
fn storing<A: Send + Sync>(
    attention: &Arc<A>,
    store: for<'g> fn(&A, &GraphBuilder<'g>, Tensor<'g>),
) -> impl Block + use<A> {
    let attention = attention.clone();
    step(move |builder, x| {
        store(&attention, builder, x);
        x
    })
}

/// A layer like Qwen 3's or Gemma 4's.
fn plain_layer(layer: &Scope<'_>, norm: NormKind, swa: Option<Swa>, stores: &mut Steps) -> Result<Box<dyn Block>> {
    let keys = layer.keys;
    let has_sections =
        keys.list::<i32>("rope.dimension_sections")?.is_some_and(|it| it.iter().any(|&pairs| pairs != 0));
    let spec = AttentionSpec::rotary(layer, if has_sections { RopeMode::MRope } else { Neox })?.normed(norm);
    let scale = keys.optional("attention.scale")?.filter(|&scale| scale != 0.0);
    let spec = AttentionSpec { swa, scale, bias: Bias::Unusual, ..spec }
        .rope_if(layer.setting("attention.rope_pattern")?.unwrap_or(true));
    let shares_keys = !layer.offers("attn_v.weight");
    let mut attention = if shares_keys {
        spec.load_around(layer, Projections::load_shared(layer, spec.n_embd, spec.widths())?)
    } else {
        spec.load(layer)
    }?;
    attention.head_steps[2].push(shares_keys.then_some(norm));
    let attention = Arc::new(attention);
    stores.push(storing(&attention, Attention::store));
    let activation = match keys.optional::<String>("hidden_activation")?.as_deref() {
        None | Some("silu") => Activation::Silu,
        Some("gelu" | "gelu_pytorch_tanh") => Activation::Gelu,
        Some("swigluoai") => Activation::SwigluOai,
        Some(other) => bail!("the activation '{other}' is unknown"),
    };
    let mixer = convolved(layer, "attn", (attention, times(keys.factor("attention.value_scale")?)).boxed())?;
    let feed_forward =
        convolved(layer, "ffn", FeedForwardSpec { activation, ..FeedForwardSpec::of(layer) }.load(layer)?.boxed())?;
    let mut block = Layer::pre_norm(layer, norm, mixer, feed_forward)?;
    block.mixing[0].after = norm.if_present(layer, "post_attention_norm")?;
    block.pointwise[0].after = norm.if_present(layer, "post_ffw_norm")?;
    Ok((block, times_weight(layer.if_present("layer_output_scale.weight", [1])?)).boxed())
}

/// A layer like Mistral Large 4's.
fn mla_layer(layer: &Scope<'_>, norm: NormKind, swa: Swa, stores: &mut Steps) -> Result<Box<dyn Block>> {
    let spec =
        MlaSpec { q_lora_rank: 0, swa: Some(swa), ..MlaSpec::of(layer, norm, Some(Rope::load(layer, Normal)?))? };
    let attention = Arc::new(spec.load(layer)?);
    stores.push(storing(&attention, |it, builder, x| {
        if let Some(new) = it.keys_and_values(builder, x) {
            it.sdpa.store(builder, new);
        }
    }));
    Ok(Layer::pre_norm(layer, norm, attention, FeedForward::swiglu(layer)?)?.boxed())
}

/// Puts a learned row in each position of a block but the first.
fn mask_embeddings(model: &Scope<'_>, block_size: usize) -> Result<impl Block + use<>> {
    let rows = model.weight("mask_embd.weight", [model.hparams.n_embd, block_size.saturating_sub(1)])?;
    Ok(step(move |builder, x| {
        by_group(builder, |group| {
            let own = in_group(x, group, 1);
            let masks = || builder.weight(rows).cast(Type::F32).narrow(1, 0, group.n_seq_tokens - 1);
            if (2..=block_size).contains(&group.n_seq_tokens) {
                own.narrow(1, 0, 1).concat(masks().repeat([x.dim(0), group.n_seq_tokens - 1, group.n_seqs]), 1)
            } else {
                own
            }
        })
    }))
}

pub fn build(model: &Scope<'_>) -> Assembled {
    let keys = model.keys;
    let norm = NormKind::rms(model)?;
    let vocabulary = Vocabulary::load(model)?;
    let encoder = (feature_matrix(model, model.hparams.n_embd)?.1, norm.named(model, "enc.output_norm")?);
    let block_size = keys.or("block_size", 0)?;
    let (variant, head) = load_head(model, vocabulary)?;
    let has_hyper_connections = keys.or::<usize>("hyper_connection.count", 0)? > 0;
    let single_pass = keys.or("hyper_connection.single_pass", false)?;
    let is_mla = !has_hyper_connections && keys.optional::<usize>("attention.kv_lora_rank")?.is_some();
    let [mut stores, mut open, mut close] = <[Steps; 3]>::default();
    let mut logit_scale = 1.0;
    let mut logit_cap = 0.0;
    // In the newer kinds, a whole block sees the sliding window before its first token.
    let declare_swa = |anchored: bool| {
        let swa = Swa::Sliding(model.size("attention.sliding_window")? + usize::from(anchored));
        let anchor = if anchored { SwaAnchor::Block } else { SwaAnchor::Query };
        model.set_swa(Some(swa));
        model.set_swa_anchor(anchor);
        anyhow::Ok(swa)
    };
    let layers = if has_hyper_connections {
        let swa = declare_swa(single_pass)?;
        open = Steps::of(expand_streams(model)?.1);
        close = dsv4_output(model, norm, single_pass)?;
        Stack::load(model, model.hparams.n_layer, |layer| {
            let attention = Arc::new(CompressedAttention::load(layer, norm, swa, !single_pass, None)?);
            stores.push(storing(&attention, CompressedAttention::store));
            dsv4_layer(layer, norm, attention, single_pass)
        })?
    } else if is_mla {
        let swa = declare_swa(true)?;
        let multiplier = keys.or("rope.scaling.yarn_log_multiplier", 0.0)?;
        model.set_yarn_mscale(1.0, multiplier);
        open.push(mask_embeddings(model, block_size)?);
        logit_cap = keys.or("final_logit_softcapping", 0.0)?;
        Stack::load(model, model.hparams.n_layer, |layer| mla_layer(layer, norm, swa, &mut stores))?
    } else {
        let swa_pattern = SwaPattern::sliding(model, 0)?;
        open.push(times(keys.factor("embedding_scale")?));
        if variant == DraftVariant::DFlash2 {
            logit_scale = keys.factor("logit_scale")?;
            logit_cap = keys.or("final_logit_softcapping", 0.0)?;
        }
        Stack::load(model, model.hparams.n_layer, |layer| plain_layer(layer, norm, swa_pattern.at(layer), &mut stores))?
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
        reads_early: has_hyper_connections,
        logit_scale,
        logit_cap,
        block_size,
        head,
    }))
}
