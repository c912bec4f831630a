//! Convolutions. A dense one is a matrix product with patches of the image as its tokens.

use ggml_abi::ggml_op;

use super::math;
use super::matrices::{copied, multiply};
use super::node::{Cost, Node};
use super::view::{Row, View};
use super::window::Slide;
use crate::scratch::Scratch;

/// The patches of an image with one, two or three sides.
struct Patches {
    image: View,
    sides: usize,
    slides: [Slide; 3],
    channels: usize,
}

impl Patches {
    /// The node's parameters are the strides, paddings and dilations: three of each for three sides, else two.
    fn new(node: &Node, image: View, kernel: View, sides: usize) -> Self {
        let each = sides.max(2);
        let slide = |side: usize| match side < sides {
            true => Slide::new(image.ne[side], kernel.ne[side], [0, 1, 2].map(|kind| node.param(kind * each + side))),
            false => Slide::FIXED,
        };
        let channels = if sides == 3 { node.param(9) } else { image.ne[sides] };
        Self { image, sides, slides: [0, 1, 2].map(slide), channels }
    }

    fn taps(&self) -> usize {
        self.slides.iter().map(|slide| slide.taps).product()
    }

    fn line(&self, [y, z]: [usize; 2], channel: usize, index: usize) -> Row {
        self.image.row(match self.sides {
            1 => [channel, index, 0],
            2 => [y, channel, index],
            _ => [y, z, index * self.channels + channel],
        })
    }

    /// The patch of a window of image number `index`: channel by channel, with zeros outside the image.
    fn read(&self, [x, y, z]: [usize; 3], index: usize, patch: &mut [f32]) {
        let [across, down, deep] = self.slides;
        let (columns, lines, layers) = (across.taps_of(x), down.taps_of(y), deep.taps_of(z));
        patch.fill(0.0);
        for (channel, patch) in patch.chunks_exact_mut(self.taps()).enumerate() {
            for ((tap_z, z), (tap_y, y)) in
                layers.clone().flat_map(|layer| lines.clone().map(move |line| (layer, line)))
            {
                let (line, patch) =
                    (self.line([y, z], channel, index), &mut patch[(tap_z * down.taps + tap_y) * across.taps..]);
                columns.clone().for_each(|(tap, x)| patch[tap] = line.float(x));
            }
        }
    }
}

fn sides_of_columns(node: &Node) -> usize {
    if node.tensor.op() == ggml_op::IM2COL_3D { 3 } else { 1 + usize::from(node.param::<i32>(6) == 1) }
}

pub fn to_columns(node: &Node) {
    let [kernel, image] = node.operands();
    let patches = Patches::new(node, image, kernel, sides_of_columns(node));
    let depth = if patches.sides == 3 { node.result.ne[3] / (image.ne[3] / patches.channels) } else { 1 };
    node.fill_rows(Cost::HEAVY.times(3), [], |[x, i2, i3], out, []| match patches.sides {
        1 => patches.read([x, 0, 0], i2, out),
        _ => patches.read([x, i2, i3 % depth], i3 / depth, out),
    });
}

/// Fills images with the sums of the entries of `columns`, which are `[patch, x, y, image]`, that lie on each place.
/// The result must be `[x, y, channel, image]`.
fn fold(node: &Node, columns: View, [across, down]: [Slide; 2]) {
    let [_, width, height, _] = columns.ne;
    let cost = Cost::SCALAR.times(across.taps.div_ceil(across.stride) * down.taps.div_ceil(down.stride));
    node.fill_rows(cost, [], |[y, channel, index], out, []| {
        out.fill(0.0);
        for (tap_y, window_y) in down.covering(y, height) {
            let first = (channel * down.taps + tap_y) * across.taps;
            for window_x in 0..width {
                let patch = columns.row([window_x, window_y, index]);
                across.taps_of(window_x).for_each(|(tap, x)| out[x] += patch.float(first + tap));
            }
        }
    });
}

/// Gives signals of `[time, channel, signal]` a height of one.
const WITH_HEIGHT: [usize; 4] = [0, 3, 1, 2];

pub fn to_columns_back(node: &Node) {
    let [gradient, kernel] = node.operands();
    let Patches { slides: [across, down, _], sides, .. } =
        Patches::new(node, node.result, kernel, sides_of_columns(node));
    match sides {
        1 => fold(
            &node.with_result(|result| result.permuted(WITH_HEIGHT)),
            gradient.permuted([0, 1, 3, 2]),
            [across, down],
        ),
        _ => fold(node, gradient, [across, down]),
    }
}

pub fn from_columns(node: &Node) {
    let (columns, [stride, channels, padding]) = (node.operand(0), node.params::<i32, 3>(0));
    let slide = Slide::new(node.result.ne[0], columns.ne[0] / channels as usize, [stride, padding, 1]);
    fold(&node.with_result(|result| result.permuted(WITH_HEIGHT)), columns, [slide, Slide::FIXED]);
}

pub fn dense(node: &Node) {
    let ([kernel, image], result) = (node.operands(), node.result);
    let patches = Patches::new(node, image, kernel, if node.tensor.op() == ggml_op::CONV_3D { 3 } else { 2 });
    let len = patches.taps() * patches.channels;
    if len == 0 {
        return node.fill_rows(Cost::LIGHT, [], |_, out, []| out.fill(0.0));
    }
    let (filters, [width, height, ..]) = (kernel.len() / len, result.ne);
    let depth = if patches.sides == 3 { result.ne[2] } else { 1 };
    let place = |patch: usize| {
        ([patch % width, patch / width % height, patch / (width * height) % depth], patch / (width * height * depth))
    };
    let read = |patch, values: &mut [f32]| patches.read(place(patch).0, place(patch).1, values);
    let target = |patch| match (place(patch), patches.sides) {
        (([x, y, _], index), 2) => result.permuted([2, 0, 1, 3]).row([x, y, index]),
        ((at, index), _) => result.permuted([3, 0, 1, 2]).row(at).slice(index * filters..(index + 1) * filters),
    };
    // SAFETY: each patch has its own place in the result, which is never computed in place.
    unsafe { multiply(kernel.flat(), len, result.len() / filters, read, target, node.workers) }
}

