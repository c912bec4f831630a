//! Model architectures.
//!
//! An architecture is a function from a [`Scope`] to a [`Network`]. It assembles [`blocks`], each of which asks the
//! scope for its own hyperparameters, weights and KV cache or recurrent state, and later adds its own nodes to a
//! [`GraphBuilder`]. The runtime allocates all of those, and knows nothing of any one architecture.
//!
//! Model code never checks a shape. The scope checks weights, and `ggml_client` checks every operator.
#![forbid(unsafe_code)]

mod architectures;
mod batch;
pub mod blocks;
mod drafting;
mod folding;
mod graph_builder;
mod hparams;
mod keys;
mod layout;
mod needs;
mod registry;
mod rope_options;
mod scope;
mod sharding;
mod traits;

pub use batch::{BatchToken, Encoded, MAX_SEQUENCES, Position, SeqGroup, SeqSet, Ubatch};
pub use drafting::{Carried, DeviceTable, Draft, DraftVariant, Drafting, KeptStates, TargetTensor};
pub use folding::Fold;
use graph_builder::TensorKey;
pub use graph_builder::{
    CompressedKvView, GraphBuilder, GraphKey, Host, Input, InputKind, InputSource, KvView, LoraWeights, MemoryView,
    Options, Stage,
};
pub use hparams::{Hparams, RopeScaling};
pub use keys::{FromValue, Keys};
pub use layout::{Columns, History, Span, Swa};
pub use needs::{
    CompressedKvLayer, CompressedKvLayerId, Compression, KvLayer, KvLayerId, RecurrentLayer, Rotation, StatePart,
    StateSlot,
};
use registry::Assembled;
pub use registry::{Architecture, Definition, Network, Output, Ports};
pub use rope_options::{RopeOptions, RopeRequest};
pub use scope::{Constant, Scope, Site, Source, Weight, WeightSpec};
pub use sharding::{Shard, ShardAxis, ShardGroup};
pub use traits::{ArchTraits, MemoryNeeds, RopeTraits, Traits};
use traits::{NonCausalLayers, SwaAnchor, YarnMscale};
