//! Rotary position embedding.

use ggml_abi::ggml_type::*;
use ggml_abi::*;

use super::Target;
use crate::Context;

#[derive(Clone, Copy, Debug)]
pub struct Rope {
    /// How many elements of each row are rotated.
    pub n_dims: i32,
    /// One of `GGML_ROPE_TYPE_*`.
    pub mode: i32,
    /// The pairs that each of a token's positions turns, in the modes that have several.
    pub sections: [i32; 4],
    pub freq_base: f32,
    pub freq_scale: f32,
    /// YaRN's settings follow.
    pub n_ctx_orig: i32,
    pub ext_factor: f32,
    pub attn_factor: f32,
    pub beta_fast: f32,
    pub beta_slow: f32,
}

impl Rope {
    /// Without any scaling.
    pub fn plain(n_dims: i32, mode: i32) -> Self {
        Self {
            n_dims,
            mode,
            sections: [0; 4],
            freq_base: 10000.0,
            freq_scale: 1.0,
            n_ctx_orig: 0,
            ext_factor: 0.0,
            attn_factor: 1.0,
            beta_fast: 0.0,
            beta_slow: 0.0,
        }
    }
}

impl Context {
    /// `factors` divide the frequencies, pair by pair.
    pub fn rope(self, a: Tensor, positions: Tensor, factors: Option<Tensor>, rope: Rope, target: Target) -> Tensor {
        let has_sections = rope.mode & GGML_ROPE_TYPE_MROPE != 0;
        let per_token = if has_sections { GGML_MROPE_SECTIONS } else { 1 };
        check!(a, positions, factors, rope =>
            rope.mode & 1 == 0,
            positions.ty() == I32 && positions.ne() == [a.ne()[2] * per_token, 1, 1, 1],
            factors.is_none_or(|factors| factors.ty() == F32 && factors.ne()[0] as i64 >= i64::from(rope.n_dims / 2)));
        let Rope {
            n_dims, mode, freq_base, freq_scale, n_ctx_orig, ext_factor, attn_factor, beta_fast, beta_slow, ..
        } = rope;
        let [s0, s1, s2, s3] = if has_sections { rope.sections } else { [0; 4] };
        node!(self.target(a, target), ROPE(a, positions, factors)[
            0, n_dims, mode, 0, n_ctx_orig, freq_base, freq_scale, ext_factor, attn_factor, beta_fast, beta_slow,
            s0, s1, s2, s3
        ])
    }

    /// Turns the other way.
    pub fn rope_back(self, a: Tensor, positions: Tensor, factors: Option<Tensor>, rope: Rope) -> Tensor {
        let result = self.rope(a, positions, factors, rope, Target::New);
        result.set_op(ggml_op::ROPE_BACK);
        result
    }
}

const KEEPS_FRACTIONS: usize = 3;
const OFFSET: usize = 15;

fn check_is_rope(node: Tensor) {
    check!(node => matches!(node.op(), ggml_op::ROPE | ggml_op::ROPE_BACK));
}

/// Leaves the first `offset` elements of each row alone.
pub fn set_rope_offset(node: Tensor, offset: i32) {
    check_is_rope(node);
    check!(node, offset => offset >= 0, node.param::<i32>(2) != GGML_ROPE_TYPE_VISION);
    node.set_param(OFFSET, offset);
}

/// Says whether [`yarn_ramp`] is widened to whole dimensions, as it is at first.
pub fn set_rope_truncation(node: Tensor, truncate: bool) {
    check_is_rope(node);
    node.set_param(KEEPS_FRACTIONS, !truncate);
}

pub fn rope_truncates(node: Tensor) -> bool {
    check_is_rope(node);
    !node.param::<bool>(KEEPS_FRACTIONS)
}
