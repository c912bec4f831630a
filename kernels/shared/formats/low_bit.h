// Formats for binary and ternary weights.

#if defined(USES_Q1_0)
Run decode_Q1_0(Address row, uint group, uint part) {
    Address block = row + 18u * (group / 4u);
    float scale = f16_at(block);
    return run_of(spread_bits(load16(block + (2u + group % 4u * 4u + 2u * part))), 2.0f * scale, -scale);
}
#endif

#if defined(USES_Q2_0)
Run decode_Q2_0(Address row, uint group, uint part) {
    Address block = row + 18u * (group / 2u);
    float scale = f16_at(block);
    uint word = unaligned32(block + (2u + group % 2u * 8u + 4u * part));
    uvec4 bytes = uvec4(word, word >> 8, word >> 16, word >> 24) & 255u;
    return run_of(pairs_of(bytes | (bytes << 6u) | (bytes << 12u) | (bytes << 18u), 0u), scale, -scale);
}
#endif

#if defined(USES_TQ2_0)
Run decode_TQ2_0(Address row, uint group, uint part) {
    Address block = row + 66u * (group / 8u);
    float scale = f16_at(block + 64u);
    return run_of(pairs_of(unaligned128(block + (group % 8u / 4u * 32u + 16u * part)), group % 4u), scale, -scale);
}
#endif

#if defined(USES_TQ1_0)
// Each byte is a fraction of 256. Gives the ternary digit that `powers` moves to the front.
uvec4 ternary_digits(uvec4 bytes, uvec4 powers) {
    uvec4 even = (((bytes & 0x00ff00ffu) * powers) & 0x00ff00ffu) * 3u;
    uvec4 odd = ((((bytes >> 8u) & 0x00ff00ffu) * powers) & 0x00ff00ffu) * 3u;
    return ((even >> 8u) & 0x00030003u) | (odd & 0x03000300u);
}

Run decode_TQ1_0(Address row, uint group, uint part) {
    Address block = row + 54u * (group / 8u);
    float scale = f16_at(block + 52u);
    uint i = group % 8u * 2u + part;
    if (i == 15u) return run_of(ternary_digits(uvec4(unaligned32(block + 48u)), uvec4(1u, 3u, 9u, 27u)), scale, -scale);
    uint digit = i < 10u ? i / 2u : i - 10u;
    uint power = digit == 4u ? 81u : (0x1b090301u >> (8u * digit)) & 255u;
    return run_of(ternary_digits(unaligned128(block + (i < 10u ? 16u * part : 32u)), uvec4(power)), scale, -scale);
}
#endif
