//! Moving a tensor's bytes, wherever they are. A range outside the tensor aborts.

use ggml_abi::{Tensor, field};

use crate::handles::{call, try_call};
use crate::{Backend, Buffer, abort, require};

/// `count` ranges of `size` bytes, evenly spaced in a tensor and in host memory.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    /// Where the first one is in the tensor.
    pub offset: usize,
    pub size: usize,
    pub count: usize,
    pub tensor_stride: usize,
    pub host_stride: usize,
}

impl Rows {
    pub fn one(offset: usize, size: usize) -> Self {
        Self { offset, size, count: 1, tensor_stride: 0, host_stride: 0 }
    }

    /// The tensor's buffer, or `None` if there is nothing to move.
    #[track_caller]
    fn check(self, tensor: Tensor) -> Option<Buffer> {
        if self.size == 0 || self.count == 0 {
            return None;
        }
        let end =
            (self.count - 1).saturating_mul(self.tensor_stride).saturating_add(self.offset).saturating_add(self.size);
        require!(end <= tensor.n_bytes(), "access up to byte {end} of {tensor:?}, which has {}", tensor.n_bytes());
        Some(buffer_of(tensor))
    }

    /// The offset of each range in the tensor and on the host.
    fn offsets(self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.count).map(move |row| (self.offset + row * self.tensor_stride, row * self.host_stride))
    }
}

#[track_caller]
fn buffer_of(tensor: Tensor) -> Buffer {
    match Buffer::of(tensor) {
        Some(buffer) if !tensor.data().is_null() => buffer,
        _ => abort!("{tensor:?} is not allocated in a buffer"),
    }
}

/// One range of a batch.
#[derive(Clone, Copy)]
pub struct Piece {
    pub tensor: Tensor,
    pub offset: usize,
    pub size: usize,
    /// Where its bytes are in the batch's host memory.
    pub host_offset: usize,
}

/// The pieces as rows of one tensor, if they are that.
fn as_rows(pieces: &[Piece]) -> Option<Rows> {
    let [first, second, ..] = *pieces else { return None };
    let tensor_stride = second.offset.checked_sub(first.offset)?;
    let host_stride = second.host_offset.checked_sub(first.host_offset)?;
    let rows = Rows { offset: first.offset, size: first.size, count: pieces.len(), tensor_stride, host_stride };
    let matches = |(piece, (offset, host_offset)): (&Piece, (usize, usize))| {
        (piece.tensor, piece.size, piece.offset, piece.host_offset)
            == (first.tensor, first.size, offset, first.host_offset + host_offset)
    };
    pieces.iter().zip(rows.offsets()).all(matches).then_some(rows)
}

/// Groups items by the type of their buffer, in order, each group with its first buffer.
fn by_buffer_type<T>(items: impl Iterator<Item = (Buffer, T)>) -> Vec<(Buffer, Vec<T>)> {
    let mut groups: Vec<(Buffer, Vec<T>)> = Vec::new();
    for (buffer, item) in items {
        match groups.iter_mut().find(|(first, _)| first.buffer_type() == buffer.buffer_type()) {
            Some((_, group)) => group.push(item),
            None => groups.push((buffer, vec![item])),
        }
    }
    groups
}

/// Reading and writing differ only in which functions of the backend they call.
macro_rules! direction {
    ($host:ty, $rows:ident($one:ident, $two_d:ident), $queued:ident($one_queued:ident, $two_d_queued:ident), $batch:ident($many:ident)) => {
        /// # Safety
        /// `host` must be valid for each range.
        pub unsafe fn $rows(tensor: Tensor, host: $host, rows: Rows) {
            let Some(buffer) = rows.check(tensor) else { return };
            let Rows { offset, size, count, tensor_stride, host_stride } = rows;
            if count == 1
                || try_call!(buffer.$two_d(
                    tensor.as_ptr(),
                    host.cast(),
                    offset,
                    size,
                    count,
                    tensor_stride,
                    host_stride
                ))
                .is_none()
            {
                for (offset, host_offset) in rows.offsets() {
                    call!(buffer.$one(tensor.as_ptr(), host.add(host_offset).cast(), offset, size));
                }
            }
        }

        /// Happens in order with the backend's other work.
        ///
        /// # Safety
        /// `host` must be valid for each range until the backend has done that work.
        pub unsafe fn $queued(backend: Backend, tensor: Tensor, host: $host, rows: Rows) {
            if field!(backend.iface.$one_queued).is_none() {
                backend.synchronize();
                // SAFETY: the caller keeps the host rows valid for even longer than this call.
                return unsafe { $rows(tensor, host, rows) };
            }
            let Some(_) = rows.check(tensor) else { return };
            let Rows { offset, size, count, tensor_stride, host_stride } = rows;
            if count == 1
                || try_call!(backend.$two_d_queued(
                    tensor.as_ptr(),
                    host.cast(),
                    offset,
                    size,
                    count,
                    tensor_stride,
                    host_stride
                ))
                .is_none()
            {
                for (offset, host_offset) in rows.offsets() {
                    call!(backend.$one_queued(tensor.as_ptr(), host.add(host_offset).cast(), offset, size));
                }
            }
        }

        /// Takes as few calls as each kind of buffer allows.
        ///
        /// # Safety
        /// `host` must be valid for each piece.
        pub unsafe fn $batch(pieces: &[Piece], host: $host) {
            let checked = pieces
                .iter()
                .filter_map(|&piece| Some((Rows::one(piece.offset, piece.size).check(piece.tensor)?, piece)));
            for (buffer, pieces) in by_buffer_type(checked) {
                let at = |piece: &Piece| host.wrapping_add(piece.host_offset);
                if field!(buffer.iface.$many).is_some() {
                    let (tensors, hosts, offsets, sizes): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
                        pieces.iter().map(|piece| (piece.tensor, at(piece), piece.offset, piece.size)).collect();
                    call!(buffer.$many(
                        tensors.as_ptr().cast(),
                        hosts.as_ptr().cast(),
                        offsets.as_ptr(),
                        sizes.as_ptr(),
                        pieces.len()
                    ));
                } else if let Some(rows) = as_rows(&pieces) {
                    // SAFETY: the rows are the pieces.
                    unsafe { $rows(pieces[0].tensor, at(&pieces[0]), rows) }
                } else {
                    for piece in &pieces {
                        // SAFETY: the caller has that many bytes at the piece's offset in host memory.
                        unsafe { $rows(piece.tensor, at(piece), Rows::one(piece.offset, piece.size)) };
                    }
                }
            }
        }
    };
}

