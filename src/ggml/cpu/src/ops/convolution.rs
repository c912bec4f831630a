//! Convolutions. A dense one is a `mul_mat` with patches of the image as its activations.

use ggml_abi::Tensor;
use ggml_ops::{
    Col2im1d, Conv2d, Conv2dDw, Conv3d, ConvParams, ConvTranspose1d, ConvTranspose2d, Im2col, Im2col3d, Im2colBack,
};

use super::conv_axis::ConvAxis;
use super::math;
use super::matrices::{copied, multiply};
use super::node::{Cost, Node};
use crate::scratch::Scratch;
use crate::view::{Row, View};

/// Makes signals of `[time, channel, batch]` images of height 1.
const WITH_HEIGHT: [usize; 4] = [0, 2, 3, 1];
/// Makes an image of `[x, y, channel, batch]` one of `[channel, x, y, batch]`.
const CHANNELS_FIRST: [usize; 4] = [1, 2, 0, 3];
/// Makes the last dimension the first.
const LAST_FIRST: [usize; 4] = [1, 2, 3, 0];

/// The patches of an image with one, two or three spatial dimensions.
struct Patches<'a> {
    image: View<'a>,
    n_dims: usize,
    axes: [ConvAxis; 3],
    n_channels: usize,
}

impl<'a> Patches<'a> {
    fn new<const N: usize>(
        image: View<'a>,
        kernel: Tensor,
        conv: ConvParams<N>,
        n_dims: usize,
        n_channels: usize,
    ) -> Self {
        let mut axes = [ConvAxis::UNIT; 3];
        for (dim, axis) in axes.iter_mut().enumerate().take(n_dims) {
            *axis =
                ConvAxis::new(image.ne[dim], kernel.ne()[dim], conv.stride[dim], conv.padding[dim], conv.dilation[dim]);
        }
        Self { image, n_dims, axes, n_channels }
    }

    /// In one or two dimensions, where the channels follow the spatial ones.
    fn planar(image: View<'a>, kernel: Tensor, conv: ConvParams<2>, is_2d: bool) -> Self {
        let n_dims = if is_2d { 2 } else { 1 };
        Self::new(image, kernel, conv, n_dims, image.ne[n_dims])
    }

    fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.taps).product()
    }

    fn line(&self, [y, z]: [usize; 2], channel: usize, index: usize) -> Row<'a> {
        self.image.row(match self.n_dims {
            1 => [channel, index, 0],
            2 => [y, channel, index],
            _ => [y, z, index * self.n_channels + channel],
        })
    }

    /// The patch of a window of image number `index`: channel by channel, with zeros outside the image.
    fn read(&self, [x, y, z]: [usize; 3], index: usize, patch: &mut [f32]) {
        let [along_x, along_y, along_z] = self.axes;
        let columns = along_x.taps_of(x);
        let lines = along_y.taps_of(y);
        let planes = along_z.taps_of(z);
        patch.fill(0.0);
        for (channel, patch) in patch.chunks_exact_mut(self.taps()).enumerate() {
            for ((tap_z, z), (tap_y, y)) in
                planes.clone().flat_map(|plane| lines.clone().map(move |line| (plane, line)))
            {
                let line = self.line([y, z], channel, index);
                let patch = &mut patch[(tap_z * along_y.taps + tap_y) * along_x.taps..];
                for (tap, x) in columns.clone() {
                    patch[tap] = line.float(x);
                }
            }
        }
    }
}

pub fn im2col(node: &Node, op: &Im2col<Tensor>) {
    let patches = Patches::planar(node.source(op.input), op.kernel, op.conv, op.is_2d);
    node.fill_rows(Cost::HEAVY.times(3), [], |[x, i2, i3], out, []| {
        if op.is_2d { patches.read([x, i2, 0], i3, out) } else { patches.read([x, 0, 0], i2, out) }
    });
}

