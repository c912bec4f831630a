//! The operators that a model spends its time in, on a device and on the plain CPU.

use anyhow::{Context, Result, ensure};
use ggml_abi::ggml_type::{self, *};
use ggml_abi::{Tensor, ggml_sort_order};

use super::api::{Backend, Device, plain_cpu};
use super::graph::{Builder, op};

/// The errors that rounding explains, as shares of a result's size: in f32, in f16, and with activations in int8.
const F32_ERROR: f64 = 1e-4;
const F16_ERROR: f64 = 2e-3;
const INT8_ERROR: f64 = 2e-2;

pub struct Case {
    pub name: String,
    tolerance: f64,
    build: Box<dyn Fn(&Builder) -> Tensor>,
}

fn case(name: impl Into<String>, tolerance: f64, build: impl Fn(&Builder) -> Tensor + 'static) -> Case {
    Case { name: name.into(), tolerance, build: Box::new(build) }
}

fn flash_attn(b: &Builder, kv_type: ggml_type, n_tokens: usize) -> Tensor {
    let queries = b.any(F32, &[128, n_tokens, 8]);
    let mask = b.any(F16, &[256, n_tokens]);
    op!(
        b,
        ggml_flash_attn_ext,
        queries,
        b.any(kv_type, &[128, 256, 2]),
        b.any(kv_type, &[128, 256, 2]),
        mask,
        0.2,
        0.0,
        0.0
    )
}

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (n_tokens, count) in [(1, "1 token"), (80, "80 tokens")] {
        for (ty, tolerance) in
            [(F16, F16_ERROR), (Q8_0, INT8_ERROR), (Q4_0, INT8_ERROR), (Q4_K, INT8_ERROR), (Q6_K, INT8_ERROR)]
        {
            cases.push(case(format!("mul_mat, {ty:?}, {count}"), tolerance, move |b| {
                op!(b, ggml_mul_mat, b.any(ty, &[768, 200]), b.any(F32, &[768, n_tokens]))
            }));
        }
        cases.push(case(format!("mul_mat_id, MXFP4, {count}"), INT8_ERROR, move |b| {
            op!(
                b,
                ggml_mul_mat_id,
                b.any(MXFP4, &[256, 96, 8]),
                b.any(F32, &[256, 1, n_tokens]),
                b.indices(8, &[2, n_tokens])
            )
        }));
        for (ty, tolerance) in [(F16, F16_ERROR), (Q8_0, INT8_ERROR)] {
            cases.push(case(format!("flash_attn, {ty:?}, {count}"), tolerance, move |b| flash_attn(b, ty, n_tokens)));
        }
    }
    let rows = |b: &Builder| b.any(F32, &[2048, 3]);
    cases.extend([
        case("get_rows", F32_ERROR, |b| op!(b, ggml_get_rows, b.any(Q4_K, &[256, 50]), b.indices(50, &[9]))),
        case("RMS norm", F32_ERROR, move |b| {
            let normalized = op!(b, ggml_rms_norm, rows(b), 1e-5);
            op!(b, ggml_mul, normalized, b.any(F32, &[2048]))
        }),
        case("SwiGLU", F32_ERROR, move |b| op!(b, ggml_swiglu_split, rows(b), rows(b))),
        case("RoPE", F32_ERROR, |b| op!(b, ggml_rope, b.any(F32, &[64, 4, 9]), b.indices(50, &[9]), 64, 0)),
        case("set_rows", F32_ERROR, move |b| {
            op!(b, ggml_set_rows, b.any(F16, &[2048, 5]), rows(b), b.indices(5, &[3]))
        }),
        case("softmax", F32_ERROR, |b| op!(b, ggml_soft_max, b.any(F32, &[32000, 2]))),
        case("argsort", 0.0, |b| op!(b, ggml_argsort, b.any(F32, &[3000]), ggml_sort_order::DESC)),
    ]);
    cases
}

impl Case {
    fn compute(&self, device: &Device, backend: &Backend) -> Result<Option<Vec<f32>>> {
        let builder = Builder::new(device.api)?;
        let result = (self.build)(&builder);
        // Twice, since a backend may replay a graph in another way than it first runs it.
        builder.allocate(result, backend)?.map(|graph| graph.run(2).map(|()| graph.result())).transpose()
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
