// RoPE, with a thread for each pair. With CACHE_ROWS the result is a KV cache, and each token is written to its row.
#include "rope.h"

void store_at(uvec4 at, float value) {
#if defined(CACHE_ROWS)
    uint row = get_index(CACHE_ROWS, uvec4(at.z, 0u, 0u, 0u));
    if (row < RESULT.ne.y) put(RESULT, uvec4(at.y * HEADS.ne.x + at.x, row, 0u, 0u), value);
#else
    put(RESULT, at, value);
#endif
}

void compute() {
    uvec4 ne = with_x(HEADS.ne, divide_up(HEADS.ne.x, 2u));
    uint index = GROUP * THREADS + LOCAL;
    if (index >= count_of(ne)) return;
    uvec4 at = coords_of(index, ne);
    uint pair = at.x;
    if (pair >= p.n_pairs) {
        // The values on both sides of the rotated ones stay as they are.
        for (uint i = 2u * pair; i < min(2u * pair + 2u, HEADS.ne.x); i++) {
            at.x = i - 2u * p.n_pairs < p.offset ? i - 2u * p.n_pairs : i;
            store_at(at, get(HEADS, at));
        }
        return;
    }

    SinCos rotation = rotation_of(pair, at.z, ne.z);
    uvec4 first = with_x(at, p.offset + (p.gap == 1u ? 2u * pair : pair));
    uvec4 second = with_x(at, first.x + p.gap);
    float x = get(HEADS, first);
    float y = get(HEADS, second);
    store_at(first, x * rotation.cosine - y * rotation.sine);
    store_at(second, x * rotation.sine + y * rotation.cosine);
}
