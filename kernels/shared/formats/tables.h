// Formats whose nibbles index a table of 16 integers.

#if defined(USES_IQ4_NL)
Run decode_IQ4_NL(Address row, uint group, uint part) {
    Address block = row + 18u * group;
    return run_of(look_up(IQ4_VALUES, nibbles_of(unaligned128(block + 2u), part)), f16_at(block), 0.0f);
}
#endif

#if defined(USES_IQ4_XS)
Run decode_IQ4_XS(Address row, uint group, uint part) {
    Address block = row + 136u * (group / 8u);
    uint g = group % 8u;
    uint head = load32(block);
    uint multiple = ((load32(block + 4u) >> (4u * g)) & 15u) | (((head >> (16u + 2u * g)) & 3u) << 4);
    uvec4 codes = look_up(IQ4_VALUES, nibbles_of(words_at(block + (8u + 16u * g)), part));
    return run_of(codes, low_f16(head) * (float(multiple) - 32.0f), 0.0f);
}
#endif

#if defined(USES_MXFP4)
Run decode_MXFP4(Address row, uint group, uint part) {
    Address block = row + 17u * group;
    uint exponent = load8(block);
    float scale = as_float(exponent < 2u ? (exponent + 1u) << 21 : (exponent - 1u) << 23);
    return run_of(look_up(FP4_VALUES, nibbles_of(unaligned128(block + 1u), part)), scale, 0.0f);
}
#endif

#if defined(USES_NVFP4)
Run decode_NVFP4(Address row, uint group, uint part) {
    Address block = row + 36u * (group / 2u);
    uint i = group % 2u * 2u + part;
    uint scale = load8(block + i);
    uint first = load32(block + (4u + 8u * i));
    uint second = load32(block + (8u + 8u * i));
    uvec4 codes = look_up(FP4_VALUES, nibbles_of(uvec4(first, second, first >> 4, second >> 4), 0u));
    return run_of(codes, scale == 0x7fu ? 0.0f : 0.5f * e4m3_magnitude(scale), 0.0f);
}
#endif
