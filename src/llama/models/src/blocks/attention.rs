//! The attention block: projections, norms and positions around [`Scores`].

use anyhow::{Result, bail, ensure};
use ggml_client::{Tensor, Unary};

use super::{
    Barrier, Bias, Block, Linear, NormKind, Projections, RelativeBias, Rope, RopeMode, Scores, Steps, WindowRope, step,
};
use crate::{GraphBuilder, KvLayer, Rotation, Scope, Swa};

/// What the norms of queries and keys cover.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormSpan {
    /// Each head, with weights that all heads share.
    Head,
    /// The same, after the heads have turned.
    TurnedHead,
    /// Each head, with weights of its own.
    EachHead,
    /// All heads together.
    Row,
}

/// What one value of a gate on the mixed values covers. A file may have either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateSpan {
    Element,
    Head,
}

#[derive(Clone, Copy)]
pub struct AttentionSpec {
    pub width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// Whether the architecture's own form is one matrix. A file may have either.
    pub fused: bool,
    pub bias: Bias,
    pub output_bias: Bias,
    pub output_name: &'static str,
    /// The limit of the projections' results, or 0.
    pub clamp: f32,
    /// A norm for the queries, and one for the keys.
    pub norm: Option<(NormKind, NormSpan)>,
    pub rope: Option<Rope>,
    /// Whether keys and values are kept for later batches.
    pub cached: bool,
    /// Whether keys that serve as values too are rotated in a quantized cache. Others always are.
    pub rotated: bool,
    pub window: Option<Swa>,
    /// The factor of the scores, if it is not one over the root of the key size.
    pub scale: Option<f32>,
    pub soft_cap: f32,
    pub max_bias: f32,
    pub position_bias: Option<RelativeBias>,
    /// Whether the architecture has sinks. Those that a file has are used in any case.
    pub sinks: bool,
    /// The mixed values are multiplied by this function of one more projection of the input.
    pub gate: Option<(Unary, GateSpan)>,
}

