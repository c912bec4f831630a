//! RoPE's hyperparameters: the frequency base, the share of a head that rotates, and scaling.

use std::f32::consts::TAU;

use anyhow::{Result, ensure};
use serde_json::Value as Json;

use super::Settings;
use crate::convert::config::Config;
use crate::output::note;

pub const DEFAULT_BASE: f32 = 10_000.0;
const MAX_HEAD_DIM: u32 = 1 << 16;
/// The bounds of YaRN's ramp that libllama has, in rotations over the original context.
const BETA_FAST: f32 = 32.0;
const BETA_SLOW: f32 = 1.0;

/// Transformers 5 renamed `rope_scaling` to `rope_parameters`, and lets the old name win. Either may have a part for
/// each type of layer.
fn section(config: &Config) -> String {
    let has_old_name = config.get("rope_scaling").is_some_and(|it| it.as_object().is_none_or(|map| !map.is_empty()));
    config.ignore("rope_parameters");
    let name = if has_old_name { "rope_scaling" } else { "rope_parameters" };
    let for_full_attention = format!("{name}/full_attention");
    if config.get(&for_full_attention).is_some() { for_full_attention } else { name.into() }
}

/// The config's key for one of RoPE's parameters.
pub fn key(config: &Config, name: &str) -> String {
    format!("{}/{name}", section(config))
}

/// What an architecture assumes about RoPE, and what it can express.
pub struct Rope {
    pub head_dim: u32,
    /// The keys outside the section.
    pub base_key: &'static str,
    pub share_key: &'static str,
    pub default_base: f32,
    /// `None` if all of a head always rotates.
    pub default_share: Option<f32>,
    /// Whether the architecture reads `rope_freqs.weight`.
    pub has_freq_factors: bool,
    pub has_yarn: bool,
    pub has_longrope: bool,
}

/// The frequencies before scaling.
#[derive(Clone, Copy)]
struct Frequencies {
    base: f32,
    n_rot: u32,
}

impl Rope {
    pub fn new(head_dim: u32) -> Self {
        Self {
            head_dim,
            base_key: "rope_theta",
            share_key: "partial_rotary_factor",
            default_base: DEFAULT_BASE,
            default_share: None,
            has_freq_factors: false,
            has_yarn: true,
            has_longrope: false,
        }
    }

    /// A parameter that may stand in the section, outside it, or in the section that the other has replaced.
    fn shared_parameter(config: &Config, name: &str, outer_key: &str) -> Result<Option<f32>> {
        if let Some(value) = config.positive(&format!("{}|{outer_key}", key(config, name)))? {
            return Ok(Some(value));
        }
        let replaced = config.positive(&format!("rope_parameters/{name}"))?;
        if let Some(value) = replaced {
            note!("{name} = {value} is from rope_parameters, which transformers 5 ignores beside rope_scaling");
        }
        Ok(replaced.or(config.positive(&format!("rope_parameters/full_attention/{name}"))?))
    }

    pub fn describe(&self, settings: &mut Settings) -> Result<()> {
        let config = settings.config;
        let section = section(config);
        ensure!(config.get(&section).is_none_or(Json::is_object), "config.json: '{section}' must be an object");
        ensure!((2..=MAX_HEAD_DIM).contains(&self.head_dim), "config.json: a head cannot be of size {}", self.head_dim);
        let base = Self::shared_parameter(config, "rope_theta", self.base_key)?.unwrap_or(self.default_base);
        let share = Self::shared_parameter(config, "partial_rotary_factor", self.share_key)?;
        let share = share.or(self.default_share).unwrap_or(1.0);
        let n_rot = (self.head_dim as f32 * share) as u32;
        if share > 1.0 || share < 1.0 && self.default_share.is_none() || !n_rot.is_multiple_of(2) {
            return Err(settings.unsupported(format!("partial_rotary_factor = {share} of {}", self.head_dim)));
        }
        settings.set("rope.freq_base", base)?;
        settings.set("rope.dimension_count", n_rot)?;

        let frequencies = Frequencies { base, n_rot };
        config.ignore(&format!("{section}/finetuned|{section}/original_max_position_embeddings"));
        match config.text(&format!("{section}/rope_type|{section}/type"))? {
            None | Some("default") => {}
            // Dynamic NTK scaling changes nothing within the training context length.
            Some("dynamic") => config.ignore(&key(config, "factor")),
            Some("linear") => {
                settings.set("rope.scaling.type", "linear")?;
                settings.set("rope.scaling.factor", config.required(Config::positive, &key(config, "factor"))?)?;
            }
            // Phi-3 has had all three names for it.
            Some("longrope" | "su" | "yarn") if self.has_longrope => longrope(settings, frequencies)?,
            Some("yarn") if self.has_yarn => self.yarn(settings, frequencies)?,
            Some("llama3") if self.has_freq_factors => llama3(settings, frequencies)?,
            Some(kind) => return Err(settings.unsupported(format!("rope scaling '{kind}'"))),
        }
        match config.unknown_entries(&section).first() {
            Some((key, value)) => Err(settings.unsupported(format!("{key} = {value}"))),
            None => Ok(()),
        }
    }

