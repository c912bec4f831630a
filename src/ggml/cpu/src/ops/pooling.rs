//! Max pooling and average pooling.

use ggml_abi::{Tensor, ggml_op_pool};
use ggml_ops::{Pool1d, Pool2d, Pool2dBack, PoolParams};

use super::conv_axis::ConvAxis;
use super::node::{Cost, Node};
use crate::view::View;

fn axes<const N: usize>(pool: &PoolParams<N>, image: &View) -> [ConvAxis; N] {
    std::array::from_fn(|dim| {
        ConvAxis::new(image.ne[dim], pool.size[dim] as usize, pool.stride[dim], pool.padding[dim], 1)
    })
}

/// The mean leaves the padding out.
pub fn pool_1d(node: &Node, op: &Pool1d<Tensor>) {
    let image = node.source(op.input);
    let is_max = op.pool.kind == ggml_op_pool::MAX;
    let [axis] = axes(&op.pool, &image);
    node.fill_rows(Cost::HEAVY.times(2 * axis.taps), [axis.len], |at, out, [spare]| {
        let line = image.row(at).floats(spare);
        for (window, out) in out.iter_mut().enumerate() {
            let values = axis.taps_of(window).map(|(_, x)| line[x]);
            *out = if is_max {
                values.fold(f32::MIN, f32::max)
            } else {
                values.clone().sum::<f32>() / values.count().max(1) as f32
            };
        }
    });
}

/// The mean counts the padding as zeros.
pub fn pool_2d(node: &Node, op: &Pool2d<Tensor>) {
    let image = node.source(op.input);
    let is_max = op.pool.kind == ggml_op_pool::MAX;
    let [along_x, along_y] = axes(&op.pool, &image);
    node.fill_rows(Cost::HEAVY.times(2 * along_x.taps * along_y.taps), [along_x.len], |[y, i2, i3], out, [spare]| {
        out.fill(if is_max { f32::MIN } else { 0.0 });
        for (_, y) in along_y.taps_of(y) {
            let line = image.row([y, i2, i3]).floats(spare);
            for (window, out) in out.iter_mut().enumerate() {
                let values = along_x.taps_of(window).map(|(_, x)| line[x]);
                *out = if is_max { values.fold(*out, f32::max) } else { values.fold(*out, |sum, value| sum + value) };
            }
        }
        if !is_max {
            for sum in out.iter_mut() {
                *sum /= (along_x.taps * along_y.taps) as f32;
            }
        }
    });
}

/// A maximum's gradient goes to the first of the largest values.
pub fn pool_2d_back(node: &Node, op: &Pool2dBack<Tensor>) {
    let [gradient, image] = node.sources([op.gradient, op.input]);
    let is_max = op.pool.kind == ggml_op_pool::MAX;
    let [along_x, along_y] = axes(&op.pool, &image);
    let [width, height, n2, n3] = image.ne;
    let planes = node.with_result(|result| result.reshaped([width * height, 1, n2, n3]));
    planes.fill_rows(Cost::SCALAR, [], |[_, i2, i3], out, []| {
        out.fill(0.0);
        for (window_x, window_y) in (0..gradient.ne[1]).flat_map(|y| (0..gradient.ne[0]).map(move |x| (x, y))) {
            let window_gradient = gradient.row([window_y, i2, i3]).float(window_x);
            let positions =
                along_y.taps_of(window_y).flat_map(|(_, y)| along_x.taps_of(window_x).map(move |(_, x)| (x, y)));
            let value = |(x, y)| image.row([y, i2, i3]).float(x);
            if !is_max {
                for (x, y) in positions {
                    out[y * width + x] += window_gradient / (along_x.taps * along_y.taps) as f32;
                }
            } else if let Some((x, y)) =
                positions.reduce(|best, position| if value(position) > value(best) { position } else { best })
            {
                out[y * width + x] += window_gradient;
            }
        }
    });
}
