//! Gemma 3n and Gemma 4. Each layer has an embedding of its own, and the later ones reuse the caches of earlier ones.

use anyhow::Context;

use super::gemma::embedding_scale;
use super::prelude::*;

pub const ALL: Family = &[("gemma3n", gemma3n), ("gemma4", gemma4), ("gemma-embedding2", gemma_embedding)];

/// A small vector for each layer and entry: a row of a table, mixed with a projection of the entry's embedding.
#[derive(Clone, Copy)]
struct LayerInputs {
    size: usize,
    table: Option<Weight>,
    projection: Linear,
    norm: Norm,
}

impl LayerInputs {
    fn load(model: &Scope<'_>, norm: NormKind, size: usize, with_table: bool) -> Result<Self> {
        let (dims, first) = (model.hparams, model.at(Site::Layer(0)));
        let load_table =
            || model.at(Site::Input).weight("per_layer_token_embd.weight", [size * dims.n_layer, dims.n_vocab]);
        let table = with_table.then(load_table).transpose()?.inspect(|&table| model.read_lazily(table));
        let projection = Linear::plain(&first, "per_layer_model_proj", [dims.n_embd, size * dims.n_layer])?;
        Ok(Self { size, table, projection, norm: norm.load(&first, "per_layer_proj_norm", size)? })
    }

    /// `[size, layers, entries]`.
    fn all<'g>(&self, pass: &GraphBuilder<'g>) -> Tensor<'g> {
        pass.shared("inp_per_layer", || {
            let embedded = pass.recall(Stack::INPUT);
            let rows = self
                .table
                .map(|it| (pass.weight(it).get_rows(Embedding::ids(pass)) * (self.size as f32).sqrt()).emit());
            let projected = self.projection.forward(pass, embedded) * (embedded.dim(0) as f32).sqrt().recip();
            let projected = self.norm.forward(pass, projected.unflatten(0, self.size));
            rows.map_or(projected, |rows| (projected + rows.unflatten(0, self.size)) * 0.5f32.sqrt())
        })
    }

    /// A block that gates this layer's vector by its input, and widens it again.
    fn gate(self, layer: &Scope<'_>, norm: NormKind) -> Result<impl Block + use<>> {
        let (index, width) = (layer.index(), layer.hparams.n_embd);
        let gate = Linear::plain(layer, "inp_gate", [width, self.size])?;
        let widen = (Linear::plain(layer, "proj", [self.size, width])?, norm.named(layer, "post_norm")?);
        Ok(step(move |pass, x| {
            let own = self.all(pass).narrow(1, index, 1).flatten_rows();
            widen.forward(pass, gate.forward(pass, x).unary(Unary::GELU) * own)
        }))
    }
}

/// Makes each layer's attention. From `first_sharing` on, a layer reads the last cache of its own kind.
struct Attentions {
    windows: Windows,
    first_sharing: usize,
    /// Of the last layer without a window, and with one.
    sources: [Option<Scores>; 2],
}

impl Attentions {
    fn load(&mut self, layer: &Scope<'_>, norm: NormKind) -> Result<Box<dyn Block>> {
        let spec = AttentionSpec { scale: Some(1.0), bias: Bias::Unusual, ..AttentionSpec::rotary(layer, Neox)? };
        let spec = spec.within(layer, self.windows.at(layer), WindowRope::Local)?;
        let source = &mut self.sources[usize::from(spec.window.is_some())];
        if layer.index() < self.first_sharing {
            let mut attention = match layer.offers("attn_v.weight") || layer.has("attn_qkv.weight") {
                true => spec.normed(norm).load(layer)?,
                false => {
                    spec.normed(norm).load_around(layer, Projections::load_shared(layer, spec.width, spec.widths())?)?
                }
            };
            attention.heads[2].push(norm);
            *source = Some(attention.scores);
            return Ok(attention.boxed());
        }

        layer.ignore(&["attn_k.", "attn_v.", "attn_k_norm."]);
        let scores = source.context("a layer shares the cache of an earlier one, and there is none of its kind")?;
        let [width, ..] = spec.widths();
        let queries = match layer.has("attn_qkv.weight") {
            true => Linear::plain(layer, "attn_qkv", [spec.width, spec.widths().iter().sum()])?,
            false => Linear::load(layer, "attn_q", [spec.width, width], Bias::Unusual)?,
        };
        let prepare = (norm.load(layer, "attn_q_norm", spec.key_size)?, spec.rope);
        let output = Linear::plain(layer, "attn_output", [spec.heads * spec.value_size, spec.width])?;
        let attention = step(move |pass, x| {
            let q = prepare.forward(pass, queries.forward(pass, x).narrow(0, 0, width).unflatten(0, spec.key_size));
            output.forward(pass, scores.attend_again(pass, q, spec.value_size))
        });
        Ok(attention.boxed())
    }
}

