//! Multi-head attention (MHA, GQA and MQA): projections, QK-norm and RoPE around [`Sdpa`].

use anyhow::{Result, bail, ensure};
use ggml_client::{Tensor, Unary};

use super::{
    Barrier, Bias, Block, Linear, NormKind, Projections, RelativeBias, Rope, RopeMode, Sdpa, Steps, SwaRope,
    activation, step,
};
use crate::{GraphBuilder, KvLayer, Rotation, Scope, Swa};

/// What the norms of queries and keys cover.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QkNorm {
    /// Each head, with weights that all heads share.
    Head,
    /// The same, after RoPE.
    HeadAfterRope,
    /// Each head, with weights of its own.
    EachHead,
    /// All heads together.
    Row,
}

/// What one value of the output gate covers. A file may have either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateSpan {
    Element,
    Head,
}

#[derive(Clone, Copy)]
pub struct AttentionSpec {
    pub n_embd: usize,
    pub n_head: usize,
    /// Fewer than `n_head` under grouped-query attention (GQA), and 1 under multi-query attention (MQA).
    pub n_head_kv: usize,
    pub head_dim_k: usize,
    pub head_dim_v: usize,
    /// Whether the architecture's own form is one matrix. A file may have either.
    pub fused: bool,
    pub bias: Bias,
    pub output_bias: Bias,
    pub output_name: &'static str,
    /// The limit of the projections' results, or 0.
    pub clamp: f32,
    /// A norm for the queries, and one for the keys.
    pub norm: Option<(NormKind, QkNorm)>,
    pub rope: Option<Rope>,
    /// Whether the layer has a KV cache.
    pub cached: bool,
    /// Whether keys that serve as values too get a Hadamard rotation in a quantized KV cache. Others always do.
    pub rotated: bool,
    pub swa: Option<Swa>,
    /// The scale of the scores, if it is not `1 / sqrt(head_dim_k)`.
    pub scale: Option<f32>,
    pub soft_cap: f32,
    pub max_bias: f32,
    pub position_bias: Option<RelativeBias>,
    /// Whether the architecture has attention sinks. Those that a file has are used in any case.
    pub sinks: bool,
    /// An output gate: the attention output is multiplied by this function of one more projection of the input.
    pub gate: Option<(Unary, GateSpan)>,
}

impl AttentionSpec {
    /// Attention without RoPE.
    pub fn of(layer: &Scope<'_>) -> Self {
        let hparams = layer.hparams;
        Self {
            n_embd: hparams.n_embd,
            n_head: layer.of(&hparams.n_head),
            n_head_kv: layer.of(&hparams.n_head_kv),
            head_dim_k: hparams.head_dim_k,
            head_dim_v: hparams.head_dim_v,
            fused: false,
            bias: Bias::Optional,
            output_bias: Bias::Unusual,
            output_name: "attn_output",
            clamp: 0.0,
            norm: None,
            rope: None,
            cached: true,
            rotated: false,
            swa: None,
            scale: None,
            soft_cap: 0.0,
            max_bias: 0.0,
            position_bias: None,
            sinks: false,
            gate: None,
        }
    }

    pub fn rotary(layer: &Scope<'_>, mode: RopeMode) -> Result<Self> {
        Ok(Self { rope: Some(Rope::load(layer, mode)?), ..Self::of(layer) })
    }

    /// With QK-norm on each head, before RoPE.
    pub fn normed(self, kind: NormKind) -> Self {
        Self { norm: Some((kind, QkNorm::Head)), ..self }
    }

    /// With a sigmoid output gate.
    pub fn gated(self, span: GateSpan) -> Self {
        Self { gate: Some((Unary::SIGMOID, span)), ..self }
    }

    /// If this is an SWA layer: with its sliding window, and the head sizes and RoPE that the file gives such layers.
    pub fn with_swa(self, layer: &Scope<'_>, swa: Option<Swa>, style: SwaRope) -> Result<Self> {
        if swa.is_none() {
            return Ok(self);
        }
        Ok(Self {
            swa,
            head_dim_k: layer.keys.or("attention.key_length_swa", self.head_dim_k)?,
            head_dim_v: layer.keys.or("attention.value_length_swa", self.head_dim_v)?,
            rope: self.rope.map(|rope| rope.for_swa(layer, style)).transpose()?,
            ..self
        })
    }

    /// Without RoPE, unless `has_rope`.
    pub fn rope_if(self, has_rope: bool) -> Self {
        Self { rope: if has_rope { self.rope } else { None }, ..self }
    }

    /// Only the SWA layers apply RoPE.
    pub fn rope_if_swa(self) -> Self {
        self.rope_if(self.swa.is_some())
    }

