// The K-quants: blocks of eight groups, whose scales are small multiples of the block's.

#if defined(USES_Q2_K)
Run decode_Q2_K(Address row, uint group, uint part) {
    Address block = row + 84u * (group / 8u);
    uint g = group % 8u;
    uint multiples = load8(block + (2u * g + part));
    uint units = load32(block + 80u);
    uvec4 codes = pairs_of(words_at(block + (16u + g / 4u * 32u + 16u * part)), g % 4u);
    return run_of(codes, low_f16(units) * float(multiples & 15u), -high_f16(units) * float(multiples >> 4));
}
#endif

#if defined(USES_Q3_K)
Run decode_Q3_K(Address row, uint group, uint part) {
    Address block = row + 110u * (group / 8u);
    uint g = group % 8u;
    uint i = 2u * g + part;
    uint low = (load8(block + (96u + i % 8u)) >> (i / 8u * 4u)) & 15u;
    uint high = (load8(block + (104u + i % 4u)) >> (i / 4u * 2u)) & 3u;
    float scale = f16_at(block + 108u) * (float(low | (high << 4)) - 32.0f);
    uvec4 pairs = pairs_of(unaligned128(block + (32u + g / 4u * 32u + 16u * part)), g % 4u);
    return run_of(pairs | (bits_of(unaligned128(block + 16u * part), g) << 2u), scale, -4.0f * scale);
}
#endif

#if defined(USES_Q4_K) || defined(USES_Q5_K)
Run with_six_bit_scales(uvec4 codes, uvec4 head, uint g) {
    uvec4 bytes = head >> (8u * (g % 4u));
    uint scale = g < 4u ? bytes.y & 63u : (bytes.w & 15u) | ((bytes.y >> 2) & 48u);
    uint least = g < 4u ? bytes.z & 63u : ((bytes.w >> 4) & 15u) | ((bytes.z >> 2) & 48u);
    return run_of(codes, low_f16(head.x) * float(scale), -high_f16(head.x) * float(least));
}
#endif

#if defined(USES_Q4_K)
Run decode_Q4_K(Address row, uint group, uint part) {
    Address block = row + 144u * (group / 8u);
    uint g = group % 8u;
    uvec4 codes = nibbles_of(load128(block + (16u + g / 2u * 32u + 16u * part)), g % 2u);
    return with_six_bit_scales(codes, load128(block), g);
}
#endif

#if defined(USES_Q5_K)
Run decode_Q5_K(Address row, uint group, uint part) {
    Address block = row + 176u * (group / 8u);
    uint g = group % 8u;
    uvec4 low = nibbles_of(load128(block + (48u + g / 2u * 32u + 16u * part)), g % 2u);
    return with_six_bit_scales(low | (bits_of(load128(block + (16u + 16u * part)), g) << 4u), load128(block), g);
}
#endif

#if defined(USES_Q6_K)
Run decode_Q6_K(Address row, uint group, uint part) {
    Address block = row + 210u * (group / 8u);
    uint g = group % 8u;
    uvec4 low = nibbles_of(unaligned128(block + (g / 4u * 64u + g % 2u * 32u + 16u * part)), g % 4u / 2u);
    uvec4 high = pairs_of(unaligned128(block + (128u + g / 4u * 32u + 16u * part)), g % 4u);
    int multiple = int(load16(block + (192u + 2u * g)) << (24u - 8u * part)) >> 24;
    float scale = f16_at(block + 208u) * float(multiple);
    return run_of(low | (high << 4u), scale, -32.0f * scale);
}
#endif
