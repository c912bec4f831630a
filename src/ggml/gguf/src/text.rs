//! Strings as GGUF has them: bytes that are usually UTF-8. Each is stored with a NUL after it, for C's sake.

use std::borrow::Borrow;
use std::ffi::CStr;
use std::fmt;
use std::hash::{Hash, Hasher};

fn until_nul(bytes: &[u8]) -> &CStr {
    CStr::from_bytes_until_nul(bytes).expect("every stored string ends with NUL")
}

/// One string.
#[derive(Clone, PartialEq, Eq)]
pub struct Text(pub(crate) Vec<u8>);

impl Text {
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        Self([bytes.as_ref(), &[0]].concat())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0[..self.0.len() - 1]
    }

    /// `None` unless the bytes are UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        str::from_utf8(self.as_bytes()).ok()
    }

    /// The string up to its first NUL.
    pub fn as_c_str(&self) -> &CStr {
        until_nul(&self.0)
    }
}

impl AsRef<[u8]> for Text {
    fn as_ref(&self) -> &[u8] {
        self.as_bytes()
    }
}

impl Borrow<[u8]> for Text {
    fn borrow(&self) -> &[u8] {
        self.as_bytes()
    }
}

impl Hash for Text {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_bytes().hash(state);
    }
}

impl fmt::Display for Text {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&String::from_utf8_lossy(self.as_bytes()))
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        String::from_utf8_lossy(self.as_bytes()).fmt(formatter)
    }
}

/// A list of strings in one allocation, since a vocabulary has hundreds of thousands.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Strings {
    pub(crate) bytes: Vec<u8>,
    /// Where each string's NUL is.
    pub(crate) ends: Vec<usize>,
}

impl Strings {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn push(&mut self, string: impl AsRef<[u8]>) {
        self.bytes.extend_from_slice(string.as_ref());
        self.ends.push(self.bytes.len());
        self.bytes.push(0);
    }

    /// [`push`](Self::push), or an error if there is no room.
    pub fn try_push(&mut self, string: &[u8]) -> Result<(), std::collections::TryReserveError> {
        self.bytes.try_reserve(string.len() + 1)?;
        self.ends.try_reserve(1)?;
        self.push(string);
        Ok(())
    }

    #[inline]
    fn start(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(0, |before| self.ends[before] + 1)
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<&[u8]> {
        self.ends.get(index).map(|&end| &self.bytes[self.start(index)..end])
    }

    /// A string up to its first NUL.
    pub fn get_c_str(&self, index: usize) -> Option<&CStr> {
        (index < self.len()).then(|| until_nul(&self.bytes[self.start(index)..]))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + DoubleEndedIterator + Clone {
        self.ends.iter().enumerate().map(|(index, &end)| &self.bytes[self.start(index)..end])
    }
}

impl<S: AsRef<[u8]>> FromIterator<S> for Strings {
    fn from_iter<I: IntoIterator<Item = S>>(strings: I) -> Self {
        let mut all = Self::default();
        for string in strings {
            all.push(string);
        }
        all
    }
}
