//! Pooling, resampling, and the windows and positions of vision models.

use ggml_abi::ggml_type::*;
use ggml_abi::{Enumeration, Layout, ggml_op_pool, ggml_scale_flag, ggml_scale_mode};

use crate::{Operand, Operator, Result, require, result, result_like};

params! {
    /// How a pooling window moves along each of `N` dimensions.
    pub struct PoolParams<const N: usize> {
        kind: ggml_op_pool = 0,
        size: [i32; N] = 1,
        stride: [i32; N] = 1 + N,
        padding: [i32; N] = 1 + 2 * N,
    }
}

impl<const N: usize> PoolParams<N> {
    /// The shape of the result. A builder may be given padding with a fraction, so that its total is odd. A node keeps
    /// only the whole part, and so the shape is among a pooling operator's fields.
    pub fn output_shape(self, input: Layout, padding: [f32; N]) -> [usize; 4] {
        let mut ne = input.ne;
        for (dim, len) in ne.iter_mut().enumerate().take(N) {
            let room = *len as f64 + 2.0 * f64::from(padding[dim]) - f64::from(self.size[dim]);
            *len = (room / f64::from(self.stride[dim]) + 1.0) as usize;
        }
        ne
    }

    fn infer(self, input: Layout, ne: [usize; 4]) -> Result<Layout> {
        require(self.stride.iter().all(|&stride| stride > 0), "positive strides")?;
        require(!ne[..N].contains(&0), "an input that covers the window")?;
        require(ne[N..] == input.ne[N..], "a result with the input's channels")?;
        result(F32, ne)
    }

    pub(crate) fn check_bounds(self, input: Layout, ne: [usize; 4]) -> Result<()> {
        require(ne[N..] == input.ne[N..], "a result with the input's channels")?;
        for (dim, n_windows) in ne.into_iter().enumerate().take(N) {
            let are_positive = self.size[dim] > 0 && self.stride[dim] > 0 && self.padding[dim] >= 0;
            require(are_positive, "a positive size and stride, and no negative padding")?;
            let last_start = n_windows.saturating_sub(1).saturating_mul(self.stride[dim] as usize);
            // The fraction of the padding adds less than 2.
            require(last_start <= input.ne[dim] + 2 * self.padding[dim] as usize + 2, "windows inside the input")?;
        }
        Ok(())
    }
}

operator! {
    pub struct Pool1d<T> {
        sources { input: T }
        params { pool: PoolParams<1> = 0 }
        result { ne: [usize; 4] }
    }
}

impl<T: Operand> Operator for Pool1d<T> {
    fn infer(&self) -> Result<Layout> {
        self.pool.infer(self.input.layout(), self.ne)
    }

    fn check_bounds(&self) -> Result<()> {
        self.pool.check_bounds(self.input.layout(), self.ne)
    }
}

operator! {
    pub struct Pool2d<T> {
        sources { input: T }
        params { pool: PoolParams<2> = 0 }
        result { ne: [usize; 4] }
    }
}

impl<T: Operand> Operator for Pool2d<T> {
    fn infer(&self) -> Result<Layout> {
        self.pool.infer(self.input.layout(), self.ne)
    }

    fn check_bounds(&self) -> Result<()> {
        self.pool.check_bounds(self.input.layout(), self.ne)
    }
}

operator! {
    /// Resamples an image to another shape.
    pub struct Upscale<T> {
        sources { input: T }
        params {
            /// A `ggml_scale_mode`, with any `ggml_scale_flag`.
            mode: u32 = 0,
        }
        result { ne: [usize; 4] }
    }
}

impl<T> Upscale<T> {
    pub fn filter(&self) -> Option<ggml_scale_mode> {
        ggml_scale_mode::from_int((self.mode & 0xff) as i32)
    }

    pub fn has_flag(&self, flag: ggml_scale_flag) -> bool {
        self.mode & flag as u32 != 0
    }
}

impl<T: Operand> Operator for Upscale<T> {
    fn infer(&self) -> Result<Layout> {
        require(self.input.layout().ty == F32, "an F32 operand")?;
        require(self.filter().is_some(), "a known mode")?;
        let is_bilinear = self.filter() == Some(ggml_scale_mode::BILINEAR);
        require(is_bilinear || !self.has_flag(ggml_scale_flag::ANTIALIAS), "the bilinear mode to antialias")?;
        result(F32, self.ne)
    }

