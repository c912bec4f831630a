//! Samplers: each narrows or reweighs a list of candidates, or selects one of them.
//!
//! A seed picks the same tokens as in llama.cpp built with libstdc++, so sums keep its precision and order.
//!
//! ```
//! use llama_sampling::{Candidate, Candidates, Greedy, Sampler, TopK};
//!
//! let mut all: Vec<_> = Candidate::from_logits(&[0.5, 2.0, 1.0]).collect();
//! let mut candidates = Candidates::new(&mut all);
//! TopK { k: 2 }.apply(&mut candidates);
//! Greedy.apply(&mut candidates);
//! assert_eq!((candidates.len(), candidates.selected_token()), (2, Some(1)));
//! ```
#![forbid(unsafe_code)]

mod adaptive;
mod candidates;
mod dry;
mod grammar;
pub mod graph;
mod infill;
mod penalties;
mod random;
mod selection;
mod temperature;
mod truncation;

pub use adaptive::{AdaptiveP, Mirostat};
pub use candidates::{Candidate, Candidates};
pub use dry::{Dry, SequenceBreakers};
pub use grammar::{Grammar, GrammarError, Triggers};
pub use infill::Infill;
pub use llama_tokenizer::Token;
pub use penalties::{LogitBias, Penalties};
pub use random::Random;
pub use selection::{Dist, Greedy};
pub use temperature::Temperature;
pub use truncation::{MinP, TopK, TopNSigma, TopP, Typical, Xtc};

pub trait Sampler: dyn_clone::DynClone + Send {
    /// At least one candidate always remains.
    fn apply(&mut self, candidates: &mut Candidates);

    /// Learns that a token was added to the text, whoever chose it.
    fn accept(&mut self, _token: Token) {}

    /// Forgets the text so far.
    fn reset(&mut self) {}

    /// Whether its parameters make it a no-op.
    fn is_noop(&self) -> bool {
        false
    }

    /// The seed of its selection.
    fn seed(&self) -> Option<u32> {
        None
    }

    /// This sampler for backend sampling, if it can run in a graph.
    fn backend_sampler(&mut self) -> Option<graph::BackendSampler<'_>> {
        None
    }
}

dyn_clone::clone_trait_object!(Sampler);
