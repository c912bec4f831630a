//! Copying parts of stored tensors.

use crate::graph::Arena;
use crate::storage::synchronize_buffer;
use crate::{Result, Stored, sys};

/// `count` pieces of a tensor, each of `size` bytes, the first at `offset` and the others `stride` apart.
#[derive(Clone, Copy)]
pub struct Region<'a> {
    pub tensor: &'a Stored,
    pub offset: usize,
    pub size: usize,
    pub count: usize,
    pub stride: usize,
}

impl Region<'_> {
    /// From the first byte to the last, when the pieces lie `stride` apart.
    fn span(&self, stride: usize) -> usize {
        assert!(self.count > 0 && self.size > 0, "the region is empty");
        (self.count - 1).saturating_mul(stride).saturating_add(self.size)
    }

    fn check(&self, data_len: usize, data_stride: usize) {
        self.tensor.check_range(self.offset, self.span(self.stride));
        assert!(self.span(data_stride) <= data_len, "the region is larger than the data");
    }

    /// Copies the pieces to `data`, `data_stride` apart.
    pub fn read(&self, data: &mut [u8], data_stride: usize) -> Result<()> {
        self.check(data.len(), data_stride);
        let Self { tensor, offset, size, count, stride } = *self;
        // SAFETY: every piece lies inside both the tensor and the data.
        unsafe {
            sys::ggml_backend_tensor_get_2d(
                tensor.raw,
                data.as_mut_ptr().cast(),
                offset,
                size,
                count,
                stride,
                data_stride,
            )
        };
        tensor.storage.status()?;
        synchronize_buffer(tensor.raw)
    }

    /// Fills the pieces from `data`, in which they lie `data_stride` apart.
    pub fn write(&self, data: &[u8], data_stride: usize) {
        self.check(data.len(), data_stride);
        let Self { tensor, offset, size, count, stride } = *self;
        assert!(tensor.is_writable());
        // SAFETY: every piece lies inside both the tensor and the data.
        unsafe {
            tensor.storage.writing(|| {
                sys::ggml_backend_tensor_set_2d(
                    tensor.raw,
                    data.as_ptr().cast(),
                    offset,
                    size,
                    count,
                    stride,
                    data_stride,
                )
            })
        };
    }

    /// Copies to a region of as many pieces of the same size and type, on the device if both lie on one.
    pub fn copy_to(&self, target: &Self) -> Result<()> {
        let ty = self.tensor.ty();
        assert!((self.size, self.count, ty) == (target.size, target.count, target.tensor.ty()));
        assert!(target.tensor.is_writable() && self.size.is_multiple_of(ty.block_bytes()));
        for it in [self, target].iter() {
            it.tensor.check_range(it.offset, it.span(it.stride));
        }
        if let (Some(from), Some(to)) = (self.tensor.host_address(), target.tensor.host_address()) {
            for piece in 0..self.count {
                let [source, destination] = [self, target].map(|it| it.offset + piece * it.stride);
                // SAFETY: both pieces were checked to lie inside their tensors.
                unsafe { std::ptr::copy(from.add(source), to.add(destination), self.size) };
            }
        } else if self.count == 1 {
            let arena = Arena::new(2, 0)?;
            let len = (self.size / ty.block_bytes() * ty.block_len()) as i64;
            // SAFETY: the arena has room for the two views, which lie inside their tensors and have one layout.
            unsafe {
                let [from, to] =
                    [self, target].map(|it| sys::ggml_view_1d(arena.raw.as_ptr(), it.tensor.raw, len, it.offset));
                sys::ggml_backend_view_init(from);
                sys::ggml_backend_view_init(to);
                target.tensor.storage.writing(|| sys::ggml_backend_tensor_copy(from, to));
            }
        } else {
            // Two strided transfers beat thousands of tiny copies on the device.
            let mut staging = crate::zeros(self.size * self.count)?;
            self.read(&mut staging, self.size)?;
            target.write(&staging, self.size);
        }
        Ok(())
    }
}
