//! Matrix products.
//!
//! Every product, of one matrix or of several that share their tokens, is two loops: one converts the tokens, and
//! one multiplies rows by them. [`nodes`] describes a graph's operators in those terms.

pub mod nodes;
pub mod plain;
#[cfg(test)]
mod tests;
mod weights;

use std::ops::Range;

use ggml_abi::ggml_type;
use ggml_simd::{PANEL_ROWS, STREAMS, Strided, StridedMut, TILE_ROWS};
pub use weights::{Format, Staging, Upcoming, Weights};

use crate::machine::kernels;
use crate::scratch::Scratch;
use crate::threads::Workers;

/// The fewest and the most tokens that a tile is multiplied by before the next tile. More make unpacking it cheaper.
const TOKEN_BLOCKS: [usize; 2] = [64, 192];
/// Between those, a block has as many as stay in this much of the second-level cache.
const TOKEN_BLOCK_BYTES: usize = 320 << 10;

/// One matrix and the tokens that it is multiplied by.
pub struct Part<'a> {
    pub weights: Weights<'a>,
    /// A second matrix of the same shape, whose products go through [`Operands::gate`] with those of the first.
    pub gates: Option<Weights<'a>>,
    /// Quantized weights are decoded and multiplied as floats, so that the tokens are not quantized.
    pub is_exact: bool,
    pub tokens: Range<usize>,
}

impl Part<'_> {
    fn matrices(&self) -> impl Iterator<Item = &Weights<'_>> {
        std::iter::once(&self.weights).chain(&self.gates)
    }

    /// The kernels that multiply one of the part's matrices.
    fn format(&self, matrix: &Weights) -> Format {
        match self.is_exact && matrix.format.ty.is_quantized() {
            true => Format::new(ggml_type::F32, kernels()).expect("floats can be multiplied"),
            false => matrix.format,
        }
    }

    fn formats(&self) -> impl Iterator<Item = Format> {
        self.matrices().map(|matrix| self.format(matrix))
    }

    /// Whether reading the weights takes longer than multiplying them, so that they are read in several streams.
    fn is_streamed(&self) -> bool {
        self.tokens.len() == 1 && !self.is_exact && self.matrices().all(|matrix| matrix.is_packed)
    }

    /// A rough time for all of the part's work: reading the weights, and multiplying.
    fn nanos(&self) -> usize {
        let each =
            |matrix: &Weights| matrix.rows * (matrix.row_bytes() / 16 + matrix.len * self.tokens.len() / 128 + 1);
        self.matrices().map(each).sum()
    }
}

/// Where the tokens of a product come from, and where its results go. Every token is read before any result is
/// written, so the two may share memory.
pub trait Operands: Sync {
    /// A token's values, in `spare` unless they lie ready somewhere.
    fn read<'a>(&'a self, token: usize, spare: &'a mut [f32]) -> &'a [f32];

    /// Takes the results of one token with some rows of a part. Each result is written once.
    fn write(&self, part: usize, token: usize, first_row: usize, results: &[f32]);

    /// Combines the products of a part that has gates, value by value.
    fn gate(&self, gates: &[f32], products: &[f32], results: &mut [f32]) {
        for (result, (gate, product)) in results.iter_mut().zip(gates.iter().zip(products)) {
            *result = gate * product;
        }
    }
}

/// Tokens in the forms that the formats want.
struct Prepared<'a> {
    /// A format for each form, and where that form starts in the memory of one token.
    forms: &'a [(Format, usize)],
    bytes: &'a [u8],
    stride: usize,
}

fn offset_of(forms: &[(Format, usize)], format: Format) -> Option<usize> {
    forms.iter().find(|(known, _)| known.product.token_form == format.product.token_form).map(|&(_, offset)| offset)
}

impl Prepared<'_> {
    fn starting_at(&self, token: usize, format: Format) -> Strided<'_> {
        let offset = offset_of(self.forms, format).expect("every format's tokens are prepared");
        Strided { bytes: &self.bytes[token * self.stride + offset..], stride: self.stride }
    }
}

/// Multiplies each part by its range of tokens. All rows have the same length, and all parts are exact or none.
pub fn multiply(parts: &[Part], operands: &impl Operands, workers: &Workers) {
    let Some(count) = parts.iter().map(|part| part.tokens.end).max() else { return };
    let len = parts[0].weights.len;
    let (mut forms, mut stride) = (Vec::new(), 0);
    for format in parts.iter().flat_map(Part::formats) {
        if offset_of(&forms, format).is_none() {
            forms.push((format, stride));
            stride += format.token_bytes(len);
        }
    }
    let block = (TOKEN_BLOCK_BYTES * forms.len() / stride).clamp(TOKEN_BLOCKS[0], TOKEN_BLOCKS[1]);
    let mut items = 0;
    let shares: Vec<_> =
        parts.iter().enumerate().map(|(index, part)| Share::new(index, part, block, &mut items)).collect();

    workers.with_shared(|shared| {
        let [bytes] = shared.slices::<u8, 1>([count.saturating_mul(stride)]);
        workers.for_each_chunk(bytes, stride, forms.len() * len / 4, |token, prepared, scratch| {
            let values = operands.read(token, scratch.slices([len])[0]);
            forms.iter().for_each(|&(format, offset)| format.prepare(values, &mut prepared[offset..]));
        });

        let prepared = Prepared { forms: &forms, bytes, stride };
        let nanos = parts.iter().map(Part::nanos).sum::<usize>() / items.max(1);
        workers.for_each(items, nanos, |items, scratch| {
            let later = &shares[shares.partition_point(|share| share.items.end <= items.start)..];
            for share in later.iter().take_while(|share| share.items.start < items.end) {
                let own =
                    items.start.saturating_sub(share.items.start)..items.end.min(share.items.end) - share.items.start;
                match share.part.is_streamed() {
                    true => share.stream(own, &prepared, operands),
                    false => share.tile(own, &prepared, operands, scratch),
                }
            }
        });
    });
}