    fn yarn(&self, settings: &mut Settings, Frequencies { base, n_rot }: Frequencies) -> Result<()> {
        let config = settings.config;
        let number = |name| config.number(&key(config, name)).map(|number| number.filter(|&number| number != 0.0));
        settings.only(&key(config, "extrapolation_factor"), &[1.0])?;
        let n_ctx_orig = n_ctx_orig(settings)?;
        let factor = extension_factor(settings, n_ctx_orig)?;
        let mscale = |multiplier: f32| 1.0 + 0.1 * multiplier * factor.ln().max(0.0);
        let usual_magnitude = match number("mscale")?.zip(number("mscale_all_dim")?) {
            Some((of_rotated, of_all)) => mscale(of_rotated) / mscale(of_all),
            None => mscale(1.0),
        };
        let magnitude = number("attention_factor")?.unwrap_or(usual_magnitude);
        let beta_fast = number("beta_fast")?.unwrap_or(BETA_FAST);
        let beta_slow = number("beta_slow")?.unwrap_or(BETA_SLOW);
        let truncates = config.flag(&key(config, "truncate"))?.unwrap_or(true);

        if truncates && beta_fast == BETA_FAST && beta_slow == BETA_SLOW {
            settings.set("rope.scaling.type", "yarn")?;
            settings.set("rope.scaling.factor", factor)?;
            settings.set("rope.scaling.original_context_length", n_ctx_orig)?;
            // libllama multiplies YaRN's own magnitude by this.
            let correction = magnitude / mscale(1.0);
            return settings.set_if_given("rope.scaling.attn_factor", (correction != 1.0).then_some(correction));
        }
        // These architectures do not read the keys for another ramp, but any ramp is a factor for each frequency.
        if !self.has_freq_factors {
            let ramp = format!("YaRN's beta_fast = {beta_fast}, beta_slow = {beta_slow} and truncate = {truncates}");
            return Err(settings.unsupported(ramp));
        }
        let pair_at =
            |n_rotations: f32| n_rot as f32 * (n_ctx_orig as f32 / (n_rotations * TAU)).ln() / (2.0 * base.ln());
        let low = if truncates { pair_at(beta_fast).floor() } else { pair_at(beta_fast) }.max(0.0);
        let high = if truncates { pair_at(beta_slow).ceil() } else { pair_at(beta_slow) }.min(n_rot as f32 - 1.0);
        let interpolated = |pair: u32| ((pair as f32 - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
        settings.changes.derive("rope_freqs.weight", (0..n_rot / 2).map(|pair| blend(factor, interpolated(pair))));
        settings.set("rope.scaling.attn_factor", magnitude)
    }
}

/// The context before it was extended.
fn n_ctx_orig(settings: &Settings) -> Result<u32> {
    let name = "original_max_position_embeddings";
    settings.count(&format!("{name}|{}|max_position_embeddings", key(settings.config, name)))
}

fn extension_factor(settings: &Settings, n_ctx_orig: u32) -> Result<f32> {
    match settings.config.positive(&key(settings.config, "factor"))? {
        Some(factor) => Ok(factor),
        None => Ok(settings.count("max_position_embeddings")? as f32 / n_ctx_orig as f32),
    }
}

/// The divisor of a frequency of which this share is divided by `factor`, and the rest is kept.
fn blend(factor: f32, share: f32) -> f32 {
    1.0 / (share / factor + (1.0 - share))
}

/// Llama 3.1 divides the low frequencies by `factor`, keeps the high ones, and interpolates between them.
fn llama3(settings: &mut Settings, Frequencies { base, n_rot }: Frequencies) -> Result<()> {
    let config = settings.config;
    let number = |name, default| anyhow::Ok(config.positive(&key(config, name))?.unwrap_or(default));
    let factor = number("factor", 8.0)?;
    let low_freq_factor = number("low_freq_factor", 1.0)?;
    let high_freq_factor = number("high_freq_factor", 4.0)?;
    let n_ctx_orig = n_ctx_orig(settings)? as f32;
    let freq_factor = |pair: u32| {
        let wavelength = TAU * base.powf((2 * pair) as f32 / n_rot as f32);
        let kept = (n_ctx_orig / wavelength - low_freq_factor) / (high_freq_factor - low_freq_factor);
        blend(factor, 1.0 - kept.clamp(0.0, 1.0))
    };
    settings.changes.derive("rope_freqs.weight", (0..n_rot / 2).map(freq_factor));
    Ok(())
}

/// LongRoPE lists a divisor for each frequency: one list for the original context, and one for a longer context.
fn longrope(settings: &mut Settings, Frequencies { n_rot, .. }: Frequencies) -> Result<()> {
    let config = settings.config;
    for (name, tensor) in [("short_factor", "rope_factors_short.weight"), ("long_factor", "rope_factors_long.weight")] {
        let factors = config.required(Config::numbers, &key(config, name))?;
        ensure!(factors.len() == n_rot as usize / 2, "config.json: {name} must have {} numbers", n_rot / 2);
        settings.changes.derive(tensor, factors);
    }
    let n_ctx_orig = n_ctx_orig(settings)?;
    let factor = extension_factor(settings, n_ctx_orig)?;
    let usual_magnitude = (1.0 + factor.ln().max(0.0) / (n_ctx_orig as f32).ln()).sqrt();
    let magnitude = config.positive(&key(config, "attention_factor"))?.unwrap_or(usual_magnitude);
    settings.set("rope.scaling.original_context_length", n_ctx_orig)?;
    settings.set("rope.scaling.attn_factor", magnitude)
}
