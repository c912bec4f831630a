//! The search for formats that round whole vectors to the points of a grid.
//!
//! Given the block's scale, it finds the best of all points under each of the scales nearest to a group's size. That is
//! cheap because a point's error is the sum of its two halves' errors, and a grid has few distinct halves.

use std::array;
use std::ops::Range;

use super::{best_lane, lesser, max_magnitude, weights};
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

const LANES: usize = 8;
type Lanes = [f32; LANES];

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

/// The error of each possible half of a vector, first and second, under each lane's scale.
type HalfErrors = [[Lanes; MAX_HALVES]; 2];

impl<const DIM: usize> Lattice<DIM> {
    const RADIX: usize = if DIM == 8 { 3 } else { 8 };

    /// A value is `scale * unit * odd multiple * coordinate`.
    pub fn new<const POINTS: usize>(grid: &'static Grid<DIM, POINTS>, signs: Signs, unit: f32) -> Self {
        let points = &grid.points;
        let levels = grid.levels;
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
        let sizes = self.sizes::<GROUPS>(&targets, &weights);
        let targets = targets.as_chunks::<DIM>().0;
        let weights = weights.as_chunks::<DIM>().0;

        // Shifted grids have half as many multiples, and the upper lanes shift down.
        let (window, shift) = if self.has_magnitudes() { (LANES, 0.0) } else { (LANES / 2, SHIFT) };
        let multiples = 2 * window;
        let shifts: Lanes = array::from_fn(|lane| if lane < window { shift } else { -shift });
        let scale = max_magnitude(&sizes) / (2 * multiples - 1) as f32;

        let mut products = 0.0;
        let mut squares = 0.0;
        let mut energy = 0.0;
        let per_group = MAX_LEN / GROUPS / DIM;
        let mut halves = vec![[[[0.0; LANES]; MAX_HALVES]; 2]; per_group];
        for (group, size) in sizes.into_iter().enumerate() {
            let first_multiple =
                (((size * inverse(scale) + 1.0 - window as f32) / 2.0) as usize).min(multiples - window);
            let odd: Lanes = array::from_fn(|lane| (2 * (first_multiple + lane % window) + 1) as f32);
            let vectors = group * per_group..(group + 1) * per_group;
            let mut errors = [[0.0; LANES]; 8];
            for ((errors, halves), i) in errors.iter_mut().zip(&mut halves).zip(vectors.clone()) {
                self.compute_half_errors(&targets[i], &weights[i], &odd.map(|odd| odd * scale), &shifts, halves);
                *errors = self.least_errors(halves);
            }
            let lane_for = |errors: &Lanes, lane: usize| {
                let other = lane ^ (LANES / 2);
                if self.signs == Signs::ShiftPerVector && errors[other] < errors[lane] { other } else { lane }
            };
            let totals: Lanes = array::from_fn(|lane| errors.iter().map(|all| all[lane_for(all, lane)]).sum());
            let best = best_lane(&totals);
            fit.multiples[group] = (first_multiple + best % window) as u8;

            for ((errors, halves), i) in errors.iter().zip(&halves).zip(vectors) {
                let lane = lane_for(errors, best);
                let point = self.point_with_error(halves, lane, errors[lane]);
                [fit.points_low[i], fit.points_high[i]] = (point as u16).to_le_bytes();
                fit.signs[i * DIM / 8] |= u8::from(lane >= window);
                for ((&coordinate, target), weight) in self.points[point].iter().zip(&targets[i]).zip(&weights[i]) {
                    let integer = odd[lane] * (f32::from(coordinate) + shifts[lane]);
                    products += weight * integer * target;
                    squares += weight * integer * integer;
                    energy += weight * target * target;
                }
            }
        }
        // Least squares shrinks the weights by a few percent, which adds up over a model's layers. Undoing all of that
        // would cost the one-bit formats too much error.
        let least_squares = products * inverse(squares);
        let shrinkage = least_squares * products * inverse(energy);
        let scale = least_squares * inverse(if self.has_magnitudes() { shrinkage } else { shrinkage.cbrt() });
        fit.scale = Half::saturating(scale / self.unit);
        fit
    }

    fn has_magnitudes(&self) -> bool {
        matches!(self.signs, Signs::Free | Signs::Even)
    }

