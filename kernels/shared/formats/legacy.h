// The legacy quants: blocks of 32 values.

#if defined(USES_Q4_0)
Run decode_Q4_0(Address row, uint group, uint part) {
    Address block = row + 18u * group;
    float scale = f16_at(block);
    return run_of(nibbles_of(unaligned128(block + 2u), part), scale, -8.0f * scale);
}
#endif

#if defined(USES_Q4_1)
Run decode_Q4_1(Address row, uint group, uint part) {
    Address block = row + 20u * group;
    uint scale_min = load32(block);
    return run_of(nibbles_of(words_at(block + 4u), part), low_f16(scale_min), high_f16(scale_min));
}
#endif

#if defined(USES_Q5_0)
Run decode_Q5_0(Address row, uint group, uint part) {
    Address block = row + 22u * group;
    float scale = f16_at(block);
    uvec4 fifth = spread_bits(load16(block + (2u + 2u * part)));
    return run_of(nibbles_of(unaligned128(block + 6u), part) | (fifth << 4u), scale, -16.0f * scale);
}
#endif

#if defined(USES_Q5_1)
Run decode_Q5_1(Address row, uint group, uint part) {
    Address block = row + 24u * group;
    uint scale_min = load32(block);
    uvec4 fifth = spread_bits(load32(block + 4u) >> (16u * part));
    return run_of(nibbles_of(words_at(block + 8u), part) | (fifth << 4u), low_f16(scale_min), high_f16(scale_min));
}
#endif

#if defined(USES_Q8_0)
Run decode_Q8_0(Address row, uint group, uint part) {
    Address block = row + 34u * group;
    return run_of(unaligned128(block + (2u + 16u * part)), f16_at(block), 0.0f);
}
#endif
