//! LoRA adapters.

use std::sync::{Arc, Weak};

use anyhow::{Result, ensure};
use llama_runtime::{Lora, ModelFile};

use crate::{Metadata, Model, Token};

/// A low-rank change to one model's matrices, which its contexts can apply.
pub struct LoraAdapter {
    lora: Arc<Lora>,
    metadata: Metadata,
    model: Weak<llama_runtime::Model>,
}

impl LoraAdapter {
    pub fn load(model: &Model, file: ModelFile) -> Result<Self> {
        let lora = Lora::load(model, file)?;
        Ok(Self {
            metadata: Metadata::new(&lora.header),
            lora: Arc::new(lora),
            model: Arc::downgrade(&model.runtime()),
        })
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// For an activated LoRA: the tokens from which on it should be applied.
    pub fn invocation_tokens(&self) -> &[Token] {
        &self.lora.invocation_tokens
    }

    pub(crate) fn for_model(&self, model: &Model) -> Result<Arc<Lora>> {
        ensure!(std::ptr::eq(self.model.as_ptr(), &raw const **model), "an adapter is not one of this model's");
        Ok(self.lora.clone())
    }
}
