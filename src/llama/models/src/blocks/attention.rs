//! The attention block: projections, norms and positions around [`Scores`].

use anyhow::{Result, ensure};
use ggml_client::Tensor;

use super::{Bias, Block, Linear, Norm, NormKind, RelativeBias, Rope, Scores};
use crate::{CacheLayer, Pass, Scope, Weight, Window};

/// Which layers have a window.
pub struct Windows(Vec<Option<Window>>);

impl Windows {
    /// Unless the file has its own pattern, every `period`th layer sees all and the others a window.
    pub fn load(model: &Scope<'_>, kind: fn(usize) -> Window, period: usize) -> Result<Self> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let window = model.keys.optional("attention.sliding_window")?.filter(|&size| size > 0).map(kind);
        model.declare(|traits| traits.window = window);
        let windowed: Vec<bool> = match model.keys.list(PATTERN)? {
            Some(listed) => listed,
            None => {
                let period = model.keys.or(PATTERN, period)?;
                (1..=model.dims.layers).map(|count| !count.is_multiple_of(period)).collect()
            }
        };
        Ok(Self(windowed.into_iter().map(|windowed| window.filter(|_| windowed)).collect()))
    }

    pub fn at(&self, layer: &Scope<'_>) -> Option<Window> {
        self.0.get(layer.index()).copied().flatten()
    }
}

/// The matrices that give queries, keys and values, in either of the forms that files have.
pub enum Projections {
    Split([Linear; 3]),
    /// One matrix. Some files still have a bias for each part.
    Fused {
        matrix: Linear,
        widths: [usize; 3],
        biases: [Option<Weight>; 3],
    },
}

impl Projections {
    const NAMES: [&str; 3] = ["attn_q", "attn_k", "attn_v"];

    pub fn load(layer: &Scope<'_>, input: usize, widths: [usize; 3], bias: Bias, prefer_fused: bool) -> Result<Self> {
        if layer.has("attn_qkv.weight") || prefer_fused && !layer.has("attn_q.weight") {
            let fused_bias = if layer.has("attn_q.bias") { Bias::Unusual } else { bias };
            let matrix = Linear::load(layer, "attn_qkv", [input, widths.iter().sum()], fused_bias)?;
            let [q, k, v] = [0, 1, 2].map(|part| Bias::Unusual.load(layer, Self::NAMES[part], [widths[part]]));
            return Ok(Self::Fused { matrix, widths, biases: [q?, k?, v?] });
        }
        let [q, k, v] = [0, 1, 2].map(|part| Linear::load(layer, Self::NAMES[part], [input, widths[part]], bias));
        Ok(Self::Split([q?, k?, v?]))
    }

    /// Each is `[its width, entries]`.
    pub fn apply<'g>(&self, pass: &Pass<'g>, x: Tensor<'g>) -> [Tensor<'g>; 3] {
        match self {
            Self::Split(matrices) => Linear::apply_all(matrices.each_ref(), pass, x, None),
            Self::Fused { matrix, widths, biases } => {
                let all = pass.name(matrix.forward(pass, x), "wqkv");
                [0, 1, 2].map(|part| {
                    let own = all.narrow(0, widths[..part].iter().sum(), widths[part]);
                    biases[part].map_or(own, |bias| own + pass.weight(bias))
                })
            }
        }
    }
}

#[derive(Clone)]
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
    /// A norm for each head of the queries and of the keys, before they turn.
    pub head_norm: Option<NormKind>,
    pub rope: Option<Rope>,
    /// Whether keys and values are kept for later batches.
    pub cached: bool,
    pub window: Option<Window>,
    /// The factor of the scores, if it is not one over the root of the key size.
    pub scale: Option<f32>,
    pub soft_cap: f32,
    pub max_bias: f32,
    pub position_bias: Option<RelativeBias>,
}

impl AttentionSpec {
    pub fn of(layer: &Scope<'_>) -> Self {
        let dims = layer.dims;
        Self {
            width: dims.width,
            heads: layer.of(&dims.heads),
            kv_heads: layer.of(&dims.kv_heads),
            key_size: dims.key_size,
            value_size: dims.value_size,
            fused: false,
            bias: Bias::Optional,
            output_bias: Bias::Unusual,
            output_name: "attn_output",
            head_norm: None,
            rope: None,
            cached: true,
            window: None,
            scale: None,
            soft_cap: 0.0,
            max_bias: 0.0,
            position_bias: None,
        }
    }

