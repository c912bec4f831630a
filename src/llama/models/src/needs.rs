//! The KV cache, recurrent state and compressed KV that each layer asks for.

use crate::blocks::Rope;

/// An index into [`Definition::kv_layers`](crate::Definition::kv_layers).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvLayerId(pub usize);

/// When heads are multiplied by a Hadamard matrix before they are cached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rotation {
    Never,
    IfQuantized,
    Always,
}

/// One layer's part of the KV cache.
pub struct KvLayer {
    pub layer: usize,
    /// Tokens that have left [`MemoryNeeds::swa`](crate::MemoryNeeds::swa) may be evicted.
    pub is_swa: bool,
    /// The keys are an indexer's, which are kept apart from those that are attended to.
    pub is_indexer: bool,
    pub rotation: Rotation,
    pub n_head_kv: usize,
    pub head_dim_k: usize,
    /// `None` if the values are a part of the keys.
    pub head_dim_v: Option<usize>,
    /// The RoPE that the keys have had, for the K-shift.
    pub rope: Option<Rope>,
}

/// What one recurrent layer keeps of each sequence.
pub struct RecurrentLayer {
    pub layer: usize,
    /// The numbers in each [`StatePart`].
    pub widths: [usize; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatePart {
    /// The last few inputs.
    Conv,
    /// The state of a scan or of linear attention.
    Ssm,
    /// The last few inputs of something that few layers have.
    Extra,
}

/// One block's share of a part of one of [`Definition::recurrent_layers`](crate::Definition::recurrent_layers).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateSlot {
    pub index: usize,
    pub part: StatePart,
    pub offset: usize,
    pub width: usize,
}

/// A kind of compressed KV, which has one row for each block of tokens.
#[derive(Clone, Copy, Debug)]
pub struct Compression {
    /// The tokens in a block.
    pub ratio: usize,
    /// How many of the last tokens a row is made from, and the width of the values and of the logits kept for each.
    pub n_sources: usize,
    pub state_width: usize,
}

/// One layer's compressed KV.
pub struct CompressedKvLayer {
    pub layer: usize,
    /// An index into [`MemoryNeeds::compressions`](crate::MemoryNeeds::compressions).
    pub kind: usize,
    pub width: usize,
    pub rotation: Rotation,
}

/// An index into [`Definition::compressed_kv_layers`](crate::Definition::compressed_kv_layers).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompressedKvLayerId(pub usize);
