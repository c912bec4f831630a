//! The table of kernels for an instruction set.

use crate::formats::{WeightFormat, expanded, floats, i_quants, k_quants, legacy, low_bit, mapped_nibbles};
use crate::mul_mat::{MulMatKernels, RowKernel, Strided, direct, float, integer, super_block};
use crate::rows::{self, SoftMaxStats};
use crate::scan::{self, DeltaNetTokens, SsmTokens};
use crate::vectors::Vectors;

/// The instruction sets that this target has kernels for, from the plainest to the fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum InstructionSet {
    Portable,
    /// With FMA and F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// With all of `Avx2`.
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    /// F, BW, DQ, VL and VNNI, with all of `Avx2`.
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
    #[cfg(target_arch = "aarch64")]
    NeonDotprod,
    /// With dotprod.
    #[cfg(target_arch = "aarch64")]
    NeonI8mm,
}

#[derive(Clone, Copy)]
pub struct Kernels {
    pub mul_mat: fn(WeightFormat) -> &'static MulMatKernels,
    /// Converts as many `f16` as `floats` holds.
    pub f16_to_f32: fn(f16_bytes: &[u8], floats: &mut [f32]),
    pub f32_to_f16: fn(floats: &[f32], f16_bytes: &mut [u8]),
    /// Fills each line of a float tile from the first 32 `f16` of a row.
    pub f16_to_tile: fn(rows: Strided, tile: &mut [u8]),
    /// Fills [`rows::TRANSPOSED`] equal parts of `columns` from the first that many `f32` of each row. The number of rows
    /// must be a multiple of it too.
    pub transpose: fn(rows: Strided, columns: &mut [f32]),
    /// What filling a tile by `f16_to_tile` and multiplying it does, for a few activation rows. The prefetch advances
    /// once for each row and each [`direct::ACTIVATIONS_PER_READ`] activation rows.
    pub weighted_sum_f16: RowKernel,
    /// The softmax of a run of attention scores, before its division.
    pub soft_max_terms: fn(scores: &mut [f32], mask: &[u8], scale: f32, slope: f32) -> SoftMaxStats,
    /// Advances the rows of a recurrent state, and writes an output for each row and token.
    pub ssm_scan: fn(state: &mut [f32], &SsmTokens, outputs: &mut [f32]),
    pub gated_delta_net: fn(state: &mut [f32], &DeltaNetTokens, outputs: &mut [f32]),
}

impl Kernels {
    /// # Safety
    /// The CPU must have `set`.
    // Inlined, it would have every crate that calls it compile the kernels.
    #[inline(never)]
    pub unsafe fn new(set: InstructionSet) -> Self {
        match set {
            InstructionSet::Portable => Self::built_on::<crate::portable::Portable>(),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => Self::built_on::<crate::x86::Avx2>(),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::AvxVnni => Self::built_on::<crate::x86::AvxVnni>(),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => Self::built_on::<crate::x86::Avx512>(),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon => Self::built_on::<crate::arm::Neon>(),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::NeonDotprod => Self::built_on::<crate::arm::NeonDotprod>(),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::NeonI8mm => Self::built_on::<crate::arm::NeonI8mm>(),
        }
    }

    fn built_on<S: Vectors>() -> Self {
        Self {
            mul_mat: mul_mat::<S>,
            f16_to_f32: rows::f16_to_f32::<S>,
            f32_to_f16: rows::f32_to_f16::<S>,
            f16_to_tile: rows::f16_to_tile::<S>,
            transpose: rows::transpose::<S>,
            weighted_sum_f16: direct::weighted_sum_f16::<S>,
            soft_max_terms: rows::soft_max_terms::<S>,
            ssm_scan: scan::ssm_scan::<S>,
            gated_delta_net: scan::gated_delta_net::<S>,
        }
    }
}

fn mul_mat<S: Vectors>(format: WeightFormat) -> &'static MulMatKernels {
    macro_rules! by_name {
        ($($kind:ident $module:ident: $($name:ident)+;)+) => {
            match format {
                $($(WeightFormat::$name => &const { $kind::kernels::<S, $module::$name>() },)+)+
            }
        };
    }
    by_name! {
        float floats: F32 F16 BF16 F8_E4M3;
        integer legacy: Q4_0 Q4_1 Q5_0 Q5_1 Q8_0;
        super_block k_quants: Q2_K Q3_K Q4_K Q5_K Q6_K;
        integer mapped_nibbles: IQ4_NL MXFP4 NVFP4;
        super_block mapped_nibbles: IQ4_XS;
        integer low_bit: Q1_0 Q2_0;
        super_block low_bit: TQ1_0 TQ2_0;
        super_block i_quants: IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S;
        super_block expanded: IQ2_EXPANDED IQ3_XXS_EXPANDED IQ3_S_EXPANDED;
    }
}