direction!(
    *const u8,
    write_rows(set_tensor, set_tensor_2d),
    write_async(set_tensor_async, set_tensor_2d_async),
    write_batch(set_tensor_n)
);
direction!(
    *mut u8,
    read_rows(get_tensor, get_tensor_2d),
    read_async(get_tensor_async, get_tensor_2d_async),
    read_batch(get_tensor_n)
);

pub fn write(tensor: Tensor, offset: usize, bytes: &[u8]) {
    // SAFETY: the range is the slice.
    unsafe { write_rows(tensor, bytes.as_ptr(), Rows::one(offset, bytes.len())) }
}

pub fn read(tensor: Tensor, offset: usize, bytes: &mut [u8]) {
    // SAFETY: the range is the slice.
    unsafe { read_rows(tensor, bytes.as_mut_ptr(), Rows::one(offset, bytes.len())) }
}

pub fn fill(tensor: Tensor, offset: usize, size: usize, value: u8) {
    let Some(buffer) = Rows::one(offset, size).check(tensor) else { return };
    if try_call!(buffer.memset_tensor(tensor.as_ptr(), value, offset, size)).is_none() {
        fill_by_writing(offset, size, value, |offset, bytes| write(tensor, offset, bytes));
    }
}

pub(crate) fn fill_by_writing(offset: usize, size: usize, value: u8, mut write: impl FnMut(usize, &[u8])) {
    const STEP: usize = 1 << 20;
    let bytes = vec![value; size.min(STEP)];
    for done in (0..size).step_by(STEP) {
        write(offset + done, &bytes[..STEP.min(size - done)]);
    }
}

#[track_caller]
fn require_same_layout(src: Tensor, dst: Tensor) {
    require!(src.same_layout(dst), "cannot copy {src:?} to {dst:?}, which has another layout");
}

/// Has the destination's buffer copy a tensor itself, if it knows how.
pub fn try_copy(src: Tensor, dst: Tensor) -> bool {
    let buffer = buffer_of(dst);
    try_call!(buffer.cpy_tensor(src.as_ptr(), dst.as_ptr())).unwrap_or(false)
}

/// Copies between tensors of the same layout in any two buffers.
pub fn copy(src: Tensor, dst: Tensor) {
    require_same_layout(src, dst);
    let all = Rows::one(0, src.n_bytes());
    if src == dst || all.size == 0 {
    } else if buffer_of(src).is_host() {
        // SAFETY: a tensor in host memory has that many bytes at `data`.
        unsafe { write_rows(dst, src.data(), all) }
    } else if buffer_of(dst).is_host() {
        // SAFETY: `dst` is in host memory, and has that many bytes at `data`.
        unsafe { read_rows(src, dst.data(), all) }
    } else if !try_copy(src, dst) {
        let mut staging = vec![0; all.size];
        read(src, 0, &mut staging);
        write(dst, 0, &staging);
    }
}

/// [`copy`] after the work queued on both backends, and before whatever `to` is given next.
pub fn copy_async(from: Backend, to: Backend, src: Tensor, dst: Tensor) {
    require_same_layout(src, dst);
    if src != dst && !to.try_copy_async(from, src, dst) {
        from.synchronize();
        to.synchronize();
        copy(src, dst);
    }
}

/// [`copy`] for pairs of source and destination, in as few calls as each kind of buffer allows.
pub fn copy_batch(pairs: impl Iterator<Item = (Tensor, Tensor)>) {
    let checked = pairs.inspect(|&(src, dst)| require_same_layout(src, dst)).filter(|(src, _)| !src.is_empty());
    for (buffer, pairs) in by_buffer_type(checked.map(|(src, dst)| (buffer_of(dst), (src, dst)))) {
        let (srcs, dsts): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
        if try_call!(buffer.cpy_tensor_n(srcs.as_ptr().cast(), dsts.as_ptr().cast(), pairs.len())) != Some(true) {
            for (src, dst) in pairs {
                copy(src, dst);
            }
        }
    }
}
