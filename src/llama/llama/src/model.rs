//! A model with its vocabulary.

use std::ffi::CStr;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use ggml_client::Registry;
use ggml_gguf::{Header, Text, Value};
use llama_runtime::{LoadParams, ModelFile};
use llama_tokenizer::Vocab;

use crate::Metadata;
use crate::file_type::{file_type_name, guess_file_type};

/// Weights and a vocabulary. Clones share them, and any number of threads and contexts may use them at once.
///
/// It dereferences to the runtime's model, which has the hyperparameters and [`save`](llama_runtime::Model::save).
#[derive(Clone)]
pub struct Model {
    runtime: Arc<llama_runtime::Model>,
    vocab: Arc<Vocab>,
    metadata: Arc<Metadata>,
}

impl Model {
    /// Loads a GGUF file. For a split model, name the first.
    pub fn load(path: impl AsRef<Path>, params: &LoadParams) -> Result<Self> {
        Self::from_file(ModelFile::open(path.as_ref())?, params, &mut |_| true)
    }

    /// `progress` is told the share that is done, and may return false to stop with [`Cancelled`](crate::Cancelled).
    pub fn from_file(file: ModelFile, params: &LoadParams, progress: &mut dyn FnMut(f32) -> bool) -> Result<Self> {
        Registry::load_if_empty();
        let vocab = Vocab::load(&|key| file.header.get(key)).context("cannot load the vocabulary")?;
        log::info!("vocabulary: {} tokens, {:?}", vocab.len(), vocab.vocab_type());
        let runtime = llama_runtime::Model::load(file, vocab.len(), params, progress)?;
        let metadata = Arc::new(Metadata::new(&runtime.file.header));
        Ok(Self { runtime: Arc::new(runtime), vocab: Arc::new(vocab), metadata })
    }

    pub(crate) fn runtime(&self) -> Arc<llama_runtime::Model> {
        self.runtime.clone()
    }

    pub fn vocab(&self) -> &Arc<Vocab> {
        &self.vocab
    }

    pub fn header(&self) -> &Header {
        &self.runtime.file.header
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The Jinja chat template of this name, or the main one.
    pub fn chat_template(&self, name: Option<&[u8]>) -> Option<&CStr> {
        let mut key = b"tokenizer.chat_template".to_vec();
        if let Some(name) = name {
            key.push(b'.');
            key.extend(name);
        }
        let template = self.header().get(key).and_then(Value::as_text).map(Text::as_c_str);
        // Mistral Small 3.1 was released without one.
        let is_tekken = self.header().get("tokenizer.ggml.pre").and_then(Value::as_str) == Some("tekken");
        let is_mistral_small = is_tekken && self.hparams.n_layer == 40;
        template.or((name.is_none() && is_mistral_small).then_some(c"mistral-v7-tekken"))
    }

    /// A `llama_ftype`. If the file does not say, it is inferred and has the flag `GUESSED`.
    pub fn file_type(&self) -> i32 {
        let stated = self.header().get("general.file_type").and_then(Value::to_integer);
        stated.unwrap_or_else(|| guess_file_type(self.tensor_specs().iter().map(|spec| spec.ty)))
    }

    /// The architecture, size and quantization, such as `llama 135M Q8_0`.
    pub fn description(&self) -> String {
        let millions = self.size().0 as f64 / 1e6;
        let size = if millions < 999.5 { format!("{millions:.0}M") } else { format!("{:.1}B", millions / 1e3) };
        format!("{} {size} {}", self.architecture_name, file_type_name(self.file_type()).to_string_lossy())
    }
}

impl Deref for Model {
    type Target = llama_runtime::Model;

    fn deref(&self) -> &Self::Target {
        &self.runtime
    }
}
