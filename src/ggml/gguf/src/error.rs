use std::collections::TryReserveError;
use std::io;

use ggml_abi::ggml_type;

use crate::{ALIGNMENT_KEY, MAX_LEN, Text};

/// Why a file cannot be read, or a header cannot take an entry.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not a GGUF file: it starts with \"{}\"", .0.escape_ascii())]
    NotGguf([u8; 4]),
    #[error("the file is empty")]
    Empty,
    #[error("GGUF version {0} is too old; convert the model again")]
    OldVersion(u32),
    #[error("GGUF version {0} is newer than this library, which reads versions 2 and 3")]
    NewVersion(u32),
    #[error("the file is big-endian, and only little-endian GGUF is supported")]
    BigEndian,
    #[error("the file is cut off or corrupt: it ends within {0}")]
    CutOff(&'static str),
    #[error("the file is cut off: tensor '{name}' ends at byte {end}, but the file has {len}")]
    DataCutOff { name: Text, end: u64, len: u64 },
    #[error("a string or array of length {0} is over the limit of {MAX_LEN}")]
    TooLong(u64),
    #[error("a metadata key is empty")]
    EmptyKey,
    #[error("the key '{0}' occurs twice")]
    DuplicateKey(Text),
    #[error("the key '{key}' has the invalid value type {ty}")]
    ValueType { key: Text, ty: i32 },
    #[error("{ALIGNMENT_KEY} must be a power of two of type u32")]
    Alignment,
    #[error("the tensor name '{0}' is longer than 63 bytes")]
    LongName(Text),
    #[error("the tensor '{0}' occurs twice")]
    DuplicateTensor(Text),
    #[error("there is no tensor '{0}'")]
    NoTensor(Text),
    #[error("tensor '{name}' has {n_dims} dimensions, and 4 is the most")]
    Dimensions { name: Text, n_dims: u32 },
    #[error("tensor '{name}' has the unknown or retired type {ty}")]
    TensorType { name: Text, ty: i32 },
    #[error("tensor '{name}' has rows of {len} elements, which are not whole blocks of {ty}")]
    PartialBlock { name: Text, len: usize, ty: ggml_type },
    #[error("tensor '{0}' has a negative dimension, or a size that overflows")]
    TensorSize(Text),
    #[error("tensor '{name}' is at offset {found} and not at {expected}, right after the one before")]
    Offset { name: Text, found: u64, expected: usize },
    #[error("not enough memory for the file's metadata")]
    OutOfMemory,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<TryReserveError> for Error {
    fn from(_: TryReserveError) -> Self {
        Self::OutOfMemory
    }
}
