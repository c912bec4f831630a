// The I-quants, whose codes are points of a grid. The grids lie in device memory, from GRIDS on.

#if defined(USES_GRIDS)
uvec4 two_points(Address grid, uint first, uint second) {
    Wide a = load64(grid + 8u * first);
    Wide b = load64(grid + 8u * second);
    return uvec4(uint(a), uint(a >> 32), uint(b), uint(b >> 32));
}

uvec4 four_points(Address grid, uvec4 points) {
    return uvec4(load32(grid + 4u * points.x), load32(grid + 4u * points.y), load32(grid + 4u * points.z),
                 load32(grid + 4u * points.w));
}

// No magnitude is zero, so nothing carries from one byte into the next.
uvec4 with_signs(uvec4 magnitudes, uint signs) {
    uvec4 negative = spread_bits(signs);
    return (magnitudes ^ (negative * 255u)) + negative;
}

// Each vector stores seven signs. The eighth makes the number of minus signs even.
uint even_signs(uint first, uint second) {
    uint a = first & 127u;
    uint b = second & 127u;
    return a | ((bit_count(a) & 1u) << 7) | (b << 8) | ((bit_count(b) & 1u) << 15);
}

float odd_multiple(float unit, uint code) {
    return unit * float(2u * code + 1u);
}

uvec4 bytes_of(uint word) {
    return uvec4(word, word >> 8, word >> 16, word >> 24) & 255u;
}

// The grid's coordinates are stored plus one. Gives eighths, shifted up or down by one, plus nine.
Run shifted_points(uint first, uint second, bool is_first_down, bool is_second_down, float scale) {
    uint a = is_first_down ? 0u : 0x02020202u;
    uint b = is_second_down ? 0u : 0x02020202u;
    return run_of((two_points(GRIDS + IQ1_GRID, first, second) << 3u) + uvec4(a, a, b, b), scale, -9.0f * scale);
}
#endif

#if defined(USES_IQ1_S)
Run decode_IQ1_S(Address row, uint group, uint part) {
    Address block = row + 50u * (group / 8u);
    uint g = group % 8u;
    uint low = load16(block + (2u + 4u * g + 2u * part));
    uint word = load16(block + (34u + 2u * g));
    uint high = word >> (6u * part);
    float scale = odd_multiple(0.125f * f16_at(block), (word >> 12) & 7u);
    bool is_down = word >= 0x8000u;
    return shifted_points((low & 255u) | ((high & 7u) << 8), (low >> 8) | ((high & 56u) << 5), is_down, is_down, scale);
}
#endif

#if defined(USES_IQ1_M)
Run decode_IQ1_M(Address row, uint group, uint part) {
    Address block = row + 56u * (group / 8u);
    uint i = group % 8u * 2u + part;
    uint low = load16(block + 2u * i);
    uint high = load8(block + (32u + i));
    uint a = load32(block + 48u);
    uint b = load32(block + 52u);
    float unit = low_f16(((a >> 12) & 15u) | ((a >> 24) & 240u) | ((b >> 4) & 0xf00u) | ((b >> 16) & 0xf000u));
    float scale = odd_multiple(0.125f * unit, ((i < 8u ? a : b) >> (i % 8u / 4u * 16u + i % 4u * 3u)) & 7u);
    uint first = (low & 255u) | ((high & 7u) << 8);
    return shifted_points(first, (low >> 8) | ((high & 112u) << 4), (high & 8u) != 0u, high >= 128u, scale);
}
#endif

#if defined(USES_IQ2_XXS)
Run decode_IQ2_XXS(Address row, uint group, uint part) {
    Address block = row + 66u * (group / 8u);
    uint points = load16(block + (2u + group % 8u * 8u + 2u * part));
    uint word = unaligned32(block + (6u + group % 8u * 8u));
    uint signs = even_signs(word >> (14u * part), word >> (14u * part + 7u));
    uvec4 codes = with_signs(two_points(GRIDS + IQ2_XXS_GRID, points & 255u, points >> 8), signs);
    return run_of(codes, odd_multiple(0.125f * f16_at(block), word >> 28), 0.0f);
}
#endif

#if defined(USES_IQ2_XS)
Run decode_IQ2_XS(Address row, uint group, uint part) {
    Address block = row + 74u * (group / 8u);
    uint g = group % 8u;
    uint words = unaligned32(block + (2u + 8u * g + 4u * part));
    uvec4 points = two_points(GRIDS + IQ2_XS_GRID, words & 511u, (words >> 16) & 511u);
    float scale = odd_multiple(0.125f * f16_at(block), (load8(block + (66u + g)) >> (4u * part)) & 15u);
    return run_of(with_signs(points, even_signs(words >> 9, words >> 25)), scale, 0.0f);
}
#endif

#if defined(USES_IQ2_S)
Run decode_IQ2_S(Address row, uint group, uint part) {
    Address block = row + 82u * (group / 8u);
    uint g = group % 8u;
    uint low = load16(block + (2u + 4u * g + 2u * part));
    uint high = load8(block + (66u + g)) >> (4u * part);
    uvec4 points = two_points(GRIDS + IQ2_S_GRID, (low & 255u) | ((high & 3u) << 8), (low >> 8) | ((high & 12u) << 6));
    float scale = odd_multiple(0.125f * f16_at(block), (load8(block + (74u + g)) >> (4u * part)) & 15u);
    return run_of(with_signs(points, load16(block + (34u + 4u * g + 2u * part))), scale, 0.0f);
}
#endif

#if defined(USES_IQ3_XXS)
Run decode_IQ3_XXS(Address row, uint group, uint part) {
    Address block = row + 98u * (group / 8u);
    uint g = group % 8u;
    uvec4 points = four_points(GRIDS + IQ3_XXS_GRID, bytes_of(unaligned32(block + (2u + 8u * g + 4u * part))));
    uint word = unaligned32(block + (66u + 4u * g));
    uint signs = even_signs(word >> (14u * part), word >> (14u * part + 7u));
    return run_of(with_signs(points, signs), odd_multiple(0.25f * f16_at(block), word >> 28), 0.0f);
}
#endif

#if defined(USES_IQ3_S)
Run decode_IQ3_S(Address row, uint group, uint part) {
    Address block = row + 110u * (group / 8u);
    uint g = group % 8u;
    uint high = load8(block + (66u + g)) >> (4u * part);
    uvec4 ninth = uvec4(high << 8, high << 7, high << 6, high << 5) & 256u;
    uvec4 points = four_points(GRIDS + IQ3_S_GRID, bytes_of(unaligned32(block + (2u + 8u * g + 4u * part))) | ninth);
    float scale = odd_multiple(f16_at(block), (load8(block + (106u + g / 2u)) >> (g % 2u * 4u)) & 15u);
    return run_of(with_signs(points, load16(block + (74u + 4u * g + 2u * part))), scale, 0.0f);
}
#endif
