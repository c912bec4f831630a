//! What an architecture does to the checkpoint's tensors once they have their GGUF names.

use anyhow::{Context, Result, ensure};
use ggml_abi::ggml_type;
use llama_quantize::Source;
use llama_tokenizer::Vocab;

use super::reranker::{self, Answers};
use crate::convert::edit::Edit;
use crate::convert::layout::{self, OUTPUT, matches_pattern};
use crate::output::note;

pub struct Changes {
    /// Whether the token embedding is the output matrix too.
    pub is_tied: bool,
    pub(super) has_lm_head: bool,
    /// Whether the model is of use without its LM head.
    pub(super) is_for_embeddings: bool,
    /// Set for a decoder that ranks by its answer to a question.
    pub(super) answers: Option<Answers>,
    /// In order, each with the pattern of the GGUF names that it applies to.
    edits: Vec<(&'static str, Edit)>,
    /// Vectors that are computed from the hyperparameters, such as RoPE's frequency factors.
    derived: Vec<(&'static str, Vec<u8>)>,
}

impl Changes {
    pub(super) fn new(is_tied: bool) -> Self {
        Self {
            is_tied,
            has_lm_head: false,
            is_for_embeddings: false,
            answers: None,
            edits: Vec::new(),
            derived: Vec::new(),
        }
    }

    /// `patterns` are divided by spaces. They lack `.weight` or `.bias`, and have `#` for the layer.
    pub(super) fn edit(&mut self, patterns: &'static str, edit: Edit) {
        self.edits.extend(patterns.split_whitespace().map(|pattern| (pattern, edit)));
    }

    pub(super) fn derive(&mut self, name: &'static str, values: impl IntoIterator<Item = f32>) {
        let bytes = values.into_iter().flat_map(f32::to_le_bytes).collect();
        self.derived.push((name, bytes));
    }

    pub fn apply(self, tensors: &mut Vec<Source>, vocab: &Vocab) -> Result<()> {
        // Without an output matrix, libllama would use the token embedding as if it were tied.
        if self.has_lm_head && !self.is_tied && layout::find(tensors, OUTPUT).is_none() {
            let cause = "the weights have no lm_head, and config.json's tie_word_embeddings is false";
            ensure!(self.is_for_embeddings && self.answers.is_none(), "{cause}");
            note!("{cause}: the model can give embeddings, but not text");
        }
        for mut tensor in std::mem::take(tensors) {
            let name = tensor.shape.name.clone();
            let stem = name.trim_end_matches(".weight").trim_end_matches(".bias");
            for (_, edit) in self.edits.iter().filter(|(pattern, _)| matches_pattern(pattern, stem)) {
                tensor = edit.apply(tensor).with_context(|| format!("tensor '{name}'"))?;
            }
            tensors.push(tensor);
        }
        if let Some(answers) = self.answers {
            tensors.push(reranker::head(answers, tensors, vocab)?);
        }
        for (name, bytes) in self.derived {
            tensors.push(layout::derived(name, ggml_type::F32, 1, bytes));
        }
        Ok(())
    }
}