    /// Declares the cache, and loads what attention needs between the projections.
    pub fn load_scores(&self, layer: &Scope<'_>) -> Result<Scores> {
        let Self { heads, kv_heads, key_size, value_size, rope, window, soft_cap, max_bias, position_bias, .. } = *self;
        ensure!(kv_heads > 0 && heads.is_multiple_of(kv_heads), "{heads} heads cannot share {kv_heads} key heads");
        let (value_size, windowed) = (Some(value_size), window.is_some());
        let cache = CacheLayer { layer: layer.index(), windowed, heads: kv_heads, key_size, value_size, rope };
        Ok(Scores {
            cache: self.cached.then(|| layer.cache(cache)),
            window,
            scale: self.scale.unwrap_or_else(|| (key_size as f32).sqrt().recip()),
            soft_cap,
            max_bias,
            sinks: layer.if_present("attn_sinks.weight", [heads])?,
            position_bias,
            cache_scales: [layer.if_present("attn_k.k_scale", [1])?, layer.if_present("attn_v.v_scale", [1])?],
        })
    }

    pub fn load(&self, layer: &Scope<'_>) -> Result<Attention> {
        let Self { width, heads, kv_heads, key_size, value_size, rope, .. } = *self;
        let widths = [heads * key_size, kv_heads * key_size, kv_heads * value_size];
        let head_norm = |name| self.head_norm.map(|kind| kind.load(layer, name, key_size)).transpose();
        Ok(Attention {
            scores: self.load_scores(layer)?,
            projections: Projections::load(layer, width, widths, self.bias, self.fused)?,
            head_sizes: [key_size, key_size, value_size],
            head_norms: [head_norm("attn_q_norm")?, head_norm("attn_k_norm")?],
            rope,
            output: Linear::load(layer, self.output_name, [heads * value_size, width], self.output_bias)?,
        })
    }

    /// Attention whose keys and values come from the encoder.
    pub fn load_cross(&self, layer: &Scope<'_>) -> Result<CrossAttention> {
        layer.declare(|traits| traits.cross_attention = true);
        let Attention { projections, head_sizes, scores, output, .. } =
            Self { cached: false, ..self.clone() }.load(layer)?;
        let Projections::Split(matrices) = projections else {
            anyhow::bail!("cross-attention cannot have a fused matrix")
        };
        Ok(CrossAttention { matrices, head_sizes, scores, output })
    }
}

pub struct Attention {
    pub projections: Projections,
    pub head_sizes: [usize; 3],
    /// For the queries and the keys.
    pub head_norms: [Option<Norm>; 2],
    pub rope: Option<Rope>,
    pub scores: Scores,
    pub output: Linear,
}

impl Attention {
    /// The queries, keys and values that are attended with, each `[head size, heads, entries]`.
    pub fn heads<'g>(&self, pass: &Pass<'g>, x: Tensor<'g>) -> [Tensor<'g>; 3] {
        let projected = self.projections.apply(pass, x);
        [0, 1, 2].map(|part| {
            let name = ["Qcur", "Kcur", "Vcur"][part];
            let heads = pass.name(projected[part], name).unflatten(0, self.head_sizes[part]);
            let turned = self.head_norms.get(part).map(|norm| self.rope.forward(pass, norm.forward(pass, heads)));
            pass.name(turned.unwrap_or(heads), name)
        })
    }
}

impl Block for Attention {
    fn forward<'g>(&self, pass: &Pass<'g>, x: Tensor<'g>) -> Tensor<'g> {
        pass.name(self.output.forward(pass, self.scores.attend(pass, self.heads(pass, x))), "attn_out")
    }
}

pub struct CrossAttention {
    matrices: [Linear; 3],
    head_sizes: [usize; 3],
    scores: Scores,
    output: Linear,
}

impl Block for CrossAttention {
    fn forward<'g>(&self, pass: &Pass<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let shape = [x.dim(0), pass.outline.n_encoded];
        let encoded = pass.input("inp_cross_embd", shape, |step, out| out.copy_from_slice(&step.encoded.rows));
        let [q, k, v] = &self.matrices;
        let [k, v] = Linear::apply_all([k, v], pass, encoded, None);
        let projected = [q.forward(pass, x), k, v];
        let heads = [0, 1, 2].map(|part| projected[part].unflatten(0, self.head_sizes[part]));
        pass.name(self.output.forward(pass, self.scores.attend_to_encoder(pass, heads)), "cross_attn_out")
    }
}
