//! The parts that architectures are made of.
//!
//! A block with many settings has a `Spec`: start from `Spec::of(layer)`, which has the file's sizes and Llama's
//! choices, override what differs, and `load` it. What no setting covers is a [`step`] of the architecture's own.

mod attention;
mod attention_residuals;
mod batch_conv;
mod block_indexer;
mod compressed_attention;
mod compressed_kv;
mod decision_head;
mod decoders;
mod dsa;
mod dsv4_layer;
mod embedding;
mod feed_forward;
mod gated_delta_net;
mod hybrid;
mod hyper_connections;
mod kda;
mod kv_cache;
mod layers;
mod lightning_indexer;
mod linear;
mod mamba;
mod masks;
mod mla;
mod moe;
mod moe_cache;
mod moe_router;
mod mtp;
mod mup;
mod ngrams;
mod norm;
mod pooled_indexer;
mod pooling;
mod projections;
mod recurrent;
mod rope;
mod sdpa;
mod sparse_mask;
mod swa;
mod transformer;

pub(crate) use attention::{Attention, AttentionSpec, GateSpan, QkNorm, apply_gate, sigmoid_gate};
pub(crate) use attention_residuals::AttnRes;
pub(crate) use batch_conv::{depthwise, neighbours};
pub(crate) use block_indexer::BlockIndexer;
pub(crate) use compressed_attention::{
    Candidates, CompressedAttention, CompressedBranch, CompressedIndexer, dsv4_rope, rope_last_dims,
};
pub(crate) use compressed_kv::{CompressedKv, CompressedRows};
pub(crate) use decision_head::{QUESTION_TYPES, encoder_layers, with_decision_head};
pub(crate) use decoders::{
    dense_decoder, diffusion_decoder, layer_norm_decoder, moe_decoder, plain_decoder, qk_norm_moe_decoder,
};
pub(crate) use dsa::{dsa_decoder, dsa_indexer, make_sparse};
pub(crate) use dsv4_layer::{dsv4_layer, dsv4_output};
pub(crate) use embedding::Embedding;
pub(crate) use feed_forward::{Activation, FeedForward, FeedForwardSpec, Gate};
pub(crate) use gated_delta_net::{DecayBound, DeltaNetInputs, DeltaNetSpec, gated_delta_net};
use ggml_client::Tensor;
pub(crate) use hybrid::{is_attention_layer, is_recurrent_layer};
pub(crate) use hyper_connections::{
    HcMixing, HyperConnection, expand_streams, hyper_connected_layer, stream_mean, with_averaged_streams,
};
pub(crate) use kda::{KdaGates, kda};
pub(crate) use layers::{FirstLayerInput, Layer, Parallel, Residual, Stack};
pub(crate) use lightning_indexer::LightningIndexerSpec;
pub(crate) use linear::{Bias, Linear};
pub(crate) use mamba::{Mamba, Mamba2, SelectiveScan};
pub(crate) use masks::Barrier;
pub(crate) use mla::{Mla, MlaSpec, yarn_log_multiplier};
pub(crate) use moe::{
    Moe, MoeSpec, clamped_feed_forward, dense_or_moe, moe_or_dense_ignoring_unused, shared_clamp_key,
};
pub(crate) use moe_cache::ExpertIds;
pub use moe_cache::{CachedExperts, Misses};
pub(crate) use moe_router::{ExpertGroups, Gating, Route, Router, RouterSpec};
pub(crate) use mtp::MtpLayer;
pub(crate) use mup::{MupScales, mup_decoder};
pub(crate) use ngrams::{NGrams, signed_root_gate};
pub(crate) use norm::{Norm, NormKind};
pub(crate) use pooled_indexer::PooledIndexer;
pub(crate) use pooling::Classifier;
pub use pooling::{Pooler, Pooling, RowSum};
pub(crate) use projections::Projections;
pub(crate) use recurrent::{CausalConv, ConvState, RecurrentState, SsmHparams, by_group, in_group};
pub use rope::{Rope, RopeMode};
pub(crate) use rope::{SwaRope, Temperature};
pub(crate) use sdpa::{DistanceScores, RelativeBias, Sdpa};
pub(crate) use sparse_mask::{Indexer, masked_all, unmask};
pub(crate) use swa::{SwaPattern, qk_norm_attention};
pub(crate) use transformer::Transformer;

use crate::GraphBuilder;

/// A step from one tensor to another, most often from `[n_embd, n_tokens]` to `[n_embd, n_tokens]`.
pub trait Block: Send + Sync {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g>;

    fn boxed(self) -> Box<dyn Block>
    where
        Self: Sized + 'static,
    {
        Box::new(self)
    }
}

impl Block for Box<dyn Block> {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.as_ref().forward(builder, x)
    }
}

impl<B: Block> Block for std::sync::Arc<B> {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.as_ref().forward(builder, x)
    }
}

/// No block changes nothing.
impl<B: Block> Block for Option<B> {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.as_ref().map_or(x, |block| block.forward(builder, x))
    }
}

/// One block, and then another.
impl<A: Block, B: Block> Block for (A, B) {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.1.forward(builder, self.0.forward(builder, x))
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
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.0.iter().fold(x, |x, block| block.forward(builder, x))
    }
}

/// A block from a function.
pub fn step(forward: impl for<'g> Fn(&GraphBuilder<'g>, Tensor<'g>) -> Tensor<'g> + Send + Sync) -> impl Block {
    struct Function<F>(F);

    impl<F: for<'g> Fn(&GraphBuilder<'g>, Tensor<'g>) -> Tensor<'g> + Send + Sync> Block for Function<F> {
        fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
            self.0(builder, x)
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
    step(move |builder, x| factor.map_or(x, |factor| x * builder.weight(factor)))
}
