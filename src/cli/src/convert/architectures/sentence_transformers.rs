//! modules.json: what Sentence Transformers does with a model's output.

use anyhow::{Context, Result, bail, ensure};

use super::Settings;
use super::reranker::{self, Answers};
use super::settings::Pooling;
use crate::convert::Unsupported;
use crate::convert::config::Config;
use crate::output::note;

/// Each mode's name, and the name of its flag in older files.
const POOLING_MODES: &[(&str, &str, Option<Pooling>)] = &[
    ("mean", "mean_tokens", Some(Pooling::Mean)),
    ("cls", "cls_token", Some(Pooling::Cls)),
    ("lasttoken", "lasttoken", Some(Pooling::Last)),
    ("max", "max_tokens", None),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", None),
    ("weightedmean", "weightedmean_tokens", None),
];

pub fn describe(settings: &mut Settings) -> Result<()> {
    let modules = settings.folder.json("modules.json")?;
    ensure!(modules.is_array() || modules.is_null(), "modules.json must hold a list");
    for module in modules.as_array().into_iter().flatten() {
        let class = module["type"].as_str().context("modules.json: a module has no type")?;
        let file = format!("{}/config.json", module["path"].as_str().unwrap_or_default());
        match class.rsplit('.').next() {
            // llama.cpp's programs normalize embeddings themselves.
            Some("Transformer" | "Normalize") => {}
            Some("Pooling") => settings.set_pooling(pooling(&settings.folder.required_config(&file)?, &file)?)?,
            Some("LogitScore") if settings.prefix == "qwen3" => {
                let config = settings.folder.required_config(&file)?;
                let yes = Some(config.required(Config::index, "true_token_id")?);
                let no = Some(config.required(Config::index, "false_token_id")?);
                reranker::set_answers(settings, Answers { yes, no })?;
            }
            _ => bail!(Unsupported(format!("modules.json: the module {class} is not supported"))),
        }
    }
    Ok(())
}

fn pooling(config: &Config, file: &str) -> Result<Pooling> {
    let mut names = match config.get("pooling_mode") {
        Some(list) if list.is_array() => config.texts("pooling_mode")?.unwrap_or_default(),
        _ => Vec::from_iter(config.text("pooling_mode")?),
    };
    if names.is_empty() {
        for (name, flag, _) in POOLING_MODES {
            if config.flag(&format!("pooling_mode_{flag}"))? == Some(true) {
                names.push(name);
            }
        }
    }
    if config.flag("include_prompt")? == Some(false) {
        note!("{file}: include_prompt is false, but libllama pools over the tokens of a prompt too");
    }
    match POOLING_MODES.iter().find(|(name, ..)| names == [*name]) {
        Some(&(_, _, Some(pooling))) => Ok(pooling),
        _ => bail!(Unsupported(format!(
            "{file}: the pooling mode must be one of mean, cls and lasttoken, not {names:?}"
        ))),
    }
}
