//! Rotary position embeddings.

use anyhow::Result;
use ggml_abi::{GGML_ROPE_TYPE_IMROPE, GGML_ROPE_TYPE_MROPE, GGML_ROPE_TYPE_NEOX, GGML_ROPE_TYPE_NORMAL};
use ggml_client::{RopeParams, Tensor};

use super::Block;
use crate::{Pass, RopeOptions, RopeScaling, Scope, Weight, Window};

/// Which elements of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum RopeMode {
    Adjacent = GGML_ROPE_TYPE_NORMAL,
    /// Each element of the first half with its twin in the second, as in GPT-NeoX.
    Halves = GGML_ROPE_TYPE_NEOX,
    /// M-RoPE: halves, in sections that follow time, height and width.
    Sections = GGML_ROPE_TYPE_MROPE,
    InterleavedSections = GGML_ROPE_TYPE_IMROPE,
}

/// As a block, it turns `[head size, heads, entries]`.
#[derive(Clone, Copy)]
pub struct Rope {
    pub mode: RopeMode,
    /// How many elements of a head turn, and how many come before them.
    pub dims: usize,
    pub offset: usize,
    pub sections: [i32; 4],
    /// This layer's own base and scale, in place of the context's.
    pub frequencies: Option<(f32, f32)>,
    /// Divisors of the frequencies: for a context within the one that the model first had, and for a longer one.
    pub factors: [Option<Weight>; 2],
}

impl Rope {
    pub fn load(layer: &Scope<'_>, mode: RopeMode) -> Result<Self> {
        let (dims, shared) = (layer.dims.rope_dims, layer.shared());
        layer.declare(|traits| traits.rope_mode = Some(mode as i32));
        let long = layer.dims.rope_scaling == RopeScaling::LongRope || shared.has("rope_factors_long.weight");
        let names =
            if long { ["rope_factors_short.weight", "rope_factors_long.weight"] } else { ["rope_freqs.weight"; 2] };
        let factors = [shared.if_present(names[0], [dims / 2])?, shared.if_present(names[1], [dims / 2])?];
        let listed = layer.keys.list("rope.dimension_sections")?.unwrap_or_default();
        let sections = std::array::from_fn(|at| listed.get(at).copied().unwrap_or(0));
        Ok(Self { mode, dims, offset: 0, sections, frequencies: None, factors })
    }

    /// In a layer with a window: the base that the file gives such layers, and no stretching.
    pub fn for_window(self, layer: &Scope<'_>, window: Option<Window>) -> Result<Self> {
        let (base, dims) =
            (layer.keys.or("rope.freq_base_swa", 10000.0)?, layer.keys.or("rope.dimension_count_swa", self.dims)?);
        Ok(if window.is_some() { Self { frequencies: Some((base, 1.0)), dims, ..self } } else { self })
    }

    fn params<'g>(&self, pass: &Pass<'g>) -> RopeParams<'g> {
        let RopeOptions { base, scale, original_context, extrapolation, magnitude, beta_fast, beta_slow } =
            pass.options.rope;
        let (base, scale) = self.frequencies.unwrap_or((base, scale));
        let stretched = pass.options.sequence_room > original_context as usize;
        let factors = self.factors[usize::from(stretched)].map(|factors| pass.weight(factors));
        let (mode, Self { dims, offset, sections, .. }) = (self.mode as i32, *self);
        RopeParams {
            mode,
            dims,
            offset,
            sections,
            factors,
            base,
            scale,
            original_context,
            extrapolation,
            magnitude,
            beta_fast,
            beta_slow,
        }
    }

    /// Turns keys that were turned before by a further number of positions each.
    pub fn shift<'g>(&self, pass: &Pass<'g>, keys: Tensor<'g>, steps: Tensor<'g>) -> Tensor<'g> {
        let params = self.params(pass);
        // The keys have their magnitude already, so cancel the one that YaRN's kernel adds.
        let added = if params.extrapolation == 0.0 { 1.0 } else { 1.0 + 0.1 * params.scale.recip().ln() };
        keys.rope(steps, &RopeParams { magnitude: added.recip(), ..params })
    }
}

impl Block for Rope {
    fn forward<'g>(&self, pass: &Pass<'g>, x: Tensor<'g>) -> Tensor<'g> {
        if self.dims == 0 { x } else { x.rope(pass.positions(), &self.params(pass)) }
    }
}
