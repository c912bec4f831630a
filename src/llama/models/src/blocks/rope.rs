//! Rotary position embeddings (RoPE), and other uses of a query's position.

use anyhow::{Result, bail};
use ggml_abi::{GGML_ROPE_TYPE_IMROPE, GGML_ROPE_TYPE_MROPE, GGML_ROPE_TYPE_NEOX, GGML_ROPE_TYPE_NORMAL};
use ggml_client::{RopeParams, Tensor};

use super::Block;
use crate::{GraphBuilder, RopeOptions, Scope, Weight};

/// Which elements of a head rotate as a pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum RopeMode {
    Normal = GGML_ROPE_TYPE_NORMAL,
    /// Each element of the first half with its twin in the second, as in GPT-NeoX.
    Neox = GGML_ROPE_TYPE_NEOX,
    /// M-RoPE: as `Neox`, in sections that follow time, height and width.
    MRope = GGML_ROPE_TYPE_MROPE,
    IMRope = GGML_ROPE_TYPE_IMROPE,
}

fn sections(scope: &Scope<'_>) -> Result<[i32; 4]> {
    let listed = scope.keys.list("rope.dimension_sections")?.unwrap_or_default();
    Ok(std::array::from_fn(|at| listed.get(at).copied().unwrap_or(0)))
}

impl RopeMode {
    /// M-RoPE if the file has sections for it, as vision models do, and otherwise this mode.
    pub fn or_mrope(self, model: &Scope<'_>) -> Result<Self> {
        Ok(if sections(model)?[..2].iter().all(|&pairs| pairs > 0) { Self::MRope } else { self })
    }
}

/// RoPE in the SWA layers. All but the first take the frequency base that the file gives such layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SwaRope {
    /// Like any other layer.
    Same,
    /// With no frequency scaling, and by default a base of 10,000.
    Local,
    /// Scaled as in training, whatever the context asks.
    Trained,
    /// With no frequency scaling and no YaRN.
    Plain,
}

/// As a block, it rotates `[head_dim, n_head, n_tokens]`.
#[derive(Clone, Copy)]
pub struct Rope {
    pub mode: RopeMode,
    /// How many elements of a head rotate, and how many come before them.
    pub n_rot: usize,
    pub offset: usize,
    pub sections: [i32; 4],
    /// This layer's own, in place of the context's.
    pub base: Option<f32>,
    pub scale: Option<f32>,
    pub yarn: bool,
    /// Divisors of the frequencies: for a context within the one that the model first had, and for a longer one.
    pub factors: [Option<Weight>; 2],
    /// What keys are multiplied by after RoPE, which a K-shift must undo first.
    pub key_gain: Option<Weight>,
}

impl Rope {
    pub fn load(layer: &Scope<'_>, mode: RopeMode) -> Result<Self> {
        let n_rot = layer.hparams.n_rot;
        let shared = layer.shared();
        let zyxt_order = match layer.keys.optional::<String>("rope.section_order")?.as_deref() {
            None | Some("tyxz") => false,
            Some("zyxt") if mode as i32 & GGML_ROPE_TYPE_MROPE != 0 => true,
            Some(other) => bail!("this model's RoPE sections cannot be in the order '{other}'"),
        };
        layer.set_rope_mode(mode as i32, zyxt_order);
        let load = |name| shared.shape(name).map(|[len, ..]| shared.weight(name, [len])).transpose();
        let common = load("rope_freqs.weight")?;
        let short = load("rope_factors_short.weight")?;
        let long = load("rope_factors_long.weight")?;
        let sections = sections(layer)?;
        let factors = [common.or(short), common.or(long)];
        Ok(Self { mode, n_rot, offset: 0, sections, base: None, scale: None, yarn: true, factors, key_gain: None })
    }

    /// With no frequency scaling of any kind.
    pub fn plain(self) -> Self {
        Self { scale: Some(1.0), yarn: false, factors: [None; 2], ..self }
    }

