//! Matrix products.
//!
//! Every product, of one matrix or of several that share their tokens, is two loops: one converts the tokens, and
//! one multiplies tiles of rows by blocks of them. [`nodes`] describes a graph's operators in those terms.

pub mod nodes;
pub mod plain;
#[cfg(test)]
mod tests;
mod weights;

use std::ops::Range;

use ggml_abi::ggml_type;
use ggml_simd::{Strided, StridedMut, TILE_ROWS};
pub use weights::{Format, Staging, Upcoming, Weights};

use crate::machine::kernels;
use crate::threads::Workers;

/// Tokens that a tile is multiplied by before the next tile: enough to make unpacking it negligible.
const TOKEN_BLOCK: usize = 128;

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

    fn token_blocks(&self) -> usize {
        self.tokens.len().div_ceil(TOKEN_BLOCK)
    }

    fn tiles(&self) -> usize {
        self.weights.rows.div_ceil(TILE_ROWS)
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

/// Tokens in the form that some of the formats want.
struct Prepared {
    format: Format,
    /// Where, in the memory of one token, this form starts.
    offset: usize,
}

/// Multiplies each part by its range of tokens. All rows have the same length, and all parts are exact or none.
pub fn multiply(parts: &[Part], operands: &impl Operands, workers: &Workers) {
    let Some(count) = parts.iter().map(|part| part.tokens.end).max() else { return };
    let len = parts[0].weights.len;
    let (mut forms, mut stride) = (Vec::<Prepared>::new(), 0);
    let find = |forms: &[Prepared], format: Format| {
        forms.iter().find(|form| form.format.product.token_form == format.product.token_form).map(|form| form.offset)
    };
    for format in parts.iter().flat_map(|part| part.matrices().map(|matrix| part.format(matrix))) {
        if find(&forms, format).is_none() {
            forms.push(Prepared { format, offset: stride });
            stride += format.token_bytes(len);
        }
    }
    // Items are tiles, part after part and block of tokens after block.
    let ends = parts.iter().scan(0, |end, part| {
        *end += part.token_blocks() * part.tiles();
        Some(*end)
    });
    let ends: Vec<usize> = ends.collect();
    let items = ends[parts.len() - 1];

    workers.with_shared(|shared| {
        let [prepared] = shared.slices::<u8, 1>([count.saturating_mul(stride)]);
        workers.for_each_chunk(prepared, stride, forms.len() * len / 4, |token, prepared, scratch| {
            let [spare] = scratch.slices([len]);
            let values = operands.read(token, spare);
            forms.iter().for_each(|form| form.format.prepare(values, &mut prepared[form.offset..]));
        });

        let nanos = parts.iter().map(Part::nanos).sum::<usize>() / items.max(1);
        workers.for_each(items, nanos, |items, scratch| {
            const SUMS: usize = 4 * TOKEN_BLOCK * TILE_ROWS;
            let decoded = if parts[0].is_exact { 4 * (TILE_ROWS + 1) * len } else { 0 };
            let [decoded, staging, sums @ ..] = scratch.slices::<u8, 5>([decoded, Staging::BYTES, SUMS, SUMS, SUMS]);
            let (mut staging, [products, gates, gated]) = (Staging::new(staging), sums);
            for item in items {
                let index = ends.partition_point(|&end| end <= item);
                let part = &parts[index];
                let item = item - index.checked_sub(1).map_or(0, |before| ends[before]);
                let (block, first_row) = (item / part.tiles(), item % part.tiles() * TILE_ROWS);
                let boundary = |block: usize| part.tokens.start + part.tokens.len() * block / part.token_blocks();
                let tokens = boundary(block)..boundary(block + 1);

                let mut multiply = |matrix: &Weights, sums: &mut [u8]| {
                    let offset = find(&forms, part.format(matrix)).expect("every format's tokens are prepared");
                    let prepared = Strided { bytes: &prepared[tokens.start * stride + offset..], stride };
                    let sums = StridedMut { bytes: sums, stride: 4 * TILE_ROWS };
                    let upcoming = matrix.after(first_row, tokens.len());
                    let (matrix, first_row) = match part.format(matrix) {
                        floats if floats.ty != matrix.format.ty => (matrix.decode_tile(first_row, floats, decoded), 0),
                        _ => (*matrix, first_row),
                    };
                    matrix.multiply_tile(first_row, prepared, tokens.len(), sums, &mut staging, upcoming);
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
        });
    });
}
