//! RoPE's hyperparameters: the frequency base, and linear, YaRN and Llama 3 scaling.

use std::f32::consts::TAU;

use anyhow::{Result, bail, ensure};

use super::{DerivedTensor, Settings};
use crate::convert::config::Config;

/// Transformers 5 renamed the section.
fn key(name: &str) -> String {
    format!("rope_parameters/{name}|rope_scaling/{name}")
}

pub fn describe(settings: &mut Settings, head_dim: u32) -> Result<()> {
    let config = settings.config;
    let base = config.number("rope_parameters/rope_theta|rope_theta")?;
    settings.set_if_given("rope.freq_base", base)?;
    settings.set("rope.dimension_count", head_dim)?;
    let rotary_factor = config.number("rope_parameters/partial_rotary_factor|partial_rotary_factor")?;
    ensure!(
        rotary_factor.is_none_or(|rotary_factor| rotary_factor == 1.0),
        "config.json: a partial_rotary_factor is not supported"
    );
    match config.text(&format!("{}|{}", key("rope_type"), key("type")))? {
        // Dynamic NTK scaling changes nothing within the training context length.
        None | Some("default" | "dynamic") => Ok(()),
        Some("llama3") if settings.prefix == "llama" => llama3_factors(settings, head_dim, base.unwrap_or(10_000.0)),
        Some(kind @ ("linear" | "yarn")) => {
            settings.set("rope.scaling.type", kind)?;
            settings.set("rope.scaling.factor", config.required(Config::number, &key("factor"))?)?;
            if kind == "yarn" { yarn(settings) } else { Ok(()) }
        }
        Some(kind) => bail!("config.json: {} with rope scaling '{kind}' is not supported", settings.prefix),
    }
}

fn yarn(settings: &mut Settings) -> Result<()> {
    let config = settings.config;
    let n_ctx_orig = key("original_max_position_embeddings") + "|max_position_embeddings";
    settings.counts(&[("rope.scaling.original_context_length", &n_ctx_orig)])?;
    settings.set_if_given("rope.scaling.yarn_truncate", config.flag(&key("truncate"))?)?;
    let numbers = [
        ("ext_factor", "extrapolation_factor"),
        ("attn_factor", "attention_factor"),
        ("beta_fast", "beta_fast"),
        ("beta_slow", "beta_slow"),
    ];
    for (gguf_key, config_key) in numbers {
        settings.set_if_given(&format!("rope.scaling.yarn_{gguf_key}"), config.number(&key(config_key))?)?;
    }
    Ok(())
}

/// Llama 3.1 divides the low frequencies by `factor`, keeps the high ones, and interpolates between them.
fn llama3_factors(settings: &mut Settings, head_dim: u32, base: f32) -> Result<()> {
    ensure!(head_dim <= 1 << 16, "config.json: a head cannot have {head_dim} dimensions");
    let number = |name, default| anyhow::Ok(settings.config.number(&key(name))?.unwrap_or(default));
    let factor = number("factor", 8.0)?;
    let n_ctx_orig = number("original_max_position_embeddings", 8192.0)?;
    let low_freq_factor = number("low_freq_factor", 1.0)?;
    let high_freq_factor = number("high_freq_factor", 4.0)?;
    let freq_factor = |pair: u32| {
        let wavelength = TAU * base.powf((2 * pair) as f32 / head_dim as f32);
        let smooth =
            ((n_ctx_orig / wavelength - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0.0, 1.0);
        1.0 / ((1.0 - smooth) / factor + smooth)
    };
    settings
        .derived
        .push(DerivedTensor { name: "rope_freqs.weight", values: (0..head_dim / 2).map(freq_factor).collect() });
    Ok(())
}
