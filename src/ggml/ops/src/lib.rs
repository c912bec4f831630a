//! ggml's operators: their sources, parameters and shape rules. The crate links nothing.
//!
//! Each operator is a struct over an [`Operand`], which is a tensor or only a [`Layout`]. [`Op`] has a variant for each.
//!
//! | function | job |
//! | --- | --- |
//! | `decode`, `encode` | Read and write a node's `src` and `op_params`, whose order is part of the plug-in ABI. |
//! | [`Operator::infer`] | The result's layout, if the operands meet what ggml's graph builders require. |
//! | [`Operator::check_bounds`] | What a kernel requires besides, to stay inside its operands. |
//!
//! The two sets of rules are apart because programs build nodes that break the second and never compute them, for
//! instance to ask whether a device supports an operator. So libggml's builders abort if `infer` fails, while libllama
//! and the RPC server, which compute what they build, return the error of [`Op::validate`].
//!
//! Shapes are written as in `ne`, the fastest-varying dimension first.
//!
//! ```
//! use ggml_abi::{Layout, ggml_type};
//! use ggml_ops::{MulMat, Operator};
//!
//! let weights = Layout::contiguous(ggml_type::Q4_K, [4096, 1024, 1, 1]);
//! let activations = Layout::contiguous(ggml_type::F32, [4096, 7, 1, 1]);
//! assert_eq!(MulMat::new(weights, activations).infer().unwrap().ne, [1024, 7, 1, 1]);
//! assert!(MulMat::new(weights, activations.transposed()).infer().is_err());
//! ```
#![forbid(unsafe_code)]

#[macro_use]
mod encoding;

mod attention;
mod convolution;
mod copy;
mod elementwise;
mod hyper_connections;
mod images;
mod matrices;
mod op;
mod recurrent;
mod reductions;
mod rope;
mod rows;
#[cfg(test)]
mod tests;
mod training;
mod views;

use std::fmt;

pub use attention::*;
pub use convolution::*;
pub use copy::*;
pub use elementwise::*;
use ggml_abi::{Layout, Tensor, ggml_type};
pub use hyper_connections::*;
pub use images::*;
pub use matrices::*;
pub use op::{InvalidOp, Op};
pub use recurrent::*;
pub use reductions::*;
pub use rope::*;
pub use rows::*;
pub use training::*;
pub use views::*;

/// A source of an operator, as far as shape rules look at it.
pub trait Operand: Copy + fmt::Debug {
    fn layout(self) -> Layout;
}

impl Operand for Layout {
    fn layout(self) -> Layout {
        self
    }
}

impl Operand for Tensor {
    #[inline]
    fn layout(self) -> Layout {
        Tensor::layout(self)
    }
}

/// An operator's shape rules.
pub trait Operator {
    /// The layout of the result.
    fn infer(&self) -> Result<Layout>;

    /// Whether a kernel would stay inside the operands, given that `infer` has succeeded.
    fn check_bounds(&self) -> Result<()> {
        Ok(())
    }
}

/// What an operator needs and was not given, as in "rows of equal length".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShapeError(pub &'static str);

impl fmt::Display for ShapeError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "needs {}", self.0)
    }
}

impl std::error::Error for ShapeError {}

pub type Result<T> = std::result::Result<T, ShapeError>;

#[inline]
fn require(holds: bool, need: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(ShapeError(need)) }
}

/// A new contiguous result.
#[inline]
fn result(ty: ggml_type, ne: [usize; 4]) -> Result<Layout> {
    require(ty.checked_bytes(ne).is_some(), "a result of fewer than 2^63 bytes")?;
    Ok(Layout::contiguous(ty, ne))
}

/// A new contiguous result with the type and shape of an operand.
#[inline]
fn result_like(operand: impl Operand) -> Result<Layout> {
    let Layout { ty, ne, .. } = operand.layout();
    result(ty, ne)
}

/// The shape with another `ne[0]`.
fn with_row_len([_, ne1, ne2, ne3]: [usize; 4], len: usize) -> [usize; 4] {
    [len, ne1, ne2, ne3]
}

/// Whether `small` can be broadcast over `large` in the dimensions from `first` on.
fn broadcasts_from(first: usize, small: Layout, large: Layout) -> bool {
    (first..4).all(|dim| large.ne[dim].is_multiple_of(small.ne[dim]))
}

fn is_float(ty: ggml_type) -> bool {
    matches!(ty, ggml_type::F32 | ggml_type::F16 | ggml_type::BF16)
}

/// Whether a count or an index fits a slot of `op_params`, or an I32 tensor.
fn fits_i32(count: usize) -> bool {
    i32::try_from(count).is_ok()
}
