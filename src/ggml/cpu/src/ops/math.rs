//! Functions of floats that the compiler can vectorize, and that give the same bits on every CPU.
//!
//! They are for use inside `vectorized!`: no branches, no calls, no fused multiply-adds.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

/// Sums keep this many partial sums, by position, so zeros after the last value change nothing.
const LANES: usize = 32;
/// Adding this leaves the nearest integer in the low bits.
pub const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

#[inline(always)]
fn polynomial<const N: usize>(x: f32, highest_first: [f32; N]) -> f32 {
    let mut sum = highest_first[0];
    for coefficient in &highest_first[1..] {
        sum = sum * x + coefficient;
    }
    sum
}

/// Within 3e-7 of itself. What would be subnormal or nearly so is zero, since some CPUs are slow with those.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let bounded = x.clamp(-86.0, 89.0);
    let shifted = bounded * LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    let rest = bounded - power * (355.0 / 512.0) + power * 2.121_944_4e-4;
    let series = polynomial(rest, [2.0 / 720.0, 2.0 / 120.0, 2.0 / 24.0, 2.0 / 6.0, 1.0, 2.0, 2.0]);
    // The series is doubled and the power halved, so that the largest power has an exponent.
    let result = series * f32::from_bits(shifted.to_bits().wrapping_add(126) << 23);
    if x < -86.0 { 0.0 } else { result }
}

#[inline(always)]
pub fn expm1(x: f32) -> f32 {
    let series = x * polynomial(x, [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0]);
    if x.abs() < 0.25 { series } else { exp(x) - 1.0 }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// `x * sigmoid(gate)`.
#[inline(always)]
pub fn gated(x: f32, gate: f32) -> f32 {
    x / (1.0 + exp(-gate))
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let falling = expm1(-2.0 * x.abs());
    (falling / (falling + 2.0)).copysign(x)
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    gated(x, x)
}

/// The approximation by `tanh`, written with the sigmoid.
#[inline(always)]
pub fn gelu(x: f32) -> f32 {
    gated(x, 1.595_769_2 * x * (1.0 + 0.044_715 * x * x))
}

#[inline(always)]
pub fn gelu_quick(x: f32) -> f32 {
    gated(x, 1.702 * x)
}

/// With `erf` by Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
#[inline(always)]
pub fn gelu_erf(x: f32) -> f32 {
    let z = x.abs() * FRAC_1_SQRT_2;
    let t = 1.0 / (1.0 + 0.327_591_1 * z);
    let tail =
        0.5 * t * polynomial(t, [1.061_405_4, -1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6]) * exp(-z * z);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

/// `ln(1 + exp(x))`, with the logarithm as the series of `2 atanh(z)`.
#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    let small = exp(-x.abs());
    let z = small / (2.0 + small);
    x.max(0.0) + z * polynomial(z * z, [2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0])
}

/// The sine and the cosine, within 2e-7 for angles up to 2^31.
#[inline(always)]
pub fn sin_cos(angle: f32) -> (f32, f32) {
    const ROUNDER: f64 = 1.5 * (1u64 << 52) as f64;
    let shifted = f64::from(angle) * std::f64::consts::FRAC_2_PI + ROUNDER;
    let rest = (f64::from(angle) - (shifted - ROUNDER) * std::f64::consts::FRAC_PI_2) as f32;
    let square = rest * rest;
    let quarters = shifted.to_bits() as u32;
    let sin = rest * polynomial(square, [1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0]);
    let cos = polynomial(square, [1.0 / 40320.0, -1.0 / 720.0, 1.0 / 24.0, -0.5, 1.0]);
    let (sin, cos) = if quarters & 1 == 0 { (sin, cos) } else { (cos, -sin) };
    if quarters & 2 == 0 { (sin, cos) } else { (-sin, -cos) }
}

/// Combines `term(a[n], b[n])` for every `n`, from `start`.
#[inline(always)]
fn reduce(a: &[f32], b: &[f32], start: f32, term: impl Fn(f32, f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (b, b_rest) = b[..a.len()].as_chunks::<LANES>();
    let (a, a_rest) = a.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], term(a[lane], b[lane]));
        }
    }
    if !a_rest.is_empty() {
        let mut last = [start; LANES];
        for (last, (&a, &b)) in last.iter_mut().zip(a_rest.iter().zip(b_rest)) {
            *last = term(a, b);
        }
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], last[lane]);
        }
    }
    let sixteen: [f32; 16] = halve(lanes, &combine);
    let [a, b, c, d] = halve::<8, 4>(halve(sixteen, &combine), &combine);
    combine(combine(a, c), combine(b, d))
}

