// Reading rows eight values at a time.
#include "tensor.h"

struct Eight {
    vec4 low;
    vec4 high;
};

Eight eight_of(vec4 low, vec4 high) {
    Eight eight;
    eight.low = low;
    eight.high = high;
    return eight;
}

Eight eight_zeros() {
    return eight_of(vec4(0.0f), vec4(0.0f));
}

vec4 from_halves(uint first, uint second) {
    return vec4(low_half(first), high_half(first), low_half(second), high_half(second));
}

vec4 from_bfloats(uint first, uint second) {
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
Eight get_eight(Tensor tensor, Address row, uint index) {
#if defined(DECODERS)
    if (is_quantized(tensor.type)) {
        Run run = decode_run(tensor.type, row, index / 4u, index / 2u % 2u);
        bool is_first = index % 2u == 0u;
        return eight_of(values_of(run, is_first ? run.codes.x : run.codes.z),
                        values_of(run, is_first ? run.codes.y : run.codes.w));
    }
#endif
    if (tensor.is_aligned && tensor.type == F32) {
        return eight_of(as_floats(load128(row + 32u * index)), as_floats(load128(row + (32u * index + 16u))));
    }
    if (tensor.is_aligned && (tensor.type == F16 || tensor.type == BF16)) {
        uvec4 bits = load128(row + 16u * index);
        if (tensor.type == F16) return eight_of(from_halves(bits.x, bits.y), from_halves(bits.z, bits.w));
        return eight_of(from_bfloats(bits.x, bits.y), from_bfloats(bits.z, bits.w));
    }
    return eight_of(four_at(tensor, row, 8u * index), four_at(tensor, row, 8u * index + 4u));
}

uvec4 to_halves(Eight eight, float factor) {
    vec4 a = eight.low * factor;
    vec4 b = eight.high * factor;
    return uvec4(pack_halves(a.x, a.y), pack_halves(a.z, a.w), pack_halves(b.x, b.y), pack_halves(b.z, b.w));
}

// Like `get_eight`, as halves.
uvec4 get_halves(Tensor tensor, Address row, uint index) {
    if (tensor.is_aligned && tensor.type == F16) return load128(row + 16u * index);
    return to_halves(get_eight(tensor, row, index), 1.0f);
}

float dot_eight(Eight a, Eight b) {
    return dot(a.low, b.low) + dot(a.high, b.high);
}
