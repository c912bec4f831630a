//! Turns one tensor's rows into another type, on all threads.

use anyhow::{Context, Result, ensure};
use ggml_abi::ggml_type;
use ggml_quant::{can_decode, decode, encode, validate};
use rayon::prelude::*;

/// A task is about this many values, which stay in the cache between decoding and encoding.
const TASK_LEN: usize = 1 << 14;

pub struct Conversion<'a> {
    pub from: ggml_type,
    pub to: ggml_type,
    pub ne: [usize; 4],
    /// A row for each matrix of the tensor.
    pub imatrix: Option<&'a [f32]>,
}

impl Conversion<'_> {
    /// Hands `write` the result in pieces of about `chunk_bytes`, each with how many source bytes it stands for.
    pub fn run(
        &self,
        data: &[u8],
        chunk_bytes: usize,
        pool: &rayon::ThreadPool,
        mut write: impl FnMut(&[u8], usize) -> Result<()>,
    ) -> Result<()> {
        if data.is_empty() {
            return write(data, 0);
        }
        let [source_row, target_row] = [self.from, self.to].map(|ty| ty.row_bytes(self.ne[0]));
        let chunk_rows = (chunk_bytes / target_row).max(1);
        let mut encoded = Vec::new();
        for (index, matrix) in data.chunks(source_row * self.ne[1]).enumerate() {
            let imatrix = self.imatrix.map(|all| &all[index * self.ne[0]..][..self.ne[0]]);
            for chunk in matrix.chunks(chunk_rows.saturating_mul(source_row)) {
                if self.from == self.to {
                    self.check_source(chunk)?;
                    write(chunk, chunk.len())?;
                    continue;
                }
                let len = chunk.len() / source_row * target_row;
                encoded.try_reserve(len.saturating_sub(encoded.len()))?;
                encoded.resize(len, 0);
                let rows = TASK_LEN.div_ceil(self.ne[0]);
                let tasks = chunk.par_chunks(rows * source_row).zip(encoded.par_chunks_mut(rows * target_row));
                pool.install(|| {
                    tasks.try_for_each_init(Vec::new, |values, (source, target)| {
                        values.resize(source.len() / source_row * self.ne[0], 0.0);
                        self.convert(source, values, target, imatrix)
                    })
                })?;
                write(&encoded, chunk.len())?;
            }
        }
        Ok(())
    }

    fn check_source(&self, bytes: &[u8]) -> Result<()> {
        let is_valid = !can_decode(self.from) || validate(self.from, bytes).is_ok();
        ensure!(is_valid, "it holds an infinity or a NaN");
        Ok(())
    }

    fn convert(&self, source: &[u8], values: &mut [f32], target: &mut [u8], imatrix: Option<&[f32]>) -> Result<()> {
        self.check_source(source)?;
        decode(self.from, source, values);
        encode(self.to, values, target, imatrix);
        validate(self.to, target).ok().with_context(|| format!("its values are too large for {}", self.to))
    }
}
