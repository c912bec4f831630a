//! How each operator's result can be sliced, and what that demands of its sources.

use ggml_abi::ggml_op::*;
use ggml_abi::{Tensor, ggml_type};

use crate::layout::{Layout, Ownership, Runs, Slices, Strided};

/// What a device needs of a source to compute its slice of the result.
#[derive(Clone, Copy)]
pub enum Need {
    Whole,
    /// The matching slice of this axis, which the result may repeat.
    Tiled(usize),
    /// The matching slice of this axis, each of whose positions serves several neighbours in the result.
    Grouped(usize),
    /// The matching slices of both halves of each row.
    Halves,
}

use Need::*;

/// The need for source number `index` if the result is sliced along `axis`. `None` if it cannot be.
pub fn need(node: Tensor, axis: usize, index: usize) -> Option<Need> {
    // ALiBi's slopes depend on the number of each head among all.
    let has_slopes = || node.param::<f32>(1) > 0.0;
    Some(match (node.op(), axis, index) {
        (GLU, 0, _) if node.src(1).is_none() => Halves,
        (ADD | SUB | MUL | DIV | SQR | SQRT | LOG | SIN | COS | SCALE | CLAMP | FILL | REPEAT, ..) => Tiled(axis),
        (UNARY | LEAKY_RELU | GLU | SILU_BACK | SIGMOID_BACK, ..) => Tiled(axis),
        (DUP | CONT | CPY, ..) if node.src(0)?.same_shape(node) => Tiled(axis),
        (NORM | RMS_NORM | L2_NORM | SUM_ROWS | MEAN | CUMSUM | ARGSORT | TOP_K, 1.., _) => Tiled(axis),
        (CONCAT, ..) if axis != node.param(0) => Tiled(axis),
        (PAD, ..) if node.params::<i32, 2>(2 * axis) == [0, 0] => Tiled(axis),

        (ADD_ID, 0, 0 | 1) | (GET_ROWS, 0, 0) | (SET_ROWS, 0, 0 | 2) => Tiled(0),
        (ADD_ID | GET_ROWS | SET_ROWS, 0, _) => Whole,

        (MUL_MAT | MUL_MAT_ID, 0, 0) | (MUL_MAT, 1, 1) | (ROPE, 1, 0) | (SSM_CONV, 0, _) => Tiled(1),
        (MUL_MAT | MUL_MAT_ID, 0, _) | (MUL_MAT | ROPE, 1, _) => Whole,
        (MUL_MAT, 2.., _) => Grouped(axis),

        (SOFT_MAX, 2, 0 | 1) | (FLASH_ATTN_EXT, 1, 0 | 3) if !has_slopes() => Tiled(2),
        (FLASH_ATTN_EXT, 1, 1 | 2) => Grouped(2),
        (SOFT_MAX, 2, 2) | (FLASH_ATTN_EXT, 1, 4) => Tiled(0),
        (FLASH_ATTN_EXT, 1, 5) => Whole,
        _ => return None,
    })
}

impl Need {
    pub fn axis(self) -> Option<usize> {
        match self {
            Whole => None,
            Tiled(axis) | Grouped(axis) => Some(axis),
            Halves => Some(0),
        }
    }

    /// The runs of a result of length `len` that a source sliced like this serves.
    pub fn serves(self, source: &Slices, len: usize) -> Option<Runs> {
        if self.axis() != Some(source.axis) || source.irregular.is_some() {
            return None;
        }
        match self {
            Grouped(_) => source.runs.scaled(len),
            Halves => Some(source.runs.head(len)).filter(|half| half.tiled(2 * len).as_ref() == Some(&source.runs)),
            _ => source.runs.tiled(len),
        }
    }
}

/// The layout of a copy that keeps the order of the elements, but not the shape.
pub fn reshaped(source: &Slices, from: [usize; 4], to: [usize; 4], n_devices: usize) -> Option<Layout> {
    let period = from[..=source.axis].iter().product();
    let elements = Ownership::new(&source.runs.scaled(period).filter(|_| source.irregular.is_none())?, n_devices);
    elements.view(Strided { element: 1, ne: to, nb: ggml_type::I8.strides(to), offset: 0 }).map(|(layout, _)| layout)
}

/// The layout of the gated delta rule's result, if its sources are sliced by heads. Its rows hold the outputs of all
/// heads, but the states that follow them lie head after head.
pub fn delta_net(node: Tensor, sources: &[Option<&Slices>]) -> Option<Layout> {
    let [len, n_heads, n_tokens, n_sequences] = node.src(2)?.ne();
    let heads = Tiled(1).serves((*sources.get(2)?)?, n_heads)?;
    let agrees = |(index, source): (usize, &Option<&Slices>)| {
        source.and_then(|source| Tiled(if index == 5 { 2 } else { 1 }).serves(source, n_heads)).as_ref() == Some(&heads)
    };
    sources.iter().take(6).enumerate().all(agrees).then_some(())?;
    let (row_bytes, n_outputs) = (node.row_bytes(), n_tokens * n_sequences);
    let outputs = heads.scaled(row_bytes)?.tiled(row_bytes * n_outputs)?;
    let states = heads.scaled(row_bytes * len)?.tiled(row_bytes * (node.ne()[1] - n_outputs))?;
    let irregular = Some(outputs.iter().chain(states.iter()).collect());
    Some(Layout::Sliced(Slices { axis: 0, runs: heads.scaled(len * n_heads)?, irregular }.into()))
}

/// Whether the node can work on each term of a sum in its first source, if the others are whole.
pub fn is_linear_in_first(node: Tensor) -> bool {
    node.ty() == ggml_type::F32 && (node.op() == MUL || (node.op() == SCALE && node.param::<f32>(1) == 0.0))
}
