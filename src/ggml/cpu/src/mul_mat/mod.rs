//! `mul_mat`: matrices of weights times rows of activations.
//!
//! For one matrix, or for several that share their activations, it is two loops. One quantizes the activations, and
//! one multiplies the weights by them: straight from panels in decode, and by tiles in prefill. [`nodes`] describes a
//! graph's operators in those terms.

pub mod nodes;
pub mod plain;
#[cfg(test)]
mod tests;
mod weights;

use std::ops::Range;

use ggml_abi::ggml_type;
use ggml_simd::{PANEL_ROWS, PanelSums, STREAMS, Strided, StridedMut, TILE_ROWS};
pub use weights::{Format, Staging, Upcoming, Weights};

use crate::isa::kernels;
use crate::scratch::Scratch;
use crate::threads::Workers;

/// The fewest and the most activation rows that a tile is multiplied by before the next tile. More make unpacking it
/// cheaper.
const MIN_BLOCK: usize = 64;
const MAX_BLOCK: usize = 192;
/// Between those, a block has as many as stay in this much of the L2 cache.
const BLOCK_BYTES: usize = 320 << 10;

/// One matrix and the activation rows that it is multiplied by.
pub struct Part<'a> {
    pub weights: Weights<'a>,
    /// A second matrix of the same shape, whose results go through [`Operands::glu`] with those of the first.
    pub gates: Option<Weights<'a>>,
    /// Quantized weights are decoded and multiplied as floats, so that the activation rows are not quantized.
    pub is_exact: bool,
    pub activations: Range<usize>,
}

impl Part<'_> {
    fn matrices(&self) -> impl Iterator<Item = &Weights<'_>> {
        std::iter::once(&self.weights).chain(&self.gates)
    }

    /// The kernels that multiply one of the part's matrices.
    fn format(&self, matrix: &Weights) -> Format {
        if self.is_exact && matrix.format.ty.is_quantized() {
            Format::new(ggml_type::F32, kernels()).expect("floats can be multiplied")
        } else {
            matrix.format
        }
    }

    fn formats(&self) -> impl Iterator<Item = Format> {
        self.matrices().map(|matrix| self.format(matrix))
    }

    /// Whether reading the weights takes longer than multiplying them, as in decode, so that they are read in several
    /// streams.
    fn is_streamed(&self) -> bool {
        let is_streamed =
            |matrix: &Weights| matrix.is_packed && self.activations.len() <= matrix.format.kernels.max_streamed;
        !self.is_exact && self.matrices().all(is_streamed)
    }

    /// A rough time for all of the part's work: reading the weights, and multiplying.
    fn nanos(&self) -> usize {
        let each =
            |matrix: &Weights| matrix.rows * (matrix.row_bytes() / 16 + matrix.len * self.activations.len() / 128 + 1);
        self.matrices().map(each).sum()
    }
}

/// Where the activations come from, and where the results go. Every activation row is read before any result is
/// written, so the two may share memory.
pub trait Operands: Sync {
    /// An activation row's values, in `spare` unless they lie ready somewhere.
    fn read<'a>(&'a self, activation: usize, spare: &'a mut [f32]) -> &'a [f32];

    /// Takes the results of one activation row with some rows of a part. Each result is written once.
    fn write(&self, part: usize, activation: usize, first_row: usize, results: &[f32]);

    /// Combines the results of a part's gates with those of its weights, value by value.
    fn glu(&self, gates: &[f32], ups: &[f32], results: &mut [f32]) {
        for (result, (gate, up)) in results.iter_mut().zip(gates.iter().zip(ups)) {
            *result = gate * up;
        }
    }
}

/// The activations, quantized as each of the weights' formats needs them.
struct Prepared<'a> {
    forms: &'a [Form],
    bytes: &'a [u8],
    stride: usize,
}

/// One way of preparing the activations.
struct Form {
    format: Format,
    /// Where it starts in the memory of one activation row.
    offset: usize,
}

fn offset_of(forms: &[Form], format: Format) -> Option<usize> {
    forms
        .iter()
        .find(|form| form.format.kernels.activation_format == format.kernels.activation_format)
        .map(|form| form.offset)
}

impl Prepared<'_> {
    fn starting_at(&self, activation: usize, format: Format) -> Strided<'_> {
        let offset = offset_of(self.forms, format).expect("every format's activations are prepared");
        Strided { bytes: &self.bytes[activation * self.stride + offset..], stride: self.stride }
    }
}

/// Multiplies each part by its range of activation rows. All rows have the same length, and all parts are exact or
/// none.
pub fn multiply(parts: &[Part], operands: &impl Operands, workers: &Workers) {
    let Some(n_activations) = parts.iter().map(|part| part.activations.end).max() else { return };
    let len = parts[0].weights.len;
    let mut forms = Vec::new();
    let mut stride = 0;
    for format in parts.iter().flat_map(Part::formats) {
        if offset_of(&forms, format).is_none() {
            forms.push(Form { format, offset: stride });
            stride += format.activation_bytes(len);
        }
    }
    let block = (BLOCK_BYTES * forms.len() / stride).clamp(MIN_BLOCK, MAX_BLOCK);
    let mut items = 0;
    let part_items: Vec<_> =
        parts.iter().enumerate().map(|(index, part)| PartItems::new(index, part, block, &mut items)).collect();

    workers.with_shared(|shared| {
        let [bytes] = shared.slices::<u8, 1>([n_activations.saturating_mul(stride)]);
        workers.for_each_chunk(bytes, stride, forms.len() * len / 4, |activation, prepared, scratch| {
            let values = operands.read(activation, scratch.slices([len])[0]);
            for form in &forms {
                form.format.prepare(values, &mut prepared[form.offset..]);
            }
        });

        let prepared = Prepared { forms: &forms, bytes, stride };
        let nanos = parts.iter().map(Part::nanos).sum::<usize>() / items.max(1);
        workers.for_each(items, nanos, |items, scratch| {
            let later = &part_items[part_items.partition_point(|work| work.items.end <= items.start)..];
            for work in later.iter().take_while(|work| work.items.start < items.end) {
                let own =
                    items.start.saturating_sub(work.items.start)..items.end.min(work.items.end) - work.items.start;
                if work.part.is_streamed() {
                    work.multiply_panels(own, &prepared, operands, scratch)
                } else {
                    work.multiply_tiles(own, &prepared, operands, scratch)
                }
            }
        });
    });
}

