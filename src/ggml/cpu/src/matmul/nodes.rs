//! `MUL_MAT` and `MUL_MAT_ID` as [`Part`]s.

use std::slice;

use ggml_abi::{Tensor, ggml_op, ggml_prec, ggml_type};
use ggml_simd::PANEL_ROWS;

use super::{Format, Operands, Part, Weights, multiply, plain};
use crate::array::{Array, Results};
use crate::failure::checked_index;
use crate::machine::kernels;
use crate::threads::Workers;
use crate::{ops, repack};

pub fn is_product(node: Tensor) -> bool {
    matches!(node.op(), ggml_op::MUL_MAT | ggml_op::MUL_MAT_ID)
}

pub fn supports(node: Tensor) -> bool {
    let (Some(weights), Some(tokens)) = (node.src(0), node.src(1)) else { return false };
    Format::new(weights.ty(), kernels()).is_some()
        && weights.is_contiguous_rows()
        && ggml_quant::can_decode(tokens.ty())
        && node.ty() == ggml_type::F32
        && node.is_contiguous()
}

/// Whether two products multiply the same tokens by matrices that are chosen in the same way.
pub fn share_tokens(a: Tensor, b: Tensor) -> bool {
    let matrices = |node: Tensor| node.src(0).map(|weights| (weights.ne()[2], weights.ne()[3]));
    a.op() == b.op()
        && a.src(1) == b.src(1)
        && a.src(2) == b.src(2)
        && matrices(a) == matrices(b)
        && is_exact(a) == is_exact(b)
}

/// Whether the node asks for more than 8 bits in its tokens.
fn is_exact(node: Tensor) -> bool {
    matches!(node.enum_param(3), Some(ggml_prec::F32 | ggml_prec::BF16 | ggml_prec::F16))
}

/// Products that are computed together.
pub enum Products<'a> {
    /// Each of them is stored. They [`share_tokens`].
    Separate(&'a [Tensor]),
    /// Two of the same shape that [`share_tokens`], of which only the `GLU` is stored.
    Gated { gates: Tensor, products: Tensor, glu: Tensor },
}

/// Which tokens each matrix multiplies. A token is named by the row of the result that it gives.
struct Routing {
    /// The rows, matrix by matrix.
    rows: Vec<usize>,
    /// Where each matrix's rows start, and then where the last one's end.
    starts: Vec<usize>,
}

impl Routing {
    /// A counting sort of `count` rows by their matrix.
    fn new(matrices: usize, count: usize, matrix_of: impl Fn(usize) -> Option<usize>) -> Self {
        let mut starts = vec![0; matrices + 1];
        (0..count).filter_map(&matrix_of).for_each(|matrix| starts[matrix] += 1);
        for matrix in 0..matrices {
            starts[matrix + 1] += starts[matrix];
        }
        let mut rows = vec![0; starts[matrices]];
        for (row, matrix) in (0..count).rev().filter_map(|row| Some((row, matrix_of(row)?))) {
            starts[matrix] -= 1;
            rows[starts[matrix]] = row;
        }
        Self { rows, starts }
    }
}

struct Nodes<'a> {
    tokens: Tensor,
    /// The shape of the rows of a result.
    shape: [usize; 3],
    rows: &'a [usize],
    /// Parts take these in turn.
    results: &'a [Results<'a>],
    glu: Option<Tensor>,
}

fn coordinates(row: usize, [n1, n2, _]: [usize; 3]) -> [usize; 3] {
    [row % n1, row / n1 % n2, row / (n1 * n2)]
}

impl Operands for Nodes<'_> {
    fn read<'a>(&'a self, token: usize, spare: &'a mut [f32]) -> &'a [f32] {
        // SAFETY: no result is written until every token has been read.
        let tokens = unsafe { Array::new(self.tokens) };
        let [i1, i2, i3] = coordinates(self.rows[token], self.shape);
        // All of a token's experts may read one row.
        tokens.floats([i1 % tokens.ne[1], i2, i3], spare)
    }

    #[inline]
    fn write(&self, part: usize, token: usize, first_row: usize, results: &[f32]) {
        let which = if self.results.len() == 1 { 0 } else { part % self.results.len() };
        // SAFETY: each result is written once, and the tokens have been read.
        unsafe { self.results[which].write(self.rows[token], first_row, results) }
    }

    fn gate(&self, gates: &[f32], products: &[f32], results: &mut [f32]) {
        ops::glu::apply(self.glu.expect("only gated products have gates"), gates, products, results);
    }
}