/// A part's items of the loop.
struct Share<'a> {
    index: usize,
    part: &'a Part<'a>,
    items: Range<usize>,
    token_blocks: usize,
}

impl<'a> Share<'a> {
    fn new(index: usize, part: &'a Part<'a>, token_block: usize, items: &mut usize) -> Self {
        let (first, token_blocks) = (*items, part.tokens.len().div_ceil(token_block));
        *items += token_blocks
            * part.weights.rows.div_ceil(if part.is_streamed() { STREAMS * PANEL_ROWS } else { TILE_ROWS });
        Self { index, part, items: first..*items, token_blocks }
    }

    /// The matrix is cut into [`STREAMS`] runs of panels, and an item is one panel of each.
    fn stream(&self, items: Range<usize>, prepared: &Prepared, operands: &impl Operands) {
        let (part, token, gap) = (self.part, self.part.tokens.start, self.items.len());
        let (rows, [mut products, mut gates, mut gated]) = (part.weights.rows, [[[0.0; PANEL_ROWS]; STREAMS]; 3]);
        for item in items {
            let panels = (rows.div_ceil(PANEL_ROWS) - item).div_ceil(gap);
            let multiply = |matrix: &Weights, sums: &mut [_; STREAMS]| {
                matrix.multiply_panels(
                    item,
                    gap,
                    prepared.starting_at(token, matrix.format).bytes,
                    &mut sums[..panels],
                );
            };
            multiply(&part.weights, &mut products);
            let mut results = &products;
            if let Some(matrix) = &part.gates {
                multiply(matrix, &mut gates);
                operands.gate(gates.as_flattened(), products.as_flattened(), gated.as_flattened_mut());
                results = &gated;
            }
            for (first_row, results) in (item * PANEL_ROWS..rows).step_by(gap * PANEL_ROWS).zip(results) {
                operands.write(self.index, token, first_row, &results[..PANEL_ROWS.min(rows - first_row)]);
            }
        }
    }

    /// An item is a tile of rows and a block of tokens. Blocks come outermost.
    fn tile(&self, items: Range<usize>, prepared: &Prepared, operands: &impl Operands, scratch: &mut Scratch) {
        const SUMS: usize = 4 * TOKEN_BLOCKS[1] * TILE_ROWS;
        let Self { index, part, token_blocks, .. } = *self;
        let decoded = if part.is_exact { 4 * (TILE_ROWS + 1) * part.weights.len } else { 0 };
        let [decoded, staging, sums @ ..] = scratch.slices::<u8, 5>([decoded, Staging::BYTES, SUMS, SUMS, SUMS]);
        let (mut staging, [products, gates, gated]) = (Staging::new(staging), sums);
        // Blocks end where the kernels' runs of tokens do.
        let (tiles, run) = (self.items.len() / token_blocks, part.weights.format.product.tokens_per_pass);
        let runs = part.tokens.len().div_ceil(run);
        let boundary = |block: usize| part.tokens.end.min(part.tokens.start + runs * block / token_blocks * run);
        for (block, first_row) in items.map(|item| (item / tiles, item % tiles * TILE_ROWS)) {
            let tokens = boundary(block)..boundary(block + 1);
            let mut multiply = |matrix: &Weights, sums: &mut [u8]| {
                let (format, upcoming) = (part.format(matrix), matrix.after(first_row));
                let (matrix, first_row) = match format.ty == matrix.format.ty {
                    true => (*matrix, first_row),
                    false => (matrix.decode_tile(first_row, format, decoded), 0),
                };
                let (values, sums) =
                    (prepared.starting_at(tokens.start, format), StridedMut { bytes: sums, stride: 4 * TILE_ROWS });
                matrix.multiply_tile(first_row, values, tokens.len(), sums, &mut staging, upcoming);
            };
            let used = 4 * TILE_ROWS * tokens.len();
            multiply(&part.weights, products);
            let mut results: &[f32] = bytemuck::cast_slice(&products[..used]);
            if let Some(matrix) = &part.gates {
                multiply(matrix, gates);
                let gated = bytemuck::cast_slice_mut(&mut gated[..used]);
                operands.gate(bytemuck::cast_slice(&gates[..used]), results, gated);
                results = gated;
            }
            let results = tokens.zip(results.as_chunks::<TILE_ROWS>().0);
            match part.weights.rows - first_row {
                TILE_ROWS.. => results.for_each(|(token, all)| operands.write(index, token, first_row, all)),
                rows => results.for_each(|(token, all)| operands.write(index, token, first_row, &all[..rows])),
            }
        }
    }
}
