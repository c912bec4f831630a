//! The parts that architectures are made of.
//!
//! A block with many settings has a `Spec`: start from `Spec::of(layer)`, which has the file's sizes and Llama's
//! choices, override what differs, and `load` it.

mod attention;
mod cache;
mod embedding;
mod experts;
mod feed_forward;
mod linear;
mod masks;
mod norm;
mod pooling;
mod rope;
mod scores;
mod wiring;

pub use attention::{Attention, AttentionSpec, CrossAttention, Projections, Windows};
pub use embedding::Embedding;
pub use experts::{Experts, ExpertsSpec, Gating};
pub use feed_forward::{Activation, FeedForward, FeedForwardSpec, Gate};
use ggml_client::Tensor;
pub use linear::{Bias, Linear};
pub use norm::{Norm, NormKind};
pub use pooling::{Classifier, Pooler, Pooling};
pub use rope::{Rope, RopeMode};
pub use scores::{RelativeBias, Scores};
pub use wiring::{Layer, Residual, Stack, Transformer};

use crate::Pass;

/// A step from `[width, entries]` to `[width, entries]`.
pub trait Block: Send + Sync {
    fn forward<'g>(&self, pass: &Pass<'g>, x: Tensor<'g>) -> Tensor<'g>;
}

impl Block for Box<dyn Block> {
    fn forward<'g>(&self, pass: &Pass<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.as_ref().forward(pass, x)
    }
}

/// No block changes nothing.
impl<B: Block> Block for Option<B> {
    fn forward<'g>(&self, pass: &Pass<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.as_ref().map_or(x, |block| block.forward(pass, x))
    }
}
