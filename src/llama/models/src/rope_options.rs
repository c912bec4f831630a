//! RoPE's settings, from what a model was trained with and what a context asks for.

use anyhow::Result;

use crate::{Dimensions, Keys, RopeScaling, Traits};

/// What a context asks for. `None` leaves the choice to the model.
#[derive(Clone, Copy, Debug, Default)]
pub struct RopeRequest {
    pub scaling: Option<RopeScaling>,
    pub base: Option<f32>,
    pub scale: Option<f32>,
    pub original_context: Option<u32>,
    pub extrapolation: Option<f32>,
    pub magnitude: Option<f32>,
    pub beta_fast: Option<f32>,
    pub beta_slow: Option<f32>,
}

/// RoPE as a context has set it up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RopeOptions {
    pub base: f32,
    pub scale: f32,
    pub original_context: u32,
    pub extrapolation: f32,
    pub magnitude: f32,
    pub beta_fast: f32,
    pub beta_slow: f32,
}

impl RopeOptions {
    pub fn new(dims: &Dimensions, traits: &Traits, request: &RopeRequest) -> Self {
        let (scaling, own) = (request.scaling.unwrap_or(dims.rope_scaling), &traits.rope);
        let scale = if scaling == RopeScaling::None { 1.0 } else { request.scale.unwrap_or(dims.rope_scale) };
        let extrapolation =
            request.extrapolation.or(own.extrapolation).unwrap_or(f32::from(scaling == RopeScaling::Yarn));
        let growth = |multiplier: f32| 1.0 + 0.1 * multiplier * scale.recip().ln().max(0.0);
        let [above, below] = traits.yarn_multipliers.unwrap_or([1.0, 0.0]);
        // With YaRN on, the kernel grows the magnitude by itself, which is taken out here.
        let yarn = growth(above) / growth(below) / (1.0 + 0.1 * scale.recip().ln());
        let magnitude = if extrapolation == 0.0 { request.magnitude.or(own.magnitude).unwrap_or(1.0) } else { yarn };
        let trained = if dims.rope_context == 0 { dims.context } else { dims.rope_context };
        Self {
            base: request.base.or(own.base).unwrap_or(dims.rope_base),
            scale,
            original_context: request.original_context.unwrap_or(trained as u32),
            extrapolation,
            magnitude: magnitude * dims.rope_magnitude,
            beta_fast: request.beta_fast.or(own.beta_fast).unwrap_or(32.0),
            beta_slow: request.beta_slow.or(own.beta_slow).unwrap_or(1.0),
        }
    }
}

impl RopeRequest {
    /// The bounds of YaRN's ramp, for the architectures whose files state them.
    pub fn ramp(keys: Keys<'_>) -> Result<Self> {
        let (beta_fast, beta_slow) =
            (keys.optional("rope.scaling.yarn_beta_fast")?, keys.optional("rope.scaling.yarn_beta_slow")?);
        Ok(Self { beta_fast, beta_slow, ..Self::default() })
    }
}
