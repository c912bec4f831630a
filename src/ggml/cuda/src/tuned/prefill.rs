//! The variants of `mul_mat_prefill.cu`.

use ggml_gpu::driver::Limits;
use ggml_gpu::lower::Lowering;
use ggml_gpu::problem::MulMats;

use super::matrices::{Converted, Format, formats, n_pairs, with_formats, with_matrices};
use super::{Variant, call, with_shared_memory};

const STEP: usize = 64;

#[derive(Clone, Copy)]
struct Tile {
    n_warps: usize,
    /// A warp has 16 rows for each.
    n_fragments: usize,
    n_columns: usize,
}

const TILES: [Tile; 4] = [
    Tile { n_warps: 4, n_fragments: 2, n_columns: 128 },
    Tile { n_warps: 4, n_fragments: 2, n_columns: 64 },
    Tile { n_warps: 8, n_fragments: 2, n_columns: 128 },
    Tile { n_warps: 4, n_fragments: 1, n_columns: 64 },
];

struct Kernel<'a> {
    problem: &'a MulMats,
    tile: Tile,
    n_stages: usize,
    ring_bytes: usize,
}

pub fn variants<'a>(problem: &'a MulMats, batch_class: usize, limits: &Limits) -> Vec<Variant<'a>> {
    let Some(formats) = formats(problem).filter(|_| problem.row_len().is_multiple_of(STEP)) else { return Vec::new() };
    let deepest_fitting = |tile| {
        let mut kernels = [3, 2].into_iter().map(|n_stages| Kernel::new(problem, &formats, tile, n_stages));
        kernels.find(|kernel| kernel.shared_bytes() <= limits.dynamic_shared_bytes)
    };
    // An expert seldom fills a wide tile, which also has no registers left to list its columns in.
    let tiles = TILES.into_iter().filter(|tile| problem.ids.is_none() || tile.n_columns <= 64);
    let mut kernels: Vec<_> = tiles.filter_map(deepest_fitting).collect();
    // The likeliest tile is the largest that is mostly full and still gives every core a group.
    let n_columns = problem.ids.map_or(batch_class, |ids| batch_class * ids.ne[0] / problem.matrices[0].weights.ne[2]);
    let n_expert = problem.matrices[0].weights.ne[2];
    kernels.sort_by_key(|kernel| {
        let n_groups =
            kernel.parts().iter().sum::<usize>() * n_columns.div_ceil(kernel.tile.n_columns).max(1) * n_expert;
        (kernel.tile.n_columns > n_columns.max(64), limits.cores / n_groups)
    });
    kernels.into_iter().map(|kernel| Variant::new(kernel.name(), move |lowering| kernel.lower(lowering))).collect()
}

impl<'a> Kernel<'a> {
    fn new(problem: &'a MulMats, formats: &[Format], tile: Tile, n_stages: usize) -> Self {
        let ring_bytes =
            |format: &Format| (1 + (n_stages - 1).div_ceil(format.span / STEP)) * format.slot_bytes(tile.n_fragments);
        Self { problem, tile, n_stages, ring_bytes: formats.iter().map(ring_bytes).max().unwrap_or(0) }
    }

    fn name(&self) -> String {
        format!("prefill-{}rows-{}columns", 16 * self.tile.n_warps * self.tile.n_fragments, self.tile.n_columns)
    }

    fn shared_bytes(&self) -> usize {
        let addresses = 16 * self.tile.n_fragments * size_of::<u64>();
        self.tile.n_warps * (self.ring_bytes + addresses) + self.n_stages * self.tile.n_columns * 2 * STEP
    }

    /// The tiles of rows in each matrix.
    fn parts(&self) -> Vec<usize> {
        let pairs_in_tile = 8 * self.tile.n_warps * self.tile.n_fragments;
        self.problem.matrices.iter().map(|matrix| n_pairs(matrix).div_ceil(pairs_in_tile)).collect()
    }

    fn lower(&self, lowering: &mut Lowering) -> Option<()> {
        let Self { problem, tile, .. } = *self;
        let parts = self.parts();
        let mut call = with_matrices(call("mul_mat_prefill.cu"), problem, &parts);
        call = Converted::new(lowering, problem, tile.n_columns)?.attach(call);
        let mut groups_for_part = problem.n_columns().div_ceil(tile.n_columns);
        if let Some(ids) = problem.ids {
            let n_expert = problem.matrices[0].weights.ne[2];
            call = lowering.group_by_expert(call, ids, n_expert)?;
            // One more takes the ids that are out of range.
            groups_for_part = n_expert + 1;
        }
        let call = with_formats(call, problem, tile.n_fragments)?
            .constant("TILE_COLUMNS", tile.n_columns)
            .constant("STAGES", self.n_stages)
            .constant("RING_BYTES", self.ring_bytes)
            .constant("RESIDENT", 8 / tile.n_warps)
            .groups(parts.iter().sum::<usize>() * groups_for_part, 32 * tile.n_warps);
        lowering.push(with_shared_memory(call, self.shared_bytes()))
    }
}
