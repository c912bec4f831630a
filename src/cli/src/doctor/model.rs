//! A seeded model with the shape of Llama 3.2 1B. It has no vocabulary, and says nothing.

use std::collections::HashMap;
use std::io::{BufWriter, Write};

use anyhow::Result;
use ggml_abi::ggml_type;
use ggml_gguf::{Header, Writer};

use super::graph::seeded;

pub const VOCABULARY: usize = 128_256;
const LAYERS: usize = 16;
const WIDTH: usize = 2048;
const HIDDEN: usize = 8192;
const HEADS: usize = 32;
const KEY_HEADS: usize = 8;
/// Encoding every weight would take minutes, so matrices repeat this many. It is a prime number of blocks.
const PERIOD: usize = 4099 * 256;

pub struct Mix {
    pub name: &'static str,
    usual: ggml_type,
    /// For the embeddings, and for the values and the last product of every other layer.
    finer: ggml_type,
}

pub const MIXES: [Mix; 2] = [
    Mix { name: "Q4_K_M", usual: ggml_type::Q4_K, finer: ggml_type::Q6_K },
    Mix { name: "F16", usual: ggml_type::F16, finer: ggml_type::F16 },
];

/// Names, types, and the lengths and numbers of rows.
fn tensors(mix: &Mix) -> Vec<(String, ggml_type, [usize; 2])> {
    let (norm, key_width) = (ggml_type::F32, WIDTH / HEADS * KEY_HEADS);
    let mut all = vec![("token_embd".into(), mix.finer, [WIDTH, VOCABULARY]), ("output_norm".into(), norm, [WIDTH, 1])];
    for layer in 0..LAYERS {
        let finer = if layer % 2 == 0 { mix.finer } else { mix.usual };
        let parts = [
            ("attn_norm", norm, [WIDTH, 1]),
            ("attn_q", mix.usual, [WIDTH, WIDTH]),
            ("attn_k", mix.usual, [WIDTH, key_width]),
            ("attn_v", finer, [WIDTH, key_width]),
            ("attn_output", mix.usual, [WIDTH, WIDTH]),
            ("ffn_norm", norm, [WIDTH, 1]),
            ("ffn_gate", mix.usual, [WIDTH, HIDDEN]),
            ("ffn_up", mix.usual, [WIDTH, HIDDEN]),
            ("ffn_down", finer, [HIDDEN, WIDTH]),
        ];
        all.extend(parts.map(|(name, ty, shape)| (format!("blk.{layer}.{name}"), ty, shape)));
    }
    all
}

/// Gives the bytes of the weights. A token reads them all, since the embeddings are the output's matrix too.
pub fn write(mix: &Mix, file: impl Write) -> Result<usize> {
    let (mut header, tensors) = (Header::default(), tensors(mix));
    header.set("general.architecture", "llama")?;
    header.set("tokenizer.ggml.model", "none")?;
    header.set("llama.attention.layer_norm_rms_epsilon", 1e-5f32)?;
    let counts = [
        ("vocab_size", VOCABULARY),
        ("context_length", 4096),
        ("block_count", LAYERS),
        ("embedding_length", WIDTH),
        ("feed_forward_length", HIDDEN),
        ("attention.head_count", HEADS),
        ("attention.head_count_kv", KEY_HEADS),
    ];
    counts.into_iter().try_for_each(|(key, count)| header.set(format!("llama.{key}"), count as u32))?;
    for &(ref name, ty, [len, rows]) in &tensors {
        header.add_tensor(format!("{name}.weight"), ty, [len, rows, 1, 1])?;
    }

    let (mut writer, mut periods) = (Writer::new(BufWriter::new(file), &header)?, HashMap::new());
    for &(_, ty, [len, rows]) in &tensors {
        let factor = if rows == 1 { 1.0 } else { 0.03 };
        let period = periods.entry(ty as u32).or_insert_with(|| seeded(ty, PERIOD, 1, factor));
        for first in (0..len * rows).step_by(PERIOD) {
            writer.write_part(&period[..ty.row_bytes(PERIOD.min(len * rows - first))])?;
        }
    }
    writer.finish()?.flush()?;
    Ok(header.data_len())
}
