//! The search for formats that round each value by itself: a line from integers to values for each group.

use std::array;

use super::levels::{Levels, Uniform};
use super::{best_lane, extent, lesser, peak, weights};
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
    let (scale, offset) = group.best_line::<16>();
    let mut fit = GroupFit { scale: Half::saturating(scale), min: Half::saturating(offset), codes: [0; 32] };
    group.round(fit.scale.get(), fit.min.get(), &mut fit.codes);
    fit
}

/// Finds each group's best line in `FREE` trials, and then the best of the `NEAR` lines around it that `multiples`
/// (a range) can express.
pub fn fit_block<const GROUPS: usize, const FREE: usize, const NEAR: usize>(
    values: &[f32],
    importance: Option<&[f32]>,
    levels: impl Levels,
    multiples: (i8, i8),
) -> BlockFit<GROUPS> {
    let len = MAX_LEN / GROUPS;
    let weights = weights::<MAX_LEN>(values, importance);
    let groups: [_; GROUPS] = array::from_fn(|i| Group::new(&values[i * len..][..len], &weights[i * len..], levels));
    let lines = groups.each_ref().map(Group::best_line::<FREE>);

    let widest = if multiples.0 < 0 { multiples.0 } else { multiples.1 };
    let mut fit = BlockFit {
        scale: unit_for(peak(&lines.map(|line| line.0)), widest),
        min: unit_for(peak(&lines.map(|line| -line.1)), widest),
        scales: [0; GROUPS],
        mins: [0; GROUPS],
        codes: [0; MAX_LEN],
    };
    let scale_unit = fit.scale.get();
    let offset_unit = -fit.min.get();
    let multiples = Uniform::new(multiples);
    // With offsets, the lanes are a square of scales by offsets.
    let across = if levels.span().is_some() { NEAR.isqrt() } else { NEAR };
    let centred = |index: usize, count: usize| index as f32 - (count - 1) as f32 / 2.0;
    let scale_moves: [f32; NEAR] = array::from_fn(|lane| centred(lane % across, across));
    let min_moves: [f32; NEAR] = array::from_fn(|lane| centred(lane / across, NEAR / across));

    for (i, (group, (scale, offset))) in groups.iter().zip(lines).enumerate() {
        let scale = scale * inverse(scale_unit);
        let min = offset * inverse(offset_unit);
        let lines = Lines {
            scales: scale_moves.map(|step| multiples.nearest(scale + step) * scale_unit),
            offsets: min_moves.map(|step| multiples.nearest(min + step) * offset_unit),
        };
        let best = best_lane(&group.errors(&lines, &group.sums(&lines)));
        (fit.scales[i], fit.mins[i]) =
            (multiples.code(scale + scale_moves[best]), multiples.code(min + min_moves[best]));
        group.round(lines.scales[best], lines.offsets[best], &mut fit.codes[i * len..][..len]);
    }
    fit
}

/// The unit of which `largest` is about `multiple` times. Among subnormal `f16` values it must not fall short.
fn unit_for(largest: f32, multiple: i8) -> Half {
    let exact = largest / f32::from(multiple);
    let unit = Half::saturating(exact);
    let bits = u16::from_le_bytes(unit.0);
    if bits & 0x7c00 == 0 && unit.get().abs() < exact.abs() { Half((bits + 1).to_le_bytes()) } else { unit }
}

/// In each lane, `value = scale * integer + offset`.
struct Lines<const N: usize> {
    scales: [f32; N],
    offsets: [f32; N],
}

/// Weighted sums over the integers that each lane's line rounds a group to.
struct Sums<const N: usize> {
    integers: [f32; N],
    squares: [f32; N],
    /// Of integer times value.
    products: [f32; N],
}

struct Group<'a, L> {
    values: &'a [f32],
    weights: &'a [f32],
    levels: L,
    // Only lines with offsets need these.
    total_weight: f32,
    weighted_total: f32,
}

impl<'a, L: Levels> Group<'a, L> {
    #[inline(always)]
    fn new(values: &'a [f32], weights: &'a [f32], levels: L) -> Self {
        let mut group = Self { values, weights, levels, total_weight: 0.0, weighted_total: 0.0 };
        if levels.span().is_some() {
            for (value, weight) in values.iter().zip(weights) {
                group.total_weight += weight;
                group.weighted_total += weight * value;
            }
        }
        group
    }

    /// Starts from `N` lines through the group's extremes, and alternates between rounding and least squares.
    #[inline(always)]
    fn best_line<const N: usize>(&self) -> (f32, f32) {
        let lines: Lines<N> = match self.levels.span() {
            None => {
                let peak = peak(self.values);
                Lines { scales: array::from_fn(|lane| peak / self.levels.peak_position(lane, N)), offsets: [0.0; N] }
            }
            Some(span) => {
                // How many steps each extreme lies beyond the last integer on its side.
                const OVERHANGS: [f32; 4] = [-0.4, -0.1, 0.2, 0.5];
                let (least, greatest) = extent(self.values);
                let least = least.min(0.0);
                let scales: [f32; N] =
                    array::from_fn(|lane| (greatest - least) / (span + OVERHANGS[lane / 4] + OVERHANGS[lane % 4]));
                let offsets = array::from_fn(|lane| least + OVERHANGS[lane / 4] * scales[lane]);
                self.least_squares(&self.sums(&Lines { scales, offsets }))
            }
        };
        let sums = self.sums(&lines);
        let lines = self.least_squares(&sums);
        let best = best_lane(&self.errors(&lines, &sums));
        (lines.scales[best], lines.offsets[best])
    }

    // Inlined, its lanes would not be vectorized.
    #[inline(never)]
    fn sums<const N: usize>(&self, lines: &Lines<N>) -> Sums<N> {
        let steps = lines.scales.map(inverse);
        let mut sums = Sums { integers: [0.0; N], squares: [0.0; N], products: [0.0; N] };
        for (value, weight) in self.values.iter().zip(self.weights) {
            for (lane, step) in steps.iter().enumerate() {
                let integer = self.levels.nearest((value - lines.offsets[lane]) * step);
                let weighted = weight * integer;
                sums.integers[lane] += weighted;
                sums.squares[lane] += weighted * integer;
                sums.products[lane] += weighted * value;
            }
        }
        sums
    }

    /// The best lines through the integers behind `sums`. The K-quants cannot hold an offset above zero.
    #[inline(always)]
    fn least_squares<const N: usize>(&self, sums: &Sums<N>) -> Lines<N> {
        let offset = |lane: usize| {
            let integers = sums.integers[lane];
            let squares = sums.squares[lane];
            let determinant = self.total_weight * squares - integers * integers;
            let sloped = (squares * self.weighted_total - integers * sums.products[lane]) / determinant;
            let flat = self.weighted_total / self.total_weight;
            lesser(if determinant > 1e-5 * self.total_weight * squares { sloped } else { flat }, 0.0)
        };
        let offsets = if self.levels.span().is_some() { array::from_fn(offset) } else { [0.0; N] };
        let scale =
            |lane: usize| (sums.products[lane] - offsets[lane] * sums.integers[lane]) * inverse(sums.squares[lane]);
        Lines { scales: array::from_fn(scale), offsets }
    }

    /// Each line's weighted squared error, less that of the line that is zero everywhere.
    #[inline(always)]
    fn errors<const N: usize>(&self, lines: &Lines<N>, sums: &Sums<N>) -> [f32; N] {
        array::from_fn(|lane| {
            let scale = lines.scales[lane];
            let offset = lines.offsets[lane];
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
