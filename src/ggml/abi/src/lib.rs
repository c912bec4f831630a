//! The types that ggml's C ABI fixes, under their C names.
#![allow(non_camel_case_types)]

mod c_enum;
mod element_type;

pub use c_enum::{CEnum, Enumeration};
pub use element_type::ggml_type;
