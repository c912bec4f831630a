//! The operators that a model spends its time in, on a device and on the plain CPU.

use anyhow::{Context, Result, ensure};
use ggml_abi::ggml_type::{self, *};
use ggml_abi::{Tensor, ggml_sort_order};

use super::api::{Backend, Device, plain_cpu};
use super::graph::{Builder, op};

/// The errors that rounding explains, as shares of a result's size: in floats, with halves, and with tokens in bytes.
const FLOATS: f64 = 1e-4;
const HALVES: f64 = 2e-3;
const BYTES: f64 = 2e-2;

pub struct Case {
    pub name: String,
    tolerance: f64,
    build: Box<dyn Fn(&Builder) -> Tensor>,
}

fn case(name: impl Into<String>, tolerance: f64, build: impl Fn(&Builder) -> Tensor + 'static) -> Case {
    Case { name: name.into(), tolerance, build: Box::new(build) }
}

fn attention(b: &Builder, cache: ggml_type, tokens: usize) -> Tensor {
    let (queries, mask) = (b.any(F32, &[128, tokens, 8]), b.any(F16, &[256, tokens]));
    op!(
        b,
        ggml_flash_attn_ext,
        queries,
        b.any(cache, &[128, 256, 2]),
        b.any(cache, &[128, 256, 2]),
        mask,
        0.2,
        0.0,
        0.0
    )
}

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (tokens, count) in [(1, "1 token"), (80, "80 tokens")] {
        for (ty, tolerance) in [(F16, HALVES), (Q8_0, BYTES), (Q4_0, BYTES), (Q4_K, BYTES), (Q6_K, BYTES)] {
            cases.push(case(format!("product, {ty:?}, {count}"), tolerance, move |b| {
                op!(b, ggml_mul_mat, b.any(ty, &[768, 200]), b.any(F32, &[768, tokens]))
            }));
        }
        cases.push(case(format!("experts, MXFP4, {count}"), BYTES, move |b| {
            op!(
                b,
                ggml_mul_mat_id,
                b.any(MXFP4, &[256, 96, 8]),
                b.any(F32, &[256, 1, tokens]),
                b.indices(8, &[2, tokens])
            )
        }));
        for (ty, tolerance) in [(F16, HALVES), (Q8_0, BYTES)] {
            cases.push(case(format!("attention, {ty:?}, {count}"), tolerance, move |b| attention(b, ty, tokens)));
        }
    }
    let rows = |b: &Builder| b.any(F32, &[2048, 3]);
    cases.extend([
        case("embeddings", FLOATS, |b| op!(b, ggml_get_rows, b.any(Q4_K, &[256, 50]), b.indices(50, &[9]))),
        case("norm", FLOATS, move |b| {
            let normalized = op!(b, ggml_rms_norm, rows(b), 1e-5);
            op!(b, ggml_mul, normalized, b.any(F32, &[2048]))
        }),
        case("SwiGLU", FLOATS, move |b| op!(b, ggml_swiglu_split, rows(b), rows(b))),
        case("rotation", FLOATS, |b| op!(b, ggml_rope, b.any(F32, &[64, 4, 9]), b.indices(50, &[9]), 64, 0)),
        case("writing the cache", FLOATS, move |b| {
            op!(b, ggml_set_rows, b.any(F16, &[2048, 5]), rows(b), b.indices(5, &[3]))
        }),
        case("softmax", FLOATS, |b| op!(b, ggml_soft_max, b.any(F32, &[32000, 2]))),
        case("sorting", 0.0, |b| op!(b, ggml_argsort, b.any(F32, &[3000]), ggml_sort_order::DESC)),
    ]);
    cases
}

impl Case {
    fn compute(&self, device: &Device, backend: &Backend) -> Result<Option<Vec<f32>>> {
        let builder = Builder::new(device.api)?;
        let result = (self.build)(&builder);
        // Twice, since a back end may replay a graph in another way than it first runs it.
        builder.place(result, backend)?.map(|placed| placed.run(2).map(|()| placed.result())).transpose()
    }

    /// The device's error, unless it does not have the operator.
    pub fn compare(&self, device: &Device) -> Result<Option<f64>> {
        let Some(found) = self.compute(device, &device.start()?)? else { return Ok(None) };
        let expected = self.compute(device, &plain_cpu(device.api)?)?.context("the CPU lacks the operator")?;
        let error = relative_error(&expected, &found);
        ensure!(error <= self.tolerance, "error {error:.0e}, where rounding explains {:.0e}", self.tolerance);
        Ok(Some(error))
    }
}

/// It is NaN if any value is, which is below no tolerance.
fn relative_error(expected: &[f32], found: &[f32]) -> f64 {
    let squares = expected.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>();
    (expected.iter().zip(found).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>() / squares).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_a_share_of_the_result_and_shows_a_nan() {
        assert_eq!(relative_error(&[3.0, 4.0], &[3.0, 4.0]), 0.0);
        assert!((relative_error(&[3.0, 4.0], &[3.0, 4.5]) - 0.1).abs() < 1e-9);
        assert!(relative_error(&[3.0, 4.0], &[3.0, f32::NAN]).is_nan());
    }
}
