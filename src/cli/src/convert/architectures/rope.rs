//! Rotary position embeddings.

use std::f32::consts::TAU;

use anyhow::{Result, bail, ensure};

use super::Settings;
use crate::convert::config::Config;

/// Transformers 5 renamed the section.
fn key(name: &str) -> String {
    format!("rope_parameters/{name}|rope_scaling/{name}")
}

pub fn describe(settings: &mut Settings, head_len: u32) -> Result<()> {
    let config = settings.config;
    let base = config.number("rope_parameters/rope_theta|rope_theta")?;
    settings.set_if_given("rope.freq_base", base)?;
    settings.set("rope.dimension_count", head_len)?;
    let share = config.number("rope_parameters/partial_rotary_factor|partial_rotary_factor")?;
    ensure!(share.is_none_or(|share| share == 1.0), "config.json: a partial_rotary_factor is not supported");
    match config.text(&format!("{}|{}", key("rope_type"), key("type")))? {
        // Dynamic scaling changes nothing within the length of training.
        None | Some("default" | "dynamic") => Ok(()),
        Some("llama3") if settings.prefix == "llama" => llama3_factors(settings, head_len, base.unwrap_or(10_000.0)),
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
    let trained = key("original_max_position_embeddings") + "|max_position_embeddings";
    settings.counts(&[("rope.scaling.original_context_length", &trained)])?;
    settings.set_if_given("rope.scaling.yarn_truncate", config.flag(&key("truncate"))?)?;
    let numbers = [
        ("ext_factor", "extrapolation_factor"),
        ("attn_factor", "attention_factor"),
        ("beta_fast", "beta_fast"),
        ("beta_slow", "beta_slow"),
    ];
    numbers.iter().try_for_each(|(ours, theirs)| {
        settings.set_if_given(&format!("rope.scaling.yarn_{ours}"), config.number(&key(theirs))?)
    })
}

/// Llama 3.1 slows the long waves, keeps the short ones, and blends those between.
fn llama3_factors(settings: &mut Settings, head_len: u32, base: f32) -> Result<()> {
    ensure!(head_len <= 1 << 16, "config.json: a head cannot have {head_len} dimensions");
    let number = |name, default| anyhow::Ok(settings.config.number(&key(name))?.unwrap_or(default));
    let (factor, trained) = (number("factor", 8.0)?, number("original_max_position_embeddings", 8192.0)?);
    let (few_turns, many_turns) = (number("low_freq_factor", 1.0)?, number("high_freq_factor", 4.0)?);
    let divisor = |pair: u32| {
        let turns = trained / (TAU * base.powf((2 * pair) as f32 / head_len as f32));
        let kept = ((turns - few_turns) / (many_turns - few_turns)).clamp(0.0, 1.0);
        1.0 / ((1.0 - kept) / factor + kept)
    };
    settings.derived.push(("rope_freqs.weight", (0..head_len / 2).map(divisor).collect()));
    Ok(())
}
