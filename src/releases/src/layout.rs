//! Where a struct's fields lie in one release, on a 64-bit little-endian machine.

use std::ops::Range;

use crate::structs::Field;

/// No struct of any release is larger.
pub const MAX_SIZE: usize = 176;

/// What fills a buffer before a library returns a struct in it, to show the struct's end.
pub const UNWRITTEN: u8 = 0xaa;

pub struct Layout {
    fields: Vec<(Field, Range<usize>)>,
    pub size: usize,
}

impl Layout {
    pub(crate) fn new<'a>(fields: impl Iterator<Item = &'a Field>) -> Self {
        let mut placed = Vec::new();
        let mut end = 0usize;
        for &field in fields {
            let start = end.next_multiple_of(field.size);
            end = start + field.size;
            placed.push((field, start..end));
        }
        // Each of the structs has a field of 8 bytes.
        Self { fields: placed, size: end.next_multiple_of(8) }
    }

    /// Each field's name and bytes.
    pub fn fields(&self) -> impl Iterator<Item = (&'static str, Range<usize>)> {
        self.fields.iter().map(|(field, range)| (field.name, range.clone()))
    }

    fn range(&self, name: &str) -> Option<Range<usize>> {
        self.fields().find(|(other, _)| *other == name).map(|(_, range)| range)
    }

    /// The bits of a field, if this release has it.
    pub fn get(&self, bytes: &[u8], name: &str) -> Option<u64> {
        let field = &bytes[self.range(name)?];
        Some(field.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte)))
    }

    /// Stores the low bits of a value in a field, if this release has it.
    pub fn set(&self, bytes: &mut [u8], name: &str, value: i64) {
        if let Some(range) = self.range(name) {
            let size = range.len();
            bytes[range].copy_from_slice(&value.to_le_bytes()[..size]);
        }
    }

    /// Copies each field of `from` to the one of the same name in `to`, if there is one.
    pub fn copy(&self, from: &[u8], to_layout: &Self, to: &mut [u8]) {
        for (name, source) in self.fields() {
            if let Some(target) = to_layout.range(name) {
                to[target].copy_from_slice(&from[source]);
            }
        }
    }

    /// Sets each field that has the same default in all releases to that, and all else to 0.
    pub fn write_defaults(&self, bytes: &mut [u8]) {
        bytes[..self.size].fill(0);
        for (field, _) in &self.fields {
            self.set(bytes, field.name, field.default.unwrap_or(0).cast_signed());
        }
    }

    /// Whether a buffer holds this struct with its default values, and nothing in its padding or after it.
    pub(crate) fn has_defaults(&self, buffer: &[u8]) -> bool {
        let has_default = |(field, range): &(Field, Range<usize>)| match field.default {
            Some(default) => self.get(buffer, field.name) == Some(default),
            None => buffer[range.clone()].iter().any(|&byte| byte != UNWRITTEN),
        };
        let is_padding = |at: &usize| !self.fields.iter().any(|(_, range)| range.contains(at));
        self.fields.iter().all(has_default)
            && (0..self.size).filter(is_padding).all(|at| [0, UNWRITTEN].contains(&buffer[at]))
            && buffer[self.size..].iter().all(|&byte| byte == UNWRITTEN)
    }
}
