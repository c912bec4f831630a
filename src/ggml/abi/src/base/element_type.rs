//! The types of a tensor's elements.

use std::ffi::CStr;
use std::fmt;

/// How a tensor's elements are stored. GGUF files hold these numbers; the gaps are retired formats.
/// cbindgen:prefix-with-name
/// cbindgen:enum-trailing-values=[COUNT]
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_type {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q8_1 = 9,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    Q8_K = 15,
    IQ2_XXS = 16,
    IQ2_XS = 17,
    IQ3_XXS = 18,
    IQ1_S = 19,
    IQ4_NL = 20,
    IQ3_S = 21,
    IQ2_S = 22,
    IQ4_XS = 23,
    I8 = 24,
    I16 = 25,
    I32 = 26,
    I64 = 27,
    F64 = 28,
    IQ1_M = 29,
    BF16 = 30,
    TQ1_0 = 34,
    TQ2_0 = 35,
    MXFP4 = 39,
    NVFP4 = 40,
    Q1_0 = 41,
    Q2_0 = 42,
    F8_E4M3 = 43,
}

crate::enumeration!(ggml_type:
    F32 F16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S
    IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 TQ1_0 TQ2_0 MXFP4 NVFP4 Q1_0 Q2_0 F8_E4M3);

impl ggml_type {
    /// One more than the highest value.
    pub const COUNT: usize = 44;

    /// Name, elements in a block, bytes in a block.
    #[inline]
    const fn facts(self) -> (&'static CStr, usize, usize) {
        match self {
            Self::F32 => (c"f32", 1, 4),
            Self::F16 => (c"f16", 1, 2),
            Self::Q4_0 => (c"q4_0", 32, 18),
            Self::Q4_1 => (c"q4_1", 32, 20),
            Self::Q5_0 => (c"q5_0", 32, 22),
            Self::Q5_1 => (c"q5_1", 32, 24),
            Self::Q8_0 => (c"q8_0", 32, 34),
            Self::Q8_1 => (c"q8_1", 32, 36),
            Self::Q2_K => (c"q2_K", 256, 84),
            Self::Q3_K => (c"q3_K", 256, 110),
            Self::Q4_K => (c"q4_K", 256, 144),
            Self::Q5_K => (c"q5_K", 256, 176),
            Self::Q6_K => (c"q6_K", 256, 210),
            Self::Q8_K => (c"q8_K", 256, 292),
            Self::IQ2_XXS => (c"iq2_xxs", 256, 66),
            Self::IQ2_XS => (c"iq2_xs", 256, 74),
            Self::IQ3_XXS => (c"iq3_xxs", 256, 98),
            Self::IQ1_S => (c"iq1_s", 256, 50),
            Self::IQ4_NL => (c"iq4_nl", 32, 18),
            Self::IQ3_S => (c"iq3_s", 256, 110),
            Self::IQ2_S => (c"iq2_s", 256, 82),
            Self::IQ4_XS => (c"iq4_xs", 256, 136),
            Self::I8 => (c"i8", 1, 1),
            Self::I16 => (c"i16", 1, 2),
            Self::I32 => (c"i32", 1, 4),
            Self::I64 => (c"i64", 1, 8),
            Self::F64 => (c"f64", 1, 8),
            Self::IQ1_M => (c"iq1_m", 256, 56),
            Self::BF16 => (c"bf16", 1, 2),
            Self::TQ1_0 => (c"tq1_0", 256, 54),
            Self::TQ2_0 => (c"tq2_0", 256, 66),
            Self::MXFP4 => (c"mxfp4", 32, 17),
            Self::NVFP4 => (c"nvfp4", 64, 36),
            Self::Q1_0 => (c"q1_0", 128, 18),
            Self::Q2_0 => (c"q2_0", 64, 18),
            Self::F8_E4M3 => (c"f8_e4m3", 1, 1),
        }
    }

    #[inline]
    pub const fn c_name(self) -> &'static CStr {
        self.facts().0
    }

    /// Elements in one block: 1 unless the type is quantized.
    #[inline]
    pub const fn block_len(self) -> usize {
        self.facts().1
    }

    /// Bytes in one block.
    #[inline]
    pub const fn block_bytes(self) -> usize {
        self.facts().2
    }

    #[inline]
    pub const fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// Bytes in a row of `len` elements, which must be whole blocks.
    #[inline]
    pub const fn row_bytes(self, len: usize) -> usize {
        len / self.block_len() * self.block_bytes()
    }

    /// The `nb` of a contiguous tensor.
    #[inline]
    pub const fn strides(self, ne: [usize; 4]) -> [usize; 4] {
        let row = self.row_bytes(ne[0]);
        [self.block_bytes(), row, row * ne[1], row * ne[1] * ne[2]]
    }

    /// The bytes of a contiguous tensor, unless they or its elements number more than `i64::MAX`.
    #[inline]
    pub fn checked_bytes(self, ne: [usize; 4]) -> Option<usize> {
        let fits = |count: &usize| i64::try_from(*count).is_ok();
        let span = |row: usize| ne[1..].iter().try_fold(row, |size, &len| size.checked_mul(len.max(1))).filter(fits);
        span(ne[0].max(1))?;
        let bytes = span((ne[0] / self.block_len()).checked_mul(self.block_bytes())?)?;
        Some(if ne.contains(&0) { 0 } else { bytes })
    }
}

impl fmt::Display for ggml_type {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.c_name().to_string_lossy())
    }
}
