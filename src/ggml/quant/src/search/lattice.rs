//! The search for formats that round whole vectors to the points of a grid.
//!
//! Given the block's scale, it is exhaustive: every point is priced under every scale that a group can have. That is
//! cheap because a point's error is the sum of its two halves' errors, and a grid has few distinct halves.

use std::array;
use std::ops::Range;

use super::{LANES, Lanes, best_lane, lesser, max_magnitude, weights};
use crate::block::MAX_LEN;
use crate::codebooks::Grid;
use crate::floats::{Half, inverse};

/// How a format gives its grid's points their signs.
#[derive(Clone, Copy, PartialEq)]
pub enum Signs {
    /// The grid holds magnitudes, and each value has a sign.
    Free,
    /// The same, but each eight values have an even number of minus signs.
    Even,
    /// The grid is signed, and each group is shifted up or down by [`SHIFT`].
    ShiftPerGroup,
    /// The same, for each vector.
    ShiftPerVector,
}

const SHIFT: f32 = 0.125;
/// A grid has three levels in each of eight dimensions, or eight in each of four.
const MAX_HALVES: usize = 81;

pub struct LatticeFit<const GROUPS: usize> {
    pub scale: Half,
    /// Each group's scale is `2 * multiple + 1` times the block's.
    pub multiples: [u8; GROUPS],
    /// The low and the high byte of each vector's index in the grid.
    pub points_low: [u8; 64],
    pub points_high: [u8; 64],
    /// For each eight values, a bit for each minus sign; or 1 if they are shifted down.
    pub signs: [u8; 32],
}

pub struct Lattice<const DIM: usize> {
    points: &'static [[i8; DIM]],
    levels: &'static [i8],
    /// Each point's first half, as a number whose digits are levels.
    first_halves: Vec<u8>,
    /// Runs of points with the same second half.
    runs: Vec<(u8, Range<usize>)>,
    /// The root mean square of the grid's coordinates.
    spread: f32,
    signs: Signs,
    unit: f32,
}

/// The error of each possible half of a vector, under `N` scales.
type HalfErrors<const N: usize> = [[f32; N]; MAX_HALVES];

impl<const DIM: usize> Lattice<DIM> {
    /// A value is `scale * unit * odd multiple * coordinate`.
    pub fn new<const POINTS: usize>(grid: &'static Grid<DIM, POINTS>, signs: Signs, unit: f32) -> Self {
        let (points, levels) = (&grid.points, grid.levels);
        let number = |half: &[i8]| {
            half.iter().fold(0, |number, value| number * levels.len() + levels.partition_point(|level| level < value))
        };
        let mut runs = Vec::new();
        let mut start = 0;
        for run in points.chunk_by(|a, b| a[DIM / 2..] == b[DIM / 2..]) {
            runs.push((number(&run[0][DIM / 2..]) as u8, start..start + run.len()));
            start += run.len();
        }
        let first_halves = points.iter().map(|point| number(&point[..DIM / 2]) as u8).collect();
        let squares: f32 = points.as_flattened().iter().map(|&value| f32::from(value).powi(2)).sum();
        Self { points, levels, first_halves, runs, spread: (squares / (DIM * POINTS) as f32).sqrt(), signs, unit }
    }

    pub fn fit<const GROUPS: usize>(&self, values: &[f32], importance: Option<&[f32]>) -> LatticeFit<GROUPS> {
        let weights = weights::<MAX_LEN>(values, importance);
        let mut fit = LatticeFit {
            scale: Half::new(0.0),
            multiples: [0; GROUPS],
            points_low: [0; 64],
            points_high: [0; 64],
            signs: [0; 32],
        };
        let targets = self.take_signs(values, &weights, &mut fit.signs);
        let scale = self.first_scale::<GROUPS>(&targets, &weights);
        let (targets, weights) = (targets.as_chunks::<DIM>().0, weights.as_chunks::<DIM>().0);

        // Shifted grids have eight multiples, and the upper lanes shift down.
        let multiples = self.multiples();
        let odd: Lanes = array::from_fn(|lane| (lane % multiples * 2 + 1) as f32);
        let shift = if multiples < LANES { SHIFT } else { 0.0 };
        let shifts: Lanes = array::from_fn(|lane| if lane < multiples { shift } else { -shift });
        let scales = odd.map(|odd| odd * scale);

        let (mut products, mut squares) = (0.0, 0.0);
        let per_group = MAX_LEN / GROUPS / DIM;
        for group in 0..GROUPS {
            let vectors = group * per_group..(group + 1) * per_group;
            let mut errors = [[0.0; LANES]; 8];
            for (errors, i) in errors.iter_mut().zip(vectors.clone()) {
                *errors = self.least_errors(&self.half_errors(&targets[i], &weights[i], &scales, &shifts));
            }
            let lane_for = |errors: &Lanes, lane: usize| {
                let other = lane ^ (LANES / 2);
                if self.signs == Signs::ShiftPerVector && errors[other] < errors[lane] { other } else { lane }
            };
            let totals: Lanes = array::from_fn(|lane| errors.iter().map(|all| all[lane_for(all, lane)]).sum());
            let best = best_lane(&totals);
            fit.multiples[group] = (best % multiples) as u8;

            for (errors, i) in errors.iter().zip(vectors) {
                let lane = lane_for(errors, best);
                let halves = self.half_errors(&targets[i], &weights[i], &[scales[lane]], &[shifts[lane]]);
                let point = self.point_with_error(&halves, errors[lane]);
                [fit.points_low[i], fit.points_high[i]] = (point as u16).to_le_bytes();
                fit.signs[i * DIM / 8] |= u8::from(lane >= multiples);
                for ((&coordinate, target), weight) in self.points[point].iter().zip(&targets[i]).zip(&weights[i]) {
                    let integer = odd[lane] * (f32::from(coordinate) + shifts[lane]);
                    products += weight * integer * target;
                    squares += weight * integer * integer;
                }
            }
        }
        fit.scale = Half::saturating(products * inverse(squares) / self.unit);
        fit
    }

