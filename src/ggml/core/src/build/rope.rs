//! Rotary position embedding.

use ggml_abi::{GGML_ROPE_TYPE_VISION, Tensor, ggml_op};
use ggml_backend::require;
use ggml_ops::{Op, Rope, RopeParams};

use super::{Target, decode};
use crate::Context;

/// Backends look at the sections in every mode, so they must be zeros where a token has one position.
fn rope(a: Tensor, positions: Tensor, freq_factors: Option<Tensor>, mut params: RopeParams) -> Rope<Tensor> {
    if !params.is_mrope() {
        params.sections = [0; 4];
    }
    Rope { a, positions, freq_factors, params }
}

impl Context {
    pub fn rope(
        self,
        a: Tensor,
        positions: Tensor,
        freq_factors: Option<Tensor>,
        params: RopeParams,
        target: Target,
    ) -> Tensor {
        self.node_at(target, a, Op::Rope(rope(a, positions, freq_factors, params)))
    }

    pub fn rope_back(self, a: Tensor, positions: Tensor, freq_factors: Option<Tensor>, params: RopeParams) -> Tensor {
        self.node(Op::RopeBack(rope(a, positions, freq_factors, params)))
    }
}

fn decode_rope(node: Tensor) -> Rope<Tensor> {
    decode(node, &[ggml_op::ROPE, ggml_op::ROPE_BACK], Rope::decode)
}

pub fn set_rope_offset(node: Tensor, offset: usize) {
    let mut rope = decode_rope(node);
    require!(rope.params.mode != GGML_ROPE_TYPE_VISION, "RoPE for vision has no offset");
    rope.params.offset = offset;
    rope.encode(node);
}

/// Says whether YaRN's ramp is widened to whole pairs, as it is at first.
pub fn set_rope_truncation(node: Tensor, truncate: bool) {
    let mut rope = decode_rope(node);
    rope.params.untruncated = !truncate;
    rope.encode(node);
}

pub fn rope_truncates(node: Tensor) -> bool {
    !decode_rope(node).params.untruncated
}
