//! The search for formats that round each value by itself: a line from integers to values for each group.

use std::array;

use super::levels::{Levels, Uniform};
use super::{LANES, Lanes, best_lane, extent, peak, weights};
use crate::block::MAX_LEN;
use crate::floats::{Half, inverse};

/// A block of one group.
pub struct GroupFit {
    pub scale: Half,
    pub min: Half,
    pub codes: [u8; 32],
}

/// A block whose groups have the scales `scale * multiple` and the offsets `-min * multiple`.
pub struct BlockFit<const GROUPS: usize> {
    pub scale: Half,
    pub min: Half,
    /// Each group's multiple of `scale`, counted from the least that the format allows.
    pub scales: [u8; GROUPS],
    /// Each group's multiple of `min`.
    pub mins: [u8; GROUPS],
    pub codes: [u8; MAX_LEN],
}

pub fn fit_group(values: &[f32], importance: Option<&[f32]>, levels: impl Levels) -> GroupFit {
    let weights = weights::<32>(values, importance);
    let group = Group::new(values, &weights, levels);
    let (scale, offset) = group.best_line();
    let mut fit = GroupFit { scale: Half::saturating(scale), min: Half::saturating(offset), codes: [0; 32] };
    group.round(fit.scale.get(), fit.min.get(), &mut fit.codes);
    fit
}

/// Finds each group's best line, and then the best of the lines near it that `multiples` (a range) can express.
pub fn fit_block<const GROUPS: usize>(
    values: &[f32],
    importance: Option<&[f32]>,
    levels: impl Levels,
    multiples: (i8, i8),
) -> BlockFit<GROUPS> {
    let len = MAX_LEN / GROUPS;
    let weights = weights::<MAX_LEN>(values, importance);
    let groups: [_; GROUPS] = array::from_fn(|i| Group::new(&values[i * len..][..len], &weights[i * len..], levels));
    let lines = groups.each_ref().map(Group::best_line);

    let widest = if multiples.0 < 0 { multiples.0 } else { multiples.1 };
    let mut fit = BlockFit {
        scale: unit_for(peak(&lines.map(|line| line.0)), widest),
        min: unit_for(peak(&lines.map(|line| -line.1)), widest),
        scales: [0; GROUPS],
        mins: [0; GROUPS],
        codes: [0; MAX_LEN],
    };
    let (scale_unit, offset_unit) = (fit.scale.get(), -fit.min.get());
    let multiples = Uniform::new(multiples);
    // With offsets, the lanes are four scales by four offsets.
    let scale_count = if levels.span().is_some() { 4 } else { LANES };
    let around = |ideal: f32, index: usize, count: usize| ideal + index as f32 - (count - 1) as f32 / 2.0;

    for (i, (group, (scale, offset))) in groups.iter().zip(lines).enumerate() {
        let (scale, offset) = (scale * inverse(scale_unit), offset * inverse(offset_unit));
        let scales: Lanes = array::from_fn(|lane| multiples.nearest(around(scale, lane % scale_count, scale_count)));
        let mins: Lanes =
            array::from_fn(|lane| multiples.nearest(around(offset, lane / scale_count, LANES / scale_count)));
        let lines = Lines { scales: scales.map(|n| n * scale_unit), offsets: mins.map(|n| n * offset_unit) };
        let best = best_lane(&group.errors(&lines, &group.sums(&lines)));
        (fit.scales[i], fit.mins[i]) = (multiples.code(scales[best]), mins[best] as u8);
        group.round(lines.scales[best], lines.offsets[best], &mut fit.codes[i * len..][..len]);
    }
    fit
}

/// The unit of which `largest` is about `multiple` times. Among subnormal halves it must not fall short.
fn unit_for(largest: f32, multiple: i8) -> Half {
    let exact = largest / f32::from(multiple);
    let unit = Half::saturating(exact);
    let bits = u16::from_le_bytes(unit.0);
    if bits & 0x7c00 == 0 && unit.get().abs() < exact.abs() { Half((bits + 1).to_le_bytes()) } else { unit }
}

/// In each lane, `value = scale * integer + offset`.
struct Lines {
    scales: Lanes,
    offsets: Lanes,
}

/// Weighted sums over the integers that each lane's line rounds a group to.
#[derive(Default)]
struct Sums {
    integers: Lanes,
    squares: Lanes,
    /// Of integer times value.
    products: Lanes,
}

