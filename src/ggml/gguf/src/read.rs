//! The parser. Memory grows only with the bytes that really arrive, whatever counts the file states.

use std::io::{self, Read};

use ggml_abi::{Enumeration, GGML_MAX_DIMS, GGUF_VERSION, ggml_type, gguf_type};

use crate::{Array, Error, Header, MAGIC, Strings, Text, Value, type_size};

/// The most bytes in a string, and the most elements in an array.
pub const MAX_LEN: u64 = 1 << 30;

/// The fewest bytes that one of each takes in a file.
const STRING_BYTES: usize = 8;
const ENTRY_BYTES: usize = STRING_BYTES + 4 + 1;
const TENSOR_BYTES: usize = STRING_BYTES + 4 + 4 + 8;

impl Header {
    /// Parses the start of a file, such as a mapping. See also [`check_data`](Self::check_data).
    pub fn parse(file: &[u8]) -> Result<Self, Error> {
        Self::read(file, file.len() as u64)
    }

    /// Reads from a source of at most `len` bytes, in many small pieces, and leaves it at the tensor data.
    pub fn read(source: impl Read, len: u64) -> Result<Self, Error> {
        let mut input = Input { source, left: len, part: "the header" };
        let mut header = Self::default();
        header.version = input.version()?;
        let n_tensors = input.u64()?;
        let n_entries = input.u64()?;

        input.part = "the metadata";
        input.expect(n_entries, ENTRY_BYTES)?;
        for _ in 0..n_entries {
            let key = input.text()?;
            if header.metadata.contains_key(&key) {
                return Err(Error::DuplicateKey(key));
            }
            header.set(&key, input.value(&key)?)?;
        }

        input.part = "the table of tensors";
        input.expect(n_tensors, TENSOR_BYTES)?;
        for _ in 0..n_tensors {
            input.tensor(&mut header)?;
        }

        if n_tensors > 0 {
            let position = len - input.left;
            input.skip(position.next_multiple_of(header.alignment() as u64) - position)?;
        }
        header.data_offset = len - input.left;
        Ok(header)
    }
}

struct Input<R> {
    source: R,
    left: u64,
    /// What is being read, for the message when the file ends.
    part: &'static str,
}

impl<R: Read> Input<R> {
    /// Refuses a count of things that the rest of the file cannot hold.
    fn expect(&self, count: u64, bytes_each: usize) -> Result<(), Error> {
        if count > self.left / bytes_each as u64 { Err(Error::CutOff(self.part)) } else { Ok(()) }
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        self.expect(bytes.len() as u64, 1)?;
        self.left -= bytes.len() as u64;
        self.source.read_exact(bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => Error::CutOff(self.part),
            _ => Error::Io(error),
        })
    }

    fn skip(&mut self, len: u64) -> Result<(), Error> {
        self.expect(len, 1)?;
        self.left -= len;
        io::copy(&mut self.source.by_ref().take(len), &mut io::sink())?;
        Ok(())
    }

    fn append(&mut self, bytes: &mut Vec<u8>, mut len: usize) -> Result<(), Error> {
        const STEP: usize = 1 << 20;
        while len > 0 {
            let start = bytes.len();
            let step = len.min(STEP);
            bytes.try_reserve(step + 1)?;
            bytes.resize(start + step, 0);
            self.fill(&mut bytes[start..])?;
            len -= step;
        }
        Ok(())
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn i32(&mut self) -> Result<i32, Error> {
        self.bytes().map(i32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, Error> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn version(&mut self) -> Result<u32, Error> {
        if self.left == 0 {
            return Err(Error::Empty);
        }
        let magic = self.bytes()?;
        if magic != MAGIC {
            return Err(Error::NotGguf(magic));
        }
        match self.i32()?.cast_unsigned() {
            version @ 2..=GGUF_VERSION => Ok(version),
            version @ 0..2 => Err(Error::OldVersion(version)),
            version if version.swap_bytes() <= u16::MAX.into() => Err(Error::BigEndian),
            version => Err(Error::NewVersion(version)),
        }
    }

    /// The length of a string or an array.
    fn len(&mut self, bytes_each: usize) -> Result<usize, Error> {
        let len = self.u64()?;
        self.expect(len, bytes_each)?;
        if len > MAX_LEN { Err(Error::TooLong(len)) } else { Ok(len as usize) }
    }

    /// Appends a string and a NUL.
    fn string(&mut self, bytes: &mut Vec<u8>) -> Result<(), Error> {
        let len = self.len(1)?;
        self.append(bytes, len)?;
        bytes.try_reserve(1)?;
        bytes.push(0);
        Ok(())
    }

    fn text(&mut self) -> Result<Text, Error> {
        let mut bytes = Vec::new();
        self.string(&mut bytes).map(|()| Text(bytes))
    }

    fn strings(&mut self) -> Result<Strings, Error> {
        let mut strings = Strings::default();
        for _ in 0..self.len(STRING_BYTES)? {
            self.string(&mut strings.bytes)?;
            strings.ends.try_reserve(1)?;
            strings.ends.push(strings.bytes.len() - 1);
        }
        Ok(strings)
    }

    fn value(&mut self, key: &Text) -> Result<Value, Error> {
        let mut code = self.i32()?;
        let is_array = code == gguf_type::ARRAY as i32;
        if is_array {
            code = self.i32()?;
        }
        let invalid = || Error::ValueType { key: key.clone(), ty: code };
        let ty = gguf_type::from_int(code).ok_or_else(invalid)?;
        if ty == gguf_type::STRING {
            return if is_array { self.strings().map(Value::from) } else { self.text().map(Value::String) };
        }
        let size = type_size(ty).ok_or_else(invalid)?;
        let len = if is_array { self.len(size)? } else { 1 };
        let mut bytes = Vec::new();
        self.append(&mut bytes, len.checked_mul(size).ok_or(Error::OutOfMemory)?)?;
        let array = Array::from_bytes(ty, &bytes)?.ok_or_else(invalid)?;
        if is_array { Ok(Value::Array(array)) } else { array.get(0).ok_or_else(invalid) }
    }

    fn tensor(&mut self, header: &mut Header) -> Result<(), Error> {
        let name = self.text()?;
        let n_dims = self.i32()?.cast_unsigned();
        let mut ne = [1; GGML_MAX_DIMS];
        let Some(dims) = ne.get_mut(..n_dims as usize) else { return Err(Error::Dimensions { name, n_dims }) };
        for len in dims {
            *len = self.u64()?.try_into().unwrap_or(usize::MAX);
        }
        let code = self.i32()?;
        let Some(ty) = ggml_type::from_int(code) else { return Err(Error::TensorType { name, ty: code }) };
        let found = self.u64()?;
        let expected = header.add_tensor(&name, ty, ne)?.offset;
        if found == expected as u64 { Ok(()) } else { Err(Error::Offset { name, found, expected }) }
    }
}
