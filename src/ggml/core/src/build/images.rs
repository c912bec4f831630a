//! Pooling, resampling, and the windows and positions of vision models.

use ggml_abi::{Tensor, ggml_op_pool};
use ggml_backend::require;
use ggml_ops::{AddRelPos, GetRelPos, Op, Pool1d, Pool2d, PoolParams, TimestepEmbedding, Upscale, WinPart, WinUnpart};

use super::Target;
use crate::Context;

/// [`PoolParams`] as a builder gets them: the padding may have a fraction, so that its total is odd.
#[derive(Clone, Copy, Debug)]
pub struct Pooling<const N: usize> {
    pub kind: ggml_op_pool,
    pub size: [i32; N],
    pub stride: [i32; N],
    pub padding: [f32; N],
}

impl<const N: usize> Pooling<N> {
    pub fn params(self) -> PoolParams<N> {
        let Self { kind, size, stride, padding } = self;
        PoolParams { kind, size, stride, padding: padding.map(|padding| padding as i32) }
    }

    fn output_shape(self, input: Tensor) -> [usize; 4] {
        self.params().output_shape(input.layout(), self.padding)
    }
}

impl Context {
    pub fn pool_1d(self, input: Tensor, pooling: Pooling<1>) -> Tensor {
        self.node(Op::Pool1d(Pool1d { input, pool: pooling.params(), ne: pooling.output_shape(input) }))
    }

    pub fn pool_2d(self, input: Tensor, pooling: Pooling<2>) -> Tensor {
        self.node(Op::Pool2d(Pool2d { input, pool: pooling.params(), ne: pooling.output_shape(input) }))
    }

    /// `mode` is a `ggml_scale_mode`, with any `ggml_scale_flag`.
    pub fn interpolate(self, input: Tensor, ne: [usize; 4], mode: u32) -> Tensor {
        self.node(Op::Upscale(Upscale { input, mode, ne }))
    }

    pub fn upscale(self, input: Tensor, factor: i32, mode: u32) -> Tensor {
        require!(factor > 1, "an image cannot be upscaled by {factor}");
        let [width, height, n_channels, batch] = input.ne();
        let [width, height] = [width, height].map(|len| len.saturating_mul(factor as usize));
        self.interpolate(input, [width, height, n_channels, batch], mode)
    }

    pub fn timestep_embedding(self, timesteps: Tensor, dim: usize, max_period: i32) -> Tensor {
        self.node(Op::TimestepEmbedding(TimestepEmbedding { timesteps, dim, max_period }))
    }

    pub fn win_part(self, image: Tensor, side: usize) -> Tensor {
        self.node(Op::WinPart(WinPart::new(image, side)))
    }

    pub fn win_unpart(self, windows: Tensor, width: usize, height: usize, side: usize) -> Tensor {
        self.node(Op::WinUnpart(WinUnpart { windows, side, ne: [windows.ne()[0], width, height, 1] }))
    }

    pub fn get_rel_pos(self, table: Tensor, n_queries: usize, n_keys: usize) -> Tensor {
        self.node(Op::GetRelPos(GetRelPos { table, ne: [table.ne()[0], n_keys, n_queries, 1] }))
    }

    pub fn add_rel_pos(self, scores: Tensor, columns: Tensor, rows: Tensor, target: Target) -> Tensor {
        let inplace = target == Target::InPlace;
        self.node_at(target, scores, Op::AddRelPos(AddRelPos { scores, columns, rows, inplace }))
    }
}