struct Group<'a, L> {
    values: &'a [f32],
    weights: &'a [f32],
    levels: L,
    total_weight: f32,
    weighted_total: f32,
}

impl<'a, L: Levels> Group<'a, L> {
    fn new(values: &'a [f32], weights: &'a [f32], levels: L) -> Self {
        let pairs = values.iter().zip(weights);
        let (total_weight, weighted_total) =
            pairs.fold((0.0, 0.0), |(weights, total), (value, weight)| (weights + weight, total + weight * value));
        Self { values, weights, levels, total_weight, weighted_total }
    }

    /// Starts from lines through the group's extremes, and alternates between rounding and least squares.
    fn best_line(&self) -> (f32, f32) {
        let mut lines = match self.levels.span() {
            None => {
                let peak = peak(self.values);
                Lines { scales: self.levels.landings().map(|landing| peak / landing), offsets: [0.0; LANES] }
            }
            Some(span) => {
                // How many steps each extreme lies beyond the last integer on its side.
                const OVERHANGS: [f32; 4] = [-0.4, -0.1, 0.2, 0.5];
                let (least, greatest) = extent(self.values);
                let least = least.min(0.0);
                let scales: Lanes =
                    array::from_fn(|lane| (greatest - least) / (span + OVERHANGS[lane / 4] + OVERHANGS[lane % 4]));
                let offsets = array::from_fn(|lane| least + OVERHANGS[lane / 4] * scales[lane]);
                self.least_squares(&self.sums(&Lines { scales, offsets }))
            }
        };
        let sums = self.sums(&lines);
        lines = self.least_squares(&sums);
        let best = best_lane(&self.errors(&lines, &sums));
        (lines.scales[best], lines.offsets[best])
    }

    fn sums(&self, lines: &Lines) -> Sums {
        let steps = lines.scales.map(inverse);
        let mut sums = Sums::default();
        // Eight lanes at a time fit in the registers of every instruction set.
        for first in [0, LANES / 2] {
            let [mut integers, mut squares, mut products] = [[0.0; LANES / 2]; 3];
            for (value, weight) in self.values.iter().zip(self.weights) {
                for lane in 0..LANES / 2 {
                    let integer = self.levels.nearest((value - lines.offsets[first + lane]) * steps[first + lane]);
                    let weighted = weight * integer;
                    integers[lane] += weighted;
                    squares[lane] += weighted * integer;
                    products[lane] += weighted * value;
                }
            }
            sums.integers[first..][..LANES / 2].copy_from_slice(&integers);
            sums.squares[first..][..LANES / 2].copy_from_slice(&squares);
            sums.products[first..][..LANES / 2].copy_from_slice(&products);
        }
        sums
    }

    /// The best lines through the integers behind `sums`. The K formats cannot hold an offset above zero.
    fn least_squares(&self, sums: &Sums) -> Lines {
        let offsets: Lanes = array::from_fn(|lane| {
            let (integers, squares) = (sums.integers[lane], sums.squares[lane]);
            let determinant = self.total_weight * squares - integers * integers;
            let offset = if determinant > 1e-5 * self.total_weight * squares {
                (squares * self.weighted_total - integers * sums.products[lane]) / determinant
            } else {
                self.weighted_total / self.total_weight
            };
            if self.levels.span().is_some() && offset < 0.0 { offset } else { 0.0 }
        });
        let scale =
            |lane: usize| (sums.products[lane] - offsets[lane] * sums.integers[lane]) * inverse(sums.squares[lane]);
        Lines { scales: array::from_fn(scale), offsets }
    }

    /// Each line's weighted squared error, less that of the line that is zero everywhere.
    fn errors(&self, lines: &Lines, sums: &Sums) -> Lanes {
        array::from_fn(|lane| {
            let (scale, offset) = (lines.scales[lane], lines.offsets[lane]);
            scale * (scale * sums.squares[lane] + 2.0 * (offset * sums.integers[lane] - sums.products[lane]))
                + offset * (offset * self.total_weight - 2.0 * self.weighted_total)
        })
    }

    fn round(&self, scale: f32, offset: f32, codes: &mut [u8]) {
        let steps = inverse(scale);
        for (code, value) in codes.iter_mut().zip(self.values) {
            *code = self.levels.code((value - offset) * steps);
        }
    }
}
