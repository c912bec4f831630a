// Reading rows in chunks of eight values.
#include "tensor.h"

struct Float8 {
    vec4 low;
    vec4 high;
};

Float8 float8_of(vec4 low, vec4 high) {
    Float8 chunk;
    chunk.low = low;
    chunk.high = high;
    return chunk;
}

Float8 float8_zeros() {
    return float8_of(vec4(0.0f), vec4(0.0f));
}

vec4 from_f16x4(uint first, uint second) {
    return vec4(low_f16(first), high_f16(first), low_f16(second), high_f16(second));
}

vec4 from_bf16x4(uint first, uint second) {
    return as_floats(uvec4(first << 16, first & 0xffff0000u, second << 16, second & 0xffff0000u));
}

vec4 four_at(Tensor tensor, Address row, uint x) {
    vec4 values = vec4(0.0f);
    UNROLL for (uint i = 0u; i < 4u; i++) {
        if (x + i < tensor.ne.x) values[i] = get_in_row(tensor, row, x + i);
    }
    return values;
}

// Values 8 * index and on, of which the first must be in the row. Those past its end are zero.
Float8 get_float8(Tensor tensor, Address row, uint index) {
#if defined(DECODERS)
    if (is_quantized(tensor.type)) {
        Run run = decode_run(tensor.type, row, index / 4u, index / 2u % 2u);
        bool is_first = index % 2u == 0u;
        return float8_of(values_of(run, is_first ? run.codes.x : run.codes.z),
                        values_of(run, is_first ? run.codes.y : run.codes.w));
    }
#endif
    if (tensor.is_aligned && tensor.type == F32) {
        return float8_of(as_floats(load128(row + 32u * index)), as_floats(load128(row + (32u * index + 16u))));
    }
    if (tensor.is_aligned && (tensor.type == F16 || tensor.type == BF16)) {
        uvec4 bits = load128(row + 16u * index);
        if (tensor.type == F16) return float8_of(from_f16x4(bits.x, bits.y), from_f16x4(bits.z, bits.w));
        return float8_of(from_bf16x4(bits.x, bits.y), from_bf16x4(bits.z, bits.w));
    }
    return float8_of(four_at(tensor, row, 8u * index), four_at(tensor, row, 8u * index + 4u));
}

uvec4 to_f16x8(Float8 chunk, float factor) {
    vec4 a = chunk.low * factor;
    vec4 b = chunk.high * factor;
    return uvec4(pack_f16(a.x, a.y), pack_f16(a.z, a.w), pack_f16(b.x, b.y), pack_f16(b.z, b.w));
}

// Like `get_float8`, as f16.
uvec4 get_f16x8(Tensor tensor, Address row, uint index) {
    if (tensor.is_aligned && tensor.type == F16) return load128(row + 16u * index);
    return to_f16x8(get_float8(tensor, row, index), 1.0f);
}

vec4 fma4(vec4 a, float b, vec4 c) {
    return vec4(fma(a.x, b, c.x), fma(a.y, b, c.y), fma(a.z, b, c.z), fma(a.w, b, c.w));
}

float dot_float8(Float8 a, Float8 b) {
    return dot(a.low, b.low) + dot(a.high, b.high);
}
