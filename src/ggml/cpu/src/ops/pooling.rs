//! The largest value or the mean of each window of an image.

use ggml_abi::ggml_op_pool;

use super::node::{Cost, Node};
use super::view::View;
use super::window::Slide;

fn is_maximum(node: &Node) -> bool {
    node.tensor.enum_param(0) == Some(ggml_op_pool::MAX)
}

/// After the kind come the windows' sizes, strides and paddings, `N` of each.
fn slides<const N: usize>(node: &Node, image: &View) -> [Slide; N] {
    std::array::from_fn(|side| {
        Slide::new(image.ne[side], node.param(1 + side), [node.param(1 + N + side), node.param(1 + 2 * N + side), 1])
    })
}

/// The mean leaves the padding out.
pub fn along_rows(node: &Node) {
    let (image, is_maximum) = (node.operand(0), is_maximum(node));
    let [slide] = slides(node, &image);
    node.fill_rows(Cost::HEAVY.times(2 * slide.taps), [slide.len], |at, out, [spare]| {
        let line = image.row(at).floats(spare);
        for (window, out) in out.iter_mut().enumerate() {
            let values = slide.taps_of(window).map(|(_, x)| line[x]);
            *out = if is_maximum {
                values.fold(f32::MIN, f32::max)
            } else {
                values.clone().sum::<f32>() / values.count().max(1) as f32
            };
        }
    });
}

/// The mean counts the padding as zeros.
pub fn over_planes(node: &Node) {
    let (image, is_maximum) = (node.operand(0), is_maximum(node));
    let [across, down] = slides(node, &image);
    node.fill_rows(Cost::HEAVY.times(2 * across.taps * down.taps), [across.len], |[y, i2, i3], out, [spare]| {
        out.fill(if is_maximum { f32::MIN } else { 0.0 });
        for (_, y) in down.taps_of(y) {
            let line = image.row([y, i2, i3]).floats(spare);
            for (window, out) in out.iter_mut().enumerate() {
                let values = across.taps_of(window).map(|(_, x)| line[x]);
                *out =
                    if is_maximum { values.fold(*out, f32::max) } else { values.fold(*out, |sum, value| sum + value) };
            }
        }
        if !is_maximum {
            out.iter_mut().for_each(|sum| *sum /= (across.taps * down.taps) as f32);
        }
    });
}

/// A maximum's gradient goes to the first of the largest values.
pub fn over_planes_back(node: &Node) {
    let ([gradient, image], is_maximum) = (node.operands(), is_maximum(node));
    let ([across, down], [width, height, n2, n3]) = (slides(node, &image), image.ne);
    let planes = node.with_result(|result| result.reshaped([width * height, 1, n2, n3]));
    planes.fill_rows(Cost::SCALAR, [], |[_, i2, i3], out, []| {
        out.fill(0.0);
        for (window_x, window_y) in (0..gradient.ne[1]).flat_map(|y| (0..gradient.ne[0]).map(move |x| (x, y))) {
            let share = gradient.row([window_y, i2, i3]).float(window_x);
            let places = down.taps_of(window_y).flat_map(|(_, y)| across.taps_of(window_x).map(move |(_, x)| (x, y)));
            let value = |(x, y)| image.row([y, i2, i3]).float(x);
            if !is_maximum {
                places.for_each(|(x, y)| out[y * width + x] += share / (across.taps * down.taps) as f32);
            } else if let Some((x, y)) =
                places.reduce(|best, place| if value(place) > value(best) { place } else { best })
            {
                out[y * width + x] += share;
            }
        }
    });
}
