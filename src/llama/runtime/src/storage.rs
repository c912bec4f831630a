//! Allocating tensors that belong on several devices.

use anyhow::Result;
use ggml_client::{Backing, BufferType, Storage, Stored, TensorSpec};

/// Makes one storage for each buffer type, and returns the tensors in the order of their specs.
pub fn allocate(specs: &[(BufferType, TensorSpec)], backing: fn(BufferType) -> Backing) -> Result<Vec<Stored>> {
    let mut tensors = vec![None; specs.len()];
    for buffer_type in distinct(specs.iter().map(|&(buffer_type, _)| buffer_type)) {
        let indices: Vec<usize> = (0..specs.len()).filter(|&index| specs[index].0 == buffer_type).collect();
        let own: Vec<TensorSpec> = indices.iter().map(|&index| specs[index].1.clone()).collect();
        for (index, tensor) in indices.into_iter().zip(Storage::new(&own, backing(buffer_type))?.tensors()) {
            tensors[index] = Some(tensor);
        }
    }
    Ok(tensors.into_iter().flatten().collect())
}

/// The storages that some tensors lie in.
pub fn storages<'a>(tensors: impl IntoIterator<Item = &'a Stored>) -> Vec<&'a Storage> {
    distinct(tensors.into_iter().map(Stored::storage))
}

/// Waits until all that was written to some tensors has arrived, and fails if a device has lost any of it.
pub fn synchronize<'a>(tensors: impl IntoIterator<Item = &'a Stored>) -> Result<()> {
    Ok(storages(tensors).into_iter().try_for_each(Storage::synchronize)?)
}

/// The distinct values, in order. It takes quadratic time, so there must be few.
pub fn distinct<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut found = Vec::new();
    for value in values {
        if !found.contains(&value) {
            found.push(value);
        }
    }
    found
}

pub fn mebibytes(bytes: usize) -> f64 {
    bytes as f64 / 1048576.0
}

/// Other programs parse this line.
pub fn log_size(buffer_name: impl std::fmt::Display, purpose: &str, bytes: usize) {
    log::info!("llama: {buffer_name:>12} {purpose} buffer size = {:8.2} MiB", mebibytes(bytes));
}

/// Zeroed bytes, or an error if there is no room for them.
pub fn zeroed(len: usize) -> Result<Vec<u8>> {
    Ok(ggml_client::zeros(len)?)
}

/// Makes a square F32 tensor the normalised Hadamard matrix of its size, which is a power of two.
pub fn fill_hadamard(matrix: &Stored) -> Result<()> {
    let size = matrix.shape()[0];
    let magnitude = (size as f32).sqrt().recip();
    let is_even = |at: usize| ((at / size) & (at % size)).count_ones().is_multiple_of(2);
    let mut values = Vec::new();
    values.try_reserve_exact(size * size)?;
    values.extend((0..size * size).map(|at| if is_even(at) { magnitude } else { -magnitude }));
    matrix.write(0, &values);
    Ok(())
}
