//! Element types, and conversions between them.

use std::sync::LazyLock;

use ::ggml_backend::warn;
use ggml_abi::ggml_type::*;
use half::{bf16, f16};

use crate::prelude::*;

/// Dequantizes `len` elements.
///
/// # Safety
/// Both arrays must hold that many.
pub unsafe fn decode(ty: ggml_type, from: *const c_void, to: *mut f32, len: i64) {
    let len = whole_blocks(ty, len);
    // SAFETY: both arrays hold `len` elements.
    unsafe { ggml_quant::decode(ty, array(from.cast(), ty.row_bytes(len)), array_mut(to, len)) }
}

/// Encodes rows of `row_len` elements, and returns the bytes that they take.
///
/// # Safety
/// Both arrays must hold that many, and `importance` must be null or hold one row.
pub unsafe fn encode(
    ty: ggml_type,
    from: *const f32,
    to: *mut c_void,
    n_rows: i64,
    row_len: i64,
    importance: *const f32,
) -> usize {
    require!(ggml_quant::can_encode(ty), "floats cannot be encoded as {ty}");
    let row_len = whole_blocks(ty, row_len);
    let len = size(n_rows) * row_len;
    let bytes = size(n_rows) * ty.row_bytes(row_len);
    // SAFETY: both arrays hold that many rows, and `importance` is null or one row.
    unsafe {
        let importance = (!importance.is_null() && len > 0).then(|| array(importance, row_len));
        ggml_quant::encode(ty, array(from, len), array_mut(to.cast(), bytes), importance);
    }
    bytes
}

fn whole_blocks(ty: ggml_type, len: i64) -> usize {
    require!(size(len).is_multiple_of(ty.block_len()), "{len} elements are not whole blocks of {ty}");
    len as usize
}

unsafe extern "C" fn to_float<const INDEX: usize>(from: *const c_void, to: *mut f32, len: i64) {
    // SAFETY: the type of this function says so.
    unsafe { decode(ggml_type::ALL[INDEX], from, to, len) }
}

unsafe extern "C" fn from_float<const INDEX: usize>(from: *const f32, to: *mut c_void, len: i64) {
    // SAFETY: the type of this function says so.
    unsafe { encode(ggml_type::ALL[INDEX], from, to, 1, len, ptr::null()) };
}

macro_rules! converters {
    ($($index:literal)+) => { [$((Some(to_float::<$index>), Some(from_float::<$index>))),+] };
}

/// In the order of `ggml_type::ALL`.
const CONVERTERS: [(ggml_to_float_t, ggml_from_float_t); ggml_type::ALL.len()] =
    converters!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35);

struct Traits([ggml_type_traits; ggml_type::COUNT]);

// SAFETY: the names that it points to are constants.
unsafe impl Send for Traits {}
// SAFETY: as for `Send`.
unsafe impl Sync for Traits {}

static TRAITS: LazyLock<Traits> = LazyLock::new(|| {
    let retired = ggml_type_traits {
        type_name: c"REMOVED".as_ptr(),
        blck_size: 0,
        blck_size_interleave: 0,
        type_size: 0,
        is_quantized: false,
        to_float: None,
        from_float_ref: None,
    };
    let mut all = [retired; ggml_type::COUNT];
    for (&ty, (to_float, from_float)) in ggml_type::ALL.iter().zip(CONVERTERS) {
        let converts = ggml_quant::can_decode(ty) && !matches!(ty, F32 | Q8_K);
        all[ty as usize] = ggml_type_traits {
            type_name: ty.c_name().as_ptr(),
            blck_size: ty.block_len() as i64,
            type_size: ty.block_bytes(),
            is_quantized: ty.is_quantized(),
            to_float: if converts && ty != Q8_1 { to_float } else { None },
            from_float_ref: if converts && !ggml_quant::needs_importance(ty) && ty != IQ1_M {
                from_float
            } else {
                None
            },
            ..retired
        };
    }
    Traits(all)
});

