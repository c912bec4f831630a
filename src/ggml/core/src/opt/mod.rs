//! Training: a loss on top of a model's outputs, its gradients, and the steps of an optimizer.

mod dataset;
mod loss;
mod outcome;
mod state;
mod trainer;

pub use dataset::Dataset;
pub use loss::Loss;
pub use outcome::{Estimate, Outcome};
pub use trainer::{Model, Settings, Trainer};
