//! The CPU features that the kernels in use are built on, under the names that ggml reports.

use std::ffi::CStr;

use crate::isa::Isa;

pub fn in_use() -> impl Iterator<Item = &'static CStr> {
    const AVX2: &[&CStr] = &[c"SSE3", c"SSSE3", c"AVX", c"AVX2", c"F16C", c"FMA"];
    const NEON: &[&CStr] = &[c"NEON", c"ARM_FMA"];
    let lists: [&[&CStr]; 2] = match Isa::current().name {
        "avx2" => [AVX2, &[]],
        "avx-vnni" => [AVX2, &[c"AVX_VNNI"]],
        "avx512" => [AVX2, &[c"AVX512", c"AVX512_VNNI"]],
        "neon" => [NEON, &[]],
        "dotprod" => [NEON, &[c"DOTPROD"]],
        "i8mm" => [NEON, &[c"DOTPROD", c"MATMUL_INT8"]],
        _ => [&[], &[]],
    };
    lists.into_iter().flatten().copied()
}
