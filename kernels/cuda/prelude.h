// The kernels' language in CUDA C++. kernels/README.md says what each name must do.
typedef unsigned long long Wide;
typedef Wide Address;
typedef Four<float> vec4;
typedef Four<uint> uvec4;

#define UNROLL _Pragma("unroll")
#define GROUP (blockIdx.y * gridDim.x + blockIdx.x)
#define LOCAL threadIdx.x
#define LANE (LOCAL % SUBGROUP)

// The conversion tells the compiler that this is not shared memory.
#define AT(type, address) (*static_cast<type *>(__cvta_global_to_generic(address)))
#define load8(address) uint(AT(unsigned char, address))
#define load16(address) uint(AT(unsigned short, address))
#define load32(address) AT(uint, address)
#define load64(address) AT(Wide, address)
#define load128(address) AT(uvec4, address)
#define store8(address, bits) AT(unsigned char, address) = (bits)
#define store16(address, bits) AT(unsigned short, address) = (bits)
#define store32(address, bits) AT(uint, address) = (bits)
#define store64(address, bits) AT(Wide, address) = (bits)
#define store128(address, bits) AT(uvec4, address) = (bits)

#define as_float __uint_as_float
#define as_uint __float_as_uint
#define bit_count(bits) uint(__popc(bits))
#define barrier __syncthreads
#define shuffle_xor(value, mask) __shfl_xor_sync(0xffffffffu, value, mask)
#define exp __expf

template <typename T> T clamp(T value, T least, T greatest) {
    return min(max(value, least), greatest);
}

inline float dot(vec4 a, vec4 b) {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, a.x * b.x)));
}

// A permutation picks among eight bytes, so each half of the table is tried, and the codes' top bits choose.
#define look_up_bytes look_up_by_permuting
inline uint look_up_bytes(uvec4 table, uint codes) {
    uint nibbles = __byte_perm(codes | (codes >> 4), 0u, 0x4420u);
    uint low = __byte_perm(table.x, table.y, nibbles & 0x7777u);
    uint high = __byte_perm(table.z, table.w, nibbles & 0x7777u);
    return __byte_perm(low, high, 0x3210u | ((nibbles & 0x8888u) >> 1));
}

#if defined(USES_TENSOR_CORES)
// A fragment is 16 by 16, in four squares of 8 by 8. Of each, a thread has two neighbours in row LANE / 4.
// The squares of Left go down first, and those of Right along K first.
typedef uvec4 Left;
typedef uvec4 Right;
struct Sums {
    vec4 sides[2];
};

inline void multiply_add(vec4 & sums, Left left, uint first, uint second) {
#if __CUDA_ARCH__ >= 800
    mma_m16n8k16_f16(sums, left, first, second);
#else
    mma_m16n8k8_f16(sums, left.x, left.y, first);
    mma_m16n8k8_f16(sums, left.z, left.w, second);
#endif
}

inline uvec4 mma_int8(Left left, Right right, uint side, uint start) {
    uvec4 sums(start);
#if __CUDA_ARCH__ >= 800
    mma_m16n8k32_s8(sums, left, right[2u * side], right[2u * side + 1u]);
#else
    UNROLL for (uint k = 0u; k < 2u; k++) {
        mma_m8n8k16_s8(sums.x, sums.y, left[2u * k], right[2u * side + k]);
        mma_m8n8k16_s8(sums.z, sums.w, left[2u * k + 1u], right[2u * side + k]);
    }
#endif
    return sums;
}

inline void store_sums(Sums sums, float * to, uint stride) {
    UNROLL for (uint i = 0u; i < 8u; i++) {
        to[(LANE / 4u + i / 2u % 2u * 8u) * stride + i / 4u * 8u + LANE % 4u * 2u + i % 2u] = sums.sides[i / 4u][i % 4u];
    }
}

// Each thread names one of the 32 rows of the four squares.
#define LOAD_LEFT(left, array, first, stride) left = ldmatrix_x4(&array[(first) + LANE % 16u * (stride) + LANE / 16u])
#define LOAD_RIGHT_BY_COLUMNS(right, array, first, stride) \
    right = ldmatrix_x4(&array[(first) + (LANE / 16u * 8u + LANE % 8u) * (stride) + LANE / 8u % 2u])
#define LOAD_RIGHT_BY_ROWS(right, array, first, stride) \
    right = ldmatrix_x4_trans(&array[(first) + LANE % 16u * (stride) + LANE / 16u])
#define CLEAR_SUMS(sums) (sums).sides[0] = (sums).sides[1] = vec4(0.0f)
#define MULTIPLY_ADD(sums, left, right) \
    (multiply_add((sums).sides[0], left, (right).x, (right).y), multiply_add((sums).sides[1], left, (right).z, (right).w))
#define STORE_SUMS(sums, array, first, stride) store_sums(sums, &array[first], stride)
#endif

#include "operand.h"

struct Parameters { PARAMETERS };
static_assert(sizeof(Parameters) == PARAMETER_BYTES, "the launch packs its parameters otherwise");

// A kernel that has shared memory hides this type with its own.
typedef uint Shared;
#define SHARED(type, name) typedef type Shared

// Only an entry point has parameters, so the kernel's functions are members of a struct, which entry.h closes.
struct Kernel {
