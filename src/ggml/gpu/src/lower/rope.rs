//! Rotary position embedding.

use ggml_abi::*;

use super::Lowering;
use crate::launch::Call;
use crate::view::View;

impl Lowering<'_> {
    /// With `cache_rows` the result is a cache, in which those are the tokens' rows.
    pub(super) fn rope(&mut self, node: Tensor, result: View, cache_rows: Option<Tensor>) -> Option<()> {
        let [heads, positions] = self.operands(node)?;
        let (width, mode, offset) = (node.param::<usize>(1), node.param::<i32>(2), node.param::<usize>(15));
        let [base, interpolation, extrapolation, mut magnitude, fast, slow]: [f32; 6] = node.params(5);
        let pairs = if mode == GGML_ROPE_TYPE_VISION { width } else { width / 2 };
        let mut ramp = [0.0; 2];
        if extrapolation != 0.0 {
            magnitude *= 1.0 + 0.1 * interpolation.recip().ln();
            ramp = yarn_ramp(width as i32, node.param(4), base, [fast, slow], !node.param::<bool>(3));
        }
        let mut call = Call::new("rope.c")
            .reads("HEADS", heads)
            .reads_indices("POSITIONS", positions)
            .may_read("DIVISORS", self.optional(node, 2)?, ggml_type::F32)
            .writes("RESULT", result)
            .when(mode & GGML_ROPE_TYPE_MROPE != 0, |call| call.vector("SECTIONS", node.params(11)))
            .when(mode == GGML_ROPE_TYPE_IMROPE, |call| call.flag("INTERLEAVED"))
            .when(mode == GGML_ROPE_TYPE_VISION, |call| call.flag("VISION"))
            .count("pairs", pairs)
            .count("offset", offset)
            .count("gap", if mode == GGML_ROPE_TYPE_NORMAL { 1 } else { pairs })
            .number("log_ratio", base.powf(-2.0 / width as f32).log2())
            .number("interpolation", interpolation)
            .number("extrapolation", extrapolation)
            .number("ramp_start", ramp[0])
            .number("ramp_len", (ramp[1] - ramp[0]).max(0.001))
            .number("cosine_factor", magnitude)
            .number("sine_factor", if node.op() == ggml_op::ROPE_BACK { -magnitude } else { magnitude });
        if let Some(rows) = cache_rows {
            call = call.reads_indices("CACHE_ROWS", self.view(rows)?);
        }
        self.push(call.items(heads.ne[0].div_ceil(2) * heads.rows()))
    }
}
