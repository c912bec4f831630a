//! The ways in which a vocabulary writes bytes.

use memchr::memmem;

use crate::fallible::Result;

/// SentencePiece's stand-in for a space.
pub const SPACE_MARK: &str = "\u{2581}";

const fn is_printable(byte: u8) -> bool {
    matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..)
}

/// GPT-2 writes printable Latin-1 bytes as themselves, and the others as the characters from U+0100 on.
const GPT2_CHARS: [char; 256] = {
    let (mut chars, mut byte, mut spare) = (['\0'; 256], 0, 0x100);
    while byte < 256 {
        chars[byte] = byte as u8 as char;
        if !is_printable(byte as u8) {
            chars[byte] = char::from_u32(spare).unwrap();
            spare += 1;
        }
        byte += 1;
    }
    chars
};

const GPT2_BYTES: [Option<u8>; 0x144] = {
    let (mut bytes, mut byte) = ([None; 0x144], 0);
    while byte < 256 {
        bytes[GPT2_CHARS[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

/// Bytes as a GPT-2 vocabulary writes them.
pub fn spell_bytes(bytes: &[u8]) -> impl Iterator<Item = char> {
    bytes.iter().map(|&byte| GPT2_CHARS[usize::from(byte)])
}

/// The reverse of [`spell_bytes`]. A character that stands for no byte stands for itself.
pub fn unspell_bytes(text: impl Iterator<Item = char>, out: &mut Vec<u8>) {
    for c in text {
        match GPT2_BYTES.get(c as usize) {
            Some(&Some(byte)) => out.push(byte),
            _ => out.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
}

pub fn mark_spaces(text: &[u8], out: &mut Vec<u8>) -> Result<()> {
    out.try_reserve_exact(text.len() + 2 * memchr::memchr_iter(b' ', text).count())?;
    for &byte in text {
        match byte {
            b' ' => out.extend_from_slice(SPACE_MARK.as_bytes()),
            _ => out.push(byte),
        }
    }
    Ok(())
}

pub fn unmark_spaces(mut text: &[u8], out: &mut Vec<u8>) {
    while let Some(at) = memmem::find(text, SPACE_MARK.as_bytes()) {
        out.extend_from_slice(&text[..at]);
        out.push(b' ');
        text = &text[at + SPACE_MARK.len()..];
    }
    out.extend_from_slice(text);
}

fn hex_byte(digits: &[u8]) -> Option<u8> {
    u8::from_str_radix(str::from_utf8(digits.get(..2)?).ok()?, 16).ok()
}

/// The byte that `<0xXX>` names.
pub fn named_byte(text: &[u8]) -> Option<u8> {
    hex_byte(text.get(3..)?)
}

/// RWKV writes tokens as the inside of Python's byte strings.
pub fn unescape_python(mut text: &[u8], out: &mut Vec<u8>) {
    loop {
        let (byte, rest) = match text {
            [] | [b'\\'] => return,
            [b'\\', b'x', high, low, rest @ ..] => (hex_byte(&[*high, *low]).unwrap_or_default(), rest),
            [b'\\', b't', rest @ ..] => (b'\t', rest),
            [b'\\', b'n', rest @ ..] => (b'\n', rest),
            [b'\\', b'r', rest @ ..] => (b'\r', rest),
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => (*byte, rest),
        };
        out.push(byte);
        text = rest;
    }
}
