//! Operators. Each brings its operands into a type and layout that every backend takes, and then adds a node that has
//! passed the rules of `ggml_ops`, where libggml's builders would abort.

/// Adds the node that one of libggml's builders makes.
macro_rules! build {
    ($tensor:expr, $function:ident($($argument:expr),*)) => {
        // SAFETY: the context has room, and the operands live as long as the graph.
        $tensor.graph.node(|context| unsafe { $crate::sys::$function(context, $($argument),*) })
    };
}

mod attention;
mod clock;
mod copy;
mod elementwise;
mod hyper_connections;
mod matrices;
mod recurrent;
mod reductions;
mod views;

pub use attention::AttentionParams;
pub use clock::Clock;
use ggml_abi::{Layout, Tensor as Raw};
use ggml_ops::Op;

use crate::{Graph, Tensor, Type};

impl Graph {
    /// The layout of an operator's result. Gives up on the graph if the operands do not suit it.
    fn validate(&self, op: &Op<Raw>) -> Layout {
        let layout = op.validate().unwrap_or_else(|error| self.fail(error.to_string()));
        self.check_size(layout.ty, layout.ne);
        layout
    }
}

impl<'g> Tensor<'g> {
    /// Adds a node with memory of its own to this tensor's graph.
    fn node(self, op: Op<Raw>) -> Self {
        let Layout { ty, ne, .. } = self.graph.validate(&op);
        let node = self.graph.new_tensor(ty, ne);
        op.encode(node.raw);
        node
    }

    /// Another tensor as an operand beside this one. It must be of the same graph, or it might not live as long.
    fn operand(self, other: Self) -> Raw {
        if other.graph != self.graph {
            self.graph.fail(format!("{other:?} belongs to another graph"));
        }
        other.raw
    }

    /// Gives up on the graph unless an operand is of a type that the operator can compute with.
    fn require_type(self, is_suitable: bool, operator: &str) {
        if !is_suitable {
            self.graph.fail(format!("{operator} cannot take the type of {self:?}"));
        }
    }

    fn is_float(self) -> bool {
        matches!(self.ty(), Type::F32 | Type::F16 | Type::BF16)
    }

    /// Whether it has a type that weights are stored in. Q8_1 and Q8_K serve only inside `mul_mat`.
    fn has_weight_type(self) -> bool {
        !matches!(self.ty(), Type::I8 | Type::I16 | Type::I32 | Type::I64 | Type::F64 | Type::Q8_1 | Type::Q8_K)
    }

    fn with_contiguous_rows(self) -> Self {
        if self.raw.is_contiguous_rows() { self } else { self.cont() }
    }

    /// This tensor in F32, with contiguous rows.
    fn f32_rows(self, operator: &str) -> Self {
        self.require_type(self.is_float(), operator);
        self.cast(Type::F32).with_contiguous_rows()
    }

    /// This tensor in F32, and contiguous.
    fn f32_contiguous(self, operator: &str) -> Self {
        self.f32_rows(operator).contiguous()
    }
}

/// Whether `len` is a whole number of `part`s, where `part` is not empty.
fn divides(part: usize, len: usize) -> bool {
    part > 0 && len.is_multiple_of(part)
}

fn signed(shape: [usize; 4]) -> [i64; 4] {
    shape.map(|len| len as i64)
}
