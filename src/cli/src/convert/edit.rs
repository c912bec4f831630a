//! Changes to a tensor's values or their order, where libllama's graph differs from transformers'.

use std::borrow::Cow;

use anyhow::{Result, ensure};
use ggml_abi::ggml_type;
use llama_quantize::Source;

#[derive(Clone, Copy)]
pub enum Edit {
    /// After the first `n_kept` rows come `n_groups` groups. Each is a grid of equal runs of rows, which is transposed.
    TransposeRows {
        n_kept: usize,
        n_groups: usize,
        grid: Grid,
    },
    /// Each row is a grid of equal runs of elements, which is transposed.
    TransposeColumns(Grid),
    /// Leaves out this many rows at the start.
    SkipRows(usize),
    AppendZeroRow,
    /// `x` becomes `(x + offset) * scale`.
    Affine {
        offset: f32,
        scale: f32,
    },
    /// `x` becomes `-exp(x)`.
    NegativeExp,
}

type Change = Box<dyn Fn(&[u8]) -> Vec<u8>>;

/// In row-major order.
#[derive(Clone, Copy)]
pub struct Grid {
    pub n_outer: usize,
    pub n_inner: usize,
}

impl Grid {
    fn n_cells(self) -> usize {
        self.n_outer.saturating_mul(self.n_inner)
    }

    pub fn transpose(self, cells: &[u8], out: &mut Vec<u8>) {
        let cell_bytes = cells.len() / self.n_cells();
        for inner in 0..self.n_inner {
            for outer in 0..self.n_outer {
                out.extend_from_slice(&cells[(outer * self.n_inner + inner) * cell_bytes..][..cell_bytes]);
            }
        }
    }

    /// Transposes each group of `group_bytes` that follows the first `kept_bytes`.
    fn transpose_groups(self, bytes: &[u8], kept_bytes: usize, group_bytes: usize) -> Vec<u8> {
        let mut out = Vec::with_capacity(bytes.len());
        out.extend_from_slice(&bytes[..kept_bytes]);
        for group in bytes[kept_bytes..].chunks(group_bytes) {
            self.transpose(group, &mut out);
        }
        out
    }
}

impl Edit {
    /// Interleaves the two halves of each head's rows, from Neox RoPE's order to Normal's.
    pub fn permute_for_rope(n_head: u32, head_dim: u32) -> Self {
        Self::TransposeRows {
            n_kept: 0,
            n_groups: n_head as usize,
            grid: Grid { n_outer: 2, n_inner: head_dim as usize / 2 },
        }
    }

    /// The rows of a vector are its elements.
    pub fn apply<'a>(self, mut tensor: Source<'a>) -> Result<Source<'a>> {
        let row_axis = usize::from(tensor.shape.ne[1] > 1 || matches!(self, Self::AppendZeroRow | Self::SkipRows(_)));
        let [row_len, ..] = tensor.shape.ne;
        let n_rows = tensor.shape.ne[row_axis];
        let row_bytes = tensor.stored_as.row_bytes(if row_axis == 0 { 1 } else { row_len });
        let stored_as = tensor.stored_as;
        let change: Change = match self {
            Self::TransposeRows { n_kept, n_groups, grid } => {
                let n_runs = n_groups.saturating_mul(grid.n_cells());
                let fits = n_rows > n_kept && (n_rows - n_kept).is_multiple_of(n_runs);
                ensure!(fits, "its {n_rows} rows do not fit the heads that config.json gives");
                Box::new(move |bytes| {
                    grid.transpose_groups(bytes, n_kept * row_bytes, (n_rows - n_kept) / n_groups * row_bytes)
                })
            }
            Self::TransposeColumns(grid) => {
                let fits = row_len.is_multiple_of(grid.n_cells());
                ensure!(fits, "its {row_len} columns do not fit the heads that config.json gives");
                Box::new(move |bytes| grid.transpose_groups(bytes, 0, stored_as.row_bytes(row_len)))
            }
            Self::SkipRows(n_skipped) => {
                ensure!(n_rows > n_skipped, "it has only {n_rows} rows");
                tensor.shape.ne[1] -= n_skipped;
                Box::new(move |bytes| bytes[n_skipped * row_bytes..].to_vec())
            }
            Self::AppendZeroRow => {
                tensor.shape.ne[1] += 1;
                Box::new(move |bytes| [bytes, &vec![0; row_bytes]].concat())
            }
            Self::Affine { offset, scale } => {
                tensor.stored_as = ggml_type::F32;
                Box::new(move |bytes| map_values(stored_as, bytes, |x| (x + offset) * scale))
            }
            Self::NegativeExp => {
                tensor.stored_as = ggml_type::F32;
                Box::new(move |bytes| map_values(stored_as, bytes, |x| -x.exp()))
            }
        };
        let data = tensor.data;
        Ok(Source { data: Box::new(move || Ok(Cow::Owned(change(&data()?)))), ..tensor })
    }
}

/// The result is F32.
fn map_values(ty: ggml_type, bytes: &[u8], function: impl Fn(f32) -> f32) -> Vec<u8> {
    let mut values = vec![0.0; bytes.len() / ty.block_bytes()];
    ggml_quant::decode(ty, bytes, &mut values);
    values.into_iter().flat_map(|value| function(value).to_le_bytes()).collect()
}
