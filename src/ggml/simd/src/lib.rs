//! Micro-kernels for the CPU backend.
//!
//! Each kernel is written once over the [`vectors::Vectors`] trait and compiled for every instruction set. All of
//! them keep **one output per lane**: a vector holds the same position of several weight rows, and nothing is ever
//! summed across lanes. An output therefore goes through the same operations in the same order whether it is
//! computed alone or beside 511 others, which is what makes logits independent of the batch.
#![no_std]
// Index loops over small arrays are what lets the compiler keep those arrays in registers.
#![allow(clippy::needless_range_loop)]

#[macro_use]
mod vectors;

#[cfg(target_arch = "aarch64")]
mod arm;
mod formats;
mod mul_mat;
mod panel;
mod portable;
mod prefetch;
mod rows;
mod scan;
mod table;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use formats::{Codebook, WeightFormat};
pub use mul_mat::direct::ACTIVATIONS_PER_READ;
pub use mul_mat::streamed::{MAX_STREAMED, PanelSums, Panels, Unpacked};
pub use mul_mat::{MulMatKernels, Quantization, STEP, Strided, StridedMut, TILE_ROWS};
pub use panel::{BlockLayout, PANEL_ROWS};
pub use prefetch::{Prefetch, STREAMS, Streams};
pub use rows::{SoftMaxStats, TRANSPOSED};
pub use scan::{Decay, DeltaNetTokens, SCAN_ROWS, SsmTokens};
pub use table::{InstructionSet, Kernels};
