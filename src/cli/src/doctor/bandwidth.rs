//! How fast a device reads its memory.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ggml_abi::{Tensor, ggml_type};

use super::api::Device;
use super::graph::{Builder, op};

/// More than caches hold.
const BYTES: usize = 512 << 20;
const ROW_BYTES: usize = 16 << 10;
const TRIAL: Duration = Duration::from_millis(100);

/// Operators that do little but read rows. Which is fastest depends on the device.
const READERS: [fn(&Builder, usize) -> Tensor; 3] = [
    |b, rows| op!(b, ggml_sum_rows, b.blank(ggml_type::F32, &[ROW_BYTES / 4, rows])),
    |b, rows| mul_mat(b, ggml_type::F32, rows),
    |b, rows| mul_mat(b, ggml_type::F16, rows),
];

fn mul_mat(b: &Builder, ty: ggml_type, rows: usize) -> Tensor {
    let len = ROW_BYTES / ty.block_bytes();
    op!(b, ggml_mul_mat, b.blank(ty, &[len, rows]), b.blank(ggml_type::F32, &[len]))
}

/// The best rate of any reader, in bytes a second.
pub fn measure(device: &Device) -> Result<f64> {
    let backend = device.start()?;
    let [free, _] = device.memory();
    let rows = (BYTES.min(free / 2) / ROW_BYTES).max(1);
    let mut best = None;
    for reader in READERS {
        let builder = Builder::new(device.api)?;
        let result = reader(&builder, rows);
        let Some(graph) = builder.allocate(result, &backend)? else { continue };
        let seconds_each = |times: usize| {
            let start = Instant::now();
            graph.run(times).map(|()| start.elapsed().as_secs_f64() / times as f64)
        };
        // The first run compiles the kernel, and the second tells how many fit in a trial.
        graph.run(1)?;
        let once = seconds_each(1)?;
        let times = (TRIAL.as_secs_f64() / once) as usize;
        let fastest = (0..times.min(3)).try_fold(once, |fastest, _| seconds_each(times).map(|it| fastest.min(it)))?;
        best = Some(((rows * ROW_BYTES) as f64 / fastest).max(best.unwrap_or(0.0)));
    }
    best.context("the device has no operator to measure it with")
}