/// Each place of the image is multiplied by the kernels into a patch, and the patches are folded together.
pub fn transposed(node: &Node) {
    let ([mut kernel, mut image], mut node) = (node.operands(), *node);
    if node.tensor.op() == ggml_op::CONV_TRANSPOSE_1D {
        (kernel, image) = (kernel.permuted(WITH_HEIGHT), image.permuted(WITH_HEIGHT));
        node = node.with_result(|result| result.permuted(WITH_HEIGHT));
    }
    let ([.., channels], [width, height, _, images]) = (kernel.ne, image.ne);
    let (pixels, patch) = (image.permuted([2, 0, 1, 3]), kernel.len() / channels);
    let (mut weights, mut products) = (Scratch::default(), Scratch::default());
    // SAFETY: both memories are left alone until the function returns, and each place has its own row of `columns`.
    let columns = unsafe {
        let weights = copied(kernel.permuted([3, 0, 1, 2]), &mut weights, node.workers).flat();
        let columns = View::of_floats(products.slices([patch * pixels.rows()])[0], [patch, width, height, images]);
        let read = |place, values: &mut [f32]| pixels.row(pixels.coordinates_of(place)).read(values);
        multiply(
            weights,
            channels,
            pixels.rows(),
            read,
            |place| columns.row(columns.coordinates_of(place)),
            node.workers,
        );
        columns
    };
    fold(&node, columns, [0, 1].map(|side| Slide::new(node.result.ne[side], kernel.ne[side], [node.param(0), 0, 1])));
}

pub fn depthwise(node: &Node) {
    let [kernel, image] = node.operands();
    let patches = Patches::new(node, image, kernel, 2);
    let ([across, down, _], cost) = (patches.slides, Cost::LIGHT.times(patches.taps()));
    if image.nb[2] < image.nb[0] {
        // Channels lie side by side, so they are what the vectors run along.
        let (pixels, weights) = (image.permuted([2, 0, 1, 3]), kernel.permuted([3, 0, 1, 2]));
        let by_pixel = node.with_result(|result| result.permuted([2, 0, 1, 3]));
        return by_pixel.fill_rows(cost, [patches.channels; 2], |[x, y, index], out, [spare, spare_weights]| {
            out.fill(0.0);
            for ((tap_y, y), (tap_x, x)) in
                down.taps_of(y).flat_map(|line| across.taps_of(x).map(move |column| (line, column)))
            {
                let (pixel, weights) =
                    (pixels.row([x, y, index]).floats(spare), weights.row([tap_x, tap_y, 0]).floats(spare_weights));
                vectorized! {
                    for (out, (value, weight)) in out.iter_mut().zip(pixel.iter().zip(weights)) {
                        *out += weight * value;
                    }
                }
            }
        });
    }
    node.fill_rows(cost, [across.len, across.taps], |[y, channel, index], out, [spare, spare_weights]| {
        out.fill(0.0);
        for (tap_y, y) in down.taps_of(y) {
            let line = image.row([y, channel, index]).floats(spare);
            for (tap, &weight) in kernel.row([tap_y, 0, channel]).floats(spare_weights).iter().enumerate() {
                let (windows, first) = across.windows_of(tap, out.len());
                let (out, line) = (&mut out[windows], line.get(first..).unwrap_or_default());
                match across.stride {
                    1 => vectorized! { math::add_scaled(out, weight, line) },
                    stride => {
                        out.iter_mut().zip(line.iter().step_by(stride)).for_each(|(out, value)| *out += weight * value)
                    }
                }
            }
        }
    });
}

/// The causal convolution of a state-space model: inputs are `[time, channel, sequence]`, and results
/// `[channel, time, sequence]`.
pub fn short(node: &Node) {
    /// Channels that are done together, so that a token's results fill whole cache lines.
    const CHANNELS: usize = 64;
    let ([inputs, kernels], result) = (node.operands(), node.result);
    let ([channels, tokens, sequences, _], taps) = (result.ne, kernels.ne[0]);
    let groups = channels.div_ceil(CHANNELS);
    node.workers.for_each(groups * sequences, Cost::HEAVY.nanos(CHANNELS * tokens * taps), |items, scratch| {
        let [sums] = scratch.slices::<f32, 1>([CHANNELS * tokens]);
        for (first, sequence) in items.map(|item| (item % groups * CHANNELS, item / groups)) {
            let group = first..channels.min(first + CHANNELS);
            for (slot, channel) in group.clone().enumerate() {
                let (line, kernel) = (inputs.row([channel, sequence, 0]).plain(), kernels.row([channel, 0, 0]).plain());
                for (window, sums) in line.windows(taps).zip(sums.chunks_exact_mut(CHANNELS)) {
                    sums[slot] = match (window, kernel) {
                        ([a, b, c, d], [p, q, r, s]) => a * p + b * q + c * r + d * s,
                        _ => window.iter().zip(kernel).map(|(value, weight)| value * weight).sum(),
                    };
                }
            }
            for (token, sums) in sums.chunks_exact(CHANNELS).enumerate() {
                // SAFETY: each item has its own channels of one sequence, and the result is never computed in place.
                unsafe { result.row([token, sequence, 0]).slice(group.clone()).write(&sums[..group.len()]) };
            }
        }
    });
}
