//! A tensor's bytes and shape, as the products and attention use them.

use std::marker::PhantomData;
use std::slice;

use ggml_abi::{Tensor, ggml_type};

use crate::convert;

#[derive(Clone, Copy)]
pub struct Array<'a> {
    pub ty: ggml_type,
    pub ne: [usize; 4],
    pub nb: [usize; 4],
    pub bytes: &'a [u8],
}

impl<'a> Array<'a> {
    /// # Safety
    /// The tensor must be in host memory, and nothing may write to it during `'a`.
    pub unsafe fn new(tensor: Tensor) -> Self {
        let bytes = match tensor.n_bytes() {
            0 => &[],
            // SAFETY: the caller's promise.
            len => unsafe { slice::from_raw_parts(tensor.data(), len) },
        };
        Self { ty: tensor.ty(), ne: tensor.ne(), nb: tensor.nb(), bytes }
    }

    /// The bytes from the start of a row to the end of the array.
    pub fn starting_at(&self, [i1, i2, i3]: [usize; 3]) -> &'a [u8] {
        &self.bytes[i1 * self.nb[1] + i2 * self.nb[2] + i3 * self.nb[3]..]
    }

    pub fn integer(&self, i0: usize, row: [usize; 3]) -> i32 {
        bytemuck::pod_read_unaligned(&self.starting_at(row)[i0 * self.nb[0]..][..4])
    }

    /// A row's values, in `spare` unless they can be read where they are.
    pub fn floats<'b>(&self, row: [usize; 3], spare: &'b mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        let (bytes, spare) = (self.starting_at(row), &mut spare[..self.ne[0]]);
        let size = self.ty.block_bytes();
        if self.nb[0] != size {
            for (index, block) in spare.chunks_mut(self.ty.block_len()).enumerate() {
                convert::to_floats(self.ty, &bytes[index * self.nb[0]..][..size], block);
            }
            return spare;
        }
        let bytes = &bytes[..self.ty.row_bytes(spare.len())];
        match (self.ty, bytemuck::try_cast_slice(bytes)) {
            (ggml_type::F32, Ok(floats)) => return floats,
            _ => convert::to_floats(self.ty, bytes, spare),
        }
        spare
    }
}

/// Contiguous rows of `f32` that several threads fill, each its own values.
#[derive(Clone, Copy)]
pub struct Results<'a> {
    start: *mut f32,
    len: usize,
    row_len: usize,
    borrowed: PhantomData<&'a mut [f32]>,
}

// SAFETY: the only access is `write`, whose callers keep threads apart.
unsafe impl Sync for Results<'_> {}

impl<'a> Results<'a> {
    /// # Safety
    /// The tensor must be contiguous `f32` in host memory.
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