pub fn im2col_3d(node: &Node, op: &Im2col3d<Tensor>) {
    let image = node.source(op.input);
    let patches = Patches::new(image, op.kernel, op.conv, 3, op.n_channels);
    let depth = node.result.ne[3] / (image.ne[3] / op.n_channels);
    node.fill_rows(Cost::HEAVY.times(3), [], |[x, y, i3], out, []| patches.read([x, y, i3 % depth], i3 / depth, out));
}

/// col2im: sets each pixel to the sum of the entries of `columns`, which are `[patch, x, y, image]`, that cover it.
/// The result must be `[x, y, channel, image]`.
fn col2im(node: &Node, columns: View, [along_x, along_y]: [ConvAxis; 2]) {
    let [_, width, height, _] = columns.ne;
    let cost = Cost::SCALAR.times(along_x.taps.div_ceil(along_x.stride) * along_y.taps.div_ceil(along_y.stride));
    node.fill_rows(cost, [], |[y, channel, index], out, []| {
        out.fill(0.0);
        for (tap_y, window_y) in along_y.covering(y, height) {
            let first = (channel * along_y.taps + tap_y) * along_x.taps;
            for window_x in 0..width {
                let patch = columns.row([window_x, window_y, index]);
                for (tap, x) in along_x.taps_of(window_x) {
                    out[x] += patch.float(first + tap);
                }
            }
        }
    });
}

pub fn im2col_back(node: &Node, op: &Im2colBack<Tensor>) {
    let gradient = node.source(op.gradient);
    let [along_x, along_y, _] = Patches::planar(node.result, op.kernel, op.conv, op.is_2d).axes;
    if op.is_2d {
        col2im(node, gradient, [along_x, along_y]);
    } else {
        col2im(
            &node.with_result(|result| result.permute(WITH_HEIGHT)),
            gradient.permute([0, 1, 3, 2]),
            [along_x, along_y],
        );
    }
}

pub fn col2im_1d(node: &Node, op: &Col2im1d<Tensor>) {
    let columns = node.source(op.patches);
    let axis = ConvAxis::new(node.result.ne[0], columns.ne[0] / op.n_channels, op.stride, op.padding as i32, 1);
    col2im(&node.with_result(|result| result.permute(WITH_HEIGHT)), columns, [axis, ConvAxis::UNIT]);
}

pub fn conv_2d(node: &Node, op: &Conv2d<Tensor>) {
    conv_dense(node, node.source(op.kernel), &Patches::planar(node.source(op.input), op.kernel, op.conv, true));
}

pub fn conv_3d(node: &Node, op: &Conv3d<Tensor>) {
    conv_dense(
        node,
        node.source(op.kernel),
        &Patches::new(node.source(op.input), op.kernel, op.conv, 3, op.n_channels),
    );
}

fn conv_dense(node: &Node, kernel: View, patches: &Patches) {
    let result = node.result;
    let len = patches.taps() * patches.n_channels;
    if len == 0 {
        return node.fill_rows(Cost::LIGHT, [], |_, out, []| out.fill(0.0));
    }
    let n_filters = kernel.n_elements() / len;
    let [width, height, ..] = result.ne;
    let depth = if patches.n_dims == 3 { result.ne[2] } else { 1 };
    let position_of = |patch: usize| [patch % width, patch / width % height, patch / (width * height) % depth];
    let image_of = |patch: usize| patch / (width * height * depth);
    let read = |patch, values: &mut [f32]| patches.read(position_of(patch), image_of(patch), values);
    let target = |patch| {
        let [x, y, z] = position_of(patch);
        let image = image_of(patch);
        if patches.n_dims == 2 {
            result.permute(CHANNELS_FIRST).row([x, y, image])
        } else {
            result.permute(LAST_FIRST).row([x, y, z]).slice(image * n_filters..(image + 1) * n_filters)
        }
    };
    // SAFETY: each patch has its own elements of the result, which is never computed in place.
    unsafe { multiply(kernel.flat(), len, result.n_elements() / n_filters, read, target, node.workers) }
}

