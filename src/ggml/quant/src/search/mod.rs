//! Choosing the scales and integers that lose least.
//!
//! Both searches minimize a weighted squared error, and try several scales at once, one in each lane of a vector.

mod lattice;
mod levels;
mod scale;

pub use lattice::{Lattice, LatticeFit, Signs};
pub use levels::{NonLinear, Uniform};
pub use scale::{GroupFit, fit_block, fit_group};

/// What an error costs in each value. Errors in large values harm a model more than their share of the squared error.
fn weights<const LEN: usize>(values: &[f32], importance: Option<&[f32]>) -> [f32; LEN] {
    /// Keeps columns that calibration never reached from being left to chance.
    const LEAST_IMPORTANCE: f32 = 1e-9;

    let values = &values[..LEN];
    let mean_square = fold_lanes(values, 0.0, |sum, value| sum + value * value).iter().sum::<f32>() / LEN as f32;
    let per_square = 0.5 / mean_square.max(f32::MIN_POSITIVE);
    let mut weights = std::array::from_fn(|i| (1.0 + values[i] * values[i] * per_square).sqrt());
    if let Some(importance) = importance {
        let per_importance = 1.0 / max_magnitude(importance).max(f32::MIN_POSITIVE);
        for (weight, importance) in weights.iter_mut().zip(importance) {
            *weight *= greater(importance * per_importance, LEAST_IMPORTANCE);
        }
    }
    weights
}

// Unlike `f32::min` and `max`, these are one instruction on x86. Both give `b` if `a` is NaN.
#[inline(always)]
pub fn lesser(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

#[inline(always)]
fn greater(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// Folds every eighth value together, which vectorizes. Groups are multiples of eight long.
#[inline(always)]
fn fold_lanes(values: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32) -> [f32; 8] {
    let chunks = values.as_chunks::<8>().0.iter();
    chunks.fold([start; 8], |lanes, chunk| std::array::from_fn(|i| fold(lanes[i], chunk[i])))
}

/// The least and the greatest value.
#[inline(always)]
pub fn extent(values: &[f32]) -> (f32, f32) {
    let least = fold_lanes(values, f32::MAX, |least, value| lesser(value, least));
    let greatest = fold_lanes(values, f32::MIN, |greatest, value| greater(value, greatest));
    (least.into_iter().fold(f32::MAX, lesser), greatest.into_iter().fold(f32::MIN, greater))
}

#[inline(always)]
pub fn max_magnitude(values: &[f32]) -> f32 {
    fold_lanes(values, 0.0, |greatest, value| greater(value.abs(), greatest)).into_iter().fold(0.0, greater)
}

/// The first value of the greatest magnitude, or plus zero.
#[inline(always)]
pub fn peak(values: &[f32]) -> f32 {
    let (least, greatest) = extent(values);
    if -least == greatest {
        return values.iter().copied().find(|value| value.abs() == greatest).unwrap_or(0.0) + 0.0;
    }
    if -least > greatest { least } else { greatest }
}

/// The first lane with the least error.
#[inline(always)]
fn best_lane(errors: &[f32]) -> usize {
    let least = errors.iter().fold(f32::INFINITY, |least, &error| lesser(error, least));
    errors.iter().position(|&error| error == least).unwrap_or(0)
}
