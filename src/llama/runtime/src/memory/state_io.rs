//! Writing and reading the bytes of a saved state.

use std::io::Write;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;

use super::kv_tensor::{CellList, KvTensor};
use crate::storage::zeroed;

/// What a saved state covers.
#[derive(Clone, Copy)]
pub(crate) struct StateScope {
    /// `None` for all sequences.
    pub seq_id: Option<usize>,
    /// Only what cannot be had again by removing later tokens: the SWA cache, and recurrent and compressor states.
    pub is_partial: bool,
}

/// The tensor data of a state that stays on its devices, in the order in which it would have been written.
pub(crate) type Snapshot = Vec<KvTensor>;

pub(crate) enum Sink<'a> {
    /// Nowhere: the bytes are only counted.
    Count,
    Buffer(&'a mut [u8]),
    File(&'a mut dyn Write),
}

pub(crate) struct Writer<'a> {
    sink: Sink<'a>,
    pub len: usize,
    /// If there is one, tensor data goes here and not to the sink.
    pub snapshot: Option<Snapshot>,
}

fn buffer_range(buffer: &mut [u8], start: usize, len: usize) -> Result<&mut [u8]> {
    let size = buffer.len();
    buffer.get_mut(start..start + len).with_context(|| format!("the state does not fit in {size} bytes"))
}

impl<'a> Writer<'a> {
    pub fn new(sink: Sink<'a>, on_device: bool) -> Self {
        Self { sink, len: 0, snapshot: on_device.then(Vec::new) }
    }

    pub fn put<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        match &mut self.sink {
            Sink::Count => {}
            Sink::Buffer(buffer) => buffer_range(buffer, self.len, bytes.len())?.copy_from_slice(bytes),
            Sink::File(file) => file.write_all(bytes)?,
        }
        self.len += bytes.len();
        Ok(())
    }

    pub(super) fn put_cells(&mut self, tensor: &KvTensor, stream: usize, cells: &[u32]) -> Result<()> {
        let len = if self.snapshot.is_some() { 0 } else { cells.len() * tensor.cell_bytes() };
        match (&mut self.sink, &mut self.snapshot) {
            (Sink::Count, _) => {}
            (_, Some(snapshot)) => snapshot.push(tensor.snapshot(CellList { stream, cells })?),
            (Sink::Buffer(buffer), None) => tensor.read(stream, cells, buffer_range(buffer, self.len, len)?)?,
            (Sink::File(file), None) => {
                let mut staging = zeroed(len)?;
                tensor.read(stream, cells, &mut staging)?;
                file.write_all(&staging)?;
            }
        }
        self.len += len;
        Ok(())
    }
}

/// The saved data of some cells of one tensor.
pub(super) enum Payload<'a> {
    Bytes(&'a [u8]),
    OnDevice(&'a KvTensor),
}

impl Payload<'_> {
    pub fn write(&self, tensor: &KvTensor, stream: usize, cells: &[u32]) -> Result<()> {
        match *self {
            Self::Bytes(bytes) => tensor.write(stream, cells, bytes),
            Self::OnDevice(copy) => {
                let all: Vec<u32> = (0..cells.len() as u32).collect();
                copy.copy_to(CellList { stream: 0, cells: &all }, tensor, CellList { stream, cells })?;
            }
        }
        Ok(())
    }
}

pub(crate) struct Reader<'a> {
    pub rest: &'a [u8],
    /// If there is one, tensor data comes from here.
    pub snapshot: Option<&'a [KvTensor]>,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, snapshot: None }
    }

    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).context("the state is cut off")
    }

    pub fn get<T: Pod>(&mut self) -> Result<T> {
        self.bytes(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    /// Reads a value, and fails unless it is the one that this context needs.
    pub fn expect<T: Pod + PartialEq + std::fmt::Display>(&mut self, expected: T, what: &str) -> Result<()> {
        let found: T = self.get()?;
        ensure!(found == expected, "{what} is {found} in the state, and {expected} in this context");
        Ok(())
    }

    pub fn expect_all<T: Pod + PartialEq + std::fmt::Display, const N: usize>(
        &mut self,
        expected: [T; N],
        what: &str,
    ) -> Result<()> {
        expected.into_iter().try_for_each(|value| self.expect(value, what))
    }

    pub(super) fn cells(&mut self, tensor: &KvTensor, count: usize) -> Result<Payload<'a>> {
        let Some(snapshot) = &mut self.snapshot else {
            return self.bytes(count * tensor.cell_bytes()).map(Payload::Bytes);
        };
        let layout = |tensor: &KvTensor| (tensor.tensor.ty(), tensor.width(), tensor.transposed);
        let copy = snapshot.split_off_first().filter(|copy| layout(copy) == layout(tensor) && copy.n_cells() == count);
        copy.map(Payload::OnDevice).context("the state's data on the device has been replaced by a later one")
    }
}
