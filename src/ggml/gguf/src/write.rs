//! The writer.

use std::io::{self, Read, Write};

use crate::value::encode_string;
use crate::{Header, MAGIC, TensorInfo};

impl Header {
    /// The bytes of a file up to its tensor data.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.extend(self.version.to_le_bytes());
        out.extend((self.tensors().len() as u64).to_le_bytes());
        out.extend((self.metadata.len() as u64).to_le_bytes());
        for (key, value) in self.entries() {
            encode_string(key.as_bytes(), &mut out);
            out.extend((value.ty() as i32).to_le_bytes());
            value.encode(&mut out);
        }
        for tensor in self.tensors() {
            encode_string(tensor.name.as_bytes(), &mut out);
            out.extend((tensor.n_dims() as u32).to_le_bytes());
            out.extend(tensor.ne[..tensor.n_dims()].iter().flat_map(|&len| (len as u64).to_le_bytes()));
            out.extend((tensor.ty as i32).to_le_bytes());
            out.extend((tensor.offset as u64).to_le_bytes());
        }
        out.resize(out.len().next_multiple_of(self.alignment()), 0);
        out
    }
}

/// Writes a header, and then its tensors in order, so that only one need be in memory.
pub struct Writer<'a, W> {
    out: W,
    alignment: usize,
    /// The tensors that are not complete.
    pending: &'a [TensorInfo],
    /// Bytes of the first of them that are out.
    written: usize,
}

impl<'a, W: Write> Writer<'a, W> {
    pub fn new(mut out: W, header: &'a Header) -> io::Result<Self> {
        out.write_all(&header.to_bytes())?;
        Ok(Self { out, alignment: header.alignment(), pending: header.tensors(), written: 0 })
    }

    /// Writes all of the next tensor, or all that is left of it.
    pub fn write_tensor(&mut self, data: &[u8]) -> io::Result<()> {
        match self.pending.first() {
            Some(tensor) if self.written + data.len() < tensor.n_bytes => Err(wrong_size(tensor, "too little")),
            _ => self.write_part(data),
        }
    }

    /// Writes more of the next tensor. After its last byte, the one after it is next.
    pub fn write_part(&mut self, data: &[u8]) -> io::Result<()> {
        let (tensor, rest) =
            self.pending.split_first().ok_or_else(|| io::Error::other("data after the last tensor"))?;
        if self.written + data.len() > tensor.n_bytes {
            return Err(wrong_size(tensor, "too much"));
        }
        self.out.write_all(data)?;
        self.written += data.len();
        if self.written == tensor.n_bytes {
            let padding = tensor.n_bytes.next_multiple_of(self.alignment) - tensor.n_bytes;
            io::copy(&mut io::repeat(0).take(padding as u64), &mut self.out)?;
            self.pending = rest;
            self.written = 0;
        }
        Ok(())
    }

    /// Checks that every tensor is out, and flushes.
    pub fn finish(mut self) -> io::Result<W> {
        match self.pending.first() {
            Some(tensor) => Err(wrong_size(tensor, "too little")),
            None => self.out.flush().map(|()| self.out),
        }
    }
}

fn wrong_size(tensor: &TensorInfo, amount: &str) -> io::Error {
    io::Error::other(format!("{amount} data for tensor '{}' of {} bytes", tensor.name, tensor.n_bytes))
}
