// Reading quantized rows. Every format yields runs of 16 signed bytes under one scale and offset, so a kernel is
// written once for all. `group` counts 32 values along the row, and `part` picks a half of them.
#include "floats.h"

// value = scale * code + offset
struct Run {
    uvec4 codes;
    float scale;
    float offset;
};

Run run_of(uvec4 codes, float scale, float offset) {
    Run run;
    run.codes = codes;
    run.scale = scale;
    run.offset = offset;
    return run;
}

float f16_at(Address address) {
    return low_f16(load16(address));
}

uint funnel(uint low, uint high, uint shift) {
    return (low >> shift) | ((high << 1) << (31u - shift));
}

// Most blocks are aligned only to two bytes. Whole words cost fewer loads, and these touch none that holds no byte
// of the range. They subtract to align, since a 64-bit mask crashes lavapipe's compiler with subgroups of 16.
uint unaligned32(Address address) {
    uint extra = uint(address) & 3u;
    Address first = address - extra;
    return funnel(load32(first), load32(first + (extra == 0u ? 0u : 4u)), 8u * extra);
}

uvec4 unaligned128(Address address) {
    uint extra = uint(address) & 3u;
    Address first = address - extra;
    uint shift = 8u * extra;
    uvec4 low = uvec4(load32(first), load32(first + 4u), load32(first + 8u), load32(first + 12u));
    uvec4 high = uvec4(low.y, low.z, low.w, load32(first + (extra == 0u ? 12u : 16u)));
    return (low >> shift) | ((high << 1u) << (31u - shift));
}

uvec4 words_at(Address address) {
    return uvec4(load32(address), load32(address + 4u), load32(address + 8u), load32(address + 12u));
}

// Each of 16 bits in a byte of its own.
uvec4 spread_bits(uint bits) {
    return ((uvec4(bits, bits >> 4, bits >> 8, bits >> 12) & 15u) * 0x00204081u) & 0x01010101u;
}

uvec4 nibbles_of(uvec4 bytes, uint which) {
    return (bytes >> (4u * which)) & 0x0f0f0f0fu;
}

uvec4 pairs_of(uvec4 bytes, uint which) {
    return (bytes >> (2u * which)) & 0x03030303u;
}

uvec4 bits_of(uvec4 bytes, uint which) {
    return (bytes >> which) & 0x01010101u;
}

#if !defined(look_up_bytes)
// Replaces each byte, which is below 16, by that byte of the table.
uint look_up_bytes(uvec4 table, uint codes) {
    uint found = 0u;
    UNROLL for (uint shift = 0u; shift < 32u; shift += 8u) {
        uint code = codes >> shift;
        uint word = (code & 8u) == 0u ? ((code & 4u) == 0u ? table.x : table.y) : (code & 4u) == 0u ? table.z : table.w;
        found |= ((word >> (8u * (code & 3u))) & 255u) << shift;
    }
    return found;
}
#endif

uvec4 look_up(uvec4 table, uvec4 codes) {
    return uvec4(look_up_bytes(table, codes.x), look_up_bytes(table, codes.y), look_up_bytes(table, codes.z),
                 look_up_bytes(table, codes.w));
}

#define IQ4_VALUES uvec4(0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u)
#define FP4_VALUES uvec4(0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu)

#include "formats/legacy.h"
#include "formats/k_quants.h"
#include "formats/tables.h"
#include "formats/low_bit.h"
#include "formats/i_quants.h"

Run decode_run(uint type, Address row, uint group, uint part) {
#define DECODER(NAME) if (type == NAME) return decode_##NAME(row, group, part);
    DECODERS
    return run_of(uvec4(0u), 0.0f, 0.0f);
}

vec4 signed_bytes(uint word) {
    return vec4(float(int(word << 24) >> 24), float(int(word << 16) >> 24), float(int(word << 8) >> 24),
                float(int(word) >> 24));
}

vec4 values_of(Run run, uint word) {
    return signed_bytes(word) * run.scale + vec4(run.offset);
}
