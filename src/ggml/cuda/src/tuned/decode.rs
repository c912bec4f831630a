//! The variants of `mul_mat_decode.cu`.

use ggml_gpu::driver::Limits;
use ggml_gpu::lower::Lowering;
use ggml_gpu::problem::{MAX_DECODE_TOKENS, MulMats};

use super::matrices::{Converted, formats, n_pairs, with_formats, with_matrices, with_source};
use super::{Variant, call, with_shared_memory};

/// What the driver keeps of a core's shared memory for each group.
const RESERVED_SHARED_BYTES: usize = 1 << 10;

#[derive(Clone, Copy)]
struct Shape {
    /// The tile has 16 rows for each. More rows share the loads of the activations.
    n_fragments: usize,
    n_stages: usize,
    /// Whether each group converts its activations, which saves a launch.
    converts: bool,
}

const fn shape(n_fragments: usize, n_stages: usize, converts: bool) -> Shape {
    Shape { n_fragments, n_stages, converts }
}

/// The likeliest first.
fn shapes(n_columns: usize) -> &'static [Shape] {
    match n_columns {
        1 => {
            const { &[shape(1, 3, true), shape(1, 2, true), shape(1, 4, true), shape(1, 3, false), shape(1, 2, false)] }
        }
        8 => const { &[shape(1, 3, false), shape(2, 2, false), shape(1, 2, false)] },
        _ => const { &[shape(2, 2, false), shape(1, 3, false), shape(4, 2, false)] },
    }
}

struct Kernel<'a> {
    problem: &'a MulMats,
    shape: Shape,
    n_columns: usize,
    n_warps: usize,
    ring_bytes: usize,
}

pub fn variants<'a>(problem: &'a MulMats, batch_class: usize, limits: &Limits) -> Vec<Variant<'a>> {
    let Some(formats) = formats(problem) else { return Vec::new() };
    // With experts, each column has weights of its own.
    let n_columns = if problem.ids.is_some() { 1 } else { batch_class.min(MAX_DECODE_TOKENS) };
    // The order of the sums follows from this, so it must depend on nothing but the rows' length.
    let n_warps = if problem.row_len() >= 2048 { 8 } else { 4 };
    let kernels = shapes(n_columns).iter().map(|&shape| {
        let slot_bytes = formats.iter().map(|format| format.slot_bytes(shape.n_fragments)).max().unwrap_or(0);
        Kernel { problem, shape, n_columns, n_warps, ring_bytes: shape.n_stages * slot_bytes }
    });
    let fitting = kernels.filter(|kernel| kernel.shared_bytes() <= limits.dynamic_shared_bytes);
    fitting.map(|kernel| Variant::new(kernel.name(), move |lowering| kernel.lower(lowering))).collect()
}

impl Kernel<'_> {
    fn name(&self) -> String {
        let Shape { n_fragments, n_stages, converts } = self.shape;
        format!("decode-{}rows-{n_stages}stages{}", 16 * n_fragments, if converts { "-one-launch" } else { "" })
    }

    fn shared_bytes(&self) -> usize {
        self.n_warps * self.ring_bytes + if self.shape.converts { 2 * self.problem.row_len() } else { 0 }
    }

    /// The groups that fit in a core's registers, with 128 for each thread unless it has many sums.
    fn n_resident(&self) -> usize {
        (if self.n_columns * self.shape.n_fragments > 8 { 8 } else { 16 }) / self.n_warps
    }

    /// The groups of each matrix. All should run at once, so that none waits for its ring to fill while others are done.
    fn parts(&self, n_column_tiles: usize, limits: &Limits) -> Vec<usize> {
        let fitting =
            (limits.dynamic_shared_bytes + RESERVED_SHARED_BYTES) / (self.shared_bytes() + RESERVED_SHARED_BYTES);
        let most_parts = (limits.cores * fitting.clamp(1, self.n_resident()) / n_column_tiles).max(1);
        let n_tiles: Vec<_> =
            self.problem.matrices.iter().map(|matrix| n_pairs(matrix).div_ceil(8 * self.shape.n_fragments)).collect();
        // Each matrix but the last may round up by one part.
        let tiles_each = n_tiles.iter().sum::<usize>().div_ceil((most_parts + 1).saturating_sub(n_tiles.len()).max(1));
        n_tiles.iter().map(|n_tiles| n_tiles.div_ceil(tiles_each)).collect()
    }

    fn lower(&self, lowering: &mut Lowering) -> Option<()> {
        let problem = self.problem;
        let n_column_tiles = problem.n_columns().div_ceil(self.n_columns);
        let parts = self.parts(n_column_tiles, lowering.limits);
        let mut call = with_matrices(call("mul_mat_decode.cu"), problem, &parts);
        call = if self.shape.converts {
            with_source(lowering, call.flag("CONVERTS"), problem)
        } else {
            Converted::new(lowering, problem, 1)?.attach(call)
        };
        if let Some(ids) = problem.ids {
            call = call.reads_indices("IDS", ids);
        }
        let call = with_formats(call, problem, self.shape.n_fragments)?
            .constant("TILE_COLUMNS", self.n_columns)
            .constant("STAGES", self.shape.n_stages)
            .constant("RING_BYTES", self.ring_bytes)
            .constant("RESIDENT", self.n_resident())
            .groups(parts.iter().sum::<usize>() * n_column_tiles, 32 * self.n_warps);
        lowering.push(with_shared_memory(call, self.shared_bytes()))
    }
}
