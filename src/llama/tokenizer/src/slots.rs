//! Memory for hash tables. Look-ups land all over them, so huge pages halve their time.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::MmapMut;

use crate::Error;

const HUGE_PAGE: usize = 2 << 20;

/// An array that starts as zeros.
pub struct Slots<T>(MmapMut, PhantomData<T>);

impl<T: Pod> Slots<T> {
    /// The size of `T` must be a power of two.
    pub fn with_at_least(len: usize) -> Result<Self, Error> {
        let bytes = len.saturating_mul(size_of::<T>());
        let bytes = if bytes > HUGE_PAGE / 2 { bytes.checked_next_multiple_of(HUGE_PAGE) } else { Some(bytes) };
        let memory = bytes.and_then(|bytes| MmapMut::map_anon(bytes).ok()).ok_or(Error::OutOfMemory)?;
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        Ok(Self(memory, PhantomData))
    }

    /// The slot at which probing for a hash starts.
    #[inline]
    pub fn first_slot(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.len() as u128) >> 64) as usize
    }
}

impl<T: Pod> Deref for Slots<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }
}

impl<T: Pod> DerefMut for Slots<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
