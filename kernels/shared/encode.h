// Writing groups of 32 values: as the blocks that a cache can have, and as the tokens of an integer product.
#include "tensor.h"

struct Group {
    float values[32];
};

// The first value of the greatest magnitude.
float peak_of(Group group) {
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

// A token's group takes 48 bytes: 32 integers, their scale, and the sum of each half of the values that they stand for.
#define TOKEN_GROUP_BYTES 48u

void store_token_group(Address address, Group group) {
    float scale = abs(peak_of(group)) / 127.0f;
    float steps = inverse_or_zero(scale);
    vec4 line = vec4(scale, 0.0f, 0.0f, 0.0f);
    UNROLL for (uint part = 0u; part < 2u; part++) {
        uvec4 words = uvec4(0u);
        int sum = 0;
        float check = 0.0f;
        UNROLL for (uint i = 0u; i < 16u; i++) {
            words[i / 4u] |= signed_byte(group.values[16u * part + i] * steps) << (i % 4u * 8u);
            check += abs(group.values[16u * part + i]);
        }
        UNROLL for (uint i = 0u; i < 4u; i++) sum = dot_bytes(words[i], 0x01010101u, sum);
        store128(address + 16u * part, words);
        // An infinity or a NaN must reach the result.
        if (as_uint(check) >= 0x7f800000u) line.x = check;
        line[1u + part] = scale * float(sum);
    }
    store128(address + 32u, as_uints(line));
}

#if defined(ENCODES)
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

#if ENCODES == Q8_0
// As in the CPU's caches, a tie goes to the even integer.
uint nearest_byte(float value) {
    return signed_byte(abs(value - trunc(value)) == 0.5f ? 2.0f * round_away(0.5f * value) : value);
}

void store_block(Address block, Group group) {
    float peak = abs(peak_of(group));
    float steps = peak < 4e-37f ? 0.0f : exact_quotient(127.0f, peak);
    store16(block, to_half(exact_quotient(peak, 127.0f)));
    UNROLL for (uint i = 0u; i < 32u; i += 2u) {
        uint pair = nearest_byte(group.values[i] * steps) | (nearest_byte(group.values[i + 1u] * steps) << 8);
        store16(block + (2u + i), pair);
    }
}

#elif ENCODES == IQ4_NL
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
    float peak = peak_of(group);
    float best = 0.0f;
    float best_gain = 0.0f;
    for (uint trial = 0u; trial < 16u; trial++) {
        float steps = inverse_or_zero(peak / (4.5f * float(trial) + (trial < 10u ? -140.0f : 60.0f)));
        float products = 0.0f;
        float norm = 0.0f;
        for (uint i = 0u; i < 32u; i++) {
            float value = group.values[i];
            float integer = iq4_value(iq4_code(value * steps));
            float weighted = sqrt(1.0f + value * value * per_square) * integer;
            norm += weighted * integer;
            products += weighted * value;
        }
        if (products * products / norm > best_gain) {
            best = products / norm;
            best_gain = best * products;
        }
    }
    uint scale = to_half(clamp(best, -65504.0f, 65504.0f));
    Codes all;
    for (uint i = 0u; i < 32u; i++) all.codes[i] = iq4_code(group.values[i] * inverse_or_zero(low_half(scale)));
    store16(block, scale);
    store_nibbles(block + 2u, all);
}

#else
void store_block(Address block, Group group) {
    bool has_least = ENCODES == Q4_1 || ENCODES == Q5_1;
    bool has_fifth = ENCODES == Q5_0 || ENCODES == Q5_1;
    float top = has_fifth ? 31.0f : 15.0f;
    float centre = has_least ? 0.0f : (top + 1.0f) / 2.0f;
    float least = has_least ? group.values[0] : 0.0f;
    float greatest = least;
    UNROLL for (uint i = 1u; i < 32u; i++) {
        if (has_least) least = min(least, group.values[i]);
        greatest = max(greatest, group.values[i]);
    }
    float scale = has_least ? exact_quotient(greatest - least, top) : peak_of(group) / -centre;
    float steps = abs(scale) < 1.2e-38f ? 0.0f : exact_quotient(1.0f, scale);
    Codes all;
    uint fifth = 0u;
    UNROLL for (uint i = 0u; i < 32u; i++) {
        all.codes[i] = uint(min((group.values[i] - least) * steps + (centre + 0.5f), top));
        fifth |= (all.codes[i] >> 4) << i;
    }
    store16(block, to_half(scale));
    if (has_least) store16(block + 2u, to_half(least));
    Address rest = block + (has_least ? 4u : 2u);
    if (has_fifth) store16(rest, fifth & 0xffffu);
    if (has_fifth) store16(rest + 2u, fifth >> 16);
    store_nibbles(rest + (has_fifth ? 4u : 0u), all);
}
#endif
#endif