#[inline(always)]
fn halve<const N: usize, const HALF: usize>(lanes: [f32; N], combine: impl Fn(f32, f32) -> f32) -> [f32; HALF] {
    let mut half = [0.0; HALF];
    for lane in 0..HALF {
        half[lane] = combine(lanes[lane], lanes[lane + HALF]);
    }
    half
}

#[inline(always)]
pub fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    reduce(values, values, 0.0, |value, _| term(value), |a, b| a + b)
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    reduce(a, b, 0.0, |a, b| a * b, |a, b| a + b)
}

/// NaN is ignored.
#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    reduce(values, values, f32::NEG_INFINITY, |value, _| value, |a, b| if b > a { b } else { a })
}

/// `sums += factor * values`.
#[inline(always)]
pub fn add_scaled(sums: &mut [f32], factor: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

#[inline(always)]
pub fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

/// Replaces scores by their softmax, in which `sink` takes part too.
#[inline(always)]
pub fn soft_max(scores: &mut [f32], sink: f32) {
    let highest = max(scores).max(sink);
    for score in scores.iter_mut() {
        *score = exp(*score - highest);
    }
    scale(scores, 1.0 / (sum_of(scores, |weight| weight) + exp(sink - highest)));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sweep(limit: f32) -> impl Iterator<Item = f32> {
        (-4000..=4000).map(move |step| limit * (step as f32 / 4000.0).powi(3))
    }

    #[test]
    fn exponentials_are_within_a_few_units_of_the_last_place() {
        let close = |actual: f32, expected: f64| (f64::from(actual) - expected).abs() <= 1.5e-6 * expected.abs();
        for x in sweep(85.0) {
            let exact = f64::from(x);
            assert!(close(exp(x), exact.exp()) && close(expm1(x), exact.exp_m1()), "exp({x})");
            assert!(close(tanh(x), exact.tanh()), "tanh({x})");
            assert!(close(softplus(x), exact.exp().ln_1p()), "softplus({x})");
        }
        assert_eq!([f32::NEG_INFINITY, 0.0, 88.8, f32::INFINITY].map(exp), [0.0, 1.0, f32::INFINITY, f32::INFINITY]);
        assert!(
            exp(88.7).is_finite() && exp(f32::NAN).is_nan() && tanh(f32::NAN).is_nan() && softplus(f32::NAN).is_nan()
        );
    }

    #[test]
    fn sines_hold_at_long_positions() {
        for angle in sweep(1e7) {
            let (sin, cos) = sin_cos(angle);
            let (exact_sin, exact_cos) = f64::from(angle).sin_cos();
            assert!((f64::from(sin) - exact_sin).abs().max((f64::from(cos) - exact_cos).abs()) < 2e-7, "{angle}");
        }
    }

    #[test]
    fn activations_have_their_tabulated_values() {
        let actual = [gelu_erf(1.0), gelu_erf(-2.0), gelu(1.0), gelu_quick(1.0), silu(-1.0)];
        let expected = [0.841_344_7, -0.045_500_26, 0.841_192, 0.845_795_8, -0.268_941_4];
        assert!(actual.iter().zip(expected).all(|(actual, expected)| (actual - expected).abs() < 1e-6), "{actual:?}");
    }

    #[test]
    fn masked_scores_at_the_end_change_no_bit_of_a_softmax() {
        let mut scores: Vec<_> = sweep(3.0).step_by(113).collect();
        let mut padded = [&scores[..], &[f32::NEG_INFINITY; 57]].concat();
        soft_max(&mut scores, f32::NEG_INFINITY);
        soft_max(&mut padded, f32::NEG_INFINITY);
        assert_eq!(scores, padded[..scores.len()]);
    }
}