    fn check_bounds(&self) -> Result<()> {
        require(!self.input.layout().is_empty(), "an image that is not empty")
    }
}

operator! {
    /// The sinusoidal embedding, `dim` long, of each of a vector of timesteps.
    pub struct TimestepEmbedding<T> {
        sources { timesteps: T }
        params { dim: usize = 0, max_period: i32 = 1 }
    }
}

impl<T: Operand> Operator for TimestepEmbedding<T> {
    fn infer(&self) -> Result<Layout> {
        result(F32, [self.dim, self.timesteps.layout().ne[0], 1, 1])
    }
}

operator! {
    /// Cuts an image, `[n_channels, width, height]`, into square windows, padded with zeros.
    pub struct WinPart<T> {
        sources { image: T }
        params { n_across: usize = 0, n_down: usize = 1, side: usize = 2 }
    }
}

impl<T: Operand> WinPart<T> {
    pub fn new(image: T, side: usize) -> Self {
        let [_, width, height, _] = image.layout().ne;
        let [n_across, n_down] = [width, height].map(|len| len.div_ceil(side.max(1)));
        Self { image, n_across, n_down, side }
    }
}

impl<T: Operand> Operator for WinPart<T> {
    fn infer(&self) -> Result<Layout> {
        let image = self.image.layout();
        require(image.is_3d() && image.ty == F32, "one F32 image")?;
        let tiling = WinPart::new(image, self.side);
        let tiles_image = self.n_across == tiling.n_across && self.n_down == tiling.n_down;
        require(self.side > 0 && tiles_image, "windows that tile the image")?;
        result(F32, [image.ne[0], self.side, self.side, self.n_across * self.n_down])
    }
}

operator! {
    /// Undoes [`WinPart`].
    pub struct WinUnpart<T> {
        sources { windows: T }
        params { side: usize = 0 }
        result { ne: [usize; 4] }
    }
}

impl<T: Operand> Operator for WinUnpart<T> {
    fn infer(&self) -> Result<Layout> {
        let windows = self.windows.layout();
        require(windows.ty == F32, "an F32 operand")?;
        result(F32, [windows.ne[0], self.ne[1], self.ne[2], 1])
    }

    fn check_bounds(&self) -> Result<()> {
        let expected = WinPart::new(self.infer()?, self.side).infer()?;
        require(expected.ne == self.windows.layout().ne, "windows that tile the image")
    }
}

operator! {
    /// The row of `table` for the distance between each query and each key, as `[len, n_keys, n_queries]`.
    pub struct GetRelPos<T> {
        sources { table: T }
        result { ne: [usize; 4] }
    }
}

impl<T: Operand> Operator for GetRelPos<T> {
    fn infer(&self) -> Result<Layout> {
        let table = self.table.layout();
        let [_, n_keys, n_queries, _] = self.ne;
        require(n_queries == n_keys, "as many queries as keys")?;
        require(n_keys.checked_mul(2) == Some(table.ne[1] + 1), "a row for each distance")?;
        result(F16, [table.ne[0], n_keys, n_queries, 1])
    }
}

operator! {
    /// Adds to attention's scores a term for each key's column, and one for its row.
    pub struct AddRelPos<T> {
        sources { scores: T, columns: T, rows: T }
        params { inplace: bool = 0 }
    }
}

impl<T: Operand> Operator for AddRelPos<T> {
    fn infer(&self) -> Result<Layout> {
        let [scores, columns, rows] = [self.scores, self.columns, self.rows].map(T::layout);
        let [side, width, height, batch] = columns.ne;
        require(columns.ne == rows.ne && columns.ty == F32 && rows.ty == F32, "F32 terms of one shape")?;
        require([scores, columns, rows].iter().all(|it| it.is_contiguous()), "contiguous operands")?;
        require(scores.ne[..3] == [side * side, width * height, batch], "a score for each query and key")?;
        result_like(scores)
    }
}
