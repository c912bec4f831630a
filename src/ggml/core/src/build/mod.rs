//! The methods of [`Context`] that describe a computation. Each checks its operands and returns a new node.
//!
//! The order of a node's sources and the layout of its `op_params` are part of the plug-in ABI.
//! Shapes are written as in `ne`, the fastest-varying dimension first.

use ggml_abi::{Tensor, ggml_op};

use crate::Context;

/// Makes a tensor the result of an operator: `node!(result, OP(sources) [op_params])`.
macro_rules! node {
    ($result:expr, $op:ident $($rest:tt)+) => { node!($result, (ggml_abi::ggml_op::$op) $($rest)+) };
    ($result:expr, ($op:expr) ($($source:expr),*) $([$($param:expr),*])?) => {
        $crate::build::define($result, $op, &[$($source.into()),*], &[$($(ggml_abi::OpParam::to_slot($param)),*)?])
    };
}

/// Aborts unless each condition holds, with a message that describes the listed operands.
macro_rules! check {
    ($($operand:ident),+ => $($condition:expr),+ $(,)?) => {{
        let failed = None$(.or_else(|| std::ops::Not::not($condition).then_some(stringify!($condition))))+;
        if let Some(condition) = failed {
            ::ggml_backend::abort!(concat!("`{}` is false", $(", ", stringify!($operand), " = {:?}"),+), condition, $($operand),+)
        }
    }};
}

mod attention;
mod convolution;
mod custom;
mod elementwise;
mod hyper_connections;
mod images;
mod layout;
mod products;
mod recurrent;
mod reductions;
mod rope;
mod rows;
mod training;

pub use attention::Attention;
pub use convolution::Window;
pub use images::Pooling;
pub use layout::Region;
pub use products::{
    accumulator_precision, set_accumulator_precision, set_hint, set_source_precision, source_precision,
};
pub use rope::Rope;

/// Changes to nodes that exist already.
pub mod amend {
    pub use super::attention::{set_attention_sinks, set_max_visible_cells, set_soft_max_sinks};
    pub use super::rope::{rope_truncates, set_rope_offset, set_rope_truncation};
}

/// Where an operator puts its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    New,
    /// In the memory of the first operand.
    InPlace,
}

impl Context {
    /// The tensor for a result with the type and shape of `a`.
    #[inline]
    fn target(self, a: Tensor, target: Target) -> Tensor {
        match target {
            Target::New => self.tensor_like(a),
            Target::InPlace => self.view_all(a),
        }
    }
}

#[inline]
fn define(result: Tensor, op: ggml_op, sources: &[Option<Tensor>], params: &[i32]) -> Tensor {
    result.set_op(op);
    sources.iter().enumerate().for_each(|(index, &source)| result.set_src(index, source));
    params.iter().enumerate().for_each(|(index, &param)| result.set_param(index, param));
    result
}

/// Names a tensor after the one that it comes from.
#[inline]
fn named(result: Tensor, origin: Tensor, suffix: &str) -> Tensor {
    result.set_name(origin.name().with(suffix.as_bytes()));
    result
}

/// The shape with another length of row.
fn with_row_len([_, ne1, ne2, ne3]: [usize; 4], len: usize) -> [usize; 4] {
    [len, ne1, ne2, ne3]
}

/// Whether `tensor` can be broadcast over `other` in the dimensions from `first` on.
fn broadcasts_from(first: usize, tensor: Tensor, other: Tensor) -> bool {
    (first..4).all(|dim| other.ne()[dim].is_multiple_of(tensor.ne()[dim]))
}
