//! The CPU features that the kernels in use are built on. One that the CPU has and no kernel needs reads as 0.

use std::ffi::{CStr, c_int};

use ggml_export::export;

fn uses(feature: &CStr) -> c_int {
    ggml_cpu::features::in_use().any(|name| name == feature).into()
}

/// Whether the kernels use SSE3.
#[export]
pub extern "C" fn ggml_cpu_has_sse3() -> c_int {
    uses(c"SSE3")
}

/// Whether the kernels use SSSE3.
#[export]
pub extern "C" fn ggml_cpu_has_ssse3() -> c_int {
    uses(c"SSSE3")
}

/// Whether the kernels use AVX.
#[export]
pub extern "C" fn ggml_cpu_has_avx() -> c_int {
    uses(c"AVX")
}

/// Whether the kernels use AVX-VNNI.
#[export]
pub extern "C" fn ggml_cpu_has_avx_vnni() -> c_int {
    uses(c"AVX_VNNI")
}

/// Whether the kernels use AVX2.
#[export]
pub extern "C" fn ggml_cpu_has_avx2() -> c_int {
    uses(c"AVX2")
}

/// Whether the kernels use BMI2.
#[export]
pub extern "C" fn ggml_cpu_has_bmi2() -> c_int {
    uses(c"BMI2")
}

/// Whether the kernels use F16C.
#[export]
pub extern "C" fn ggml_cpu_has_f16c() -> c_int {
    uses(c"F16C")
}

/// Whether the kernels use FMA3.
#[export]
pub extern "C" fn ggml_cpu_has_fma() -> c_int {
    uses(c"FMA")
}

/// Whether the kernels use AVX-512.
#[export]
pub extern "C" fn ggml_cpu_has_avx512() -> c_int {
    uses(c"AVX512")
}

/// Whether the kernels use AVX-512 VBMI.
#[export]
pub extern "C" fn ggml_cpu_has_avx512_vbmi() -> c_int {
    uses(c"AVX512_VBMI")
}

/// Whether the kernels use AVX-512 VNNI.
#[export]
pub extern "C" fn ggml_cpu_has_avx512_vnni() -> c_int {
    uses(c"AVX512_VNNI")
}

/// Whether the kernels use AVX-512 BF16.
#[export]
pub extern "C" fn ggml_cpu_has_avx512_bf16() -> c_int {
    uses(c"AVX512_BF16")
}

/// Whether the kernels use AMX.
#[export]
pub extern "C" fn ggml_cpu_has_amx_int8() -> c_int {
    uses(c"AMX_INT8")
}

/// Whether the kernels use NEON.
#[export]
pub extern "C" fn ggml_cpu_has_neon() -> c_int {
    uses(c"NEON")
}

/// Whether the kernels use Arm's fused multiply-add.
#[export]
pub extern "C" fn ggml_cpu_has_arm_fma() -> c_int {
    uses(c"ARM_FMA")
}

/// Whether the kernels use Arm's FP16 vector arithmetic.
#[export]
pub extern "C" fn ggml_cpu_has_fp16_va() -> c_int {
    uses(c"FP16_VA")
}

/// Whether the kernels use Arm's dot products.
#[export]
pub extern "C" fn ggml_cpu_has_dotprod() -> c_int {
    uses(c"DOTPROD")
}

/// Whether the kernels use Arm's i8mm.
#[export]
pub extern "C" fn ggml_cpu_has_matmul_int8() -> c_int {
    uses(c"MATMUL_INT8")
}

/// Whether the kernels use SVE.
#[export]
pub extern "C" fn ggml_cpu_has_sve() -> c_int {
    uses(c"SVE")
}

/// Whether the kernels use SME.
#[export]
pub extern "C" fn ggml_cpu_has_sme() -> c_int {
    uses(c"SME")
}

/// Whether the kernels use SME2.
#[export]
pub extern "C" fn ggml_cpu_has_sme2() -> c_int {
    uses(c"SME2")
}

/// Whether the kernels use the RISC-V vector extension.
#[export]
pub extern "C" fn ggml_cpu_has_riscv_v() -> c_int {
    uses(c"RISCV_V")
}

/// Whether the kernels use VSX.
#[export]
pub extern "C" fn ggml_cpu_has_vsx() -> c_int {
    uses(c"VSX")
}

/// Whether the kernels use VXE.
#[export]
pub extern "C" fn ggml_cpu_has_vxe() -> c_int {
    uses(c"VXE")
}

/// Whether the kernels use WebAssembly SIMD.
#[export]
pub extern "C" fn ggml_cpu_has_wasm_simd() -> c_int {
    uses(c"WASM_SIMD")
}

/// Whether the kernels use llamafile's sgemm.
#[export]
pub extern "C" fn ggml_cpu_has_llamafile() -> c_int {
    uses(c"LLAMAFILE")
}

/// The bytes in the SVE vectors that the kernels use: 0, since none is built on them.
#[export]
pub extern "C" fn ggml_cpu_get_sve_cnt() -> c_int {
    0
}

/// The bytes in the RISC-V vectors that the kernels use: 0, since none is built on them.
#[export]
pub extern "C" fn ggml_cpu_get_rvv_vlen() -> c_int {
    0
}
