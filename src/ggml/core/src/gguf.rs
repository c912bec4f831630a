//! GGUF files together with tensors: loading those into a context, and writing them from wherever they lie.

use std::io::{self, Read, Write};
use std::{ptr, slice};

use ::ggml_backend::{Aliased, Buffer, Owned, require};
use ggml_abi::*;
use ggml_gguf::{Error, Header, Writer};

use crate::{Context, TENSOR_OVERHEAD, tensor};

/// What C knows as `gguf_context`.
#[derive(Default)]
pub struct File {
    pub header: Header,
    /// A description of each of the header's tensors, which says where its data is.
    tensors: Vec<ggml_tensor>,
    /// Where the file starts in the stream that it was read from.
    start: u64,
}

/// What to do with the tensors of a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tensors {
    Skip,
    /// Put them in a context without data.
    Describe,
    Load,
}

fn describe(name: &[u8], ty: ggml_type, ne: [usize; 4]) -> ggml_tensor {
    let mut tensor = ggml_tensor::new(ty, ne);
    for (to, &byte) in tensor.name.iter_mut().zip(Name::new(name).as_bytes()) {
        *to = byte as _;
    }
    tensor
}

impl File {
    /// Reads a file of at most `len` bytes, which begins `start` bytes into its stream.
    pub fn read(
        mut source: impl Read,
        start: u64,
        len: u64,
        tensors: Tensors,
    ) -> Result<(Self, Option<Owned<Context>>), Error> {
        let header = Header::read(&mut source, len)?;
        let mut described = Vec::new();
        described.try_reserve_exact(header.tensors().len())?;
        described.extend(header.tensors().iter().map(|info| describe(info.name.as_bytes(), info.ty, info.ne)));
        let file = Self { header, tensors: described, start };
        let context = match tensors {
            Tensors::Skip => return Ok((file, None)),
            Tensors::Describe => file.context(0, true)?,
            Tensors::Load => file.load(source, len)?,
        };
        // SAFETY: no handle to the context or its tensors has been kept.
        let context = unsafe { Owned::new(context.release()) };
        Ok((file, Some(context)))
    }

    /// A context with the file's tensors, after one of `data_len` bytes that holds their data unless `no_alloc`.
    fn context(&self, data_len: usize, no_alloc: bool) -> Result<Aliased<Context>, Error> {
        let descriptions = (self.tensors.len() + usize::from(!no_alloc)) * TENSOR_OVERHEAD;
        let context = Context::new(descriptions.saturating_add(data_len), no_alloc).ok_or(Error::OutOfMemory)?;
        // SAFETY: this file keeps no handle to the context or its tensors.
        let context = unsafe { context.aliased() };
        let data = (!no_alloc).then(|| context.tensor(ggml_type::I8, [data_len, 1, 1, 1]));
        if let Some(data) = data {
            data.set_name("GGUF tensor data binary blob");
        }
        for (&tensor, info) in self.tensors.iter().zip(self.header.tensors()) {
            let data = data.map_or(ptr::null_mut(), |data| data.data().wrapping_add(info.offset));
            context.store(ggml_tensor { data: data.cast(), ..tensor }, 0);
        }
        Ok(context)
    }

    fn load(&self, mut source: impl Read, len: u64) -> Result<Aliased<Context>, Error> {
        self.header.check_data(len)?;
        let context = self.context(self.header.data_len(), false)?;
        let all = context.tensors().next().expect("the context starts with its data");
        if !all.is_empty() {
            // SAFETY: the tensor has these bytes in the context, which nobody else knows yet.
            let bytes = unsafe {
                all.data().write_bytes(0, all.n_bytes());
                slice::from_raw_parts_mut(all.data(), all.n_bytes())
            };
            source.read_exact(bytes).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => Error::CutOff("the tensor data"),
                _ => Error::Io(error),
            })?;
        }
        Ok(context)
    }

    /// Where the tensor data starts in the stream.
    pub fn data_offset(&self) -> u64 {
        self.start + self.header.data_offset()
    }

    /// The descriptions stay in place until a tensor is added.
    pub fn tensors(&self) -> &[ggml_tensor] {
        &self.tensors
    }

    /// Appends a tensor. Its data is read when the file is written.
    pub fn add_tensor(&mut self, tensor: Tensor) -> Result<(), Error> {
        self.header.add_tensor(tensor.name(), tensor.ty(), tensor.ne())?;
        self.tensors.push(tensor.read());
        Ok(())
    }

    fn named(&mut self, name: &[u8]) -> Result<&mut ggml_tensor, Error> {
        let index = self.header.tensor_index(name).ok_or_else(|| Error::NoTensor(ggml_gguf::Text::new(name)))?;
        Ok(&mut self.tensors[index])
    }

    pub fn set_tensor_type(&mut self, name: &[u8], ty: ggml_type) -> Result<(), Error> {
        self.header.set_tensor_type(name, ty)?;
        let tensor = self.named(name)?;
        (tensor.r#type, tensor.nb) = (ty.into(), ty.strides(tensor.ne.map(|len| len as usize)));
        Ok(())
    }

    /// # Safety
    /// The tensor's bytes must be at `data`, in host memory, whenever the file is written.
    pub unsafe fn set_tensor_data(&mut self, name: &[u8], data: *const u8) -> Result<(), Error> {
        let tensor = self.named(name)?;
        (tensor.data, tensor.buffer, tensor.view_src) = (data.cast_mut().cast(), ptr::null_mut(), ptr::null_mut());
        Ok(())
    }

    /// Writes the header and, unless `only_header`, the tensors, which must still be where they were.
    pub fn write(&self, mut out: impl Write, only_header: bool) -> io::Result<()> {
        if only_header {
            return out.write_all(&self.header.to_bytes()).and_then(|()| out.flush());
        }
        // SAFETY: the structs are only read, while `self` is borrowed.
        let tensors = || self.tensors.iter().filter_map(|tensor| unsafe { Tensor::from_raw(tensor) });
        if let Some(tensor) = tensors().find(|tensor| !tensor.is_empty() && tensor.data().is_null()) {
            return Err(io::Error::other(format!("the tensor {tensor:?} has no data")));
        }
        let mut writer = Writer::new(out, &self.header)?;
        let mut staging = Vec::new();
        for tensor in tensors() {
            require!(tensor.is_contiguous(), "{tensor:?} cannot be written, since it is not contiguous");
            if !tensor.is_empty() && Buffer::of(tensor).is_none_or(Buffer::is_host) {
                // SAFETY: a tensor in host memory has its bytes at `data`.
                writer.write_tensor(unsafe { slice::from_raw_parts(tensor.data(), tensor.n_bytes()) })?;
            } else {
                staging.clear();
                staging.try_reserve(tensor.n_bytes())?;
                staging.resize(tensor.n_bytes(), 0);
                tensor::read(tensor, &mut staging);
                writer.write_tensor(&staging)?;
            }
        }
        writer.finish().map(drop)
    }
}