/// A dense block and experts side by side, each between norms of its own.
fn dense_and_experts(layer: &Scope<'_>, norm: NormKind) -> Result<impl Block + use<>> {
    let dense = ((norm.named(layer, "ffn_norm")?, FeedForward::geglu(layer)?), norm.named(layer, "post_ffw_norm_1")?);
    let (before, after) = (norm.named(layer, "pre_ffw_norm_2")?, norm.named(layer, "post_ffw_norm_2")?);
    // Here that tensor weighs the router's inputs, and not its results.
    let gain = layer.weight("ffn_gate_inp.scale", [layer.hparams.n_embd])?;
    layer.ignore(&["ffn_gate_inp.scale"]);
    let experts = ExpertsSpec::of(layer)?.activated(Activation::Gelu).load(layer)?;
    Ok(step(move |pass, x| {
        let route =
            experts.router.route(pass, norm.forward(pass, x) * (x.dim(0) as f32).sqrt().recip() * pass.weight(gain));
        dense.forward(pass, x) + after.forward(pass, experts.follow(pass, before.forward(pass, x), route))
    }))
}

/// All but the head. Only a `decoder` has tables for its layers.
fn gemma4_body(model: &Scope<'_>, windows: Windows, decoder: bool) -> Result<Transformer> {
    let (norm, size) = (NormKind::rms(model)?, model.keys.get("embedding_length_per_layer_input")?);
    let inputs = (size > 0).then(|| LayerInputs::load(model, norm, size, decoder)).transpose()?;
    let first_sharing = model.hparams.n_layer_all().saturating_sub(model.keys.or("attention.shared_kv_layers", 0)?);
    let mut attentions = Attentions { windows, first_sharing, sources: [None; 2] };
    let mut body = Transformer::encoder(model, norm, |layer| {
        let mixing = Residual::pre_norm(norm.named(layer, "attn_norm")?, attentions.load(layer, norm)?);
        let pointwise = match ExpertsSpec::present(layer)? {
            true => Residual::plain(dense_and_experts(layer, norm)?),
            false => Residual::pre_norm(norm.named(layer, "ffn_norm")?, FeedForward::geglu(layer)?),
        };
        let mut own = Layer::new(mixing, pointwise).with_norms_after(layer, norm)?;
        if let Some(inputs) = inputs {
            // The layer's vectors have a row for every entry, so none can be dropped before them.
            own.mixing.append(&mut own.pointwise);
            own.mixing.push(Residual::plain(inputs.gate(layer, norm)?));
        }
        Ok((own, times_weight(layer.optional("layer_output_scale.weight", [1])?)))
    })?;
    body.embedding.token_scale = embedding_scale(model);
    Ok(body)
}

fn gemma4(model: &Scope<'_>) -> Assembled {
    model.set_non_causal_layers(NonCausalLayers::Swa);
    gemma4_body(model, Windows::sliding(model, 6)?, true)?.with_head(model)?.capped(model, 30.0)?.boxed()
}

fn gemma_embedding(model: &Scope<'_>) -> Assembled {
    model.disable_memory();
    let (width, windows) =
        (model.hparams.n_embd, Windows::new(model, Windows::size(model, 0)?.map(Swa::Symmetric), 6, false)?);
    let projection = Linear::plain(model, "output", [width, model.keys.or("embedding_length_out", width)?])?;
    Transformer {
        pooler: Pooler { classifier: None, projections: vec![projection] },
        ..gemma4_body(model, windows, false)?
    }
    .boxed()
}

/// Gemma 3n keeps four residual streams, `[width, entries, 4]`. A layer works on the first, and guesses the others.
const STREAMS: usize = 4;

fn stream(x: Tensor<'_>, index: usize) -> Tensor<'_> {
    x.narrow(2, index, 1)
}

/// Projects `x` once for each further stream, and gives the results the lengths of the rows of `like`.
fn project_streams<'g>(pass: &GraphBuilder<'g>, matrices: Weight, x: Tensor<'g>, like: Tensor<'g>) -> Tensor<'g> {
    let (projected, length) = (pass.weight(matrices).mul_mat(x), |x: Tensor<'g>| x.sqr().sum_rows().sqrt());
    projected * length(like) / length(projected)
}

