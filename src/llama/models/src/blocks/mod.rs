//! The parts that architectures are made of.
//!
//! A block with many settings has a `Spec`: start from `Spec::of(layer)`, which has the file's sizes and Llama's
//! choices, override what differs, and `load` it. What no setting covers is a [`step`] of the architecture's own.

mod attention;
mod block_indexer;
mod cache;
mod cached_experts;
mod delta;
mod embedding;
mod experts;
mod feed_forward;
mod indexer;
mod latent;
mod layers;
mod linear;
mod mamba;
mod masks;
mod neighbours;
mod ngrams;
mod norm;
mod pooled_indexer;
mod pooling;
mod predictor;
mod projections;
mod recurrent;
mod rope;
mod router;
mod scores;
mod selection;
mod streams;
mod summaries;
mod transformer;
mod windows;

pub use attention::{Attention, AttentionSpec, CrossAttention, GateSpan, NormSpan, apply_gate};
pub use block_indexer::BlockIndexer;
pub use cached_experts::{CachedExperts, Chosen, Misses};
pub use delta::{DeltaInputs, DeltaRule, DeltaSpec};
pub use embedding::Embedding;
pub use experts::{Experts, ExpertsSpec};
pub use feed_forward::{Activation, FeedForward, FeedForwardSpec, Gate};
use ggml_client::Tensor;
pub use indexer::{Indexer, IndexerSpec};
pub use latent::{LatentAttention, LatentSpec};
pub use layers::{Layer, Parallel, Residual, Stack};
pub use linear::{Bias, Linear};
pub use mamba::{Mamba, Mamba2, Scan};
pub use masks::Barrier;
pub use neighbours::{depthwise, neighbours};
pub use ngrams::{NGrams, signed_root_gate};
pub use norm::{Norm, NormKind};
pub use pooled_indexer::PooledIndexer;
pub use pooling::{Classifier, Pooler, Pooling, RowSum};
pub use predictor::Predictor;
pub use projections::Projections;
pub use recurrent::{Convolution, State, StateSpace, Tail, by_group, in_group};
pub use rope::{Rope, RopeMode, Temperature, WindowRope};
pub use router::{Gating, Route, Router, RouterSpec};
pub use scores::{RelativeBias, Scores};
pub use selection::{Selector, closed, open};
pub use streams::{Bank, Connection, Mixing, spread_streams, stream_mean};
pub use summaries::{Summaries, Summarized};
pub use transformer::Transformer;
pub use windows::Windows;

use crate::GraphBuilder;

/// A step from one tensor to another, most often from `[width, entries]` to `[width, entries]`.
pub trait Block: Send + Sync {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g>;

    fn boxed(self) -> Box<dyn Block>
    where
        Self: Sized + 'static,
    {
        Box::new(self)
    }
}

impl Block for Box<dyn Block> {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.as_ref().forward(pass, x)
    }
}

impl<B: Block> Block for std::sync::Arc<B> {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.as_ref().forward(pass, x)
    }
}

/// No block changes nothing.
impl<B: Block> Block for Option<B> {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.as_ref().map_or(x, |block| block.forward(pass, x))
    }
}

/// One block, and then another.
impl<A: Block, B: Block> Block for (A, B) {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.1.forward(pass, self.0.forward(pass, x))
    }
}

/// Any number of blocks, one after another.
#[derive(Default)]
pub struct Steps(Vec<Box<dyn Block>>);

impl Steps {
    pub fn of(block: impl Block + 'static) -> Self {
        Self(vec![block.boxed()])
    }

    pub fn push(&mut self, block: impl Block + 'static) {
        self.0.push(block.boxed());
    }

    pub fn prepend(&mut self, block: impl Block + 'static) {
        self.0.insert(0, block.boxed());
    }
}

impl Block for Steps {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.0.iter().fold(x, |x, block| block.forward(pass, x))
    }
}

/// A block from a function.
pub fn step(forward: impl for<'g> Fn(&GraphBuilder<'g>, Tensor<'g>) -> Tensor<'g> + Send + Sync) -> impl Block {
    struct Function<F>(F);

    impl<F: for<'g> Fn(&GraphBuilder<'g>, Tensor<'g>) -> Tensor<'g> + Send + Sync> Block for Function<F> {
        fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
            self.0(pass, x)
        }
    }

    Function(forward)
}

/// A block that applies a function to each element.
pub fn activation(function: ggml_client::Unary) -> impl Block {
    step(move |_, x| x.unary(function))
}

/// A block that multiplies by a number.
pub fn times(factor: f32) -> impl Block {
    step(move |_, x| x * factor)
}

/// A block that multiplies by a weight, if there is one.
pub fn times_weight(factor: Option<crate::Weight>) -> impl Block {
    step(move |pass, x| factor.map_or(x, |factor| x * pass.weight(factor)))
}
