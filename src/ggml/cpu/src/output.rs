//! Where `mul_mat` and attention write their results.

use std::marker::PhantomData;

use ggml_abi::Tensor;

/// Contiguous rows of `f32` that several threads fill, each its own values.
#[derive(Clone, Copy)]
pub struct Output<'a> {
    start: *mut f32,
    len: usize,
    row_len: usize,
    borrowed: PhantomData<&'a mut [f32]>,
}

// SAFETY: the only access is `write`, whose callers keep threads apart.
unsafe impl Sync for Output<'_> {}

impl<'a> Output<'a> {
    /// # Safety
    /// The tensor must be contiguous `f32`, and stay in host memory during `'a`.
    pub unsafe fn new(tensor: Tensor) -> Self {
        Self { start: tensor.data().cast(), len: tensor.n_elements(), row_len: tensor.ne()[0], borrowed: PhantomData }
    }

    #[cfg(test)]
    pub fn from_slice(values: &'a mut [f32], row_len: usize) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), row_len, borrowed: PhantomData }
    }

    /// # Safety
    /// No other thread may be using these values, and no reference to them may be in use.
    #[inline]
    pub unsafe fn write(&self, row: usize, column: usize, values: &[f32]) {
        let first = row * self.row_len + column;
        assert!(first + values.len() <= self.len);
        // SAFETY: the range is inside the results, and the caller has it to itself. Bytes need no alignment.
        unsafe { self.start.add(first).cast::<u8>().copy_from_nonoverlapping(values.as_ptr().cast(), 4 * values.len()) }
    }
}
