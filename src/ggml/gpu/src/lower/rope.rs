//! RoPE: rotary position embedding.

use ggml_abi::{GGML_ROPE_TYPE_IMROPE, GGML_ROPE_TYPE_NORMAL, GGML_ROPE_TYPE_VISION, Tensor, ggml_type};
use ggml_ops::Rope;

use super::{Lowering, as_uint};
use crate::{Call, View};

#[derive(PartialEq)]
pub enum Direction {
    Forward,
    Back,
}

/// Gives a call what `rope.h` reads.
pub fn with_rope_parameters(call: Call, op: Rope<View>) -> Call {
    with_parameters(call, op, Direction::Forward)
}

fn with_parameters(call: Call, op: Rope<View>, direction: Direction) -> Call {
    let params = op.params;
    let is_vision = params.mode == GGML_ROPE_TYPE_VISION;
    let n_pairs = if is_vision { params.n_dims } else { params.n_dims / 2 };
    let mut mscale = params.attn_factor;
    let mut corr_dims = [0.0; 2];
    if params.ext_factor != 0.0 {
        mscale *= 1.0 + 0.1 * params.freq_scale.recip().ln();
        corr_dims = params.yarn_corr_dims();
    }
    let [ramp_start, ramp_end] = corr_dims;
    let call = call
        .reads_indices("POSITIONS", op.positions)
        .may_read("FREQ_FACTORS", op.freq_factors, ggml_type::F32)
        .flag_if(params.mode == GGML_ROPE_TYPE_IMROPE, "INTERLEAVED")
        .flag_if(is_vision, "VISION")
        .uint("n_pairs", n_pairs)
        .uint("offset", params.offset)
        .uint("gap", if params.mode == GGML_ROPE_TYPE_NORMAL { 1 } else { n_pairs })
        .float("log2_theta_scale", params.freq_base.powf(-2.0 / params.n_dims as f32).log2())
        .float("freq_scale", params.freq_scale)
        .float("ext_factor", params.ext_factor)
        .float("ramp_start", ramp_start)
        .float("ramp_len", (ramp_end - ramp_start).max(0.001))
        .float("cosine_factor", mscale)
        .float("sine_factor", if direction == Direction::Back { -mscale } else { mscale });
    if params.is_mrope() { call.uvec4("SECTIONS", params.sections.map(as_uint)) } else { call }
}

impl Lowering<'_> {
    pub(super) fn rope_views(&self, op: Rope<Tensor>) -> Option<Rope<View>> {
        let freq_factors = self.optional_view(op.freq_factors)?;
        Some(Rope { a: self.view(op.a)?, positions: self.view(op.positions)?, freq_factors, params: op.params })
    }

    /// With `cache_rows` the result is a KV cache, in which those are the tokens' rows.
    pub(super) fn rope(
        &mut self,
        op: Rope<View>,
        direction: Direction,
        result: View,
        cache_rows: Option<View>,
    ) -> Option<()> {
        let heads = op.a;
        let mut call =
            with_parameters(Call::new("rope.c").reads("HEADS", heads), op, direction).writes("RESULT", result);
        if let Some(rows) = cache_rows {
            call = call.reads_indices("CACHE_ROWS", rows);
        }
        self.push(call.items(heads.ne[0].div_ceil(2) * heads.n_rows()))
    }
}
