//! All of a file but its tensor data.

use std::ops::Range;

use ggml_abi::{GGML_MAX_DIMS, GGML_MAX_NAME, GGUF_DEFAULT_ALIGNMENT, GGUF_VERSION, ggml_type};
use indexmap::IndexMap;

use crate::{Error, Text, Value};

/// The key whose value is the alignment of tensor data.
pub const ALIGNMENT_KEY: &str = "general.alignment";

/// What a file says of a tensor. Its sizes are known not to overflow.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    pub name: Text,
    pub ty: ggml_type,
    /// Elements along each dimension, the fastest-varying first. Unused dimensions are 1.
    pub ne: [usize; GGML_MAX_DIMS],
    /// Where the data is, in bytes from [`Header::data_offset`].
    pub offset: usize,
    pub n_bytes: usize,
}

impl TensorInfo {
    fn new(name: Text, ty: ggml_type, ne: [usize; GGML_MAX_DIMS]) -> Result<Self, Error> {
        if name.as_bytes().len() >= GGML_MAX_NAME {
            return Err(Error::LongName(Text::new(&name.as_bytes()[..GGML_MAX_NAME])));
        }
        let Some(n_bytes) = ty.checked_bytes(ne) else { return Err(Error::TensorSize(name)) };
        if !ne[0].is_multiple_of(ty.block_len()) {
            return Err(Error::PartialBlock { name, len: ne[0], ty });
        }
        Ok(Self { name, ty, ne, offset: 0, n_bytes })
    }

    pub fn n_elements(&self) -> usize {
        self.ne.iter().product()
    }

    /// Dimensions up to the last that is not 1, and at least one.
    pub fn n_dims(&self) -> usize {
        self.ne.iter().rposition(|&len| len != 1).map_or(1, |last| last + 1)
    }

    /// Puts the data at `offset`, and returns where the next tensor's goes.
    fn place(&mut self, offset: usize, alignment: usize) -> Result<usize, Error> {
        self.offset = offset;
        let end = offset.checked_add(self.n_bytes).and_then(|end| end.checked_next_multiple_of(alignment));
        end.filter(|&end| isize::try_from(end).is_ok()).ok_or_else(|| Error::TensorSize(self.name.clone()))
    }
}

/// Metadata and the table of tensors, each in the file's order.
#[derive(Clone, Debug)]
pub struct Header {
    pub(crate) version: u32,
    pub(crate) metadata: IndexMap<Text, Value>,
    pub(crate) data_offset: u64,
    tensors: Vec<TensorInfo>,
    tensor_indices: std::collections::HashMap<Text, usize>,
    alignment: usize,
    data_len: usize,
}

impl Default for Header {
    fn default() -> Self {
        Self {
            version: GGUF_VERSION,
            metadata: IndexMap::new(),
            data_offset: 0,
            tensors: Vec::new(),
            tensor_indices: Default::default(),
            alignment: GGUF_DEFAULT_ALIGNMENT,
            data_len: 0,
        }
    }
}

impl Header {
    pub fn version(&self) -> u32 {
        self.version
    }

    pub fn alignment(&self) -> usize {
        self.alignment
    }

    /// Where tensor data starts in the file that this was read from.
    pub fn data_offset(&self) -> u64 {
        self.data_offset
    }

    /// Bytes of tensor data, with the padding after each tensor.
    pub fn data_len(&self) -> usize {
        self.data_len
    }

    pub fn get(&self, key: impl AsRef<[u8]>) -> Option<&Value> {
        self.metadata.get(key.as_ref())
    }

    pub fn key_index(&self, key: impl AsRef<[u8]>) -> Option<usize> {
        self.metadata.get_index_of(key.as_ref())
    }

    pub fn entry(&self, index: usize) -> Option<(&Text, &Value)> {
        self.metadata.get_index(index)
    }

    pub fn entries(&self) -> impl ExactSizeIterator<Item = (&Text, &Value)> + Clone {
        self.metadata.iter()
    }

