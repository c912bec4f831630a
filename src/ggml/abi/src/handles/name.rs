//! A tensor's name.

use std::fmt;

use crate::GGML_MAX_NAME;

/// A copy of a tensor's name: up to 63 bytes, which need not be UTF-8.
#[derive(Clone, Copy)]
pub struct Name {
    pub(super) bytes: [u8; GGML_MAX_NAME],
    len: usize,
}

impl Name {
    /// The text up to its first NUL, cut to fit.
    #[inline]
    pub fn new(text: &[u8]) -> Self {
        Self { bytes: [0; GGML_MAX_NAME], len: 0 }.with(text)
    }

    /// This name followed by as much of `suffix` as fits.
    #[inline]
    pub fn with(mut self, suffix: &[u8]) -> Self {
        let room = &suffix[..suffix.len().min(GGML_MAX_NAME - 1 - self.len)];
        let text = &room[..room.iter().position(|&byte| byte == 0).unwrap_or(room.len())];
        self.bytes[self.len..][..text.len()].copy_from_slice(text);
        self.len += text.len();
        self
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl AsRef<[u8]> for Name {
    fn as_ref(&self) -> &[u8] {
        self.as_bytes()
    }
}

impl PartialEq<&str> for Name {
    fn eq(&self, other: &&str) -> bool {
        self.as_bytes() == other.as_bytes()
    }
}

/// `write!` appends to the name, and drops what does not fit.
impl fmt::Write for Name {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        *self = self.with(text.as_bytes());
        Ok(())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&String::from_utf8_lossy(self.as_bytes()))
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "'{self}'")
    }
}
