//! SentencePiece's precompiled normalization rules: a Darts double-array trie, and the texts that replace its keys.

use std::ffi::CStr;

use ggml_gguf::{Array, Value};

#[derive(Default)]
pub struct CharsMap {
    units: Vec<u32>,
    /// Each ends with NUL.
    replacements: Vec<u8>,
}

impl CharsMap {
    pub fn parse(value: &Value) -> Option<Self> {
        let bytes = match value.as_array()? {
            Array::U8(bytes) => bytes.clone(),
            Array::I8(bytes) => bytes.iter().map(|&byte| byte as u8).collect(),
            _ => return None,
        };
        let (trie_len, rest) = bytes.split_first_chunk()?;
        let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*trie_len) as usize)?;
        let units = trie.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        Some(Self { units, replacements: replacements.to_vec() })
    }

    /// The length of the longest key that starts `text`, and what replaces it.
    pub fn longest_rule(&self, text: &[u8]) -> Option<(usize, &[u8])> {
        const HAS_LEAF: u32 = 1 << 8;
        const IS_VALUE: u32 = 1 << 31;
        let offset = |unit: u32| ((unit >> 10) << ((unit & 1 << 9) >> 6)) as usize;
        let mut index = offset(*self.units.first()?);
        let mut longest = None;
        for (len, &byte) in (1..).zip(text) {
            index ^= usize::from(byte);
            let unit = self.units.get(index).filter(|&unit| byte != 0 && unit & (IS_VALUE | 0xFF) == byte.into());
            let Some(&unit) = unit else { break };
            index ^= offset(unit);
            if unit & HAS_LEAF != 0 {
                longest = Some((len, index));
            }
        }
        let (len, leaf) = longest?;
        let replacement = self.replacements.get((self.units.get(leaf)? & !IS_VALUE) as usize..)?;
        Some((len, CStr::from_bytes_until_nul(replacement).ok()?.to_bytes()))
    }
}