    /// Puts an entry last, in place of any with the same key. Setting [`ALIGNMENT_KEY`] moves the tensors.
    pub fn set(&mut self, key: impl AsRef<[u8]>, value: impl Into<Value>) -> Result<(), Error> {
        let key = key.as_ref();
        let value = value.into();
        if key.is_empty() {
            return Err(Error::EmptyKey);
        }
        if key == ALIGNMENT_KEY.as_bytes() {
            let alignment = value.get::<u32>().filter(|value| value.is_power_of_two()).ok_or(Error::Alignment)?;
            self.lay_out(self.tensors.clone(), alignment as usize)?;
        }
        self.metadata.try_reserve(1).map_err(|_| Error::OutOfMemory)?;
        let key = Text::new(key);
        self.metadata.shift_remove(&key);
        self.metadata.insert(key, value);
        Ok(())
    }

    /// Removes an entry, and returns the index and value that it had.
    pub fn remove(&mut self, key: impl AsRef<[u8]>) -> Option<(usize, Value)> {
        if key.as_ref() == ALIGNMENT_KEY.as_bytes() {
            self.lay_out(self.tensors.clone(), GGUF_DEFAULT_ALIGNMENT).ok()?;
        }
        self.metadata.shift_remove_full(key.as_ref()).map(|(index, _, value)| (index, value))
    }

    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    pub fn tensor_index(&self, name: impl AsRef<[u8]>) -> Option<usize> {
        self.tensor_indices.get(name.as_ref()).copied()
    }

    pub fn tensor(&self, name: impl AsRef<[u8]>) -> Option<&TensorInfo> {
        self.tensor_index(name).map(|index| &self.tensors[index])
    }

    /// Appends a tensor, whose data follows that of the one before.
    pub fn add_tensor(
        &mut self,
        name: impl AsRef<[u8]>,
        ty: ggml_type,
        ne: [usize; GGML_MAX_DIMS],
    ) -> Result<&TensorInfo, Error> {
        let mut tensor = TensorInfo::new(Text::new(name), ty, ne)?;
        if self.tensor_indices.contains_key(&tensor.name) {
            return Err(Error::DuplicateTensor(tensor.name));
        }
        self.tensors.try_reserve(1)?;
        self.tensor_indices.try_reserve(1)?;
        self.data_len = tensor.place(self.data_len, self.alignment)?;
        let index = self.tensors.len();
        self.tensor_indices.insert(tensor.name.clone(), index);
        self.tensors.push(tensor);
        Ok(&self.tensors[index])
    }

    /// Changes a tensor's type, which moves those after it.
    pub fn set_tensor_type(&mut self, name: impl AsRef<[u8]>, ty: ggml_type) -> Result<(), Error> {
        let name = Text::new(name);
        let Some(index) = self.tensor_index(&name) else { return Err(Error::NoTensor(name)) };
        let mut tensors = self.tensors.clone();
        tensors[index] = TensorInfo::new(name, ty, tensors[index].ne)?;
        self.lay_out(tensors, self.alignment)
    }

    /// Takes these tensors at new offsets, or changes nothing.
    fn lay_out(&mut self, mut tensors: Vec<TensorInfo>, alignment: usize) -> Result<(), Error> {
        self.data_len = tensors.iter_mut().try_fold(0, |offset, tensor| tensor.place(offset, alignment))?;
        self.tensors = tensors;
        self.alignment = alignment;
        Ok(())
    }

    /// Where a tensor's data is in a file of `file_len` bytes.
    pub fn tensor_range(&self, tensor: &TensorInfo, file_len: u64) -> Result<Range<u64>, Error> {
        let start = self.data_offset.saturating_add(tensor.offset as u64);
        let end = start.saturating_add(tensor.n_bytes as u64);
        if end > file_len {
            return Err(Error::DataCutOff { name: tensor.name.clone(), end, len: file_len });
        }
        Ok(start..end)
    }

    /// A tensor's data in the file that this was parsed from.
    pub fn tensor_data<'a>(&self, file: &'a [u8], tensor: &TensorInfo) -> Result<&'a [u8], Error> {
        let range = self.tensor_range(tensor, file.len() as u64)?;
        Ok(&file[range.start as usize..range.end as usize])
    }

    /// Checks that a file of `file_len` bytes holds every tensor. Parsing does not, since a header alone is valid.
    pub fn check_data(&self, file_len: u64) -> Result<(), Error> {
        self.tensors.iter().try_for_each(|tensor| self.tensor_range(tensor, file_len).map(drop))
    }
}