    /// What the grid's points should come close to, once `signs` are applied.
    fn take_signs(&self, values: &[f32], weights: &[f32], signs: &mut [u8; 32]) -> [f32; MAX_LEN] {
        let mut targets: [f32; MAX_LEN] = array::from_fn(|i| values[i]);
        if !self.has_magnitudes() {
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

    /// A guess at each group's scale.
    fn sizes<const GROUPS: usize>(&self, targets: &[f32], weights: &[f32]) -> [f32; GROUPS] {
        let len = MAX_LEN / GROUPS;
        let top_level = f32::from(self.levels[self.levels.len() - 1]);
        array::from_fn(|group| {
            let targets = &targets[group * len..][..len];
            let weights = &weights[group * len..][..len];
            let squares: f32 = targets.iter().zip(weights).map(|(target, weight)| weight * target * target).sum();
            let by_spread = (squares / weights.iter().sum::<f32>()).sqrt() / self.spread;
            by_spread.max(0.8 * max_magnitude(targets) / top_level)
        })
    }

    fn compute_half_errors(
        &self,
        targets: &[f32; DIM],
        weights: &[f32; DIM],
        scales: &Lanes,
        shifts: &Lanes,
        halves: &mut HalfErrors,
    ) {
        for (half, table) in halves.iter_mut().enumerate() {
            table[0] = [0.0; LANES];
            for digit in 0..DIM / 2 {
                let target = targets[half * DIM / 2 + digit];
                let weight = weights[half * DIM / 2 + digit];
                let mut errors = [[0.0; LANES]; 8];
                for (errors, &level) in errors.iter_mut().zip(&self.levels[..Self::RADIX]) {
                    *errors =
                        array::from_fn(|n| weight * (scales[n] * (f32::from(level) + shifts[n]) - target).powi(2));
                }
                // Appends the digit to each number so far, last first so that none is overwritten before it is read.
                for number in (0..Self::RADIX.pow(digit as u32)).rev() {
                    let before = table[number];
                    for (sum, errors) in table[number * Self::RADIX..][..Self::RADIX].iter_mut().zip(&errors) {
                        *sum = add(&before, errors);
                    }
                }
            }
        }
    }

    /// The error of the best point, under each lane's scale.
    #[inline(never)]
    fn least_errors(&self, [first, second]: &HalfErrors) -> Lanes {
        let best_of_run = |(half, points): &(u8, Range<usize>)| {
            let mut best = [f32::INFINITY; LANES];
            for &half in &self.first_halves[points.clone()] {
                best = least(&best, &first[usize::from(half)]);
            }
            add(&best, &second[usize::from(*half)])
        };
        let mut floor = first[0];
        for errors in &first[..Self::RADIX.pow(DIM as u32 / 2)] {
            floor = least(&floor, errors);
        }
        // A good first answer rules out most runs by their second half alone.
        let likeliest = self.runs.iter().min_by_key(|run| second[usize::from(run.0)][LANES / 2 - 1].to_bits());
        let mut best = likeliest.map_or([f32::INFINITY; LANES], best_of_run);
        for run in &self.runs {
            let bound = add(&floor, &second[usize::from(run.0)]);
            if (0..LANES).fold(false, |promising, lane| promising | (bound[lane] < best[lane])) {
                best = least(&best, &best_of_run(run));
            }
        }
        best
    }

    /// Finds the point behind one of [`Self::least_errors`].
    fn point_with_error(&self, [first, second]: &HalfErrors, lane: usize, error: f32) -> usize {
        let runs = self.runs.iter().map(|(half, points)| (second[usize::from(*half)][lane], points.clone()));
        runs.filter(|(second, _)| *second <= error)
            .find_map(|(second, mut points)| {
                points.find(|&point| first[usize::from(self.first_halves[point])][lane] + second <= error)
            })
            .unwrap_or(0)
    }
}

#[inline(always)]
fn add(a: &Lanes, b: &Lanes) -> Lanes {
    array::from_fn(|lane| a[lane] + b[lane])
}

#[inline(always)]
fn least(a: &Lanes, b: &Lanes) -> Lanes {
    array::from_fn(|lane| lesser(a[lane], b[lane]))
}
