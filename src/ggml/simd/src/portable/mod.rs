//! Vectors as arrays, for any CPU. The compiler maps them to whatever the target's baseline has.

use core::array::from_fn;

use half::f16;

use crate::vectors::{Vectors, word_at};

#[derive(Clone, Copy)]
pub struct Portable;

type Int = [u32; 4];
type Float = [f32; 4];

/// Defines methods that work lane by lane.
macro_rules! lane_operations {
    ($lane:ident: $(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty = $body:expr;)+) => {$(
        #[inline]
        fn $name(self, $($argument: $kind),*) -> $result {
            from_fn(|$lane| $body)
        }
    )+};
}

fn short_at(bytes: &[u8], lane: usize) -> u16 {
    u16::from_le_bytes([bytes[2 * lane], bytes[2 * lane + 1]])
}

/// Kept out of line: unrolled into every kernel, it would take minutes to compile.
#[inline(never)]
fn dot_lanes(start: u32, weights: &[Int], values: &[u8]) -> Int {
    let mut products = [0i32; 16];
    for (quad, values) in weights.iter().zip(values.as_chunks::<4>().0) {
        let (quad, values): ([i8; 16], [i8; 16]) = (bytemuck::cast(*quad), bytemuck::cast([*values; 4]));
        for at in 0..16 {
            products[at] += i32::from(i16::from(quad[at]) * i16::from(values[at]));
        }
    }
    from_fn(|lane| start.wrapping_add_signed(products[4 * lane..][..4].iter().sum()))
}

impl Vectors for Portable {
    type Int = Int;
    type Float = Float;

    const LANES: usize = 4;
    const INT8_ACTIVATIONS: usize = 1;
    const FLOAT_ACTIVATIONS: usize = 4;
    const MAX_STREAMED: usize = 4;
    const SIGNED_BIAS: i32 = 0;
    const PREFERS_SIGNED: bool = true;

    #[inline(always)]
    fn enter<R>(kernel: impl FnOnce(Self) -> R) -> R {
        kernel(Self)
    }

    lane_operations! { i:
        fn load_u8(bytes: &[u8]) -> Int = bytes[i].into();
        fn load_u16(bytes: &[u8]) -> Int = short_at(bytes, i).into();
        fn load_f16(bytes: &[u8]) -> Float = f16::from_bits(short_at(bytes, i)).to_f32();
        fn load_columns(rows: &[u8], stride: usize) -> [Int; 4] = from_fn(|row| word_at(rows, row * stride + 4 * i));
        fn gather(table: &[u32; 2048], index: Int) -> Int = table[index[i] as usize % 2048];
        fn repeat_byte(a: Int, which: usize) -> Int = (a[i] >> (8 * which) & 0xFF) * 0x0101_0101;

        fn and(a: Int, b: Int) -> Int = a[i] & b[i];
        fn or(a: Int, b: Int) -> Int = a[i] | b[i];
        fn xor(a: Int, b: Int) -> Int = a[i] ^ b[i];
        fn add(a: Int, b: Int) -> Int = a[i].wrapping_add(b[i]);
        fn mul(a: Int, b: Int) -> Int = a[i].wrapping_mul(b[i]);
        fn dot_i16(a: Int, b: Int) -> Int =
            (i32::from(a[i] as i16) * i32::from(b[i] as i16) + (a[i] as i32 >> 16) * (b[i] as i32 >> 16)) as u32;
        fn max(a: Int, b: Int) -> Int = (a[i] as i32).max(b[i] as i32) as u32;
        fn shift_left(a: Int, bits: usize) -> Int = a[i] << bits;
        fn shift_right(a: Int, bits: usize) -> Int = a[i] >> bits;
        fn shift_right_signed(a: Int, bits: usize) -> Int = (a[i] as i32 >> bits) as u32;

        fn to_float(a: Int) -> Float = a[i] as i32 as f32;
        // Adding 1.5 * 2^23 leaves no bits for a fraction, so the addition itself rounds.
        fn round(a: Float) -> Int = (a[i] + 12_582_912.0).to_bits().wrapping_sub(12_582_912f32.to_bits());
        fn to_bits(a: Float) -> Int = a[i].to_bits();
        fn as_float(bits: Int) -> Float = f32::from_bits(bits[i]);
        fn add_float(a: Float, b: Float) -> Float = a[i] + b[i];
        fn mul_float(a: Float, b: Float) -> Float = a[i] * b[i];
        fn add_neighbours(a: Float, b: Float) -> Float = [a[0] + a[1], a[2] + a[3], b[0] + b[1], b[2] + b[3]][i];
        fn max_float(a: Float, b: Float) -> Float = a[i].max(b[i]);
        // Not fused: without the instruction, that is a library call.
        fn mul_add(a: Float, b: Float, c: Float) -> Float = a[i] * b[i] + c[i];
        fn select_less(a: Float, b: Float, then: Float, otherwise: Float) -> Float =
            if a[i] < b[i] { then[i] } else { otherwise[i] };
    }

    #[inline]
    fn load(self, bytes: &[u8]) -> Int {
        bytemuck::pod_read_unaligned(&bytes[..16])
    }

    #[inline]
    fn store(self, value: Int, bytes: &mut [u8]) {
        bytes[..16].copy_from_slice(bytemuck::bytes_of(&value));
    }

    #[inline]
    fn store_i8(self, value: Int, bytes: &mut [u8]) {
        bytes[..4].copy_from_slice(&value.map(|lane| lane as u8));
    }

    fn store_u16(self, value: Int, bytes: &mut [u8]) {
        bytes[..8].copy_from_slice(value.map(|lane| (lane as u16).to_ne_bytes()).as_flattened());
    }

    fn store_f16(self, value: Float, bytes: &mut [u8]) {
        bytes[..8].copy_from_slice(value.map(|lane| f16::from_f32(lane).to_le_bytes()).as_flattened());
    }

    #[inline(never)]
    fn look_up(self, table: [u8; 16], index: Int) -> Int {
        bytemuck::cast(bytemuck::cast::<_, [u8; 16]>(index).map(|index| table[usize::from(index % 16)]))
    }

    #[inline]
    fn splat(self, value: u32) -> Int {
        [value; 4]
    }

    #[inline]
    fn sum_lanes(self, a: Int) -> i32 {
        a.into_iter().fold(0, i32::wrapping_add_unsigned)
    }

    #[inline]
    fn max_lane(self, a: Int) -> i32 {
        a.into_iter().fold(i32::MIN, |highest, lane| highest.max(lane as i32))
    }

    #[inline(never)]
    fn split_f16(self, a: Int) -> [Float; 2] {
        [0, 16].map(|shift| a.map(|lane| f16::from_bits((lane >> shift) as u16).to_f32()))
    }

    #[inline(always)]
    fn dot<const V: usize, const T: usize>(
        self,
        _bound: u8,
        quads: usize,
        weights: impl Fn(usize, usize) -> Int,
        activations: [&[u8]; T],
        start: [u32; T],
    ) -> [[Int; V]; T] {
        let mut rows = [[[0; 4]; 8]; V];
        for v in 0..V {
            for quad in 0..quads {
                rows[v][quad] = weights(quad, v);
            }
        }
        from_fn(|t| from_fn(|v| dot_lanes(start[t], &rows[v][..quads], activations[t])))
    }
}