impl AttentionSpec {
    /// Attention that knows nothing of positions.
    pub fn of(layer: &Scope<'_>) -> Self {
        let dims = layer.hparams;
        Self {
            width: dims.n_embd,
            heads: layer.of(&dims.n_head),
            kv_heads: layer.of(&dims.n_head_kv),
            key_size: dims.head_dim_k,
            value_size: dims.head_dim_v,
            fused: false,
            bias: Bias::Optional,
            output_bias: Bias::Unusual,
            output_name: "attn_output",
            clamp: 0.0,
            norm: None,
            rope: None,
            cached: true,
            rotated: false,
            window: None,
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

    /// With a norm on each head of the queries and keys, before they turn.
    pub fn normed(self, kind: NormKind) -> Self {
        Self { norm: Some((kind, NormSpan::Head)), ..self }
    }

    /// With a sigmoid gate on the mixed values.
    pub fn gated(self, span: GateSpan) -> Self {
        Self { gate: Some((Unary::SIGMOID, span)), ..self }
    }

    /// In a layer with a window: with that, and the sizes and RoPE that the file gives such layers.
    pub fn within(self, layer: &Scope<'_>, window: Option<Swa>, style: WindowRope) -> Result<Self> {
        if window.is_none() {
            return Ok(self);
        }
        Ok(Self {
            window,
            key_size: layer.keys.or("attention.key_length_swa", self.key_size)?,
            value_size: layer.keys.or("attention.value_length_swa", self.value_size)?,
            rope: self.rope.map(|rope| rope.in_window(layer, style)).transpose()?,
            ..self
        })
    }

    /// Without RoPE, unless `turns`.
    pub fn turning_if(self, turns: bool) -> Self {
        Self { rope: self.rope.filter(|_| turns), ..self }
    }

    /// Without RoPE, unless the layer has a window.
    pub fn turning_in_windows(self) -> Self {
        Self { rope: self.rope.filter(|_| self.window.is_some()), ..self }
    }

    /// The widths of the queries, keys and values.
    pub fn widths(&self) -> [usize; 3] {
        [self.heads * self.key_size, self.kv_heads * self.key_size, self.kv_heads * self.value_size]
    }

    fn check_heads(&self) -> Result<()> {
        let Self { heads, kv_heads, .. } = *self;
        ensure!(kv_heads > 0 && heads.is_multiple_of(kv_heads), "{heads} heads cannot share {kv_heads} key heads");
        Ok(())
    }

    /// Declares the cache, and loads what attention needs between the projections.
    pub fn load_scores(&self, layer: &Scope<'_>) -> Result<Scores> {
        let Self { heads, kv_heads, key_size, value_size, rope, window, soft_cap, max_bias, position_bias, .. } = *self;
        self.check_heads()?;
        let (value_size, windowed) = ((value_size > 0).then_some(value_size), window.is_some());
        let rotation = if value_size.is_some() || self.rotated { Rotation::IfQuantized } else { Rotation::Never };
        let cache = KvLayer {
            layer: layer.index(),
            is_swa: windowed,
            is_indexer: false,
            rotation,
            n_head_kv: kv_heads,
            head_dim_k: key_size,
            head_dim_v: value_size,
            rope,
        };
        let sinks = if self.sinks { Scope::optional } else { Scope::if_present };
        Ok(Scores {
            cache: self.cached.then(|| layer.cache(cache)),
            window,
            scale: self.scale.unwrap_or_else(|| (key_size as f32).sqrt().recip()),
            soft_cap,
            max_bias,
            sinks: sinks(layer, "attn_sinks.weight", [heads])?,
            selective: false,
            barrier: Barrier::Questions,
            distances: None,
            position_bias,
            cache_scales: [layer.if_present("attn_k.k_scale", [1])?, layer.if_present("attn_v.v_scale", [1])?],
        })
    }

    pub fn load(&self, layer: &Scope<'_>) -> Result<Attention> {
        // First, since the shapes that wrong counts lead to would hide the cause.
        self.check_heads()?;
        self.load_around(layer, Projections::load(layer, self.width, self.widths(), self.bias, self.fused)?)
    }

    /// Loads all but the projections.
    pub fn load_around(&self, layer: &Scope<'_>, projections: Projections) -> Result<Attention> {
        let Self { width, heads, kv_heads, key_size, value_size, clamp, mut rope, .. } = *self;
        let (mut rows, mut each_head): ([Steps; 3], [Steps; 3]) = Default::default();
        if clamp > 0.0 {
            rows.iter_mut().for_each(|steps| steps.push(step(move |_, x| x.clamp(-clamp, clamp))));
        }
        for (part, (name, count)) in [("attn_q_norm", heads), ("attn_k_norm", kv_heads)].into_iter().enumerate() {
            each_head[part].push(rope);
            match self.norm {
                None => {}
                Some((kind, NormSpan::Row)) => rows[part].push(kind.load(layer, name, count * key_size)?),
                Some((kind, NormSpan::Head)) => each_head[part].prepend(kind.load(layer, name, key_size)?),
                Some((kind, NormSpan::EachHead)) => {
                    each_head[part].prepend(kind.load_shaped(layer, name, [key_size, count])?)
                }
                Some((kind, NormSpan::TurnedHead)) => {
                    let norm = kind.load(layer, name, key_size)?;
                    rope = rope.map(|rope| Rope { key_gain: norm.weight, ..rope });
                    each_head[part].push(norm);
                }
            }
        }
        let load_gate = |(function, span)| {
            let usual = if span == GateSpan::Head { heads } else { heads * value_size };
            let len = layer
                .shape("attn_gate.weight")
                .map(|shape| shape[1])
                .filter(|&len| len == heads || len == heads * value_size);
            let matrix = Linear::load(layer, "attn_gate", [width, len.unwrap_or(usual)], Bias::Never)?;
            anyhow::Ok((matrix, step(move |_, x| x.unary(function))).boxed())
        };
        Ok(Attention {
            projections,
            rows,
            head_sizes: [key_size, key_size, value_size],
            heads: each_head,
            scores: Self { rope, ..*self }.load_scores(layer)?,
            mixed: Steps::default(),
            gate: self.gate.map(load_gate).transpose()?,
            output: Linear::load(layer, self.output_name, [heads * value_size, width], self.output_bias)?,
        })
    }

    /// Attention whose keys and values come from the encoder.
    pub fn load_cross(&self, layer: &Scope<'_>) -> Result<CrossAttention> {
        layer.require_encoder_output();
        let Attention { projections, head_sizes, scores, output, .. } = Self { cached: false, ..*self }.load(layer)?;
        let Projections::Split(matrices) = projections else { bail!("cross-attention cannot have a fused matrix") };
        Ok(CrossAttention { matrices, head_sizes, scores, output })
    }
}

/// Its arrays are for the queries, keys and values. An architecture may add steps of its own.
pub struct Attention {
    pub projections: Projections,
    /// Applied to `[heads * head size, entries]`.
    pub rows: [Steps; 3],
    pub head_sizes: [usize; 3],
    /// Applied to `[head size, heads, entries]`.
    pub heads: [Steps; 3],
    pub scores: Scores,
    /// Applied to the mixed values, before the gate.
    pub mixed: Steps,
    /// From the block's input to a factor for each mixed value, or for each head.
    pub gate: Option<Box<dyn Block>>,
    pub output: Linear,
}

impl Attention {
    /// From one projection's result to the heads that are attended with.
    pub fn prepare<'g>(&self, pass: &GraphBuilder<'g>, part: usize, projected: Tensor<'g>) -> Tensor<'g> {
        let name = ["Qcur", "Kcur", "Vcur"][part];
        let rows = self.rows[part].forward(pass, pass.name(projected, name));
        pass.name(self.heads[part].forward(pass, rows.unflatten(0, self.head_sizes[part])), name)
    }

    /// Keeps the keys and values of `x`, which has no queries.
    pub fn store<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) {
        let [_, k, v] = self.projections.apply(pass, x);
        self.scores.store(pass, [self.prepare(pass, 1, k), self.prepare(pass, 2, v)]);
    }

    /// All that follows the projections of `x`.
    pub fn attend<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, projected: [Tensor<'g>; 3]) -> Tensor<'g> {
        self.finish(pass, x, self.scores.attend(pass, [0, 1, 2].map(|part| self.prepare(pass, part, projected[part]))))
    }

    /// All that follows the mixing of the values.
    pub fn finish<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, mixed: Tensor<'g>) -> Tensor<'g> {
        let mixed = self.mixed.forward(pass, mixed);
        let mixed = self.gate.as_ref().map_or(mixed, |gate| apply_gate(mixed, gate.forward(pass, x)));
        pass.name(self.output.forward(pass, mixed), "attn_out")
    }
}

/// Multiplies each row by a row of factors, each of which covers an equal run of it.
pub fn apply_gate<'g>(mixed: Tensor<'g>, factors: Tensor<'g>) -> Tensor<'g> {
    match mixed.dim(0) / factors.dim(0).max(1) {
        1 => mixed * factors,
        run => (mixed.unflatten(0, run) * factors.unflatten(0, 1)).flatten_rows(),
    }
}

impl Block for Attention {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.attend(pass, x, self.projections.apply(pass, x))
    }
}

pub struct CrossAttention {
    matrices: [Linear; 3],
    head_sizes: [usize; 3],
    scores: Scores,
    output: Linear,
}

impl Block for CrossAttention {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let shape = [x.dim(0), pass.key.n_encoded];
        let encoded = pass.input("inp_cross_embd", shape, |step, out| out.copy_from_slice(&step.encoded.rows));
        let [q, k, v] = &self.matrices;
        let [k, v] = Linear::apply_all([k, v], pass, encoded, None);
        let projected = [q.forward(pass, x), k, v];
        let heads = [0, 1, 2].map(|part| projected[part].unflatten(0, self.head_sizes[part]));
        pass.name(self.output.forward(pass, self.scores.attend_to_encoder(pass, heads)), "cross_attn_out")
    }
}
