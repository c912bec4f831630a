//! Short strings as numbers, which are compared and hashed without a loop.

/// With its length, the result tells apart any string up to this long.
pub const MAX_PACKED: usize = 24;

/// The first eight bytes, the last eight and the middle eight, as far as it takes them to cover the string.
#[inline]
pub fn pack(bytes: &[u8]) -> [u64; 3] {
    let long = |at: usize| bytes[at..].first_chunk().map_or(0, |&chunk| u64::from_le_bytes(chunk));
    let short = |at: usize| bytes[at..].first_chunk().map_or(0, |&chunk| u64::from(u32::from_le_bytes(chunk)));
    match bytes.len() {
        0 => [0; 3],
        len @ ..4 => [u64::from(bytes[0]) | u64::from(bytes[len / 2]) << 8 | u64::from(bytes[len - 1]) << 16, 0, 0],
        len @ ..8 => [short(0) | short(len - 4) << 32, 0, 0],
        len => [long(0), long(len - 8), long((len - 8) / 2)],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_counts() {
        for len in 1..=MAX_PACKED {
            for at in 0..len {
                let mut bytes = vec![0; len];
                bytes[at] = 1;
                assert_ne!(pack(&bytes), [0; 3], "byte {at} of {len}");
            }
        }
    }
}