/// The first ten layers keep only the gates that lie in the top 5% of a normal distribution.
fn sparse_geglu(layer: &Scope<'_>) -> Result<impl Block + use<>> {
    let (block, sparse) = (FeedForward::geglu(layer)?, layer.index() < 10);
    Ok(step(move |pass, x| {
        if !sparse {
            return block.forward(pass, x);
        }
        let gate = block.gate.forward(pass, x);
        let len = gate.dim(0) as f32;
        let centred = gate - gate.sum_rows() * len.recip();
        let kept = (centred - (centred.sqr().sum_rows() * (len - 1.0).recip()).sqrt() * 1.644_853_4).unary(Unary::RELU);
        block.down.forward(pass, Activation::Gelu.gate(kept, block.up.forward(pass, x)))
    }))
}

fn gemma3n_layer(
    layer: &Scope<'_>,
    norm: NormKind,
    attention: Box<dyn Block>,
    inputs: LayerInputs,
) -> Result<impl Block + use<>> {
    const LAUREL_RANK: usize = 64;
    let width = layer.hparams.n_embd;
    let router = (norm.named(layer, "altup_router_norm")?, Linear::plain(layer, "altup_router", [width, STREAMS])?);
    let predict = Linear::plain(layer, "altup_predict_coef", [STREAMS, STREAMS * STREAMS])?;
    let correct = Linear::plain(layer, "altup_correct_coef", [STREAMS, STREAMS])?;
    let laurel = (
        Linear::plain(layer, "laurel_l", [width, LAUREL_RANK])?,
        Linear::plain(layer, "laurel_r", [LAUREL_RANK, width])?,
    );
    let laurel = (laurel, norm.named(layer, "laurel_post_norm")?);
    let (attention_norm, attention) =
        (norm.named(layer, "attn_norm")?, (attention, norm.named(layer, "post_attention_norm")?));
    let feed_forward = ((norm.named(layer, "ffn_norm")?, sparse_geglu(layer)?), norm.named(layer, "post_ffw_norm")?);
    let own_input =
        (times_weight(Some(layer.weight("altup_correct_scale.weight", [width])?)), inputs.gate(layer, norm)?);
    Ok(step(move |pass, x| {
        let (n, modalities) = (x.dim(1), |x| (router.forward(pass, x) * (width as f32).recip()).unary(Unary::TANH));
        let mixture = predict.forward(pass, modalities(stream(x, 0))).reshape([STREAMS, STREAMS, n]);
        let guesses = x.permute([1, 2, 0, 3]).cont().mul_mat(mixture).permute([0, 2, 1, 3]).cont() + x;
        let (guess, normed) = (stream(guesses, 0), attention_norm.forward(pass, stream(guesses, 0)));
        let mixed = (attention.forward(pass, normed) + guess + laurel.forward(pass, normed) + normed) * 0.5f32.sqrt();
        let actual = feed_forward.forward(pass, mixed) + mixed;
        let shares =
            correct.forward(pass, modalities(actual)).scale_bias(1.0, 1.0).transpose().reshape([1, n, STREAMS]);
        let corrected = (actual - guess).repeat([width, n, STREAMS]) * shares + guesses;
        let first = stream(corrected, 0);
        first.concat(corrected.narrow(2, 1, STREAMS - 1) + own_input.forward(pass, first), 2)
    }))
}

fn gemma3n(model: &Scope<'_>) -> Assembled {
    let (norm, width, last) = (NormKind::rms(model)?, model.hparams.n_embd, model.hparams.n_layer.saturating_sub(1));
    let inputs = LayerInputs::load(model, norm, 256, true)?;
    let spread = model.at(Site::Layer(0)).weight("altup_proj.weight", [width, width, STREAMS - 1])?;
    let gather = model.weight("altup_unembd_proj.weight", [width, width, STREAMS - 1])?;
    let mut attentions = Attentions { windows: Windows::sliding(model, 5)?, first_sharing: 20, sources: [None; 2] };
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let open = step(move |pass, x| {
            x.concat(project_streams(pass, spread, x.repeat([width, x.dim(1), STREAMS - 1]), x), 2)
        });
        let close = step(move |pass, x| {
            let others = project_streams(pass, gather, x.narrow(2, 1, STREAMS - 1), stream(x, 0));
            (0..STREAMS - 1).fold(stream(x, 0), |sum, index| sum + stream(others, index)) * (STREAMS as f32).recip()
        });
        let own = gemma3n_layer(layer, norm, attentions.load(layer, norm)?, inputs)?;
        Ok((((layer.index() == 0).then_some(open), own), (layer.index() == last).then_some(close)))
    })?;
    (decoder.embedding.token_scale, decoder.logit_cap) = (embedding_scale(model), 30.0);
    decoder.boxed()
}