    /// The widths of the queries, keys and values.
    pub fn widths(&self) -> [usize; 3] {
        [self.n_head * self.head_dim_k, self.n_head_kv * self.head_dim_k, self.n_head_kv * self.head_dim_v]
    }

    fn check_heads(&self) -> Result<()> {
        let Self { n_head, n_head_kv, .. } = *self;
        ensure!(n_head_kv > 0 && n_head.is_multiple_of(n_head_kv), "{n_head} heads cannot share {n_head_kv} KV heads");
        Ok(())
    }

    /// Declares the layer's KV cache, and loads what attention needs between the projections.
    pub fn load_sdpa(&self, layer: &Scope<'_>) -> Result<Sdpa> {
        let Self { n_head, n_head_kv, head_dim_k, head_dim_v, rope, swa, soft_cap, max_bias, position_bias, .. } =
            *self;
        self.check_heads()?;
        let head_dim_v = (head_dim_v > 0).then_some(head_dim_v);
        let is_swa = swa.is_some();
        let rotation = if head_dim_v.is_some() || self.rotated { Rotation::IfQuantized } else { Rotation::Never };
        let cache = KvLayer {
            layer: layer.index(),
            is_swa,
            is_indexer: false,
            rotation,
            n_head_kv,
            head_dim_k,
            head_dim_v,
            rope,
        };
        let load_sinks = if self.sinks { Scope::optional } else { Scope::if_present };
        let sinks = load_sinks(layer, "attn_sinks.weight", [n_head])?;
        if let Some(sinks) = sinks {
            layer.shard_along(sinks, layer.attention_shards(), 0);
        }
        Ok(Sdpa {
            cache: self.cached.then(|| layer.kv_layer(cache)),
            swa,
            scale: self.scale.unwrap_or_else(|| (head_dim_k as f32).sqrt().recip()),
            soft_cap,
            max_bias,
            sinks,
            is_sparse: false,
            barrier: Barrier::Questions,
            distances: None,
            position_bias,
            cache_scales: [layer.if_present("attn_k.k_scale", [1])?, layer.if_present("attn_v.v_scale", [1])?],
        })
    }

    pub fn load(&self, layer: &Scope<'_>) -> Result<Attention> {
        // First, since the shapes that wrong counts lead to would hide the cause.
        self.check_heads()?;
        self.load_around(layer, Projections::load(layer, self.n_embd, self.widths(), self.bias, self.fused)?)
    }

    /// Loads all but the projections.
    pub fn load_around(&self, layer: &Scope<'_>, projections: Projections) -> Result<Attention> {
        let Self { n_embd, n_head, n_head_kv, head_dim_k, head_dim_v, clamp, mut rope, .. } = *self;
        let mut rows = <[Steps; 3]>::default();
        let mut each_head = <[Steps; 3]>::default();
        if clamp > 0.0 {
            for steps in &mut rows {
                steps.push(step(move |_, x| x.clamp(-clamp, clamp)));
            }
        }
        for (part, (name, count)) in [("attn_q_norm", n_head), ("attn_k_norm", n_head_kv)].into_iter().enumerate() {
            each_head[part].push(rope);
            match self.norm {
                None => {}
                Some((kind, QkNorm::Row)) => rows[part].push(kind.load(layer, name, count * head_dim_k)?),
                Some((kind, QkNorm::Head)) => each_head[part].prepend(kind.load(layer, name, head_dim_k)?),
                Some((kind, QkNorm::EachHead)) => {
                    each_head[part].prepend(kind.load_shaped(layer, name, [head_dim_k, count])?)
                }
                Some((kind, QkNorm::HeadAfterRope)) => {
                    let norm = kind.load(layer, name, head_dim_k)?;
                    rope = rope.map(|rope| Rope { key_gain: norm.weight, ..rope });
                    each_head[part].push(norm);
                }
            }
        }
        let load_gate = |(function, span)| {
            let usual = if span == GateSpan::Head { n_head } else { n_head * head_dim_v };
            let len = layer
                .shape("attn_gate.weight")
                .map(|shape| shape[1])
                .filter(|&len| len == n_head || len == n_head * head_dim_v);
            let matrix = Linear::load(layer, "attn_gate", [n_embd, len.unwrap_or(usual)], Bias::Never)?;
            let matrix = matrix.shard_rows(layer, layer.attention_shards());
            anyhow::Ok((matrix, step(move |_, x| x.unary(function))).boxed())
        };
        Ok(Attention {
            projections,
            rows,
            head_dims: [head_dim_k, head_dim_k, head_dim_v],
            head_steps: each_head,
            sdpa: Self { rope, ..*self }.load_sdpa(layer)?,
            attn_out_steps: Steps::default(),
            gate: self.gate.map(load_gate).transpose()?,
            output: Linear::load(layer, self.output_name, [n_head * head_dim_v, n_embd], self.output_bias)?
                .shard_columns(layer, layer.attention_shards(), n_head_kv),
        })
    }