/// The facts of a type, or of the gap that a retired one left.
#[export]
pub extern "C" fn ggml_get_type_traits(r#type: CEnum<ggml_type>) -> &'static ggml_type_traits {
    TRAITS.0.get(r#type.raw() as usize).unwrap_or_else(|| abort!("there is no type {}", r#type.raw()))
}

/// The short name, such as `q4_K`. `NONE` if there is no such type.
#[export]
pub extern "C" fn ggml_type_name(r#type: CEnum<ggml_type>) -> *const c_char {
    TRAITS.0.get(r#type.raw() as usize).map_or(c"NONE".as_ptr(), |traits| traits.type_name)
}

/// Elements in a block. 0 if there is no such type.
#[export]
pub extern "C" fn ggml_blck_size(r#type: CEnum<ggml_type>) -> i64 {
    r#type.get().map_or(0, |ty| ty.block_len() as i64)
}

/// Bytes in a block. 0 if there is no such type.
#[export]
pub extern "C" fn ggml_type_size(r#type: CEnum<ggml_type>) -> usize {
    r#type.get().map_or(0, ggml_type::block_bytes)
}

/// Bytes in a row of `ne` elements.
#[export]
pub extern "C" fn ggml_row_size(r#type: CEnum<ggml_type>, ne: i64) -> usize {
    let ty = known(r#type);
    ty.block_bytes().wrapping_mul(ne as usize) / ty.block_len()
}

/// Whether elements are stored in blocks that share a scale.
#[export]
pub extern "C" fn ggml_is_quantized(r#type: CEnum<ggml_type>) -> bool {
    r#type.get().is_some_and(ggml_type::is_quantized)
}

/// The type of most matrices in such a file.
#[export]
pub extern "C" fn ggml_ftype_to_ggml_type(ftype: CEnum<ggml_ftype>) -> CEnum<ggml_type> {
    // Each such file type is named after its element type.
    let name = format!("{:?}", known(ftype));
    let is_named = |ty: &&ggml_type| name.split_once('_').is_some_and(|(_, main)| main == format!("{ty:?}"));
    (*ggml_type::ALL.iter().find(is_named).unwrap_or_else(|| abort!("a file of {name} has no main type"))).into()
}

/// Widens a half-precision float.
#[export]
pub extern "C" fn ggml_fp16_to_fp32(x: ggml_fp16_t) -> f32 {
    f16::from_bits(x).to_f32()
}

/// The nearest half-precision float.
#[export]
pub extern "C" fn ggml_fp32_to_fp16(x: f32) -> ggml_fp16_t {
    f16::from_f32(x).to_bits()
}

/// Widens a bfloat16.
#[export]
pub extern "C" fn ggml_bf16_to_fp32(x: ggml_bf16_t) -> f32 {
    f32::from_bits(u32::from(x.bits) << 16)
}

/// The nearest bfloat16.
#[export]
pub extern "C" fn ggml_fp32_to_bf16(x: f32) -> ggml_bf16_t {
    ggml_bf16_t { bits: bf16::from_f32(x).to_bits() }
}

/// Converts `n` values.
#[export]
pub unsafe extern "C" fn ggml_fp16_to_fp32_row(x: *const ggml_fp16_t, y: *mut f32, n: i64) {
    // SAFETY: both arrays hold that many.
    unsafe { decode(F16, x.cast(), y, n) }
}

/// Converts `n` values.
#[export]
pub unsafe extern "C" fn ggml_fp32_to_fp16_row(x: *const f32, y: *mut ggml_fp16_t, n: i64) {
    // SAFETY: both arrays hold that many.
    unsafe { encode(F16, x, y.cast(), 1, n, ptr::null()) };
}

/// Converts `n` values.
#[export]
pub unsafe extern "C" fn ggml_bf16_to_fp32_row(x: *const ggml_bf16_t, y: *mut f32, n: i64) {
    // SAFETY: both arrays hold that many.
    unsafe { decode(BF16, x.cast(), y, n) }
}

/// Converts `n` values.
#[export]
pub unsafe extern "C" fn ggml_fp32_to_bf16_row(x: *const f32, y: *mut ggml_bf16_t, n: i64) {
    // SAFETY: both arrays hold that many.
    unsafe { encode(BF16, x, y.cast(), 1, n, ptr::null()) };
}

/// The same as `ggml_fp32_to_bf16_row`.
#[export]
pub unsafe extern "C" fn ggml_fp32_to_bf16_row_ref(x: *const f32, y: *mut ggml_bf16_t, n: i64) {
    // SAFETY: the same promise.
    unsafe { ggml_fp32_to_bf16_row(x, y, n) }
}

/// Whether the data is whole blocks without infinities and NaNs. If not, the log says why.
#[export]
pub unsafe extern "C" fn ggml_validate_row_data(r#type: CEnum<ggml_type>, data: *const c_void, nbytes: usize) -> bool {
    let Some(ty) = r#type.get() else {
        error!("there is no type {}", r#type.raw());
        return false;
    };
    // SAFETY: the array holds that many.
    ggml_quant::validate(ty, unsafe { array(data.cast(), nbytes) }).inspect_err(|error| warn!("{error}")).is_ok()
}

/// Does nothing: an encoder's tables are built when it first needs them.
#[export]
pub extern "C" fn ggml_quantize_init(_type: CEnum<ggml_type>) {}

/// Does nothing: those tables stay until the process ends.
#[export]
pub extern "C" fn ggml_quantize_free() {}

/// Whether `ggml_quantize_chunk` refuses the type without an importance matrix.
#[export]
pub extern "C" fn ggml_quantize_requires_imatrix(r#type: CEnum<ggml_type>) -> bool {
    r#type.get().is_some_and(ggml_quant::needs_importance)
}

/// Quantizes `nrows` rows of a matrix, from its element `start` on, into their place in `dst`. Returns the bytes
/// written. `imatrix` is NULL, or says for each column how much an error costs.
#[export]
pub unsafe extern "C" fn ggml_quantize_chunk(
    r#type: CEnum<ggml_type>,
    src: *const f32,
    dst: *mut c_void,
    start: i64,
    nrows: i64,
    n_per_row: i64,
    imatrix: *const f32,
) -> usize {
    let ty = known(r#type);
    let start = size(start);
    require!(!imatrix.is_null() || !ggml_quant::needs_importance(ty), "{ty} needs an importance matrix");
    require!(start.is_multiple_of(size(n_per_row)), "element {start} does not start a row of {n_per_row}");
    // SAFETY: both matrices reach to the end of those rows.
    unsafe { encode(ty, src.add(start), dst.add(ty.row_bytes(start)), nrows, n_per_row, imatrix) }
}
