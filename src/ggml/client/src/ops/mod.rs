//! Operators. Each checks what ggml would assert, when building or when computing, and then calls it.

/// Adds the node that a function of ggml makes.
macro_rules! node {
    ($tensor:expr, $function:ident($($argument:expr),*)) => {
        // SAFETY: the context has room, and the operands live as long as the graph.
        $tensor.graph.node(|context| unsafe { $crate::sys::$function(context, $($argument),*) })
    };
}

mod arithmetic;
mod attention;
mod clock;
mod layout;
mod products;
mod recurrent;
mod selection;
mod streams;

pub use attention::{AttentionParams, RopeParams};
pub use clock::Clock;

/// Whether `len` is a whole number of `part`s, where `part` is not empty.
fn divides(part: usize, len: usize) -> bool {
    part > 0 && len.is_multiple_of(part)
}
