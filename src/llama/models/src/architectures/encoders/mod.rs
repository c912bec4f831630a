//! Models that read their whole input at once.

pub mod bert;
pub mod t5;
