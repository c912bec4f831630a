// The kernels' language in MSL. kernels/README.md says what each name must do. The text starts with
// `#include <metal_stdlib>`, so that no macro of the launch can disturb that header.
using namespace metal;

#define Wide ulong
#define Address ulong
#define vec4 float4
#define uvec4 uint4

#define UNROLL _Pragma("clang loop unroll(full)")

#define AT(type, address) (*reinterpret_cast<device type *>(address))
#define load8(address) uint(AT(uchar, address))
#define load16(address) uint(AT(ushort, address))
#define load32(address) AT(uint, address)
#define load64(address) AT(ulong, address)
#define load128(address) AT(uint4, address)
#define store8(address, bits) AT(uchar, address) = uchar(bits)
#define store16(address, bits) AT(ushort, address) = ushort(bits)
#define store32(address, bits) AT(uint, address) = (bits)
#define store64(address, bits) AT(ulong, address) = (bits)
#define store128(address, bits) AT(uint4, address) = (bits)

#define as_float(bits) as_type<float>(uint(bits))
#define as_uint(value) as_type<uint>(float(value))
#define bit_count(bits) popcount(uint(bits))
#define low_f16(bits) float(as_type<half2>(uint(bits)).x)
#define high_f16(bits) float(as_type<half2>(uint(bits)).y)
#define pack_f16(low, high) as_type<uint>(half2(half(low), half(high)))
#define barrier() threadgroup_barrier(mem_flags::mem_threadgroup)
#define shuffle_xor(value, mask) simd_shuffle_xor(value, ushort(mask))

// Apple's GPUs have no instruction for this.
inline int dot_int8(uint a, uint b, int sum) {
    char4 left = as_type<char4>(a);
    char4 right = as_type<char4>(b);
    return sum + int(left.x) * int(right.x) + int(left.y) * int(right.y) + int(left.z) * int(right.z) +
           int(left.w) * int(right.w);
}

#if defined(USES_TENSOR_CORES)
#define Left simdgroup_half8x8
#define Right simdgroup_half8x8
#define Sums simdgroup_float8x8

#define LOAD_F16(to, array, first, stride, is_transposed) \
    simdgroup_load(to, reinterpret_cast<const threadgroup half *>(&array[first]), 8u * (stride), ulong2(0, 0), is_transposed)
#define LOAD_LEFT(left, array, first, stride) LOAD_F16(left, array, first, stride, false)
#define LOAD_RIGHT_BY_COLUMNS(right, array, first, stride) LOAD_F16(right, array, first, stride, true)
#define LOAD_RIGHT_BY_ROWS(right, array, first, stride) LOAD_F16(right, array, first, stride, false)
#define CLEAR_SUMS(sums) sums = make_filled_simdgroup_matrix<float, 8, 8>(0.0f)
#define MULTIPLY_ADD(sums, left, right) simdgroup_multiply_accumulate(sums, left, right, sums)
#define STORE_SUMS(sums, array, first, stride) simdgroup_store(sums, &array[first], stride)
#endif

#include "operand.h"

struct Parameters { PARAMETERS };
static_assert(sizeof(Parameters) == PARAMETER_BYTES, "the launch packs its parameters otherwise");

// A kernel that has shared memory hides this type with its own.
typedef uint Shared;
#define SHARED(type, name) typedef type Shared

// Only an entry point has parameters and shared memory, so the kernel's functions are members of a struct, which
// entry.metal closes.
struct Kernel {
