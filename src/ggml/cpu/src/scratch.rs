//! Working memory that is kept from one operator to the next.

use std::io;

use bytemuck::Pod;
use memmap2::MmapMut;

use crate::failure::Failure;

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

/// Zeroed memory that is committed as it is touched, on huge pages if it is large enough to fill some.
pub fn map_anonymous(len: usize) -> io::Result<MmapMut> {
    if len < 2 * HUGE_PAGE {
        return MmapMut::map_anon(len);
    }
    // Linux aligns a mapping to a huge page if its length is a multiple of one.
    let memory = MmapMut::map_anon(len.checked_next_multiple_of(HUGE_PAGE).ok_or(io::ErrorKind::OutOfMemory)?)?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

#[derive(Default)]
pub struct Scratch(Option<MmapMut>);

impl Scratch {
    /// Separate slices of these lengths, each starting a cache line. They hold whatever was left in them.
    ///
    /// Fails the graph if they cannot be had.
    pub fn slices<T: Pod, const N: usize>(&mut self, lens: [usize; N]) -> [&mut [T]; N] {
        let padded = |len: usize| len.saturating_mul(size_of::<T>()).saturating_add(CACHE_LINE - 1) & !(CACHE_LINE - 1);
        let mut rest = self.bytes(lens.iter().fold(0, |total, &len| padded(len).saturating_add(total)));
        lens.map(|len| {
            let slice = rest.split_off_mut(..padded(len)).expect("the total covers every slice");
            bytemuck::cast_slice_mut(&mut slice[..len * size_of::<T>()])
        })
    }

    fn bytes(&mut self, len: usize) -> &mut [u8] {
        if self.0.as_ref().is_none_or(|memory| memory.len() < len) {
            self.0 = None;
            // Room to grow costs nothing until it is touched.
            self.0 = map_anonymous(len.saturating_add(len / 2).max(1 << 16)).ok();
        }
        match &mut self.0 {
            Some(memory) => &mut memory[..len],
            None => Failure::OutOfMemory(len).raise(),
        }
    }
}
