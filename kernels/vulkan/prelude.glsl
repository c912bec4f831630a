// The kernels' language in GLSL. kernels/README.md says what each name must do.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_integer_dot_product : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#if defined(USES_TENSOR_CORES)
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#endif

#define Wide uint64_t
#define Address uint64_t
#define UNROLL [[unroll]]
#define SHARED(type, name) shared type name

#include "operand.h"

layout(local_size_x = THREADS) in;

#if PARAMETER_BYTES <= PUSHED_BYTES
layout(push_constant, std430) uniform Pushed { PARAMETERS } p;
#else
layout(buffer_reference, std430, buffer_reference_align = 16) readonly buffer Parameters { PARAMETERS };
layout(push_constant) uniform Pushed { Parameters p; };
#endif

#define GROUP (gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x)
// Vulkan does not promise that a subgroup's local indices are neighbours.
#define LOCAL (gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID)

shared float per_subgroup[THREADS / SUBGROUP];

layout(buffer_reference, buffer_reference_align = 1) buffer Bits8 { uint8_t value; };
layout(buffer_reference, buffer_reference_align = 2) buffer Bits16 { uint16_t value; };
layout(buffer_reference, buffer_reference_align = 4) buffer Bits32 { uint value; };
layout(buffer_reference, buffer_reference_align = 8) buffer Bits64 { Wide value; };
layout(buffer_reference, buffer_reference_align = 16) buffer Bits128 { uvec4 value; };

#define load8(address) uint(Bits8(address).value)
#define load16(address) uint(Bits16(address).value)
#define load32(address) Bits32(address).value
#define load64(address) Bits64(address).value
#define load128(address) Bits128(address).value
#define store8(address, bits) Bits8(address).value = uint8_t(bits)
#define store16(address, bits) Bits16(address).value = uint16_t(bits)
#define store32(address, bits) Bits32(address).value = (bits)
#define store64(address, bits) Bits64(address).value = (bits)
#define store128(address, bits) Bits128(address).value = (bits)

#define as_float uintBitsToFloat
#define as_uint floatBitsToUint
#define bit_count(bits) uint(bitCount(bits))
#define low_f16(bits) unpackHalf2x16(bits).x
#define high_f16(bits) unpackHalf2x16(bits).y
#define pack_f16(low, high) packHalf2x16(vec2(low, high))
#define dot_int8(a, b, sum) (dotPacked4x8EXT(int(a), int(b)) + (sum))
#define shuffle_xor subgroupShuffleXor

#if defined(USES_TENSOR_CORES)
#define Left coopmat<float16_t, gl_ScopeSubgroup, MMA_M, MMA_K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, MMA_K, MMA_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, MMA_M, MMA_N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

#define CLEAR_SUMS(sums) sums = Sums(0.0f)
#define LOAD_LEFT(left, array, first, stride) coopMatLoad(left, array, first, stride, BY_ROWS)
#define LOAD_RIGHT_BY_COLUMNS(right, array, first, stride) coopMatLoad(right, array, first, stride, BY_COLUMNS)
#define LOAD_RIGHT_BY_ROWS(right, array, first, stride) coopMatLoad(right, array, first, stride, BY_ROWS)
#define MULTIPLY_ADD(sums, left, right) sums = coopMatMulAdd(left, right, sums)
#define STORE_SUMS(sums, array, first, stride) coopMatStore(sums, array, first, stride, BY_ROWS)
#endif

void compute();

void main() {
    if (GROUP < p.groups) compute();
}
