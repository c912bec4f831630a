//! The model's own tokenizer, as the `tokenizers` crate runs it for transformers.

use std::panic::{self, AssertUnwindSafe};

use anyhow::{Context, Result, anyhow};
use serde_json::Value as Json;
use tokenizers::{Encoding, Token, Tokenizer};

/// Ids that stand for the first text and the second.
const FIRST: u32 = u32::MAX - 1;
const SECOND: u32 = u32::MAX;

pub struct Original(Tokenizer);

/// The tokens that the post-processor adds.
#[derive(Default)]
pub struct Added {
    pub before: Vec<u32>,
    pub after: Vec<u32>,
    /// Between the two texts of a pair.
    pub between: Vec<u32>,
    /// Whether the second text of a pair has token type 1.
    pub marks_second_text: bool,
}

/// The crate panics on some damaged files.
fn guarded<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    let printing_hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    panic::set_hook(printing_hook);
    outcome.map_err(|_| anyhow!("it is damaged"))?.map_err(|error| anyhow!(error))
}

impl Original {
    pub fn load(definition: &Json) -> Result<Self> {
        let load = || {
            let mut tokenizer: Tokenizer = definition.to_string().parse()?;
            tokenizer.with_padding(None).with_truncation(None)?;
            Ok(Self(tokenizer))
        };
        guarded(load).context("Hugging Face's Tokenizers cannot read it")
    }

    /// Without BOS or EOS. A vocabulary without UNK fails on characters that it lacks.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        guarded(|| Ok(self.0.encode_fast(text, false)?.get_ids().to_vec()))
    }

    /// Each added token's id and text, by id.
    pub fn added_tokens(&self) -> Vec<(u32, String)> {
        let mut all = Vec::from_iter(self.0.get_added_tokens_decoder().into_iter().map(|(id, it)| (id, it.content)));
        all.sort();
        all
    }

    pub fn added_by_post_processor(&self) -> Result<Added> {
        let text = |id| Encoding::from_tokens(vec![Token::new(id, String::new(), (0, 0))], u32::from(id == SECOND));
        let single = guarded(|| self.0.post_process(text(FIRST), None, true))?;
        let pair = guarded(|| self.0.post_process(text(FIRST), Some(text(SECOND)), true))?;
        let mut around_single = single.get_ids().split(|&id| id == FIRST).map(<[u32]>::to_vec);
        let between = pair.get_ids().split(|&id| id >= FIRST).nth(1);
        Ok(Added {
            before: around_single.next().unwrap_or_default(),
            after: around_single.next().unwrap_or_default(),
            between: between.unwrap_or_default().to_vec(),
            marks_second_text: pair.get_ids().iter().zip(pair.get_type_ids()).any(|pair| pair == (&SECOND, &1)),
        })
    }
}
