//! Tensor parallelism: the axis along which each weight may be sharded over devices.
//!
//! As in Megatron-LM, attention is sharded by heads and an FFN by hidden units, so that each ends in one sum over the
//! devices. The output matrix is sharded by vocabulary. A weight that declares nothing is whole on every device.

use crate::Weight;

/// The weights that must be sharded alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ShardGroup {
    /// With the KV cache of that layer.
    Attention {
        layer: usize,
    },
    /// A layer may have several, such as routed and shared experts. Their tensors' names differ by `suffix`.
    Ffn {
        layer: usize,
        suffix: &'static str,
    },
    Output,
}

#[derive(Clone, Debug)]
pub enum ShardAxis {
    /// An axis of the results. It is made of segments of these lengths, such as Q, K and V, each of which is sharded.
    Outputs { axis: usize, segments: Vec<usize> },
    /// The columns of a group's last matrix, which makes partial sums. They are cut only between `n_parts` equal
    /// parts, such as KV heads.
    Inputs { n_parts: usize },
    /// A bias that is added to partial sums, and so must be counted only once.
    Addend,
}

#[derive(Clone, Debug)]
pub struct Shard {
    pub weight: Weight,
    pub group: ShardGroup,
    pub axis: ShardAxis,
}
