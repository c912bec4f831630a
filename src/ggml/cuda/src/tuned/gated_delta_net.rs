//! The gated delta net in chunks, for prefill: see `delta_chunks.h`.

use ggml_abi::ggml_type;
use ggml_gpu::lower::Lowering;
use ggml_gpu::{Call, View};
use ggml_ops::GatedDeltaNet;

use super::{Variant, call, with_shared_memory};

const CHUNK: usize = 16;
const TABLE_FLOATS: usize = 2 * CHUNK * CHUNK + CHUNK;
/// A warp keeps 16 rows of the state in its registers.
const MAX_HEAD_DIM: usize = 128;

pub fn variants<'a>(op: GatedDeltaNet<View>, result: View) -> Vec<Variant<'a>> {
    let head_dim = op.v.ne[0];
    // The tables need one decay for a whole head, and no state exists between a chunk's tokens.
    if head_dim > MAX_HEAD_DIM || op.gate.ne[0] != 1 || op.n_snapshots != 1 {
        return Vec::new();
    }
    let variant = |n_warps| {
        Variant::new(format!("delta-{}rows", 16 * n_warps), move |lowering| lower(lowering, op, result, n_warps))
    };
    [2, 4].into_iter().filter(|n_warps| head_dim.is_multiple_of(16 * n_warps)).map(variant).collect()
}

/// The result holds the outputs, and after them the new states.
fn lower(lowering: &mut Lowering, op: GatedDeltaNet<View>, result: View, n_warps: usize) -> Option<()> {
    let [head_dim, n_head, n_tokens, n_seqs] = op.v.ne;
    let with_keys = |call: Call| call.constant("HEAD_DIM", head_dim).reads("KEYS", op.k).reads("QUERIES", op.q);
    let tables = lowering.scratch(ggml_type::F32, [TABLE_FLOATS, n_tokens.div_ceil(CHUNK), n_head, n_seqs]);
    let make_tables = with_keys(call("delta_tables.cu"))
        .reads("DECAYS", op.gate)
        .reads("BETA", op.beta)
        .writes("TABLES", tables)
        .groups(tables.n_rows(), CHUNK * CHUNK);
    lowering.push(make_tables)?;

    let outputs = result.reshaped(op.v.ne);
    let scan = with_keys(call("delta_scan.cu"))
        .reads("VALUES", op.v)
        .reads("TABLES", tables)
        .reads("STATES", op.state)
        .writes("RESULT", outputs)
        .writes("NEW_STATES", result.offset_by(outputs.n_bytes()).reshaped(op.state.ne))
        .float("scale", 1.0 / (head_dim as f32).sqrt())
        .constant("RESIDENT", 1)
        .groups(head_dim / (16 * n_warps) * n_head * n_seqs, 32 * n_warps);
    lowering.push(with_shared_memory(scan, 2 * 4 * (2 * CHUNK * (head_dim + 8) + TABLE_FLOATS)))
}
