//! `MUL_MAT` and `MUL_MAT_ID` as [`Part`]s.

use std::slice;

use ggml_abi::{CEnum, Layout, Tensor, ggml_op, ggml_prec, ggml_type};
use ggml_ops::{Glu, MulMat, MulMatId};

use super::{Format, Operands, Part, Weights, multiply, plain};
use crate::failure::checked_index;
use crate::isa::kernels;
use crate::output::Output;
use crate::threads::Workers;
use crate::view::View;
use crate::{ops, repack};

/// What `MUL_MAT` and `MUL_MAT_ID` have in common.
#[derive(Clone, Copy)]
pub struct Sources {
    pub weights: Tensor,
    activations: Tensor,
    /// Only for `MUL_MAT_ID`.
    ids: Option<Tensor>,
    src_prec: CEnum<ggml_prec>,
}

impl Sources {
    /// `None` for any other operator.
    #[inline]
    pub fn decode(node: Tensor) -> Option<Self> {
        match node.op() {
            ggml_op::MUL_MAT => {
                let MulMat { weights, activations, src_prec, .. } = MulMat::decode(node).ok()?;
                Some(Self { weights, activations, ids: None, src_prec })
            }
            ggml_op::MUL_MAT_ID => {
                let MulMatId { experts, activations, ids, src_prec, .. } = MulMatId::decode(node).ok()?;
                Some(Self { weights: experts, activations, ids: Some(ids), src_prec })
            }
            _ => None,
        }
    }

    /// Of a node that is [supported](supports).
    #[inline]
    pub fn of(node: Tensor) -> Self {
        Self::decode(node).expect("a supported node decodes")
    }

    /// Whether the node asks for more precision in its activations than int8.
    fn is_exact(self) -> bool {
        matches!(self.src_prec.get(), Some(ggml_prec::F32 | ggml_prec::BF16 | ggml_prec::F16))
    }
}

pub fn supports(node: Tensor) -> bool {
    let Some(Sources { weights, activations, .. }) = Sources::decode(node) else { return false };
    Format::new(weights.ty(), kernels()).is_some()
        && weights.is_contiguous_rows()
        && ggml_quant::can_decode(activations.ty())
        && node.ty() == ggml_type::F32
        && node.is_contiguous()
}

/// Whether two supported nodes multiply the same activations by matrices that are chosen in the same way.
pub fn share_activations(a: Tensor, b: Tensor) -> bool {
    let [a, b] = [a, b].map(Sources::of);
    a.activations == b.activations
        && a.ids == b.ids
        && a.weights.ne()[2..] == b.weights.ne()[2..]
        && a.is_exact() == b.is_exact()
}

/// Nodes that are computed together.
pub enum MulMats<'a> {
    /// Each of them is stored. They [`share_activations`].
    Separate(&'a [Tensor]),
    /// Two of the same shape that [`share_activations`], of which only the `GLU` is stored.
    Gated { gate: Tensor, up: Tensor, glu: Tensor },
}

/// Which activation rows each matrix multiplies. Each is named by the row of the result that it gives.
struct Routing {
    /// The rows, matrix by matrix.
    rows: Vec<usize>,
    /// Where each matrix's rows start, and then where the last one's end.
    starts: Vec<usize>,
}

impl Routing {
    /// A counting sort of `n_rows` rows by their matrix.
    fn new(n_matrices: usize, n_rows: usize, matrix_of: impl Fn(usize) -> Option<usize>) -> Self {
        let mut starts = vec![0; n_matrices + 1];
        for matrix in (0..n_rows).filter_map(&matrix_of) {
            starts[matrix] += 1;
        }
        for matrix in 0..n_matrices {
            starts[matrix + 1] += starts[matrix];
        }
        let mut rows = vec![0; starts[n_matrices]];
        for row in (0..n_rows).rev() {
            if let Some(matrix) = matrix_of(row) {
                starts[matrix] -= 1;
                rows[starts[matrix]] = row;
            }
        }
        Self { rows, starts }
    }

    /// For `MUL_MAT`, whose matrices are broadcast over the outer dimensions, as GQA needs.
    fn by_broadcast(weights: Layout, result: Layout) -> Self {
        let [_, _, ne2, ne3] = weights.ne;
        let n_rows = result.n_rows();
        if ne2 * ne3 == 1 {
            return Self { rows: (0..n_rows).collect(), starts: vec![0, n_rows] };
        }
        Self::new(ne2 * ne3, n_rows, |row| {
            let [_, i2, i3] = result.row_index(row);
            Some(i2 / (result.ne[2] / ne2) + i3 / (result.ne[3] / ne3) * ne2)
        })
    }

    /// For `MUL_MAT_ID`. An id of -1 chooses no expert.
    fn by_ids(ids: View, n_expert: usize, result: Layout) -> Self {
        let n_expert_used = result.ne[1];
        Self::new(n_expert, result.n_rows(), |row| match ids.i32_at(row % n_expert_used, [row / n_expert_used, 0, 0]) {
            -1 => None,
            id => Some(checked_index(id.into(), n_expert)),
        })
    }
}

struct NodeOperands<'a> {
    activations: View<'a>,
    /// The layout of the first result. The others differ only in the length of their rows.
    result: Layout,
    rows: &'a [usize],
    /// Parts take these in turn.
    outputs: &'a [Output<'a>],
    glu: Option<Glu<Tensor>>,
}

