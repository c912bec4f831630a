//! generation_config.json: the tokens that end generation, and the sampling settings that the model's makers advise.

use anyhow::Result;
use ggml_gguf::Header;
use llama_tokenizer::{Token, Vocab};

use super::config::Config;
use super::folder::Folder;
use crate::output::note;

pub struct Generation(Config);

impl Generation {
    /// Writes the sampling settings.
    pub fn describe(folder: &Folder, header: &mut Header) -> Result<Self> {
        let generation = folder.config("generation_config.json")?;
        let mut numbers = vec![("penalty_repeat", "repetition_penalty")];
        if generation.flag("do_sample")? != Some(false) {
            numbers.extend([("temp", "temperature"), ("top_p", "top_p"), ("min_p", "min_p")]);
            if let Some(top_k) = generation.number("top_k")? {
                header.set("general.sampling.top_k", top_k as i32)?;
            }
        }
        for (gguf_key, key) in numbers {
            if let Some(number) = generation.number(key)? {
                header.set(format!("general.sampling.{gguf_key}"), number)?;
            }
        }
        Ok(Self(generation))
    }

    /// Writes the suppressed tokens, and makes an EOG token of each that transformers stops at.
    pub fn describe_tokens(&self, model: &Config, vocab: &Vocab, header: &mut Header) -> Result<()> {
        let in_vocab = |ids: Option<Vec<u32>>| {
            Vec::from_iter(ids.into_iter().flatten().map(u32::cast_signed).filter(|&id| vocab.contains(id)))
        };
        let suppressed = in_vocab(self.0.ids("suppress_tokens")?);
        if !suppressed.is_empty() {
            header.set("tokenizer.ggml.suppress_tokens", suppressed)?;
        }

        let mut stops: Vec<Token> = in_vocab(self.0.ids("eos_token_id")?.or(model.ids("eos_token_id")?));
        stops.retain(|&id| !vocab.is_eog(id));
        stops.dedup();
        let mut stops = stops.into_iter();
        for (role, present) in [("eot", vocab.special.eot), ("eom", vocab.special.eom)] {
            if present.is_none()
                && let Some(id) = stops.next()
            {
                header.set(format!("tokenizer.ggml.{role}_token_id"), id.cast_unsigned())?;
            }
        }
        let others = Vec::from_iter(stops);
        if !others.is_empty() {
            note!("llama.cpp's own libllama has no key for so many EOS tokens, and will not stop at {others:?}");
            header.set("tokenizer.ggml.guanaco.eog_token_ids", others)?;
        }
        Ok(())
    }
}