    pub fn for_swa(self, layer: &Scope<'_>, style: SwaRope) -> Result<Self> {
        let own = layer.keys.optional("rope.freq_base_swa")?;
        let n_rot = layer.keys.or("rope.dimension_count_swa", self.n_rot)?;
        let base = own.or(Some(layer.hparams.rope_freq_base));
        let rope = Self { n_rot, ..self };
        Ok(match style {
            SwaRope::Same => rope,
            SwaRope::Local => Self { base: own.or(Some(10000.0)), scale: Some(1.0), factors: [None; 2], ..rope },
            SwaRope::Trained => Self { base, scale: Some(layer.hparams.rope_freq_scale), ..rope },
            SwaRope::Plain => Self { base, ..rope.plain() },
        })
    }

    fn params(&self, options: RopeOptions) -> RopeParams {
        let (ext_factor, attn_factor) = if self.yarn { (options.ext_factor, options.attn_factor) } else { (0.0, 1.0) };
        RopeParams {
            n_dims: self.n_rot,
            mode: self.mode as i32,
            untruncated: false,
            n_ctx_orig: options.n_ctx_orig.try_into().unwrap_or(i32::MAX),
            freq_base: self.base.unwrap_or(options.freq_base),
            freq_scale: self.scale.unwrap_or(options.freq_scale),
            ext_factor,
            attn_factor,
            beta_fast: options.beta_fast,
            beta_slow: options.beta_slow,
            sections: self.sections,
            offset: self.offset,
        }
    }

    fn freq_factors<'g>(&self, builder: &GraphBuilder<'g>) -> Option<Tensor<'g>> {
        let is_long = builder.options.n_ctx_seq > builder.options.rope.n_ctx_orig as usize;
        self.factors[usize::from(is_long)].map(|factors| builder.weight(factors))
    }

    /// Rotates `[head_dim, n_head, n_tokens]` by other positions than the batch's own.
    pub fn rotate<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>, positions: Tensor<'g>) -> Tensor<'g> {
        x.rope(positions, self.freq_factors(builder), self.params(builder.options.rope))
    }

    /// The K-shift: rotates keys that are already in the KV cache by a further number of positions each.
    pub fn shift<'g>(&self, builder: &GraphBuilder<'g>, keys: Tensor<'g>, deltas: Tensor<'g>) -> Tensor<'g> {
        let params = self.params(builder.options.rope);
        let factors = self.freq_factors(builder);
        let gain = self.key_gain.map(|gain| builder.weight(gain));
        // The keys have their magnitude already, so cancel the one that YaRN's kernel adds.
        let added = if params.ext_factor == 0.0 { 1.0 } else { 1.0 + 0.1 * params.freq_scale.recip().ln() };
        let keys = gain.map_or(keys, |gain| keys / gain);
        let rotated = keys.rope(deltas, factors, RopeParams { attn_factor: added.recip(), ..params });
        gain.map_or(rotated, |gain| rotated * gain)
    }
}

impl Block for Rope {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        if self.n_rot == 0 { x } else { self.rotate(builder, x, builder.positions()) }
    }
}

/// A factor for queries that grows with their position, so that attention stays sharp in a long context.
#[derive(Clone, Copy)]
pub struct Temperature {
    pub scale: f32,
    /// The positions in one step of the growth.
    pub length: usize,
    /// Added to each position.
    pub offset: f32,
    /// Grows as a power of the position, and not by the logarithm of the whole steps.
    pub smooth: bool,
}

impl Temperature {
    /// `None` unless the file gives a scale. Without a length, a step is `n_ctx_orig`.
    pub fn load(model: &Scope<'_>) -> Result<Option<Self>> {
        let scale = model.keys.or("attention.temperature_scale", 0.0)?;
        let length = model.keys.or("attention.temperature_length", model.hparams.n_ctx_orig)?;
        Ok((scale != 0.0).then_some(Self { scale, length, offset: 0.0, smooth: false }))
    }

    fn factor(self, position: i32) -> f32 {
        let steps = (position as f32 + self.offset) / self.length.max(1) as f32;
        if self.smooth { (1.0 + steps).powf(self.scale) } else { 1.0 + self.scale * steps.floor().ln_1p() }
    }
}

impl Block for Temperature {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let temperature = *self;
        let factors = builder.per_token("attn_scale", move |token| temperature.factor(token.positions[0]));
        x * factors.reshape([1, 1, builder.n_tokens()])
    }
}
