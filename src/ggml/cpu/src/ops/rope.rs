//! RoPE, with YaRN and with M-RoPE's several positions for a token.

use ggml_abi::{GGML_ROPE_TYPE_IMROPE, GGML_ROPE_TYPE_NORMAL, GGML_ROPE_TYPE_VISION, Tensor};
use ggml_ops::{Rope, RopeParams};

use super::math;
use super::node::{Cost, Node};
use crate::view::Row;

/// What a token's cosines and sines are made from.
struct Angles<'a> {
    params: RopeParams,
    positions: Row<'a>,
    n_tokens: usize,
    /// How many pairs take each of a token's positions.
    sections: [usize; 4],
    /// The ratio of a pair's frequency to that of the pair before.
    theta_scale: f32,
    freq_factors: Option<&'a [f32]>,
    /// YaRN's ramp: pairs before it leave `ext_factor` of the interpolation out, and those after it none.
    corr_dims: [f32; 2],
    cos_scale: f32,
    sin_scale: f32,
}

/// Where a pair lies among M-RoPE's sections.
struct Section {
    /// Which of a token's positions rotates the pair.
    index: usize,
    is_first_pair: bool,
}

impl Angles<'_> {
    fn section_of(&self, pair: usize) -> Section {
        let mut sector = pair % self.sections.iter().sum::<usize>();
        if self.params.mode == GGML_ROPE_TYPE_IMROPE {
            let index = if sector / 3 < self.sections[sector % 3] { sector % 3 } else { 3 };
            return Section { index, is_first_pair: false };
        }
        let mut index = 0;
        while sector >= self.sections[index] {
            sector -= self.sections[index];
            index += 1;
        }
        Section { index, is_first_pair: sector == 0 }
    }

    /// The angles before any scaling. Each comes from the one before by a rounded product. At long positions that
    /// differs measurably from a power, and it is what llama.cpp gives.
    fn base_thetas(&self, token: usize, thetas: &mut [f32]) {
        let position = |section: usize| self.positions.integer(section * self.n_tokens + token) as f32;
        if !self.params.is_mrope() {
            let mut next = position(0);
            for theta in thetas {
                *theta = next;
                next *= self.theta_scale;
            }
            return;
        }
        let mut next = [0, 1, 2, 3].map(position);
        for (pair, theta) in thetas.iter_mut().enumerate() {
            let Section { index, is_first_pair } = self.section_of(pair);
            if is_first_pair && self.params.mode == GGML_ROPE_TYPE_VISION {
                next[index] = position(index);
            }
            *theta = next[index];
            next = next.map(|theta| theta * self.theta_scale);
        }
    }

    fn cos_sin(&self, token: usize, cosines: &mut [f32], sines: &mut [f32]) {
        let RopeParams { freq_scale, ext_factor, .. } = self.params;
        self.base_thetas(token, sines);
        vectorized! {
            for (theta, factor) in sines.iter_mut().zip(self.freq_factors.unwrap_or_default()) {
                *theta /= factor;
            }
            let [start, end] = self.corr_dims;
            for (pair, (cosine, sine)) in (0..).zip(cosines.iter_mut().zip(sines)) {
                let theta = *sine;
                let ramp = 1.0 - ((pair as f32 - start) / (end - start).max(0.001)).clamp(0.0, 1.0);
                let extrapolated = if ext_factor == 0.0 { 0.0 } else { ramp * ext_factor };
                let (sin, cos) = math::sin_cos(freq_scale * theta * (1.0 - extrapolated) + theta * extrapolated);
                *cosine = cos * self.cos_scale;
                *sine = sin * self.sin_scale;
            }
        }
    }
}

pub fn rope(node: &Node, op: &Rope<Tensor>) {
    rotate_heads(node, op, false);
}

pub fn rope_back(node: &Node, op: &Rope<Tensor>) {
    rotate_heads(node, op, true);
}

fn rotate_heads(node: &Node, op: &Rope<Tensor>, is_inverse: bool) {
    let heads = node.source(op.a);
    let params = op.params;
    let RopeParams { n_dims, mode, offset, .. } = params;
    let n_pairs = if mode == GGML_ROPE_TYPE_VISION { n_dims } else { n_dims / 2 };
    let mut magnitude = params.attn_factor;
    let mut corr_dims = [0.0; 2];
    if params.ext_factor != 0.0 {
        magnitude *= 1.0 + 0.1 * params.freq_scale.recip().ln();
        corr_dims = params.yarn_corr_dims();
    }
    let angles = Angles {
        params,
        positions: node.source(op.positions).row([0; 3]),
        n_tokens: heads.ne[2],
        sections: params.sections.map(|count| count.cast_unsigned() as usize),
        theta_scale: params.freq_base.powf(-2.0 / n_dims as f32),
        freq_factors: node.optional_source(op.freq_factors).map(|factors| factors.row([0; 3]).as_f32()),
        corr_dims,
        cos_scale: magnitude,
        sin_scale: if is_inverse { -magnitude } else { magnitude },
    };
    node.fill_row_ranges(Cost::HEAVY, [heads.ne[0], n_pairs, n_pairs], |rows, [spare, cosines, sines]| {
        let mut cached_token = None;
        rows.each(|at @ [_, token, _], out| {
            if cached_token != Some(token) {
                angles.cos_sin(token, cosines, sines);
                cached_token = Some(token);
            }
            let values = heads.row(at).floats(spare);
            let rotated = offset..offset + 2 * n_pairs;
            if rotated.len() < values.len() {
                out.copy_from_slice(values);
            }
            rotate(mode == GGML_ROPE_TYPE_NORMAL, &values[rotated.clone()], cosines, sines, &mut out[rotated]);
        });
    });
}

/// In the Normal mode a pair is two neighbours. In Neox and the others it is a value of each half.
fn rotate(is_normal: bool, values: &[f32], cosines: &[f32], sines: &[f32], out: &mut [f32]) {
    #[inline(always)]
    fn rotate_pair([x, y]: [f32; 2], (cos, sin): (&f32, &f32)) -> [f32; 2] {
        [x * cos - y * sin, x * sin + y * cos]
    }
    vectorized! {
        let angles = cosines.iter().zip(sines);
        if is_normal {
            for ((out, &pair), angle) in out.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0).zip(angles) {
                *out = rotate_pair(pair, angle);
            }
        } else {
            let (xs, ys) = values.split_at(sines.len());
            let (out_xs, out_ys) = out.split_at_mut(sines.len());
            let outputs = out_xs.iter_mut().zip(out_ys);
            for (((out_x, out_y), (&x, &y)), angle) in outputs.zip(xs.iter().zip(ys)).zip(angles) {
                [*out_x, *out_y] = rotate_pair([x, y], angle);
            }
        }
    }
}
