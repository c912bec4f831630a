//! The layout of each quantized type, under the type's name.
#![allow(non_camel_case_types, clippy::upper_case_acronyms)]

mod eight_bit;
mod fp4;
mod iq1;
mod iq2;
mod iq3;
mod iq4;
mod k_quants;
mod legacy;
mod low_bit;

pub use eight_bit::{Q8_0, Q8_1, Q8_K};
pub use fp4::{MXFP4, NVFP4};
pub use iq1::{IQ1_M, IQ1_S};
pub use iq2::{IQ2_S, IQ2_XS, IQ2_XXS, PointsAndSigns, SignsAndScale};
pub use iq3::{IQ3_S, IQ3_XXS};
pub use iq4::{IQ4_NL, IQ4_XS};
pub use k_quants::{Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, SixBitScales};
pub use legacy::{Q4_0, Q4_1, Q5_0, Q5_1};
pub use low_bit::{Q1_0, Q2_0, TQ1_0, TQ2_0};
