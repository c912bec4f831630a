//! RoPE's settings, from what a model was trained with and what a context asks for.

use anyhow::Result;

use crate::{Hparams, Keys, RopeScaling, Traits, YarnMscale};

/// What a context asks for. `None` leaves the choice to the model.
#[derive(Clone, Copy, Debug, Default)]
pub struct RopeRequest {
    pub scaling: Option<RopeScaling>,
    pub freq_base: Option<f32>,
    pub freq_scale: Option<f32>,
    pub n_ctx_orig: Option<u32>,
    pub ext_factor: Option<f32>,
    pub attn_factor: Option<f32>,
    pub beta_fast: Option<f32>,
    pub beta_slow: Option<f32>,
}

/// RoPE as a context has set it up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RopeOptions {
    pub freq_base: f32,
    pub freq_scale: f32,
    pub n_ctx_orig: u32,
    pub ext_factor: f32,
    pub attn_factor: f32,
    pub beta_fast: f32,
    pub beta_slow: f32,
}

impl RopeOptions {
    pub fn new(hparams: &Hparams, traits: &Traits, request: &RopeRequest) -> Self {
        let scaling = request.scaling.unwrap_or(hparams.rope_scaling);
        let defaults = &traits.rope.defaults;
        let scale =
            if scaling == RopeScaling::None { 1.0 } else { request.freq_scale.unwrap_or(hparams.rope_freq_scale) };
        let ext_factor = request.ext_factor.or(defaults.ext_factor).unwrap_or(f32::from(scaling == RopeScaling::Yarn));
        let get_mscale = |multiplier: f32| 1.0 + 0.1 * multiplier * scale.recip().ln().max(0.0);
        let YarnMscale { mscale, mscale_all_dim } =
            traits.rope.yarn_mscale.unwrap_or(YarnMscale { mscale: 1.0, mscale_all_dim: 0.0 });
        // With YaRN on, the kernel grows the magnitude by itself, which is taken out here.
        let yarn = get_mscale(mscale) / get_mscale(mscale_all_dim) / (1.0 + 0.1 * scale.recip().ln());
        let magnitude =
            if ext_factor == 0.0 { request.attn_factor.or(defaults.attn_factor).unwrap_or(1.0) } else { yarn };
        let trained = if hparams.n_ctx_orig == 0 { hparams.n_ctx_train } else { hparams.n_ctx_orig };
        Self {
            freq_base: request.freq_base.or(defaults.freq_base).unwrap_or(hparams.rope_freq_base),
            freq_scale: scale,
            n_ctx_orig: request.n_ctx_orig.unwrap_or(trained as u32),
            ext_factor,
            attn_factor: magnitude * hparams.rope_attn_factor,
            beta_fast: request.beta_fast.or(defaults.beta_fast).unwrap_or(32.0),
            beta_slow: request.beta_slow.or(defaults.beta_slow).unwrap_or(1.0),
        }
    }
}

impl RopeRequest {
    /// The bounds of YaRN's ramp, for the architectures whose files state them.
    pub fn ramp(keys: Keys<'_>) -> Result<Self> {
        let beta_fast = keys.optional("rope.scaling.yarn_beta_fast")?;
        let beta_slow = keys.optional("rope.scaling.yarn_beta_slow")?;
        Ok(Self { beta_fast, beta_slow, ..Self::default() })
    }
}
