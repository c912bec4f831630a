//! How a token's text escapes bytes: SentencePiece's spaces, GPT-2's byte-level alphabet, byte tokens and RWKV's
//! escapes.

use memchr::memmem;

use crate::fallible::Result;

/// How SentencePiece writes a space.
pub const ESCAPED_SPACE: &str = "\u{2581}";

const fn is_printable(byte: u8) -> bool {
    matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..)
}

/// GPT-2 writes printable Latin-1 bytes as themselves, and the others as the characters from U+0100 on.
const GPT2_CHARS: [char; 256] = {
    let mut chars = ['\0'; 256];
    let mut byte = 0;
    let mut spare = 0x100;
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
    let mut bytes = [None; 0x144];
    let mut byte = 0;
    while byte < 256 {
        bytes[GPT2_CHARS[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

/// Bytes in the alphabet of byte-level BPE.
pub fn bytes_to_unicode(bytes: &[u8]) -> impl Iterator<Item = char> {
    bytes.iter().map(|&byte| GPT2_CHARS[usize::from(byte)])
}

/// The reverse of [`bytes_to_unicode`]. A character that stands for no byte stands for itself.
pub fn unicode_to_bytes(text: impl Iterator<Item = char>, out: &mut Vec<u8>) {
    for c in text {
        match GPT2_BYTES.get(c as usize) {
            Some(&Some(byte)) => out.push(byte),
            _ => out.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
}

pub fn escape_whitespace(text: &[u8], out: &mut Vec<u8>) -> Result<()> {
    out.try_reserve_exact(text.len() + 2 * memchr::memchr_iter(b' ', text).count())?;
    for &byte in text {
        match byte {
            b' ' => out.extend_from_slice(ESCAPED_SPACE.as_bytes()),
            _ => out.push(byte),
        }
    }
    Ok(())
}

pub fn unescape_whitespace(mut text: &[u8], out: &mut Vec<u8>) {
    while let Some(at) = memmem::find(text, ESCAPED_SPACE.as_bytes()) {
        out.extend_from_slice(&text[..at]);
        out.push(b' ');
        text = &text[at + ESCAPED_SPACE.len()..];
    }
    out.extend_from_slice(text);
}

fn hex_byte(digits: &[u8]) -> Option<u8> {
    u8::from_str_radix(str::from_utf8(digits.get(..2)?).ok()?, 16).ok()
}

/// The byte that `<0xXX>` names.
pub fn parse_byte_token(text: &[u8]) -> Option<u8> {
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
