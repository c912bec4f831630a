//! Quantizing a model: a [`Recipe`] chooses each tensor's type, and a [`Plan`] writes the files.
//!
//! Everything that can be checked without the tensors' data is checked before a byte is written.
#![forbid(unsafe_code)]

mod encode;
mod exempt;
mod ftype;
mod plan;
mod recipe;
mod rules;

pub use ftype::{Ftype, ftype_name};
pub use plan::{Imatrix, Options, Plan, Source};
pub use recipe::{Override, Recipe, Shape};
pub use rules::Model;
