//! Quantization and dequantization of ggml's types: floats of 8 to 32 bits, and blocks of small integers with shared
//! scales.
//!
//! [`decode`], [`encode`] and [`validate`] work on bytes of any alignment. Kernels that multiply without decoding
//! read a format's integers and scales through [`Block`].
#![forbid(unsafe_code)]

mod bits;
mod block;
pub mod codebooks;
mod expansion;
pub mod floats;
pub mod formats;
mod search;

use ggml_abi::ggml_type;

pub use block::Block;
use block::Encode;
pub use expansion::Expansion;

/// Evaluates `$body` with `$block` naming the [`Block`] of the type `$ty`, or `$otherwise` if it is not quantized.
#[macro_export]
macro_rules! with_block {
    ($ty:expr, $block:ident => $body:expr, _ => $otherwise:expr) => {
        $crate::with_block!(@each $ty, $block, $body, $otherwise,
            Q1_0 Q2_0 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K TQ1_0 TQ2_0 MXFP4 NVFP4
            IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS)
    };
    (@each $ty:expr, $block:ident, $body:expr, $otherwise:expr, $($name:ident)+) => {
        match $ty {
            $(::ggml_abi::ggml_type::$name => {
                type $block = $crate::formats::$name;
                $body
            })+
            _ => $otherwise,
        }
    };
}

/// Why bytes are not usable as a tensor's data.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidData {
    #[error("{bytes} bytes are not a whole number of {ty} blocks")]
    PartialBlock { ty: ggml_type, bytes: usize },
    #[error("{ty} block {block} holds an infinity or a NaN")]
    NotFinite { ty: ggml_type, block: usize },
}

/// Whether [`decode`] reads this type: all do but the integers and F64.
pub const fn can_decode(ty: ggml_type) -> bool {
    ty.is_quantized() || matches!(ty, ggml_type::F32 | ggml_type::F16 | ggml_type::BF16 | ggml_type::F8_E4M3)
}

/// Whether [`encode`] writes this type.
pub const fn can_encode(ty: ggml_type) -> bool {
    can_decode(ty)
}

/// Whether a model in this type is too poor to use unless it was encoded with an importance matrix.
pub const fn needs_importance(ty: ggml_type) -> bool {
    matches!(ty, ggml_type::IQ1_S | ggml_type::IQ2_XXS | ggml_type::IQ2_XS)
}

/// Dequantizes whole blocks.
///
/// # Panics
/// If the type fails [`can_decode`], or the slices do not hold the same number of blocks.
pub fn decode(ty: ggml_type, bytes: &[u8], values: &mut [f32]) {
    assert_same_blocks(ty, bytes.len(), values.len());
    with_block!(ty, B => B::decode_all(bytes, values), _ => floats::decode(ty, bytes, values));
}

/// Quantizes whole blocks. `importance` is a row of the importance matrix (imatrix), and says how much an error costs
/// in each column of a row; `values` may hold several such rows. Formats that have no choice to make ignore it.
///
/// # Panics
/// If the type fails [`can_encode`], the slices do not hold the same number of blocks, or `values` is not whole rows
/// of whole blocks.
pub fn encode(ty: ggml_type, values: &[f32], bytes: &mut [u8], importance: Option<&[f32]>) {
    assert_same_blocks(ty, bytes.len(), values.len());
    if let Some(row) = importance.map(<[f32]>::len) {
        assert!(
            row.is_multiple_of(ty.block_len()) && values.len().is_multiple_of(row),
            "{row} importances do not fit {} values of {ty}",
            values.len()
        );
    }
    with_block!(ty, B => B::encode_all(values, bytes, importance), _ => floats::encode(ty, values, bytes));
}

/// Checks that `bytes` are whole blocks, free of infinities and NaNs.
pub fn validate(ty: ggml_type, bytes: &[u8]) -> Result<(), InvalidData> {
    if !bytes.len().is_multiple_of(ty.block_bytes()) {
        return Err(InvalidData::PartialBlock { ty, bytes: bytes.len() });
    }
    let first_bad = with_block!(ty,
        B => B::from_bytes(bytes).iter().position(|block| !block.is_finite()),
        _ => floats::first_not_finite(ty, bytes));
    first_bad.map_or(Ok(()), |block| Err(InvalidData::NotFinite { ty, block }))
}

fn assert_same_blocks(ty: ggml_type, bytes: usize, values: usize) {
    assert!(
        values.is_multiple_of(ty.block_len()) && bytes == ty.row_bytes(values),
        "{bytes} bytes of {ty} do not hold {values} values"
    );
}
