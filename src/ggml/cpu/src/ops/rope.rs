//! Rotary position embedding, with YaRN and several positions for a token.

use ggml_abi::{GGML_ROPE_TYPE_IMROPE, GGML_ROPE_TYPE_MROPE, GGML_ROPE_TYPE_NORMAL, GGML_ROPE_TYPE_VISION, ggml_op};

use super::math;
use super::node::{Cost, Node};
use super::view::Row;

struct Rotation<'a> {
    mode: i32,
    positions: Row,
    tokens: usize,
    /// How many pairs take each of a token's positions.
    sections: [usize; 4],
    /// The ratio of a pair's frequency to that of the pair before.
    ratio: f32,
    divisors: Option<&'a [f32]>,
    interpolation: f32,
    /// YaRN leaves this share of the interpolation out for pairs before the ramp, and none for those after it.
    extrapolation: f32,
    ramp: [f32; 2],
    /// What the cosines and the sines are multiplied by.
    magnitudes: [f32; 2],
}

impl Rotation<'_> {
    /// Which of a token's positions turns a pair, and whether the pair is the first of its section.
    fn axis(&self, pair: usize) -> (usize, bool) {
        let mut place = pair % self.sections.iter().sum::<usize>();
        if self.mode == GGML_ROPE_TYPE_IMROPE {
            return (if place / 3 < self.sections[place % 3] { place % 3 } else { 3 }, false);
        }
        let mut axis = 0;
        while place >= self.sections[axis] {
            (place, axis) = (place - self.sections[axis], axis + 1);
        }
        (axis, place == 0)
    }

    /// Each angle comes from the one before by a rounded product. At long positions that differs measurably from a
    /// power, and it is what llama.cpp gives.
    fn plain_angles(&self, token: usize, angles: &mut [f32]) {
        let position = |axis: usize| self.positions.integer(axis * self.tokens + token) as f32;
        if self.mode & GGML_ROPE_TYPE_MROPE == 0 {
            let mut next = position(0);
            return angles.iter_mut().for_each(|angle| (*angle, next) = (next, next * self.ratio));
        }
        let mut next = [0, 1, 2, 3].map(position);
        for (pair, angle) in angles.iter_mut().enumerate() {
            let (axis, is_first) = self.axis(pair);
            if is_first && self.mode == GGML_ROPE_TYPE_VISION {
                next[axis] = position(axis);
            }
            (*angle, next) = (next[axis], next.map(|angle| angle * self.ratio));
        }
    }

    fn turn(&self, token: usize, cosines: &mut [f32], sines: &mut [f32]) {
        self.plain_angles(token, sines);
        vectorized! {
            for (angle, divisor) in sines.iter_mut().zip(self.divisors.unwrap_or_default()) {
                *angle /= divisor;
            }
            let [start, end] = self.ramp;
            for (pair, (cosine, sine)) in (0..).zip(cosines.iter_mut().zip(sines)) {
                let before_end = 1.0 - ((pair as f32 - start) / (end - start).max(0.001)).clamp(0.0, 1.0);
                let share = if self.extrapolation == 0.0 { 0.0 } else { before_end * self.extrapolation };
                let (sin, cos) = math::sin_cos(self.interpolation * *sine * (1.0 - share) + *sine * share);
                (*cosine, *sine) = (cos * self.magnitudes[0], sin * self.magnitudes[1]);
            }
        }
    }
}

pub fn compute(node: &Node) {
    let (heads, width, mode, offset) =
        (node.operand(0), node.param::<usize>(1), node.param::<i32>(2), node.param::<usize>(15));
    let [base, interpolation, extrapolation, magnitude, fast, slow]: [f32; 6] = node.params(5);
    let pairs = if mode == GGML_ROPE_TYPE_VISION { width } else { width / 2 };
    let (mut magnitude, mut ramp) = (magnitude, [0.0; 2]);
    if extrapolation != 0.0 {
        magnitude *= 1.0 + 0.1 * interpolation.recip().ln();
        ramp = ggml_abi::yarn_ramp(width as i32, node.param(4), base, [fast, slow], !node.param::<bool>(3));
    }
    let rotation = Rotation {
        mode,
        positions: node.operand(1).row([0; 3]),
        tokens: heads.ne[2],
        sections: node.params(11),
        ratio: base.powf(-2.0 / width as f32),
        divisors: node.optional(2).map(|divisors| divisors.row([0; 3]).plain()),
        interpolation,
        extrapolation,
        ramp,
        magnitudes: [magnitude, if node.tensor.op() == ggml_op::ROPE_BACK { -magnitude } else { magnitude }],
    };
    node.fill_runs(Cost::HEAVY, [heads.ne[0], pairs, pairs], |rows, [spare, cosines, sines]| {
        let mut turned_for = None;
        rows.each(|at @ [_, token, _], out| {
            if turned_for.replace(token) != Some(token) {
                rotation.turn(token, cosines, sines);
            }
            let (values, turned) = (heads.row(at).floats(spare), offset..offset + 2 * pairs);
            if turned.len() < values.len() {
                out.copy_from_slice(values);
            }
            rotate(mode == GGML_ROPE_TYPE_NORMAL, &values[turned.clone()], cosines, sines, &mut out[turned]);
        });
    });
}

/// A pair is two neighbours, or a value of each half.
fn rotate(is_neighbours: bool, values: &[f32], cosines: &[f32], sines: &[f32], out: &mut [f32]) {
    #[inline(always)]
    fn turned([x, y]: [f32; 2], (cos, sin): (&f32, &f32)) -> [f32; 2] {
        [x * cos - y * sin, x * sin + y * cos]
    }
    vectorized! {
        let turns = cosines.iter().zip(sines);
        if is_neighbours {
            for ((out, &pair), turn) in out.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0).zip(turns) {
                *out = turned(pair, turn);
            }
        } else {
            let ((xs, ys), (out_xs, out_ys)) = (values.split_at(sines.len()), out.split_at_mut(sines.len()));
            for (((out_x, out_y), (&x, &y)), turn) in out_xs.iter_mut().zip(out_ys).zip(xs.iter().zip(ys)).zip(turns) {
                [*out_x, *out_y] = turned([x, y], turn);
            }
        }
    }
}
