//! 64-bit Arm.

mod dot;
mod neon;

pub use neon::{Neon, NeonDotprod, NeonI8mm};
