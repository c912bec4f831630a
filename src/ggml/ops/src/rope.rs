//! Rotary position embedding.

use ggml_abi::ggml_type::*;
use ggml_abi::{GGML_MROPE_SECTIONS, GGML_ROPE_TYPE_MROPE, GGML_ROPE_TYPE_VISION, Layout};

use crate::{Operand, Operator, Result, fits_i32, require, result_like};

params! {
    pub struct RopeParams {
        /// How many elements of each head are rotated.
        n_dims: usize = 1,
        /// One of `GGML_ROPE_TYPE_*`.
        mode: i32 = 2,
        /// Whether the ends of YaRN's ramp keep their fractions.
        untruncated: bool = 3,
        /// The context size before YaRN stretched it.
        n_ctx_orig: i32 = 4,
        freq_base: f32 = 5,
        freq_scale: f32 = 6,
        /// How far YaRN extrapolates. 0 turns it off.
        ext_factor: f32 = 7,
        attn_factor: f32 = 8,
        beta_fast: f32 = 9,
        beta_slow: f32 = 10,
        /// For M-RoPE: how many pairs each of a token's positions rotates.
        sections: [i32; GGML_MROPE_SECTIONS] = 11,
        /// How many elements of each head come before the rotated ones.
        offset: usize = 15,
    }
}

impl RopeParams {
    /// Without any scaling.
    pub fn plain(n_dims: usize, mode: i32) -> Self {
        Self {
            n_dims,
            mode,
            untruncated: false,
            n_ctx_orig: 0,
            freq_base: 10000.0,
            freq_scale: 1.0,
            ext_factor: 0.0,
            attn_factor: 1.0,
            beta_fast: 0.0,
            beta_slow: 0.0,
            sections: [0; GGML_MROPE_SECTIONS],
            offset: 0,
        }
    }

    /// Whether a token has several positions.
    pub fn is_mrope(&self) -> bool {
        self.mode & GGML_ROPE_TYPE_MROPE != 0
    }

    /// The pairs between which YaRN passes from extrapolating to interpolating.
    pub fn yarn_corr_dims(&self) -> [f32; 2] {
        let pair_with = |n_rotations: f32| {
            let positions_per_radian = self.n_ctx_orig as f32 / (n_rotations * std::f32::consts::TAU);
            self.n_dims as f32 * positions_per_radian.ln() / (2.0 * self.freq_base.ln())
        };
        let [start, end] = [self.beta_fast, self.beta_slow].map(pair_with);
        let [start, end] = if self.untruncated { [start, end] } else { [start.floor(), end.ceil()] };
        [start.max(0.0), end.min(self.n_dims as f32 - 1.0)]
    }
}

operator! {
    /// `ROPE`, or `ROPE_BACK`, which rotates the other way.
    pub struct Rope<T> {
        sources {
            /// `[head_dim, n_head, n_tokens]`.
            a: T,
            positions: T,
            /// A divisor for each frequency.
            freq_factors: Option<T>,
        }
        params { params: RopeParams = 0 }
    }
}

impl<T: Operand> Operator for Rope<T> {
    fn infer(&self) -> Result<Layout> {
        let [a, positions] = [self.a, self.positions].map(T::layout);
        let RopeParams { n_dims, mode, offset, .. } = self.params;
        require(mode & 1 == 0, "a known mode")?;
        require(fits_i32(n_dims) && fits_i32(offset), "n_dims and an offset below 2^31")?;
        let n_positions = a.ne[2] * if self.params.is_mrope() { GGML_MROPE_SECTIONS } else { 1 };
        require(positions.ty == I32 && positions.ne == [n_positions, 1, 1, 1], "I32 positions for each token")?;
        if let Some(factors) = self.freq_factors.map(T::layout) {
            require(factors.ty == F32 && factors.ne[0] >= n_dims / 2, "an F32 factor for each frequency")?;
        }
        result_like(a)
    }

    fn check_bounds(&self) -> Result<()> {
        let head_dim = self.a.layout().ne[0];
        let RopeParams { n_dims, mode, offset, sections, .. } = self.params;
        let n_rotated = if mode == GGML_ROPE_TYPE_VISION { 2 * n_dims } else { n_dims };
        require(n_rotated.is_multiple_of(2) && offset + n_rotated <= head_dim, "whole pairs inside a head")?;
        if self.params.is_mrope() {
            let total: i64 = sections.map(i64::from).iter().sum();
            let are_counts = sections.iter().all(|&count| count >= 0) && sections[..3] != [0; 3];
            require(are_counts && total <= head_dim as i64, "sections inside a head")?;
        }
        Ok(())
    }
}
