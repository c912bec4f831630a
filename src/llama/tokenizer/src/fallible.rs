//! Growing a buffer without ending the process when memory runs out, as the standard methods do.

use std::collections::TryReserveError;
use std::sync::OnceLock;

pub type Result<T> = std::result::Result<T, TryReserveError>;

pub trait FallibleVec<T>: Sized {
    fn try_filled(value: T, len: usize) -> Result<Self>
    where
        T: Clone;

    fn try_push(&mut self, value: T) -> Result<()>;

    fn try_extend_from_slice(&mut self, values: &[T]) -> Result<()>
    where
        T: Clone;

    #[inline]
    fn try_extend(&mut self, values: impl IntoIterator<Item = T>) -> Result<()> {
        values.into_iter().try_for_each(|value| self.try_push(value))
    }

    fn try_from_iter(values: impl IntoIterator<Item = T>) -> Result<Self>;
}

impl<T> FallibleVec<T> for Vec<T> {
    fn try_filled(value: T, len: usize) -> Result<Self>
    where
        T: Clone,
    {
        let mut all = Vec::new();
        all.try_reserve_exact(len)?;
        all.resize(len, value);
        Ok(all)
    }

    #[inline]
    fn try_push(&mut self, value: T) -> Result<()> {
        if self.len() == self.capacity() {
            self.try_reserve(1)?;
        }
        self.push(value);
        Ok(())
    }

    #[inline]
    fn try_extend_from_slice(&mut self, values: &[T]) -> Result<()>
    where
        T: Clone,
    {
        if self.capacity() - self.len() < values.len() {
            self.try_reserve(values.len())?;
        }
        self.extend_from_slice(values);
        Ok(())
    }

    fn try_from_iter(values: impl IntoIterator<Item = T>) -> Result<Self> {
        let values = values.into_iter();
        let mut all = Vec::new();
        all.try_reserve_exact(values.size_hint().0)?;
        all.try_extend(values)?;
        Ok(all)
    }
}

/// The cell's value, which is built if need be. Threads that race may each build one.
#[inline]
pub(crate) fn get_or_build<T>(cell: &OnceLock<T>, build: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => build().map(|value| cell.get_or_init(|| value)),
    }
}

#[inline]
pub fn push_char(text: &mut String, c: char) -> Result<()> {
    if text.capacity() - text.len() < c.len_utf8() {
        text.try_reserve(c.len_utf8())?;
    }
    text.push(c);
    Ok(())
}

pub fn collect_chars(chars: impl IntoIterator<Item = char>) -> Result<String> {
    let mut text = String::new();
    for c in chars {
        push_char(&mut text, c)?;
    }
    Ok(text)
}

pub fn concat<'a>(parts: impl IntoIterator<Item = &'a str>) -> Result<String> {
    let mut text = String::new();
    for part in parts {
        text.try_reserve(part.len())?;
        text.push_str(part);
    }
    Ok(text)
}

/// As [`str::replace`].
pub fn replace(text: &str, from: &str, to: &str) -> Result<String> {
    let finder = memchr::memmem::Finder::new(from);
    let count = finder.find_iter(text.as_bytes()).count();
    let mut replaced = String::new();
    replaced.try_reserve_exact((text.len() - count * from.len()).saturating_add(count.saturating_mul(to.len())))?;
    let mut start = 0;
    for at in finder.find_iter(text.as_bytes()) {
        replaced.push_str(&text[start..at]);
        replaced.push_str(to);
        start = at + from.len();
    }
    replaced.push_str(&text[start..]);
    Ok(replaced)
}
