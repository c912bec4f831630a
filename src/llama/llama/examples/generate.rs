//! Continues a prompt: `cargo run --release --example generate -- MODEL.gguf "Once upon a time"`.

use std::io::{self, Write};

use anyhow::{Result, bail};
use ggml_capi as _;
use llama::sampling::{Greedy, TopK};
use llama::{Context, ContextParams, LoadParams, Model, SamplerChain, Specials};

const MAX_TOKENS: usize = 64;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, prompt] = &arguments[..] else { bail!("usage: generate MODEL.gguf PROMPT") };

    let model = Model::load(path, &LoadParams::default())?;
    let context = Context::new(&model, &ContextParams::default())?;
    let mut sampler = SamplerChain::default().then(TopK { k: 40 }).then(Greedy);

    let vocab = model.vocab();
    context.decode(&vocab.tokenize(prompt.as_bytes(), Specials { add_special: true, parse_special: false })?)?;
    let mut out = io::stdout();
    for _ in 0..MAX_TOKENS {
        let token = sampler.sample(&context, -1)?;
        if vocab.is_eog(token) {
            break;
        }
        out.write_all(vocab.piece(token, false).unwrap_or_default())?;
        out.flush()?;
        context.decode(&[token])?;
    }
    Ok(writeln!(out)?)
}