pub fn conv_transpose_1d(node: &Node, op: &ConvTranspose1d<Tensor>) {
    let [kernel, image] = node.sources([op.kernel, op.input]).map(|view| view.permute(WITH_HEIGHT));
    conv_transpose(&node.with_result(|result| result.permute(WITH_HEIGHT)), kernel, image, op.conv.stride[0]);
}

pub fn conv_transpose_2d(node: &Node, op: &ConvTranspose2d<Tensor>) {
    conv_transpose(node, node.source(op.kernel), node.source(op.input), op.stride);
}

/// Each pixel is multiplied by the kernels into a patch, and the overlapping patches are added up.
fn conv_transpose(node: &Node, kernel: View, image: View, stride: i32) {
    let n_channels = kernel.ne[3];
    let [width, height, _, batch] = image.ne;
    let pixels = image.permute(CHANNELS_FIRST);
    let patch_len = kernel.n_elements() / n_channels;
    let mut weights_memory = Scratch::default();
    let mut columns_memory = Scratch::default();
    let weights = copied(kernel.permute(LAST_FIRST), &mut weights_memory, node.workers).flat();
    let [values] = columns_memory.slices([patch_len * pixels.n_rows()]);
    let columns = View::of_floats(values, [patch_len, width, height, batch]);
    let read = |pixel, values: &mut [f32]| pixels.row(pixels.row_index(pixel)).read(values);
    let target = |pixel| columns.row(columns.row_index(pixel));
    // SAFETY: each pixel has its own row of `columns`, whose memory nothing else uses.
    unsafe { multiply(weights, n_channels, pixels.n_rows(), read, target, node.workers) };
    col2im(node, columns, [0, 1].map(|dim| ConvAxis::new(node.result.ne[dim], kernel.ne[dim], stride, 0, 1)));
}

pub fn conv_2d_dw(node: &Node, op: &Conv2dDw<Tensor>) {
    let [kernel, image] = node.sources([op.kernel, op.input]);
    let patches = Patches::planar(image, op.kernel, op.conv, true);
    let [along_x, along_y, _] = patches.axes;
    let cost = Cost::LIGHT.times(patches.taps());
    if image.nb[2] < image.nb[0] {
        // Channels lie side by side, so they are what the vectors run along.
        let pixels = image.permute(CHANNELS_FIRST);
        let weights = kernel.permute(LAST_FIRST);
        let by_pixel = node.with_result(|result| result.permute(CHANNELS_FIRST));
        return by_pixel.fill_rows(cost, [patches.n_channels; 2], |[x, y, index], out, [spare, spare_weights]| {
            out.fill(0.0);
            for ((tap_y, y), (tap_x, x)) in
                along_y.taps_of(y).flat_map(|line| along_x.taps_of(x).map(move |column| (line, column)))
            {
                let pixel = pixels.row([x, y, index]).floats(spare);
                let weights = weights.row([tap_x, tap_y, 0]).floats(spare_weights);
                vectorized! {
                    for (out, (value, weight)) in out.iter_mut().zip(pixel.iter().zip(weights)) {
                        *out += weight * value;
                    }
                }
            }
        });
    }
    node.fill_rows(cost, [along_x.len, along_x.taps], |[y, channel, index], out, [spare, spare_weights]| {
        out.fill(0.0);
        for (tap_y, y) in along_y.taps_of(y) {
            let line = image.row([y, channel, index]).floats(spare);
            for (tap, &weight) in kernel.row([tap_y, 0, channel]).floats(spare_weights).iter().enumerate() {
                let (windows, first) = along_x.windows_of(tap, out.len());
                let out = &mut out[windows];
                let line = line.get(first..).unwrap_or_default();
                match along_x.stride {
                    1 => vectorized! { math::add_scaled(out, weight, line) },
                    stride => {
                        for (out, value) in out.iter_mut().zip(line.iter().step_by(stride)) {
                            *out += weight * value;
                        }
                    }
                }
            }
        }
    });
}
