//! Qwen3-Reranker: a decoder that is asked whether a document answers a query. Its score is the probability of "yes".

use anyhow::{Context, Result, ensure};
use ggml_gguf::Strings;
use llama_quantize::Source;
use llama_tokenizer::{Token, Vocab};

use super::Settings;
use crate::convert::edit::Edit;
use crate::convert::layout::{self, EMBEDDING, OUTPUT};

/// The prompt that the model was trained on. llama-server fills in the query and the document.
const PROMPT: &str = concat!(
    "<|im_start|>system\n",
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. ",
    "Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n",
    "<|im_start|>user\n",
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n",
    "<Query>: {query}\n",
    "<Document>: {document}<|im_end|>\n",
    "<|im_start|>assistant\n<think>\n\n</think>\n\n",
);

/// The tokens that the model answers with. By default they are found by their text.
#[derive(Clone, Copy, Default)]
pub struct Answers {
    pub yes: Option<u32>,
    pub no: Option<u32>,
}

/// Its config.json is that of any Qwen 3, so only a name tells.
fn is_qwen3_reranker(settings: &Settings) -> Result<bool> {
    let folder = settings.folder;
    let names = [folder.name.as_str(), settings.config.text("_name_or_path")?.unwrap_or_default()];
    // A folder may have been given any name.
    let card = if folder.is_on_disk() { folder.bytes("README.md")?.unwrap_or_default() } else { Vec::new() };
    let card = String::from_utf8_lossy(&card);
    let title = card.lines().find_map(|line| line.trim_start_matches('\u{FEFF}').strip_prefix("# "));
    Ok(names.into_iter().chain(title).any(|name| name.to_lowercase().replace('_', "-").contains("qwen3-reranker")))
}

fn set_prompt(settings: &mut Settings) -> Result<()> {
    settings.header.set("tokenizer.chat_template.rerank", PROMPT)?;
    Ok(settings.header.set("tokenizer.chat_templates", Strings::from_iter(["rerank"]))?)
}

pub fn set_answers(settings: &mut Settings, answers: Answers) -> Result<()> {
    settings.changes.answers = Some(answers);
    settings.set_classifier(&["yes", "no"])?;
    set_prompt(settings)
}

/// For a model that has its LM head.
pub fn describe_by_answers(settings: &mut Settings) -> Result<()> {
    if is_qwen3_reranker(settings)? { set_answers(settings, Answers::default()) } else { Ok(()) }
}

/// For a model that has a classification head.
pub fn describe_by_scores(settings: &mut Settings) -> Result<()> {
    let mut labels = settings.labels()?;
    // libllama takes the softmax of the scores. Beside a score of 0, that is the sigmoid of a single one.
    if let [label] = labels.as_slice() {
        labels.push(format!("not {label}"));
        settings.changes.edit("cls.output", Edit::AppendZeroRow);
    }
    settings.set_classifier(&labels)?;
    if is_qwen3_reranker(settings)? { set_prompt(settings) } else { Ok(()) }
}

/// The classification head: the rows of the LM head for the two answers.
pub fn head<'a>(answers: Answers, tensors: &[Source], vocab: &Vocab) -> Result<Source<'a>> {
    let lm_head = layout::find(tensors, OUTPUT).or(layout::find(tensors, EMBEDDING)).context("there is no LM head")?;
    let data = (lm_head.data)()?;
    let row_bytes = lm_head.stored_as.row_bytes(lm_head.shape.ne[0]);
    let mut rows = Vec::new();
    for (given, text) in [(answers.yes, "yes"), (answers.no, "no")] {
        let id: Token = given.map(u32::cast_signed).or(vocab.find(text)).unwrap_or(-1);
        ensure!(vocab.contains(id), "the reranker's vocabulary has no token for '{text}'");
        rows.extend_from_slice(&data[id as usize * row_bytes..][..row_bytes]);
    }
    Ok(layout::derived("cls.output.weight", lm_head.stored_as, 2, rows))
}
