//! The CPU's type traits: conversions and dot products of single rows.

use ggml_cpu::convert;

use crate::prelude::*;

/// # Safety
/// `values` must have `len` floats, and `bytes` room for them in this type.
unsafe fn encode(ty: ggml_type, values: *const f32, bytes: *mut c_void, len: i64) {
    if let Ok(len @ 1..) = usize::try_from(len) {
        // SAFETY: the caller has promised `len` floats, and room for them in this type.
        unsafe { convert::from_floats(ty, array(values, len), array_mut(bytes.cast(), ty.row_bytes(len))) }
    }
}

/// # Safety
/// `bytes` must have `len` elements of this type, and `values` room for them.
unsafe fn decode(ty: ggml_type, bytes: *const c_void, values: *mut f32, len: i64) {
    if let Ok(len @ 1..) = usize::try_from(len) {
        // SAFETY: the caller has promised `len` elements of this type, and room for them as floats.
        unsafe { convert::to_floats(ty, array(bytes.cast(), ty.row_bytes(len)), array_mut(values, len)) }
    }
}

/// The type that callers of `vec_dot` expect its second operand to have.
const fn vec_dot_type(ty: ggml_type) -> Option<ggml_type> {
    use ggml_type::*;
    match ty {
        I8 | I16 | I32 | I64 | F64 | Q8_K => None,
        F32 | F16 | F8_E4M3 => Some(F32),
        BF16 => Some(BF16),
        Q4_1 | Q5_1 | Q8_1 => Some(Q8_1),
        _ if ty.block_len() == 256 => Some(Q8_K),
        _ => Some(Q8_0),
    }
}

unsafe extern "C" fn from_float<const TYPE: usize>(x: *const f32, y: *mut c_void, k: i64) {
    // SAFETY: the caller passes `k` floats and room for them.
    unsafe { encode(ggml_type::ALL[TYPE], x, y, k) }
}

unsafe extern "C" fn vec_dot<const TYPE: usize>(
    n: c_int,
    s: *mut f32,
    _: usize,
    x: *const c_void,
    _: usize,
    y: *const c_void,
    _: usize,
    _: c_int,
) {
    // SAFETY: the caller passes two rows of `n` elements and a place for the result.
    unsafe { *s = dot(ggml_type::ALL[TYPE], [x, y], n.max(0) as usize) }
}

/// # Safety
/// The rows must have `len` elements of the type and of its `vec_dot_type`.
unsafe fn dot(ty: ggml_type, rows: [*const c_void; 2], len: usize) -> f32 {
    const RUN: usize = 1024;
    let types = [ty, vec_dot_type(ty).expect("only types with a vec_dot_type are multiplied")];
    let mut runs = [[0.0; RUN]; 2];
    let mut sum = 0.0;
    for (start, len) in (0..len).step_by(RUN).map(|start| (start, RUN.min(len - start))) {
        for ((ty, row), run) in types.into_iter().zip(rows).zip(&mut runs) {
            // SAFETY: the run lies in the row.
            unsafe { decode(ty, row.byte_add(ty.row_bytes(start)), run.as_mut_ptr(), len as i64) };
        }
        sum += ggml_cpu::dot(&runs[0][..len], &runs[1][..len]);
    }
    sum
}

fn traits_of<const TYPE: usize>() -> ggml_type_traits_cpu {
    use ggml_type::*;
    let ty = ggml_type::ALL[TYPE];
    let is_encoded = !matches!(ty, I8 | I16 | I64 | F64 | IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S);
    ggml_type_traits_cpu {
        from_float: is_encoded.then_some(from_float::<TYPE>),
        vec_dot: (vec_dot_type(ty).is_some() && ty != Q8_1).then_some(vec_dot::<TYPE>),
        vec_dot_type: vec_dot_type(ty).unwrap_or(F32).into(),
        nrows: vec_dot_type(ty).is_some().into(),
    }
}

/// Functions for single rows of a type. They are for callers that have no graph: a `MUL_MAT` is much faster.
#[export]
pub extern "C" fn ggml_get_type_traits_cpu(r#type: CEnum<ggml_type>) -> *const ggml_type_traits_cpu {
    macro_rules! table {
        ($($index:literal)+) => { [$(traits_of::<$index>()),+] };
    }
    static KNOWN: std::sync::LazyLock<[ggml_type_traits_cpu; ggml_type::ALL.len()]> = std::sync::LazyLock::new(
        || table!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35),
    );
    static RETIRED: ggml_type_traits_cpu =
        ggml_type_traits_cpu { from_float: None, vec_dot: None, vec_dot_type: CEnum::from_raw(0), nrows: 0 };
    match ggml_type::ALL.iter().position(|&ty| r#type == ty) {
        Some(index) => &KNOWN[index],
        None if (0..ggml_type::COUNT as c_int).contains(&r#type.raw()) => &RETIRED,
        None => abort!("{} is not a type", r#type.raw()),
    }
}

/// Copies `n` floats.
#[export]
pub unsafe extern "C" fn ggml_cpu_fp32_to_fp32(x: *const f32, y: *mut f32, n: i64) {
    // SAFETY: the caller passes `n` values and room for them.
    unsafe { encode(ggml_type::F32, x, y.cast(), n) }
}

/// Rounds `n` floats towards zero.
#[export]
pub unsafe extern "C" fn ggml_cpu_fp32_to_i32(x: *const f32, y: *mut i32, n: i64) {
    // SAFETY: the caller passes `n` values and room for them.
    unsafe { encode(ggml_type::I32, x, y.cast(), n) }
}

/// Rounds `n` floats to the nearest F16 values.
#[export]
pub unsafe extern "C" fn ggml_cpu_fp32_to_fp16(x: *const f32, y: *mut ggml_fp16_t, n: i64) {
    // SAFETY: the caller passes `n` values and room for them.
    unsafe { encode(ggml_type::F16, x, y.cast(), n) }
}

/// Converts `n` F16 values to floats.
#[export]
pub unsafe extern "C" fn ggml_cpu_fp16_to_fp32(x: *const ggml_fp16_t, y: *mut f32, n: i64) {
    // SAFETY: the caller passes `n` values and room for them.
    unsafe { decode(ggml_type::F16, x.cast(), y, n) }
}

/// Rounds `n` floats to the nearest BF16 values.
#[export]
pub unsafe extern "C" fn ggml_cpu_fp32_to_bf16(x: *const f32, y: *mut ggml_bf16_t, n: i64) {
    // SAFETY: the caller passes `n` values and room for them.
    unsafe { encode(ggml_type::BF16, x, y.cast(), n) }
}

/// Converts `n` BF16 values to floats.
#[export]
pub unsafe extern "C" fn ggml_cpu_bf16_to_fp32(x: *const ggml_bf16_t, y: *mut f32, n: i64) {
    // SAFETY: the caller passes `n` values and room for them.
    unsafe { decode(ggml_type::BF16, x.cast(), y, n) }
}
