//! A GGUF file's metadata as text.

use ggml_gguf::{Header, Text, Value};

/// Keys and values, in the file's order. Arrays are left out.
pub struct Metadata(Vec<Entry>);

struct Entry {
    key: Text,
    value: Text,
}

impl Metadata {
    pub(crate) fn new(header: &Header) -> Self {
        let text = |value: &Value| match value {
            Value::Array(_) => None,
            Value::String(text) => Some(text.clone()),
            Value::F32(number) => Some(Text::new(format!("{number:.6}"))),
            Value::F64(number) => Some(Text::new(format!("{number:.6}"))),
            other => Some(Text::new(other.to_string())),
        };
        Self(
            header.entries().filter_map(|(key, value)| Some(Entry { key: key.clone(), value: text(value)? })).collect(),
        )
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn key_at(&self, index: usize) -> Option<&[u8]> {
        self.0.get(index).map(|entry| entry.key.as_bytes())
    }

    pub fn value_at(&self, index: usize) -> Option<&[u8]> {
        self.0.get(index).map(|entry| entry.value.as_bytes())
    }

    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.0.iter().find(|entry| entry.key.as_bytes() == key).map(|entry| entry.value.as_bytes())
    }
}
