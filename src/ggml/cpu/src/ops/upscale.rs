//! `UPSCALE`. Every mode is separable: a weighted sum of rows, and then one of that sum's values.

use ggml_abi::{Tensor, ggml_scale_flag, ggml_scale_mode};
use ggml_ops::Upscale;

use super::math;
use super::node::{Cost, Node};

/// An input position that an output position is made of.
#[derive(Clone, Copy)]
struct Tap {
    index: usize,
    weight: f32,
}

/// The taps of each output position along one dimension.
struct Filter {
    taps: Vec<Tap>,
    starts: Vec<usize>,
}

impl Filter {
    /// The mode and its flags apply to the first two dimensions. The others take the nearest position.
    fn new(op: &Upscale<Tensor>, dim: usize) -> Self {
        let from = op.input.ne()[dim];
        let to = op.ne[dim];
        let mode = if dim < 2 { op.filter().expect("the mode is known") } else { ggml_scale_mode::NEAREST };
        let aligns_corners = dim < 2 && op.has_flag(ggml_scale_flag::ALIGN_CORNERS);
        let zoom = if aligns_corners && from > 1 && to > 1 {
            (to - 1) as f32 / (from - 1) as f32
        } else {
            to as f32 / from as f32
        };
        let centre = if aligns_corners { 0.0 } else { 0.5 };
        let clamped_tap = |position: f32, weight: f32| Tap { index: (position as usize).min(from - 1), weight };
        let mut taps = Vec::new();
        let mut starts = vec![0];
        for index in 0..to {
            let position = (index as f32 + centre) / zoom - centre;
            let before = position.floor();
            let fraction = position - position.floor();
            match mode {
                ggml_scale_mode::NEAREST => taps.push(clamped_tap(index as f32 / zoom, 1.0)),
                ggml_scale_mode::BILINEAR if op.has_flag(ggml_scale_flag::ANTIALIAS) => {
                    let reach = zoom.recip().max(1.0);
                    let positions = (position + 2.0 * centre - reach) as usize
                        ..from.min((position + 2.0 * centre + reach) as usize);
                    let weight = |tap: usize| (1.0 - (tap as f32 - position).abs() / reach).max(0.0);
                    let total: f32 = positions.clone().map(weight).sum();
                    taps.extend(
                        positions
                            .filter(|&tap| weight(tap) > 0.0)
                            .map(|tap| Tap { index: tap, weight: weight(tap) / total }),
                    );
                }
                ggml_scale_mode::BILINEAR => {
                    taps.extend([clamped_tap(before, 1.0 - fraction), clamped_tap(before + 1.0, fraction)])
                }
                ggml_scale_mode::BICUBIC => {
                    taps.extend(
                        [-1.0, 0.0, 1.0, 2.0]
                            .map(|step: f32| clamped_tap(before + step, cubic((step - fraction).abs()))),
                    );
                }
            }
            starts.push(taps.len());
        }
        Self { taps, starts }
    }

    fn of(&self, index: usize) -> &[Tap] {
        &self.taps[self.starts[index]..self.starts[index + 1]]
    }
}

/// Keys' cubic kernel, with PyTorch's slope of -0.75.
fn cubic(distance: f32) -> f32 {
    const SLOPE: f32 = -0.75;
    match distance {
        ..=1.0 => (distance - 1.0) * ((SLOPE + 2.0) * distance * distance - distance - 1.0),
        _ => SLOPE * (distance - 1.0) * (distance - 2.0) * (distance - 2.0),
    }
}

pub fn upscale(node: &Node, op: &Upscale<Tensor>) {
    let image = node.source(op.input);
    let [along_x, along_y, channels, images] = [0, 1, 2, 3].map(|dim| Filter::new(op, dim));
    node.fill_rows(Cost::SCALAR, [image.ne[0]; 2], |[y, i2, i3], out, [line, spare]| {
        line.fill(0.0);
        for &Tap { index: y, weight } in along_y.of(y) {
            math::add_scaled(
                line,
                weight,
                image.row([y, channels.of(i2)[0].index, images.of(i3)[0].index]).floats(spare),
            );
        }
        for (x, out) in out.iter_mut().enumerate() {
            *out = along_x.of(x).iter().map(|tap| tap.weight * line[tap.index]).sum();
        }
    });
}