    fn multiples(&self) -> usize {
        if matches!(self.signs, Signs::Free | Signs::Even) { LANES } else { LANES / 2 }
    }

    /// What the grid's points should come close to, once `signs` are applied.
    fn take_signs(&self, values: &[f32], weights: &[f32], signs: &mut [u8; 32]) -> [f32; MAX_LEN] {
        let mut targets: [f32; MAX_LEN] = array::from_fn(|i| values[i]);
        if !matches!(self.signs, Signs::Free | Signs::Even) {
            return targets;
        }
        let vectors = targets.as_chunks_mut::<8>().0.iter_mut().zip(weights.as_chunks::<8>().0);
        for ((targets, weights), signs) in vectors.zip(signs) {
            *signs = targets.iter().rfold(0, |signs, &value| signs << 1 | u8::from(value < 0.0));
            *targets = targets.map(f32::abs);
            if self.signs == Signs::Even && signs.count_ones() % 2 == 1 {
                // One value must take the wrong sign, and will then be given the least level.
                let least = targets.iter().sum::<f32>() / 8.0 * f32::from(self.levels[0]) / self.spread;
                let costs: [f32; 8] = array::from_fn(|i| weights[i] * targets[i] * (targets[i] + 4.0 * least));
                let cheapest = best_lane(&costs);
                targets[cheapest] = -targets[cheapest];
                *signs ^= 1 << cheapest;
            }
        }
        targets
    }

    /// A scale under which the greatest multiple suits the group that needs it.
    fn first_scale<const GROUPS: usize>(&self, targets: &[f32], weights: &[f32]) -> f32 {
        let len = MAX_LEN / GROUPS;
        let top_level = f32::from(self.levels[self.levels.len() - 1]);
        let needs = targets.chunks_exact(len).zip(weights.chunks_exact(len)).map(|(targets, weights)| {
            let squares: f32 = targets.iter().zip(weights).map(|(target, weight)| weight * target * target).sum();
            let by_spread = (squares / weights.iter().sum::<f32>()).sqrt() / self.spread;
            by_spread.max(0.8 * max_magnitude(targets) / top_level)
        });
        needs.fold(0.0, f32::max) / (2 * self.multiples() - 1) as f32
    }

    #[inline(always)]
    fn half_errors<const N: usize>(
        &self,
        targets: &[f32; DIM],
        weights: &[f32; DIM],
        scales: &[f32; N],
        shifts: &[f32; N],
    ) -> [HalfErrors<N>; 2] {
        let radix = if DIM == 8 { 3 } else { 8 };
        let mut halves = [[[0.0; N]; MAX_HALVES]; 2];
        for (i, (target, weight)) in targets.iter().zip(weights).enumerate() {
            let mut errors = [[0.0; N]; 8];
            for (errors, &level) in errors.iter_mut().zip(&self.levels[..radix]) {
                *errors = array::from_fn(|n| weight * (scales[n] * (f32::from(level) + shifts[n]) - target).powi(2));
            }
            // Appends a digit to each number so far, last first so that none is overwritten before it is read.
            let table = &mut halves[i / (DIM / 2)];
            for number in (0..radix.pow((i % (DIM / 2)) as u32)).rev() {
                let before = table[number];
                for (sum, errors) in table[number * radix..][..radix].iter_mut().zip(&errors) {
                    *sum = array::from_fn(|n| before[n] + errors[n]);
                }
            }
        }
        halves
    }

    /// The error of the best point, under each scale.
    fn least_errors(&self, [first, second]: &[HalfErrors<LANES>; 2]) -> Lanes {
        let least = |least: Lanes, errors: &Lanes| array::from_fn(|lane| lesser(least[lane], errors[lane]));
        let floor = first[..self.levels.len().pow(DIM as u32 / 2)].iter().fold([f32::INFINITY; LANES], least);
        let mut best = [f32::INFINITY; LANES];
        for (half, points) in &self.runs {
            let second = &second[usize::from(*half)];
            if (0..LANES).fold(false, |promising, lane| promising | (floor[lane] + second[lane] < best[lane])) {
                let firsts = self.first_halves[points.clone()].iter().map(|&half| &first[usize::from(half)]);
                let first = firsts.fold([f32::INFINITY; LANES], least);
                best = least(best, &array::from_fn(|lane| first[lane] + second[lane]));
            }
        }
        best
    }

    /// Finds the point behind one of [`Self::least_errors`], by repeating the same arithmetic.
    fn point_with_error(&self, [first, second]: &[HalfErrors<1>; 2], error: f32) -> usize {
        let runs = self.runs.iter().map(|(half, points)| (second[usize::from(*half)][0], points.clone()));
        runs.filter(|(second, _)| *second <= error)
            .find_map(|(second, mut points)| {
                points.find(|&point| first[usize::from(self.first_halves[point])][0] + second <= error)
            })
            .unwrap_or(0)
    }
}