/// # Safety
/// The products must be [supported](supports), with their operands computed in host memory. A result may overlap
/// the tokens and the ids, but not the weights or another result.
pub unsafe fn compute(products: Products, is_plain: bool, workers: &Workers) {
    let (nodes, outputs, gates, glu) = match &products {
        Products::Separate(nodes) => (*nodes, *nodes, None, None),
        Products::Gated { gates, products, glu } => {
            (slice::from_ref(products), slice::from_ref(glu), Some(*gates), Some(*glu))
        }
    };
    let source = |node: Tensor, index| node.src(index).expect("a product has its operands");
    let ([_, shape @ ..], [len, _, per_slice, slices]) = (nodes[0].ne(), source(nodes[0], 0).ne());
    let count = shape.iter().product();
    let routing = if len == 0 {
        Routing::new(0, 0, |_| None)
    } else if nodes[0].op() == ggml_op::MUL_MAT_ID {
        // SAFETY: the ids are read before anything is written.
        let ids = unsafe { Array::new(source(nodes[0], 2)) };
        Routing::new(per_slice, count, |row| match ids.integer(row % shape[0], [row / shape[0], 0, 0]) {
            -1 => None,
            id => Some(checked_index(id.into(), per_slice)),
        })
    } else if per_slice * slices == 1 {
        Routing { rows: (0..count).collect(), starts: vec![0, count] }
    } else {
        Routing::new(per_slice * slices, count, |row| {
            let [_, i2, i3] = coordinates(row, shape);
            Some(i2 / (shape[1] / per_slice) + i3 / (shape[2] / slices) * per_slice)
        })
    };

    let mut parts = Vec::new();
    for (matrix, bounds) in routing.starts.windows(2).enumerate().filter(|(_, bounds)| bounds[0] < bounds[1]) {
        // SAFETY: no result overlaps the weights.
        let weights = |node| unsafe { weights(source(node, 0), [matrix % per_slice, matrix / per_slice]) };
        let part = |&node| Part {
            weights: weights(node),
            gates: gates.map(weights),
            is_exact: is_exact(node),
            tokens: bounds[0]..bounds[1],
        };
        parts.extend(nodes.iter().map(part));
    }
    // SAFETY: the outputs are contiguous `f32` in host memory.
    let results: Vec<_> = outputs.iter().map(|&output| unsafe { Results::new(output) }).collect();
    let operands = Nodes { tokens: source(nodes[0], 1), shape, rows: &routing.rows, results: &results, glu };
    if is_plain {
        plain::multiply(&parts, &operands, workers)
    } else {
        multiply(&parts, &operands, workers)
    }

    if routing.rows.len() < count {
        let mut is_routed = vec![false; count];
        routing.rows.iter().for_each(|&row| is_routed[row] = true);
        for (&output, results) in outputs.iter().zip(&results) {
            let zeros = vec![0.0; output.ne()[0]];
            let mut values = zeros.clone();
            glu.inspect(|&glu| ops::glu::apply(glu, &zeros, &zeros, &mut values));
            // SAFETY: the workers are done.
            (0..count).filter(|&row| !is_routed[row]).for_each(|row| unsafe { results.write(row, 0, &values) });
        }
    }
}

/// One of a tensor's matrices.
///
/// # Safety
/// The tensor must be in host memory or [whole panels](repack::is_whole_panels), and nothing may write to it during
/// `'a`.
pub unsafe fn weights<'a>(tensor: Tensor, [i2, i3]: [usize; 2]) -> Weights<'a> {
    let format = Format::new(tensor.ty(), kernels()).expect("the type can be multiplied");
    let ([len, rows, ..], [_, stride, b2, b3], is_packed) = (tensor.ne(), tensor.nb(), repack::is_repacked(tensor));
    let size =
        if is_packed { rows.next_multiple_of(PANEL_ROWS) * stride } else { (rows - 1) * stride + tensor.row_bytes() };
    // SAFETY: the matrix lies in the tensor, and a repacked one has room for whole panels.
    let bytes = unsafe { slice::from_raw_parts(tensor.data().add(i2 * b2 + i3 * b3), size) };
    Weights { format, bytes, stride, rows, len, is_packed }
}
