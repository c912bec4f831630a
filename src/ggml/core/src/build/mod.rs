//! The methods of [`Context`] that add a node to a graph. `ggml_ops` has each operator's rules, and a builder aborts
//! if its operands break them.

mod attention;
mod convolution;
mod copy;
mod custom;
mod elementwise;
mod hyper_connections;
mod images;
mod matrices;
mod recurrent;
mod reductions;
mod rope;
mod training;
mod views;

use ggml_abi::{Layout, Tensor, ggml_op};
use ggml_backend::{abort, require};
use ggml_ops::{Op, Operator};
pub use images::Pooling;

use crate::Context;

/// Changes to nodes that exist already.
pub mod amend {
    pub use super::attention::{set_flash_attn_sinks, set_n_kv_max, set_soft_max_sinks};
    pub use super::matrices::{acc_prec, set_acc_prec, set_hint, set_src_prec, src_prec};
    pub use super::rope::{rope_truncates, set_rope_offset, set_rope_truncation};
}

/// Where an operator puts its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    New,
    /// In the memory of the first operand.
    InPlace,
}

#[inline]
fn infer(op: &Op<Tensor>) -> Layout {
    op.infer().unwrap_or_else(|error| abort!("{}", op.explain(error)))
}

impl Context {
    /// A node with memory of its own.
    #[inline]
    pub fn node(self, op: Op<Tensor>) -> Tensor {
        let result = self.tensor_with_layout(infer(&op));
        op.encode(result);
        result
    }

    /// A node that may overwrite `a`, whose type and shape it has.
    #[inline]
    fn node_at(self, target: Target, a: Tensor, op: Op<Tensor>) -> Tensor {
        match target {
            Target::New => self.node(op),
            Target::InPlace => {
                infer(&op);
                let result = self.view_tensor(a);
                op.encode(result);
                result
            }
        }
    }
}

/// Reads a node that must be of one of some operators.
fn decode<O>(node: Tensor, kinds: &[ggml_op], decode: fn(Tensor) -> ggml_ops::Result<O>) -> O {
    require!(kinds.contains(&node.op()), "{node:?} is no result of {kinds:?}");
    decode(node).unwrap_or_else(|error| abort!("{node:?} {error}"))
}

/// Gives a node other parameters or optional sources.
fn replace(node: Tensor, op: Op<Tensor>) {
    infer(&op);
    op.encode(node);
}

/// Names a tensor after the one that it comes from.
#[inline]
fn named(result: Tensor, origin: Tensor, suffix: &str) -> Tensor {
    result.set_name(origin.name().with(suffix.as_bytes()));
    result
}
