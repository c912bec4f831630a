//! The variants of `flash_attn.cu`.

use ggml_abi::ggml_type;
use ggml_gpu::View;
use ggml_gpu::driver::Limits;
use ggml_gpu::lower::{AttentionKernel, Lowering};
use ggml_ops::FlashAttnExt;

use super::{Variant, call, with_shared_memory};

/// A warp's sums for longer heads would not fit in its registers.
const MAX_HEAD_DIM: usize = 256;
/// Up to here its queries fit there too, and the scores of 64 cells.
const MAX_SHORT_HEAD_DIM: usize = 128;

#[derive(Clone, Copy)]
struct Tile {
    n_warps: usize,
    n_queries: usize,
    n_cells: usize,
}

const fn tile(n_warps: usize, n_queries: usize, n_cells: usize) -> Tile {
    Tile { n_warps, n_queries, n_cells }
}

/// The likeliest first.
fn tiles(is_decode: bool, has_long_heads: bool) -> &'static [Tile] {
    match (is_decode, has_long_heads) {
        (true, false) => const { &[tile(4, 16, 64), tile(8, 16, 128)] },
        (true, true) => const { &[tile(4, 16, 64), tile(2, 16, 32)] },
        (false, false) => const { &[tile(8, 128, 64), tile(4, 64, 64), tile(4, 64, 32)] },
        (false, true) => const { &[tile(8, 128, 32), tile(4, 64, 32)] },
    }
}

struct Kernel {
    op: FlashAttnExt<View>,
    tile: Tile,
    has_long_heads: bool,
}

pub fn variants<'a>(op: FlashAttnExt<View>, result: View, is_decode: bool, limits: &Limits) -> Vec<Variant<'a>> {
    // Other floats have a range that f16 lacks.
    let suits = |cache: View| {
        (cache.ty == ggml_type::F16 || cache.ty.is_quantized())
            && cache.ne[0].is_multiple_of(16)
            && cache.ne[0] <= MAX_HEAD_DIM
    };
    if !suits(op.k) || !suits(op.v) || op.q.ty != ggml_type::F32 {
        return Vec::new();
    }
    let has_long_heads = op.k.ne[0].max(op.v.ne[0]) > MAX_SHORT_HEAD_DIM;
    let kernels = tiles(is_decode, has_long_heads).iter().map(|&tile| Kernel { op, tile, has_long_heads });
    let fitting = kernels.filter(|kernel| kernel.shared_bytes() <= limits.dynamic_shared_bytes);
    fitting.map(|kernel| Variant::new(kernel.name(), move |lowering| kernel.lower(lowering, result))).collect()
}

impl Kernel {
    fn name(&self) -> String {
        format!("attention-{}queries-{}cells", self.tile.n_queries, self.tile.n_cells)
    }

    /// The cells whose mask is read at a time.
    fn window(&self) -> usize {
        if self.has_long_heads { 2048 } else { 8192 }
    }

    fn shared_bytes(&self) -> usize {
        let [head_dim_k, head_dim_v] = [self.op.k.ne[0], self.op.v.ne[0]];
        let tiles = 2 * self.tile.n_cells * 2 * (head_dim_k + head_dim_v + 16);
        let queries = if self.has_long_heads { self.tile.n_warps * 16 * 2 * head_dim_k } else { 0 };
        let results = self.tile.n_warps * 16 * 4 * (head_dim_v + 8);
        results.max(tiles + self.window() / 4 + queries)
    }

    fn lower(&self, lowering: &mut Lowering, result: View) -> Option<()> {
        let call = call("flash_attn.cu")
            .on_tensor_cores([16; 3])
            .constant("CELLS", self.tile.n_cells)
            .constant("WINDOW", self.window())
            .constant("RESIDENT", 1)
            .define("STAGES_QUERIES", u8::from(self.has_long_heads))
            .flag_if(self.op.logit_softcap != 0.0, "HAS_SOFT_CAP");
        let kernel = AttentionKernel {
            call: with_shared_memory(call, self.shared_bytes()),
            queries_per_group: self.tile.n_queries,
            threads: 32 * self.tile.n_warps,
        };
        lowering.launch_flash_attn(kernel, self.op, result)
    }
}