    /// Attention whose keys and values come from the encoder.
    pub fn load_cross(&self, layer: &Scope<'_>) -> Result<CrossAttention> {
        layer.require_encoder_output();
        let Attention { projections, head_dims, sdpa, output, .. } = Self { cached: false, ..*self }.load(layer)?;
        let Projections::Split(matrices) = projections else { bail!("cross-attention cannot have a fused matrix") };
        Ok(CrossAttention { matrices, head_dims, sdpa, output })
    }
}

/// Its arrays are for the queries, keys and values. An architecture may add steps of its own.
pub struct Attention {
    pub projections: Projections,
    /// Applied to `[n_head * head_dim, n_tokens]`.
    pub rows: [Steps; 3],
    pub head_dims: [usize; 3],
    /// Applied to `[head_dim, n_head, n_tokens]`.
    pub head_steps: [Steps; 3],
    pub sdpa: Sdpa,
    /// Applied to the attention output, before the gate.
    pub attn_out_steps: Steps,
    /// The output gate: from the block's input to a factor for each element, or for each head.
    pub gate: Option<Box<dyn Block>>,
    pub output: Linear,
}

impl Attention {
    /// From one projection's result to the heads that are attended with.
    pub fn prepare<'g>(&self, builder: &GraphBuilder<'g>, part: usize, projected: Tensor<'g>) -> Tensor<'g> {
        let name = ["Qcur", "Kcur", "Vcur"][part];
        let rows = self.rows[part].forward(builder, builder.name(projected, name));
        builder.name(self.head_steps[part].forward(builder, rows.unflatten(0, self.head_dims[part])), name)
    }

    /// Writes the K and V of `x` to the KV cache, without attending.
    pub fn store<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) {
        let [_, k, v] = self.projections.apply(builder, x);
        self.sdpa.store(builder, [self.prepare(builder, 1, k), self.prepare(builder, 2, v)]);
    }

    /// All that follows the projections of `x`.
    pub fn attend<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>, projected: [Tensor<'g>; 3]) -> Tensor<'g> {
        self.finish(
            builder,
            x,
            self.sdpa.attend(builder, [0, 1, 2].map(|part| self.prepare(builder, part, projected[part]))),
        )
    }

    /// The output gate and the output projection.
    pub fn finish<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>, attn_out: Tensor<'g>) -> Tensor<'g> {
        let attn_out = self.attn_out_steps.forward(builder, attn_out);
        let attn_out = self.gate.as_ref().map_or(attn_out, |gate| apply_gate(attn_out, gate.forward(builder, x)));
        builder.name(self.output.forward(builder, attn_out), "attn_out")
    }
}

/// Multiplies each row by a row of factors, each of which covers an equal part of it.
pub fn apply_gate<'g>(attn_out: Tensor<'g>, factors: Tensor<'g>) -> Tensor<'g> {
    match attn_out.dim(0) / factors.dim(0).max(1) {
        1 => attn_out * factors,
        len => (attn_out.unflatten(0, len) * factors.unflatten(0, 1)).flatten_rows(),
    }
}

impl Block for Attention {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.attend(builder, x, self.projections.apply(builder, x))
    }
}

pub struct CrossAttention {
    matrices: [Linear; 3],
    head_dims: [usize; 3],
    sdpa: Sdpa,
    output: Linear,
}

impl Block for CrossAttention {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let shape = [x.dim(0), builder.key.n_encoded];
        let encoded = builder.input("inp_cross_embd", shape, |source, out| out.copy_from_slice(&source.encoded.rows));
        let [q, k, v] = &self.matrices;
        let [k, v] = Linear::apply_all([k, v], builder, encoded, None);
        let projected = [q.forward(builder, x), k, v];
        let qkv = [0, 1, 2].map(|part| projected[part].unflatten(0, self.head_dims[part]));
        builder.name(self.output.forward(builder, self.sdpa.attend_to_encoder(builder, qkv)), "cross_attn_out")
    }
}

/// A sigmoid output gate with `len` factors.
pub fn sigmoid_gate(layer: &Scope<'_>, len: usize) -> Result<Box<dyn Block>> {
    let matrix =
        Linear::plain(layer, "attn_gate", [layer.hparams.n_embd, len])?.shard_rows(layer, layer.attention_shards());
    Ok((matrix, activation(Unary::SIGMOID)).boxed())
}