impl Operands for NodeOperands<'_> {
    fn read<'a>(&'a self, activation: usize, spare: &'a mut [f32]) -> &'a [f32] {
        let [i1, i2, i3] = self.result.row_index(self.rows[activation]);
        // All of a token's experts may read one row.
        self.activations.row([i1 % self.activations.ne[1], i2, i3]).floats(spare)
    }

    #[inline]
    fn write(&self, part: usize, activation: usize, first_row: usize, results: &[f32]) {
        let which = if self.outputs.len() == 1 { 0 } else { part % self.outputs.len() };
        // SAFETY: each result is written once, and all activations have been read.
        unsafe { self.outputs[which].write(self.rows[activation], first_row, results) }
    }

    fn glu(&self, gates: &[f32], ups: &[f32], results: &mut [f32]) {
        ops::glu::apply(self.glu.as_ref().expect("only a fused GLU has gates"), gates, ups, results);
    }
}

/// # Safety
/// The nodes must be [supported](supports), with their operands computed in host memory. A result may overlap the
/// activations and the ids, but not the weights or another result.
pub unsafe fn compute(mul_mats: MulMats, use_ref: bool, workers: &Workers) {
    let (nodes, results) = match &mul_mats {
        MulMats::Separate(nodes) => (*nodes, *nodes),
        MulMats::Gated { up, glu, .. } => (slice::from_ref(up), slice::from_ref(glu)),
    };
    let (gate_weights, glu) = match mul_mats {
        MulMats::Separate(_) => (None, None),
        MulMats::Gated { gate, glu, .. } => {
            (Some(Sources::of(gate).weights), Some(Glu::decode(glu).expect("a supported node decodes")))
        }
    };
    let first = Sources::of(nodes[0]);
    let result = nodes[0].layout();
    let [len, _, ne2, _] = first.weights.ne();
    let routing = if len == 0 {
        Routing::new(0, 0, |_| None)
    } else if let Some(ids) = first.ids {
        // SAFETY: the ids are in host memory, and are read before anything is written.
        Routing::by_ids(unsafe { View::new(ids) }, ne2, result)
    } else {
        Routing::by_broadcast(first.weights.layout(), result)
    };

    let is_exact = first.is_exact();
    let mut parts = Vec::new();
    for (matrix, bounds) in routing.starts.windows(2).enumerate().filter(|(_, bounds)| bounds[0] < bounds[1]) {
        // SAFETY: the weights are in host memory, and no result overlaps them.
        let matrix_of = |tensor| unsafe { weights(tensor, [matrix % ne2, matrix / ne2]) };
        parts.extend(nodes.iter().map(|&node| Part {
            weights: matrix_of(Sources::of(node).weights),
            gates: gate_weights.map(matrix_of),
            is_exact,
            activations: bounds[0]..bounds[1],
        }));
    }
    // SAFETY: a supported node's result is contiguous `f32`, and so is that of a `GLU` fused with it.
    let outputs: Vec<_> = results.iter().map(|&result| unsafe { Output::new(result) }).collect();
    // SAFETY: the activations are in host memory, and no result is written until all of them have been read.
    let activations = unsafe { View::new(first.activations) };
    let operands = NodeOperands { activations, result, rows: &routing.rows, outputs: &outputs, glu };
    if use_ref {
        plain::multiply(&parts, &operands, workers)
    } else {
        multiply(&parts, &operands, workers)
    }

    // A row that has no matrix is what weights of zeros would give.
    if routing.rows.len() < result.n_rows() {
        let mut is_routed = vec![false; result.n_rows()];
        for &row in &routing.rows {
            is_routed[row] = true;
        }
        for (&tensor, output) in results.iter().zip(&outputs) {
            let zeros = vec![0.0; tensor.ne()[0]];
            let mut values = zeros.clone();
            if let Some(glu) = &glu {
                ops::glu::apply(glu, &zeros, &zeros, &mut values);
            }
            for row in (0..is_routed.len()).filter(|&row| !is_routed[row]) {
                // SAFETY: the workers are done with the result.
                unsafe { output.write(row, 0, &values) };
            }
        }
    }
}

/// One of a tensor's matrices.
///
/// # Safety
/// The tensor must be in host memory or [whole panels](repack::is_whole_panels), and nothing may write to it during
/// `'a`.
pub unsafe fn weights<'a>(tensor: Tensor, [i2, i3]: [usize; 2]) -> Weights<'a> {
    let layout = tensor.layout();
    let offset = layout.row_offset([0, i2, i3]);
    let [len, rows, ..] = layout.ne;
    if repack::is_repacked(tensor) {
        // SAFETY: the caller has promised whole panels that nothing writes to.
        return unsafe { repack::panels(tensor.owner(), tensor.view_offs() + offset, rows) };
    }
    let format = Format::new(layout.ty, kernels()).expect("the type can be multiplied");
    let stride = layout.nb[1];
    // SAFETY: the matrix lies in the tensor.
    let bytes = unsafe { slice::from_raw_parts(tensor.data().add(offset), (rows - 1) * stride + layout.row_bytes()) };
    Weights { format, bytes, stride, rows, len, is_packed: false }
}
