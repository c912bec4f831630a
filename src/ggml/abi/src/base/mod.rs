//! The types of `ggml.h`.

mod conversion;
mod element_type;
mod file_type;
mod operator_options;
mod operators;
mod reporting;
mod tensor;
mod threads;

pub use conversion::*;
pub use element_type::*;
pub use file_type::*;
pub use operator_options::*;
pub use operators::*;
pub use reporting::*;
pub use tensor::*;
pub use threads::*;
