//! Model architectures.
//!
//! An architecture is a function from a [`Scope`] to a [`Network`]. It assembles [`blocks`], each of which asks the
//! scope for its own settings, weights and memory, and later adds its own nodes to a [`Pass`]. The runtime gives the
//! weights and the memory a place, and knows nothing of any one architecture.
//!
//! Model code never checks a shape. The scope checks weights, and `ggml_client` checks every operator.
#![forbid(unsafe_code)]

mod architectures;
mod batch;
pub mod blocks;
mod dimensions;
mod drafting;
mod folding;
mod keys;
mod layout;
mod needs;
mod pass;
mod registry;
mod rope_options;
mod scope;
mod traits;

pub use batch::{Encoded, Entry, Group, MAX_SEQUENCES, MicroBatch, Place, Sequences};
pub use dimensions::{Dimensions, RopeScaling};
pub use drafting::{Carried, Draft, DraftVariant, Drafting, Handover, Lent, Shelf};
pub use folding::Fold;
pub use keys::{FromValue, Keys};
pub use layout::{Columns, History, Span, Window};
pub use needs::{
    CacheLayer, CacheSlot, Rotation, StateLayer, StatePart, StateSlot, SummaryKind, SummaryLayer, SummarySlot,
};
pub use pass::{CacheView, Feed, Host, Input, LowRank, Options, Outline, Pass, Recall, Stage, Step, SummaryView};
pub use registry::{Architecture, Definition, Network, Output, Ports};
pub use rope_options::{RopeOptions, RopeRequest};
pub use scope::{Constant, Scope, Site, Source, Weight, WeightSpec};
pub use traits::{Lookahead, Traits, WindowAnchor};
