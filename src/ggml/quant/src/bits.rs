//! Small integers packed into bytes.

/// Each bit of a byte in a byte of its own, the lowest first.
static SPREAD: [[u8; 8]; 256] = {
    let mut table = [[0; 8]; 256];
    let mut at = 0;
    while at < 256 * 8 {
        table[at / 8][at % 8] = (at / 8) as u8 >> (at % 8) & 1;
        at += 1;
    }
    table
};

#[inline(always)]
pub fn spread(byte: u8) -> [u8; 8] {
    SPREAD[usize::from(byte)]
}

/// Fields of `BITS` bits in runs of `RUN` bytes. A run's first `RUN` fields are the lowest bits of its bytes, the next
/// `RUN` lie above them, and so on. With runs of one byte, that is plain little-endian order.
pub struct Fields<const BITS: usize, const RUN: usize>;

impl<const BITS: usize, const RUN: usize> Fields<BITS, RUN> {
    const MASK: u8 = (1 << BITS) - 1;
    const PER_RUN: usize = 8 / BITS * RUN;

    #[inline(always)]
    pub fn get(bytes: &[u8], index: usize) -> u8 {
        let byte = bytes[index / Self::PER_RUN * RUN + index % RUN];
        byte >> (index % Self::PER_RUN / RUN * BITS) & Self::MASK
    }

    /// Sets each integer to its field plus `bias`.
    #[inline(always)]
    pub fn unpack(bytes: &[u8], bias: i8, integers: &mut [i8]) {
        Self::for_each(bytes, integers, |integer, field| *integer = field as i8 + bias);
    }

    /// Adds each field to its integer, `shift` bits up.
    #[inline(always)]
    pub fn add(bytes: &[u8], shift: u32, integers: &mut [i8]) {
        Self::for_each(bytes, integers, |integer, field| *integer += (field << shift) as i8);
    }

    #[inline(always)]
    fn for_each(bytes: &[u8], integers: &mut [i8], update: impl Fn(&mut i8, u8)) {
        let integers = &mut integers[..bytes.len() * 8 / BITS];
        for (run, integers) in bytes.chunks_exact(RUN).zip(integers.chunks_exact_mut(Self::PER_RUN)) {
            if BITS == 1 && RUN == 1 {
                for (integer, bit) in integers.iter_mut().zip(spread(run[0])) {
                    update(integer, bit);
                }
                continue;
            }
            for (plane, integers) in integers.chunks_exact_mut(RUN).enumerate() {
                for (integer, byte) in integers.iter_mut().zip(run) {
                    update(integer, byte >> (plane * BITS) & Self::MASK);
                }
            }
        }
    }

    /// Packs the `BITS` bits of each code that start at bit `shift`.
    #[inline(always)]
    pub fn pack<const BYTES: usize>(codes: &[u8], shift: u32) -> [u8; BYTES] {
        let mut bytes = [0; BYTES];
        for (run, codes) in bytes.chunks_exact_mut(RUN).zip(codes.chunks_exact(Self::PER_RUN)) {
            for (plane, codes) in codes.chunks_exact(RUN).enumerate() {
                for (byte, code) in run.iter_mut().zip(codes) {
                    *byte |= (code >> shift & Self::MASK) << (plane * BITS);
                }
            }
        }
        bytes
    }
}
