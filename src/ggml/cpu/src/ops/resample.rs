//! `UPSCALE`. Every mode is separable: a weighted sum of lines, and then one of that sum's values.

use ggml_abi::{Enumeration, ggml_scale_flag, ggml_scale_mode};

use super::math;
use super::node::{Cost, Node};

/// For each place of the result along one side, the places of the image that it is made of, with their weights.
struct Filter {
    taps: Vec<(usize, f32)>,
    starts: Vec<usize>,
}

impl Filter {
    fn new(from: usize, to: usize, settings: i32) -> Self {
        let has = |flag: ggml_scale_flag| settings & flag as i32 != 0;
        let mode = ggml_scale_mode::from_int(settings & 0xFF).expect("the mode is known");
        let (zoom, centre) = match has(ggml_scale_flag::ALIGN_CORNERS) {
            true if from > 1 && to > 1 => ((to - 1) as f32 / (from - 1) as f32, 0.0),
            is_aligned => (to as f32 / from as f32, if is_aligned { 0.0 } else { 0.5 }),
        };
        let bounded = |place: f32| (place as usize).min(from - 1);
        let (mut taps, mut starts) = (Vec::new(), vec![0]);
        for index in 0..to {
            let place = (index as f32 + centre) / zoom - centre;
            let (before, past) = (place.floor(), place - place.floor());
            match mode {
                ggml_scale_mode::NEAREST => taps.push((bounded(index as f32 / zoom), 1.0)),
                ggml_scale_mode::BILINEAR if has(ggml_scale_flag::ANTIALIAS) => {
                    let reach = zoom.recip().max(1.0);
                    let places =
                        (place + 2.0 * centre - reach) as usize..from.min((place + 2.0 * centre + reach) as usize);
                    let weight = |tap: usize| (1.0 - (tap as f32 - place).abs() / reach).max(0.0);
                    let total: f32 = places.clone().map(weight).sum();
                    taps.extend(places.filter(|&tap| weight(tap) > 0.0).map(|tap| (tap, weight(tap) / total)));
                }
                ggml_scale_mode::BILINEAR => {
                    taps.extend([(bounded(before), 1.0 - past), (bounded(before + 1.0), past)])
                }
                ggml_scale_mode::BICUBIC => {
                    taps.extend(
                        [-1.0, 0.0, 1.0, 2.0].map(|step: f32| (bounded(before + step), cubic((step - past).abs()))),
                    );
                }
            }
            starts.push(taps.len());
        }
        Self { taps, starts }
    }

    fn of(&self, index: usize) -> &[(usize, f32)] {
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

pub fn compute(node: &Node) {
    let image = node.operand(0);
    let settings = |dim| if dim < 2 { node.param(0) } else { ggml_scale_mode::NEAREST as i32 };
    let [across, down, channels, images] =
        [0, 1, 2, 3].map(|dim| Filter::new(image.ne[dim], node.result.ne[dim], settings(dim)));
    node.fill_rows(Cost::SCALAR, [image.ne[0]; 2], |[y, i2, i3], out, [line, spare]| {
        line.fill(0.0);
        for &(y, weight) in down.of(y) {
            math::add_scaled(line, weight, image.row([y, channels.of(i2)[0].0, images.of(i3)[0].0]).floats(spare));
        }
        for (x, out) in out.iter_mut().enumerate() {
            *out = across.of(x).iter().map(|&(x, weight)| weight * line[x]).sum();
        }
    });
}
