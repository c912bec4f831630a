//! What an instruction set must offer for the kernels to be built on it.

/// Runs a body for 0 to 7 (those below `$count`), each with its own constant, whatever the optimizer's limits.
macro_rules! unroll {
    ($index:ident < $count:expr => $body:block) => {
        unroll!(@each $index, $count, $body, 0 1 2 3 4 5 6 7)
    };
    (@each $index:ident, $count:expr, $body:block, $($value:literal)+) => {{
        $(if $value < $count {
            let $index: usize = $value;
            $body
        })+
    }};
}

/// Defines methods of [`Vectors`] whose bodies are intrinsics that touch no memory.
macro_rules! register_operations {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty = $body:expr;)+) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, reason = "some bodies call only safe wrappers")]
        fn $name(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` proves that the CPU has these instructions, and they work on registers alone.
            unsafe { $body }
        }
    )+};
}

/// The [`Vectors::dot`] bound of weights that use all of `i8`. Any other bound is that of unsigned weights.
pub const SIGNED: u8 = u8::MAX;

/// A proof that the CPU has an instruction set, and the vectors of that set. Lanes are 32 bits wide.
///
/// Methods that take a slice use its first bytes, and panic if it is too short.
pub trait Vectors: Copy + 'static {
    type Int: Copy;
    type Float: Copy;

    const LANES: usize;
    const BYTES: usize = 4 * Self::LANES;
    /// Activation rows that an int8 `mul_mat` holds in registers, beside two vectors of weight rows.
    const INT8_ACTIVATIONS: usize;
    /// The same for a float `mul_mat`.
    const FLOAT_ACTIVATIONS: usize;
    /// Up to this many int8 activation rows, streaming the weights is faster than unpacking tiles.
    const MAX_STREAMED: usize;
    /// What must be added to signed weights before [`Self::dot`]: 128 where it takes only unsigned ones, else 0.
    const SIGNED_BIAS: i32;
    /// Whether [`Self::dot`] is as fast with signed weights as with small unsigned ones.
    const PREFERS_SIGNED: bool;
    /// Whether [`Self::dot`] adds two products in 16 bits. With weights of 8 bits, no two neighbouring values of a
    /// activation row may then add up to more than 128.
    const BOUNDS_PAIRS: bool = false;

    /// Runs `kernel`, which must be `#[inline(always)]`, compiled for this set. The only way to reach this is
    /// through [`crate::Kernels::new`], whose caller vouches for the CPU.
    fn enter<R>(kernel: impl FnOnce(Self) -> R) -> R;

    fn load(self, bytes: &[u8]) -> Self::Int;
    fn store(self, value: Self::Int, bytes: &mut [u8]);
    /// One `u8` per lane.
    fn load_u8(self, bytes: &[u8]) -> Self::Int;
    /// One `u16` per lane.
    fn load_u16(self, bytes: &[u8]) -> Self::Int;
    /// One `f16` per lane.
    fn load_f16(self, bytes: &[u8]) -> Self::Float;
    /// Stores each lane, which must fit, as an `i8`.
    fn store_i8(self, value: Self::Int, bytes: &mut [u8]);
    /// Stores the low half of each lane.
    fn store_u16(self, value: Self::Int, bytes: &mut [u8]);
    fn store_f16(self, value: Self::Float, bytes: &mut [u8]);
    /// The first four words of `LANES` rows that lie `stride` bytes apart, with one row in each lane.
    fn load_columns(self, rows: &[u8], stride: usize) -> [Self::Int; 4];
    /// `table[index % 2048]` in each lane.
    fn gather(self, table: &[u32; 2048], index: Self::Int) -> Self::Int;
    /// `table[index]` in each byte, for indices below 16.
    fn look_up(self, table: [u8; 16], index: Self::Int) -> Self::Int;
    /// Byte number `which` of each lane in all four of its bytes.
    fn repeat_byte(self, a: Self::Int, which: usize) -> Self::Int;

    fn splat(self, value: u32) -> Self::Int;
    fn and(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn or(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn xor(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn add(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn mul(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// The dot product of the two `i16` in each lane.
    fn dot_i16(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn max(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn shift_left(self, a: Self::Int, bits: usize) -> Self::Int;
    fn shift_right(self, a: Self::Int, bits: usize) -> Self::Int;
    fn shift_right_signed(self, a: Self::Int, bits: usize) -> Self::Int;
    fn sum_lanes(self, a: Self::Int) -> i32;
    fn max_lane(self, a: Self::Int) -> i32;

    fn to_float(self, a: Self::Int) -> Self::Float;
    /// Rounds to the nearest integer, and ties to the even one.
    fn round(self, a: Self::Float) -> Self::Int;
    fn to_bits(self, a: Self::Float) -> Self::Int;
    fn as_float(self, bits: Self::Int) -> Self::Float;
    /// The two `f16` of each lane, the low one first.
    fn split_f16(self, a: Self::Int) -> [Self::Float; 2];
    fn add_float(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn mul_float(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// The sums of neighbouring lanes, in order: those of `a` and then those of `b`.
    fn add_neighbours(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn max_float(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;
    /// `if a < b { then } else { otherwise }` in each lane.
    fn select_less(self, a: Self::Float, b: Self::Float, then: Self::Float, otherwise: Self::Float) -> Self::Float;

    /// For each of `T` activation rows and `V` vectors of rows: the activation row's `start` plus the exact dot product
    /// of `quads` (4 or 8) groups of four weights with the activation row's `i8` values, which are never -128.
    ///
    /// `weights(quad, vector)` gives four weights in each lane: unsigned and at most `bound`, or [`SIGNED`].
    fn dot<const V: usize, const T: usize>(
        self,
        bound: u8,
        quads: usize,
        weights: impl Fn(usize, usize) -> Self::Int,
        activations: [&[u8]; T],
        start: [u32; T],
    ) -> [[Self::Int; V]; T];

    /// [`Self::load_columns`] of eight words.
    #[inline(always)]
    fn load_eight_columns(self, rows: &[u8], stride: usize) -> [Self::Int; 8] {
        let [a, b, c, d] = self.load_columns(rows, stride);
        let [e, f, g, h] = self.load_columns(&rows[16..], stride);
        [a, b, c, d, e, f, g, h]
    }

    /// [`Self::load_columns`] of a cache line of each row, stored to `columns` at a distance of `gap` bytes.
    #[inline(always)]
    fn transpose_line(self, rows: &[u8], stride: usize, columns: &mut [u8], gap: usize) {
        for group in 0..4 {
            let words = self.load_columns(&rows[16 * group..], stride);
            for word in 0..4 {
                self.store(words[word], &mut columns[(4 * group + word) * gap..]);
            }
        }
    }

    /// Turns the first 32 `f16` of `LANES` rows into the 16 vectors that [`Self::f16_column`] reads.
    #[inline(always)]
    fn stage_f16(self, rows: &[u8], stride: usize, staged: &mut [u8]) {
        self.transpose_line(rows, stride, staged, Self::BYTES);
    }

    /// One of the 32 columns, with a row in each lane.
    #[inline(always)]
    fn f16_column(self, staged: &[u8], column: usize) -> Self::Float {
        self.split_f16(self.load(&staged[column / 2 * Self::BYTES..]))[column % 2]
    }

    /// Makes the compiler have a sum at this point, where it would put the additions off and spill their terms.
    #[inline(always)]
    fn pinned(self, sum: Self::Float) -> Self::Float {
        sum
    }

    /// Each lane plus its neighbour. Only a set that [bounds pairs](Self::BOUNDS_PAIRS) needs it.
    fn sum_pairs(self, _values: Self::Float) -> Self::Float {
        unreachable!()
    }

    /// [`Self::dot`] of a step of 8-bit weights, where each quad's products count `multipliers(activation, quad)`
    /// times: two equal `i16`, which are the same for each pair of quads. Only a set that bounds pairs needs it.
    fn multiplied_dot<const V: usize, const T: usize>(
        self,
        _weights: impl Fn(usize, usize) -> Self::Int,
        _multipliers: impl Fn(usize, usize) -> u32,
        _activations: [&[u8]; T],
        _start: [u32; T],
    ) -> [[Self::Int; V]; T] {
        unreachable!()
    }

    /// A scale that fits 16 bits, as [`Self::add_scaled_dot`] takes it.
    #[inline(always)]
    fn scale_operand(self, scale: Self::Int) -> Self::Int {
        scale
    }

    /// Adds to `sums` what [`Self::dot`] gives from a start of zero, times `scales(vector)`.
    #[inline(always)]
    fn add_scaled_dot<const V: usize, const T: usize>(
        self,
        bound: u8,
        quads: usize,
        weights: impl Fn(usize, usize) -> Self::Int,
        scales: impl Fn(usize) -> Self::Int,
        activations: [&[u8]; T],
        sums: &mut [[Self::Int; V]; T],
    ) {
        add_scaled(self, self.dot(bound, quads, weights, activations, [0; T]), scales, sums);
    }

    #[inline(always)]
    fn splat_float(self, value: f32) -> Self::Float {
        self.as_float(self.splat(value.to_bits()))
    }

    #[inline(always)]
    fn load_float(self, bytes: &[u8]) -> Self::Float {
        self.as_float(self.load(bytes))
    }

    #[inline(always)]
    fn store_float(self, value: Self::Float, bytes: &mut [u8]) {
        self.store(self.to_bits(value), bytes);
    }

    /// Moves bit `from` of each lane to bit `to`, and the others with it, then keeps the bits of `mask`.
    #[inline(always)]
    fn bits(self, a: Self::Int, from: usize, to: usize, mask: u32) -> Self::Int {
        let moved = if from >= to { self.shift_right(a, from - to) } else { self.shift_left(a, to - from) };
        self.and(moved, self.splat(mask))
    }

    /// The `width` bits of each lane that start at bit `from`.
    #[inline(always)]
    fn field(self, a: Self::Int, from: usize, width: usize) -> Self::Int {
        self.bits(a, from, 0, (1 << width) - 1)
    }

    /// The low (0) or high (1) nibble of each byte.
    #[inline(always)]
    fn nibbles(self, a: Self::Int, which: usize) -> Self::Int {
        self.bits(a, 4 * which, 0, 0x0F0F_0F0F)
    }

    /// Spreads the four bits that start at `from` to bit `to` (0 to 4) of the lane's four bytes.
    #[inline(always)]
    fn spread_bits(self, a: Self::Int, from: usize, to: usize) -> Self::Int {
        let copies = self.mul(self.field(a, from, 4), self.splat(0x0020_4081 << to));
        self.and(copies, self.splat(0x0101_0101 << to))
    }
}

#[inline(always)]
pub fn add_scaled<S: Vectors, const V: usize, const T: usize>(
    s: S,
    dots: [[S::Int; V]; T],
    scales: impl Fn(usize) -> S::Int,
    sums: &mut [[S::Int; V]; T],
) {
    for t in 0..T {
        for v in 0..V {
            sums[t][v] = s.add(sums[t][v], s.mul(dots[t][v], scales(v)));
        }
    }
}

/// The indices for a shuffle of 16 bytes that does [`Vectors::repeat_byte`].
#[inline(always)]
pub fn repeating(which: usize) -> [u32; 4] {
    let first = which as u32 * 0x0101_0101;
    [first, first + 0x0404_0404, first + 0x0808_0808, first + 0x0C0C_0C0C]
}

/// The 32-bit word that starts at `offset`.
#[inline(always)]
pub fn word_at(bytes: &[u8], offset: usize) -> u32 {
    bytemuck::pod_read_unaligned(&bytes[offset..offset + 4])
}
