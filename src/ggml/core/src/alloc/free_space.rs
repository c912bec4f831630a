//! Bookkeeping for memory that does not exist yet: it finds offsets, and so learns how large the buffers must be.

use std::ops::Range;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address {
    /// The index of a buffer.
    pub chunk: usize,
    pub offset: usize,
}

/// One buffer to be.
#[derive(Default)]
struct Chunk {
    /// The free ranges below `top`, in order, none touching another or `top`.
    holes: Vec<Range<usize>>,
    /// All from here on is free.
    top: usize,
    /// The highest that `top` has been.
    size: usize,
}

pub struct FreeSpace {
    /// A chunk is larger only if a single block is.
    max_chunk_size: usize,
    chunks: Vec<Chunk>,
}

impl FreeSpace {
    pub fn new(max_chunk_size: usize) -> Self {
        Self { max_chunk_size, chunks: Vec::new() }
    }

    pub fn chunk_sizes(&self) -> impl Iterator<Item = usize> {
        self.chunks.iter().map(|chunk| chunk.size)
    }

    /// Takes the smallest hole that fits, else the top of the chunk that grows least, else a new chunk.
    pub fn take(&mut self, size: usize) -> Address {
        let chunks = self.chunks.iter().enumerate();
        let holes = chunks
            .flat_map(|(chunk, all)| all.holes.iter().enumerate().map(move |(index, hole)| (hole.len(), chunk, index)));
        if let Some((len, chunk, index)) = holes.filter(|&(len, ..)| len >= size).min() {
            let holes = &mut self.chunks[chunk].holes;
            let offset = holes[index].start;
            holes[index].start += size;
            if len == size {
                holes.remove(index);
            }
            return Address { chunk, offset };
        }

        let tops = self.chunks.iter().enumerate().filter_map(|(index, chunk)| {
            let end = chunk.top.checked_add(size).filter(|&end| end <= self.max_chunk_size.max(chunk.size))?;
            Some((end.saturating_sub(chunk.size), chunk.size.saturating_sub(end), index))
        });
        let chunk = tops.min().map_or(self.chunks.len(), |(.., index)| index);
        if chunk == self.chunks.len() {
            self.chunks.push(Chunk::default());
        }
        let Chunk { top, size: high, .. } = &mut self.chunks[chunk];
        let offset = std::mem::replace(top, *top + size);
        *high = (*high).max(*top);
        Address { chunk, offset }
    }

    pub fn give_back(&mut self, address: Address, size: usize) {
        if size == 0 {
            return;
        }
        let Chunk { holes, top, .. } = &mut self.chunks[address.chunk];
        let mut freed = address.offset..address.offset + size;
        let mut index = holes.partition_point(|hole| hole.start < freed.start);
        if holes.get(index).is_some_and(|next| next.start == freed.end) {
            freed.end = holes.remove(index).end;
        }
        if index > 0 && holes[index - 1].end == freed.start {
            index -= 1;
            freed.start = holes.remove(index).start;
        }
        if freed.end == *top { *top = freed.start } else { holes.insert(index, freed) }
    }
}