/// A part's items of the loop.
struct PartItems<'a> {
    index: usize,
    part: &'a Part<'a>,
    items: Range<usize>,
    n_blocks: usize,
}

impl<'a> PartItems<'a> {
    fn new(index: usize, part: &'a Part<'a>, block_len: usize, items: &mut usize) -> Self {
        let first = *items;
        let n_blocks = part.activations.len().div_ceil(block_len);
        *items +=
            n_blocks * part.weights.rows.div_ceil(if part.is_streamed() { STREAMS * PANEL_ROWS } else { TILE_ROWS });
        Self { index, part, items: first..*items, n_blocks }
    }

    /// Decode and small batches. The matrix is cut into [`STREAMS`] runs of panels, and an item is one panel of each.
    fn multiply_panels(
        &self,
        items: Range<usize>,
        prepared: &Prepared,
        operands: &impl Operands,
        scratch: &mut Scratch,
    ) {
        let part = self.part;
        let gap = self.items.len();
        let rows = part.weights.rows;
        let [sums, gates, gated] = scratch.slices::<PanelSums, 3>([part.activations.len(); 3]);
        for item in items {
            let multiply = |matrix: &Weights, sums: &mut [PanelSums]| {
                matrix.multiply_panels(item, gap, prepared.starting_at(part.activations.start, matrix.format), sums);
            };
            multiply(&part.weights, sums);
            let mut results = &*sums;
            if let Some(matrix) = &part.gates {
                multiply(matrix, gates);
                operands.glu(bytemuck::cast_slice(gates), bytemuck::cast_slice(sums), bytemuck::cast_slice_mut(gated));
                results = gated;
            }
            for (activation, PanelSums(panels)) in part.activations.clone().zip(results) {
                for (first_row, results) in (item * PANEL_ROWS..rows).step_by(gap * PANEL_ROWS).zip(panels) {
                    operands.write(self.index, activation, first_row, &results[..PANEL_ROWS.min(rows - first_row)]);
                }
            }
        }
    }

    /// Prefill. An item is a tile of rows and a block of activation rows. Blocks come outermost.
    fn multiply_tiles(
        &self,
        items: Range<usize>,
        prepared: &Prepared,
        operands: &impl Operands,
        scratch: &mut Scratch,
    ) {
        const SUMS: usize = 4 * MAX_BLOCK * TILE_ROWS;
        let Self { index, part, n_blocks, .. } = *self;
        let decoded = if part.is_exact { 4 * (TILE_ROWS + 1) * part.weights.len } else { 0 };
        let [decoded, staging, sums @ ..] = scratch.slices::<u8, 5>([decoded, Staging::BYTES, SUMS, SUMS, SUMS]);
        let mut staging = Staging::new(staging);
        let [sums, gates, gated] = sums;
        // Blocks end where the kernels' runs of activation rows do.
        let tiles = self.items.len() / n_blocks;
        let run = part.weights.format.kernels.activations_per_pass;
        let runs = part.activations.len().div_ceil(run);
        let boundary = |block: usize| part.activations.end.min(part.activations.start + runs * block / n_blocks * run);
        for (block, first_row) in items.map(|item| (item / tiles, item % tiles * TILE_ROWS)) {
            let activations = boundary(block)..boundary(block + 1);
            let mut multiply = |matrix: &Weights, sums: &mut [u8]| {
                let format = part.format(matrix);
                let (matrix, first_row) = if format.ty == matrix.format.ty {
                    (*matrix, first_row)
                } else {
                    (matrix.decode_tile(first_row, format, decoded), 0)
                };
                let values = prepared.starting_at(activations.start, format);
                let sums = StridedMut { bytes: sums, stride: 4 * TILE_ROWS };
                matrix.multiply_tile(first_row, values, activations.len(), sums, &mut staging, None);
            };
            let used = 4 * TILE_ROWS * activations.len();
            multiply(&part.weights, sums);
            let mut results: &[f32] = bytemuck::cast_slice(&sums[..used]);
            if let Some(matrix) = &part.gates {
                multiply(matrix, gates);
                let gated = bytemuck::cast_slice_mut(&mut gated[..used]);
                operands.glu(bytemuck::cast_slice(&gates[..used]), results, gated);
                results = gated;
            }
            let results = activations.zip(results.as_chunks::<TILE_ROWS>().0);
            let n_rows = part.weights.rows - first_row;
            // With a constant length, the copy is a few vector moves.
            if n_rows >= TILE_ROWS {
                for (activation, all) in results {
                    operands.write(index, activation, first_row, all);
                }
            } else {
                for (activation, all) in results {
                    operands.write(index, activation, first_row, &all[..n_rows]);
                }
            }
        }
    }
}
