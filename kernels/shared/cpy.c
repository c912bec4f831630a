// CPY, CONT and DUP, between any shapes, strides and types. With REPEATS it is REPEAT.
#include "quantize.h"

uvec4 source_of(uint index, uvec4 at) {
#if defined(REPEATS)
    return at % SOURCE.ne;
#elif defined(SAME_SHAPE)
    return at;
#else
    return coords_of(index, SOURCE.ne);
#endif
}

void compute() {
    uint index = GROUP * THREADS + LOCAL;
#if defined(QUANTIZES_TO)
    if (index >= count_of(RESULT.ne) / 32u) return;
    uvec4 at = coords_of(32u * index, RESULT.ne);
    Group group;
    UNROLL for (uint i = 0u; i < 32u; i++) {
        group.values[i] = get(SOURCE, source_of(32u * index + i, with_x(at, at.x + i)));
    }
    store_block(address_at(RESULT, with_x(at, at.x / 32u)), group);
#else
    if (index >= count_of(RESULT.ne)) return;
    uvec4 at = coords_of(index, RESULT.ne);
#if defined(BYTES)
    Address from = address_at(SOURCE, source_of(index, at));
    Address to = address_at(RESULT, at);
    if (BYTES == 1u) store8(to, load8(from));
    if (BYTES == 2u) store16(to, load16(from));
    if (BYTES == 4u) store32(to, load32(from));
    if (BYTES == 8u) store64(to, load64(from));
    if (BYTES == 16u) store128(to, load128(from));
#else
    put(RESULT, at, get(SOURCE, source_of(index, at)));
#endif
#endif
}
