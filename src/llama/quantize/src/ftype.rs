//! llama.cpp's ftypes: the named mixes of tensor types, such as Q4_K_M.

use ggml_abi::ggml_type;

macro_rules! ftypes {
    ($($name:ident = $code:literal, $ty:ident, $description:literal;)+) => {
        /// A type for most matrices, and rules for those that deserve more bits. The value is `general.file_type`.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Ftype {
            $($name = $code,)+
        }

        impl Ftype {
            pub const ALL: &[Self] = &[$(Self::$name),+];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)+
                }
            }

            pub fn default_type(self) -> ggml_type {
                match self {
                    $(Self::$name => ggml_type::$ty,)+
                }
            }
        }

        /// A value of `general.file_type` in words, followed by NUL, and the same marked as a guess.
        pub fn ftype_name(code: i32) -> [&'static str; 2] {
            match code {
                $($code => both!($description),)+
                // Models come in these types, but quantizing never makes them.
                39 => both!("NVFP4"),
                42 => both!("F8_E4M3"),
                _ => both!("unknown"),
            }
        }
    };
}

macro_rules! both {
    ($description:literal) => {
        [concat!($description, "\0"), concat!("(guessed) ", $description, "\0")]
    };
}

ftypes! {
    F32 = 0, F32, "all F32";
    F16 = 1, F16, "F16";
    Q4_0 = 2, Q4_0, "Q4_0";
    Q4_1 = 3, Q4_1, "Q4_1";
    Q8_0 = 7, Q8_0, "Q8_0";
    Q5_0 = 8, Q5_0, "Q5_0";
    Q5_1 = 9, Q5_1, "Q5_1";
    Q2_K = 10, Q2_K, "Q2_K - Medium";
    Q3_K_S = 11, Q3_K, "Q3_K - Small";
    Q3_K_M = 12, Q3_K, "Q3_K - Medium";
    Q3_K_L = 13, Q3_K, "Q3_K - Large";
    Q4_K_S = 14, Q4_K, "Q4_K - Small";
    Q4_K_M = 15, Q4_K, "Q4_K - Medium";
    Q5_K_S = 16, Q5_K, "Q5_K - Small";
    Q5_K_M = 17, Q5_K, "Q5_K - Medium";
    Q6_K = 18, Q6_K, "Q6_K";
    IQ2_XXS = 19, IQ2_XXS, "IQ2_XXS - 2.0625 bpw";
    IQ2_XS = 20, IQ2_XS, "IQ2_XS - 2.3125 bpw";
    Q2_K_S = 21, Q2_K, "Q2_K - Small";
    IQ3_XS = 22, IQ3_S, "IQ3_XS - 3.3 bpw";
    IQ3_XXS = 23, IQ3_XXS, "IQ3_XXS - 3.0625 bpw";
    IQ1_S = 24, IQ1_S, "IQ1_S - 1.5625 bpw";
    IQ4_NL = 25, IQ4_NL, "IQ4_NL - 4.5 bpw";
    IQ3_S = 26, IQ3_S, "IQ3_S - 3.4375 bpw";
    IQ3_M = 27, IQ3_S, "IQ3_S mix - 3.66 bpw";
    IQ2_S = 28, IQ2_XS, "IQ2_S - 2.5 bpw";
    IQ2_M = 29, IQ2_S, "IQ2_M - 2.7 bpw";
    IQ4_XS = 30, IQ4_XS, "IQ4_XS - 4.25 bpw";
    IQ1_M = 31, IQ1_M, "IQ1_M - 1.75 bpw";
    BF16 = 32, BF16, "BF16";
    TQ1_0 = 36, TQ1_0, "TQ1_0 - 1.69 bpw ternary";
    TQ2_0 = 37, TQ2_0, "TQ2_0 - 2.06 bpw ternary";
    MXFP4_MOE = 38, MXFP4, "MXFP4 MoE";
    Q1_0 = 40, Q1_0, "Q1_0";
    Q2_0 = 41, Q2_0, "Q2_0";
}

impl Ftype {
    /// Whether it gives some matrices a type that is too coarse without an importance matrix.
    pub fn needs_imatrix(self) -> bool {
        use Ftype::*;
        matches!(self, IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ2_M | IQ3_XXS | IQ3_XS | Q2_K_S)
    }

    pub fn from_code(code: i32) -> Option<Self> {
        Self::ALL.iter().copied().find(|&ftype| ftype as i32 == code)
    }
}
