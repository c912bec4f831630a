//! Pooling, resampling, and the windows and positions of vision models.

use ggml_abi::ggml_type::*;
use ggml_abi::*;

use super::Target;
use crate::Context;

/// How a pooling window moves along each of `N` dimensions. Padding may be a fraction, so that its total is odd.
#[derive(Clone, Copy, Debug)]
pub struct Pooling<const N: usize> {
    pub kind: ggml_op_pool,
    pub size: [i32; N],
    pub stride: [i32; N],
    pub padding: [f32; N],
}

impl<const N: usize> Pooling<N> {
    fn result_shape(self, input: Tensor) -> [usize; 4] {
        let mut ne = input.ne();
        for (dim, len) in ne.iter_mut().enumerate().take(N) {
            let room = *len as f64 + 2.0 * f64::from(self.padding[dim]) - f64::from(self.size[dim]);
            *len = (room / f64::from(self.stride[dim]) + 1.0) as usize;
            check!(input, self => self.stride[dim] > 0, *len > 0);
        }
        ne
    }

    pub(super) fn store(self, node: Tensor) -> Tensor {
        let window = [self.size, self.stride, self.padding.map(|padding| padding as i32)];
        node.set_param(0, self.kind as i32);
        window.as_flattened().iter().enumerate().for_each(|(index, &value)| node.set_param(1 + index, value));
        node
    }
}

impl Context {
    pub fn pool_1d(self, a: Tensor, pooling: Pooling<1>) -> Tensor {
        pooling.store(node!(self.tensor(F32, pooling.result_shape(a)), POOL_1D(a)))
    }

    pub fn pool_2d(self, a: Tensor, pooling: Pooling<2>) -> Tensor {
        pooling.store(node!(self.tensor(F32, pooling.result_shape(a)), POOL_2D(a)))
    }

    /// `mode` is a `ggml_scale_mode`, with any `ggml_scale_flag`.
    pub fn interpolate(self, a: Tensor, ne: [usize; 4], mode: u32) -> Tensor {
        let filter = ggml_scale_mode::from_int((mode & 0xff) as i32);
        check!(a, mode =>
            a.ty() == F32,
            filter.is_some(),
            mode & ggml_scale_flag::ANTIALIAS as u32 == 0 || filter == Some(ggml_scale_mode::BILINEAR));
        node!(self.tensor(F32, ne), UPSCALE(a)[mode])
    }

    pub fn upscale(self, a: Tensor, factor: i32, mode: u32) -> Tensor {
        check!(factor => factor > 1);
        let [width, height, n_channels, batch] = a.ne();
        let [width, height] = [width, height].map(|len| len.saturating_mul(factor as usize));
        self.interpolate(a, [width, height, n_channels, batch], mode)
    }

    pub fn timestep_embedding(self, timesteps: Tensor, len: usize, max_period: i32) -> Tensor {
        node!(self.tensor(F32, [len, timesteps.ne()[0], 1, 1]), TIMESTEP_EMBEDDING(timesteps)[len, max_period])
    }

    /// Cuts an image of shape `[channels, width, height]` into squares, padded with zeros.
    pub fn split_windows(self, a: Tensor, side: usize) -> Tensor {
        let [n_channels, width, height, _] = a.ne();
        check!(a, side => a.is_3d(), a.ty() == F32, side > 0);
        let [across, down] = [width, height].map(|len| len.div_ceil(side));
        node!(self.tensor(F32, [n_channels, side, side, across * down]), WIN_PART(a)[across, down, side])
    }

    pub fn join_windows(self, a: Tensor, width: usize, height: usize, side: usize) -> Tensor {
        check!(a => a.ty() == F32);
        node!(self.tensor(F32, [a.ne()[0], width, height, 1]), WIN_UNPART(a)[side])
    }

    /// The row of `table` for the distance between each query and each key.
    pub fn relative_positions(self, table: Tensor, n_queries: usize, n_keys: usize) -> Tensor {
        check!(table, n_queries, n_keys => n_queries == n_keys, n_keys.checked_mul(2) == Some(table.ne()[1] + 1));
        node!(self.tensor(F16, [table.ne()[0], n_keys, n_queries, 1]), GET_REL_POS(table))
    }

    /// Adds to attention's scores a term for each key's column and one for its row.
    pub fn add_relative_positions(self, scores: Tensor, columns: Tensor, rows: Tensor, target: Target) -> Tensor {
        let [side, width, height, batch] = columns.ne();
        check!(scores, columns, rows =>
            columns.same_shape(rows) && columns.ty() == F32 && rows.ty() == F32,
            scores.is_contiguous() && columns.is_contiguous() && rows.is_contiguous(),
            scores.ne()[..3] == [side * side, width * height, batch]);
        node!(self.target(scores, target), ADD_REL_POS(scores, columns, rows)[target == Target::InPlace])
    }
}
