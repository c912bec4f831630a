// Quantizing groups of 32 values: to the block types of a KV cache, and to the int8 activations of a mul_mat.
#include "tensor.h"

struct Group {
    float values[32];
};

// The first value of the greatest magnitude.
float signed_absmax(Group group) {
    float peak = 0.0f;
    UNROLL for (uint i = 0u; i < 32u; i++) peak = abs(group.values[i]) > abs(peak) ? group.values[i] : peak;
    return peak;
}

float inverse_or_zero(float scale) {
    return abs(scale) < 1.2e-38f ? 0.0f : 1.0f / scale;
}

uint signed_byte(float value) {
    return uint(int(round_away(value))) & 255u;
}

// A group of activations takes 48 bytes: 32 int8 values, their scale, and the dequantized sum of each 16.
#define INT8_GROUP_BYTES 48u

void store_int8_group(Address address, Group group) {
    float scale = abs(signed_absmax(group)) / 127.0f;
    float inverse_scale = inverse_or_zero(scale);
    vec4 header = vec4(scale, 0.0f, 0.0f, 0.0f);
    UNROLL for (uint part = 0u; part < 2u; part++) {
        uvec4 words = uvec4(0u);
        int sum = 0;
        float check = 0.0f;
        UNROLL for (uint i = 0u; i < 16u; i++) {
            words[i / 4u] |= signed_byte(group.values[16u * part + i] * inverse_scale) << (i % 4u * 8u);
            check += abs(group.values[16u * part + i]);
        }
        UNROLL for (uint i = 0u; i < 4u; i++) sum = dot_int8(words[i], 0x01010101u, sum);
        store128(address + 16u * part, words);
        // An infinity or a NaN must reach the result.
        if (as_uint(check) >= 0x7f800000u) header.x = check;
        header[1u + part] = scale * float(sum);
    }
    store128(address + 32u, as_uints(header));
}

#if defined(QUANTIZES_TO)
// `a / b` rounded as on the CPU. A GPU's may be two units off, which moves a value that lies halfway between two codes.
float exact_quotient(float a, float b) {
    float rough = a / b;
    if (!(min(min(abs(a), abs(b)), abs(rough)) > 1e-37f && max(abs(a), abs(rough)) < 1e38f)) return rough;
    Wide dividend = Wide((as_uint(a) & 0x7fffffu) | 0x800000u) << 26;
    Wide divisor = Wide((as_uint(b) & 0x7fffffu) | 0x800000u);
    uint digits = uint(dividend / divisor) | (dividend % divisor != Wide(0u) ? 1u : 0u);
    return as_float(as_uint(float(digits)) + (as_uint(a) & 0xff800000u) - (as_uint(b) & 0xff800000u) - (26u << 23));
}

struct Codes {
    uint codes[32];
};

void store_nibbles(Address address, Codes all) {
    UNROLL for (uint i = 0u; i < 16u; i += 2u) {
        uint low = (all.codes[i] & 15u) | ((all.codes[i + 1u] & 15u) << 8);
        store16(address + i, low | ((all.codes[i + 16u] & 15u) << 4) | ((all.codes[i + 17u] & 15u) << 12));
    }
}

#if QUANTIZES_TO == Q8_0
// As in the CPU's KV cache, a tie goes to the even integer.
uint nearest_byte(float value) {
    return signed_byte(abs(value - trunc(value)) == 0.5f ? 2.0f * round_away(0.5f * value) : value);
}

void store_block(Address block, Group group) {
    float peak = abs(signed_absmax(group));
    float inverse_scale = peak < 4e-37f ? 0.0f : exact_quotient(127.0f, peak);
    store16(block, to_f16(exact_quotient(peak, 127.0f)));
    UNROLL for (uint i = 0u; i < 32u; i += 2u) {
        uint pair = nearest_byte(group.values[i] * inverse_scale) |
                    (nearest_byte(group.values[i + 1u] * inverse_scale) << 8);
        store16(block + (2u + i), pair);
    }
}

#elif QUANTIZES_TO == IQ4_NL
float iq4_value(uint code) {
    return signed_bytes(look_up_bytes(IQ4_VALUES, code)).x;
}

uint iq4_code(float position) {
    uint code = 0u;
    UNROLL for (uint i = 0u; i < 15u; i++) code += 2.0f * position >= iq4_value(i) + iq4_value(i + 1u) ? 1u : 0u;
    return code;
}

// The CPU's search: the best of 16 trial scales, each refitted by weighted least squares.
void store_block(Address block, Group group) {
    float squares = 0.0f;
    for (uint i = 0u; i < 32u; i++) squares += group.values[i] * group.values[i];
    float per_square = 0.5f / max(squares / 32.0f, 1.2e-38f);
    float peak = signed_absmax(group);
    float best = 0.0f;
    float best_gain = 0.0f;
    for (uint trial = 0u; trial < 16u; trial++) {
        float inverse_scale = inverse_or_zero(peak / (4.5f * float(trial) + (trial < 10u ? -140.0f : 60.0f)));
        float products = 0.0f;
        float norm = 0.0f;
        for (uint i = 0u; i < 32u; i++) {
            float value = group.values[i];
            float integer = iq4_value(iq4_code(value * inverse_scale));
            float weighted = sqrt(1.0f + value * value * per_square) * integer;
            norm += weighted * integer;
            products += weighted * value;
        }
        if (products * products / norm > best_gain) {
            best = products / norm;
            best_gain = best * products;
        }
    }
    uint scale = to_f16(clamp(best, -65504.0f, 65504.0f));
    Codes all;
    for (uint i = 0u; i < 32u; i++) all.codes[i] = iq4_code(group.values[i] * inverse_or_zero(low_f16(scale)));
    store16(block, scale);
    store_nibbles(block + 2u, all);
}

#else
void store_block(Address block, Group group) {
    bool has_min = QUANTIZES_TO == Q4_1 || QUANTIZES_TO == Q5_1;
    bool has_fifth = QUANTIZES_TO == Q5_0 || QUANTIZES_TO == Q5_1;
    float top = has_fifth ? 31.0f : 15.0f;
    float centre = has_min ? 0.0f : (top + 1.0f) / 2.0f;
    float min_value = has_min ? group.values[0] : 0.0f;
    float max_value = min_value;
    UNROLL for (uint i = 1u; i < 32u; i++) {
        if (has_min) min_value = min(min_value, group.values[i]);
        max_value = max(max_value, group.values[i]);
    }
    float scale = has_min ? exact_quotient(max_value - min_value, top) : signed_absmax(group) / -centre;
    float inverse_scale = abs(scale) < 1.2e-38f ? 0.0f : exact_quotient(1.0f, scale);
    Codes all;
    uint fifth = 0u;
    UNROLL for (uint i = 0u; i < 32u; i++) {
        all.codes[i] = uint(min((group.values[i] - min_value) * inverse_scale + (centre + 0.5f), top));
        fifth |= (all.codes[i] >> 4) << i;
    }
    store16(block, to_f16(scale));
    if (has_min) store16(block + 2u, to_f16(min_value));
    Address rest = block + (has_min ? 4u : 2u);
    if (has_fifth) store16(rest, fifth & 0xffffu);
    if (has_fifth) store16(rest + 2u, fifth >> 16);
    store_nibbles(rest + (has_fifth ? 4u : 0u), all);
}
#endif
#endif
