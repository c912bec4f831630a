//! GGUF, the file format of ggml: typed metadata, a table of tensors, and then their data.
//!
//! ```
//! use ggml_abi::ggml_type;
//! use ggml_gguf::{Header, Writer};
//!
//! let mut header = Header::default();
//! header.set("general.name", "tiny")?;
//! header.add_tensor("bias", ggml_type::I8, [3, 1, 1, 1])?;
//! let mut writer = Writer::new(Vec::new(), &header)?;
//! writer.write_tensor(&[1, 2, 3])?;
//! let file = writer.finish()?;
//!
//! let header = Header::parse(&file)?;
//! assert_eq!(header.get("general.name").and_then(|name| name.as_str()), Some("tiny"));
//! assert_eq!(header.tensor_data(&file, header.tensor("bias").unwrap())?, [1, 2, 3]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod error;
mod header;
mod read;
mod text;
mod value;
mod write;

pub use error::Error;
pub use header::{ALIGNMENT_KEY, Header, TensorInfo};
pub use read::MAX_LEN;
pub use text::{Strings, Text};
pub use value::{Array, Element, Value, type_name, type_size};
pub use write::Writer;

const MAGIC: [u8; 4] = *b"GGUF";
