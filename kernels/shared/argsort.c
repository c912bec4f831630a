// ARGSORT and TOP_K, in passes over keys of 64 bits: a value's order above its index, so no two are equal.
// A pass reads SOURCE as [key, row], and leaves runs of `kept` sorted keys, or at last the indices, in RESULT.
#include "tensor.h"

#define PADDING ~Wide(0u)

void store_key(uint row, uint position, Wide key) {
    if (RESULT.type == I64) {
        store64(address_at(RESULT, uvec4(position, row, 0u, 0u)), key);
    } else {
        uint x = position < 2u ? position ^ p.swaps : position;
        put_index(RESULT, with_x(coords_of_row(row, RESULT.ne), x), uint(key));
    }
}

Wide key_at(uint row, uint position) {
    if (position >= SOURCE.ne.x) return PADDING;
    uvec4 at = with_x(coords_of_row(row, SOURCE.ne), position);
    if (SOURCE.type == I64) return load64(address_at(SOURCE, at));
    uint bits = as_uint(get(SOURCE, at));
    bits = bits == 0x80000000u ? 0u : bits;
    return (Wide(bits ^ (uint(int(bits) >> 31) | 0x80000000u) ^ p.flip) << 32) | Wide(position);
}

#if defined(CHUNK)
// A group sorts a chunk with a bitonic network.
struct Keys {
    Wide keys[CHUNK];
};
SHARED(Keys, s);

void compute() {
    uint chunks = divide_up(SOURCE.ne.x, CHUNK);
    uint row = GROUP / chunks;
    uint chunk = GROUP % chunks;
    for (uint i = LOCAL; i < CHUNK; i += THREADS) s.keys[i] = key_at(row, chunk * CHUNK + i);
    for (uint size = 2u; size <= CHUNK; size *= 2u) {
        for (uint gap = size / 2u; gap > 0u; gap /= 2u) {
            barrier();
            for (uint pair = LOCAL; pair < CHUNK / 2u; pair += THREADS) {
                uint i = 2u * pair - (pair & (gap - 1u));
                Wide a = s.keys[i];
                Wide b = s.keys[i + gap];
                if ((a > b) == ((i & size) == 0u)) {
                    s.keys[i] = b;
                    s.keys[i + gap] = a;
                }
            }
        }
    }
    barrier();
    for (uint i = LOCAL; i < p.kept; i += THREADS) store_key(row, chunk * p.kept + i, s.keys[i]);
}

#else
// Merges neighbouring runs. A thread finds its key's position by a binary search of the other run.
void compute() {
    uint per_row = divide_up(SOURCE.ne.x, 2u * p.run) * 2u * p.run;
    uint index = GROUP * THREADS + LOCAL;
    uint row = index / per_row;
    if (row >= SOURCE.ne.y) return;
    uint run = index % per_row / p.run;
    Wide key = key_at(row, index % per_row);
    uint low = 0u;
    uint high = p.run;
    while (low < high) {
        uint middle = (low + high) / 2u;
        Wide other = key_at(row, (run ^ 1u) * p.run + middle);
        if (other < key || (other == key && run % 2u == 1u)) low = middle + 1u;
        else high = middle;
    }
    uint position = index % p.run + low;
    if (position < p.kept) store_key(row, run / 2u * p.kept + position, key);
}
#endif
