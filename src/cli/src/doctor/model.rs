//! A seeded model with the shape of Llama 3.2 1B. It has no vocabulary, and says nothing.

use std::collections::HashMap;
use std::io::{BufWriter, Write};

use anyhow::Result;
use ggml_abi::ggml_type;
use ggml_gguf::{Header, Writer};

use super::graph::seeded;

const N_VOCAB: usize = 128_256;
const N_LAYER: usize = 16;
const N_EMBD: usize = 2048;
const N_FF: usize = 8192;
const N_HEAD: usize = 32;
const N_HEAD_KV: usize = 8;
/// Encoding every weight would take minutes, so matrices repeat this many. It is a prime number of blocks.
const PERIOD: usize = 4099 * 256;

pub struct FileType {
    pub name: &'static str,
    usual: ggml_type,
    /// For the embeddings, and for attn_v and ffn_down of every other layer.
    finer: ggml_type,
}

pub const FILE_TYPES: [FileType; 2] = [
    FileType { name: "Q4_K_M", usual: ggml_type::Q4_K, finer: ggml_type::Q6_K },
    FileType { name: "F16", usual: ggml_type::F16, finer: ggml_type::F16 },
];

/// Names, types, and the lengths and numbers of rows.
fn tensors(file_type: &FileType) -> Vec<(String, ggml_type, [usize; 2])> {
    let norm = ggml_type::F32;
    let n_embd_kv = N_EMBD / N_HEAD * N_HEAD_KV;
    let mut all =
        vec![("token_embd".into(), file_type.finer, [N_EMBD, N_VOCAB]), ("output_norm".into(), norm, [N_EMBD, 1])];
    for layer in 0..N_LAYER {
        let finer = if layer % 2 == 0 { file_type.finer } else { file_type.usual };
        let parts = [
            ("attn_norm", norm, [N_EMBD, 1]),
            ("attn_q", file_type.usual, [N_EMBD, N_EMBD]),
            ("attn_k", file_type.usual, [N_EMBD, n_embd_kv]),
            ("attn_v", finer, [N_EMBD, n_embd_kv]),
            ("attn_output", file_type.usual, [N_EMBD, N_EMBD]),
            ("ffn_norm", norm, [N_EMBD, 1]),
            ("ffn_gate", file_type.usual, [N_EMBD, N_FF]),
            ("ffn_up", file_type.usual, [N_EMBD, N_FF]),
            ("ffn_down", finer, [N_FF, N_EMBD]),
        ];
        all.extend(parts.map(|(name, ty, shape)| (format!("blk.{layer}.{name}"), ty, shape)));
    }
    all
}

/// Gives the bytes of the weights. A token reads them all, since the output is tied to the embeddings.
pub fn write(file_type: &FileType, file: impl Write) -> Result<usize> {
    let tensors = tensors(file_type);
    let mut header = Header::default();
    header.set("general.architecture", "llama")?;
    header.set("tokenizer.ggml.model", "none")?;
    header.set("llama.attention.layer_norm_rms_epsilon", 1e-5f32)?;
    let counts = [
        ("vocab_size", N_VOCAB),
        ("context_length", 4096),
        ("block_count", N_LAYER),
        ("embedding_length", N_EMBD),
        ("feed_forward_length", N_FF),
        ("attention.head_count", N_HEAD),
        ("attention.head_count_kv", N_HEAD_KV),
    ];
    for (key, count) in counts {
        header.set(format!("llama.{key}"), count as u32)?;
    }
    for &(ref name, ty, [len, rows]) in &tensors {
        header.add_tensor(format!("{name}.weight"), ty, [len, rows, 1, 1])?;
    }

    let mut writer = Writer::new(BufWriter::new(file), &header)?;
    let mut periods = HashMap::new();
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
