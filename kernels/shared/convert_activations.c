// Converts a mul_mat's activations to the int8 or f16 that its kernel reads.
#include "quantize.h"
#include "reduce.h"
#include "rows.h"

#if defined(AS_INT8)
// A thread quantizes a group of 32 values.
void compute() {
    uint index = GROUP * THREADS + LOCAL;
    if (index >= count_of(SOURCE.ne) / 32u) return;
    uvec4 at = coords_of(32u * index, SOURCE.ne);
    Group group;
    UNROLL for (uint part = 0u; part < 4u; part++) {
        Float8 chunk = get_float8(SOURCE, row_at(SOURCE, at), at.x / 8u + part);
        UNROLL for (uint i = 0u; i < 4u; i++) {
            group.values[8u * part + i] = chunk.low[i];
            group.values[8u * part + 4u + i] = chunk.high[i];
        }
    }
    store_int8_group(row_at(AS_INT8, at) + at.x / 32u * INT8_GROUP_BYTES, group);
}

#else
// A group converts a row to f16. It is scaled by a power of two first, so that no value overflows, and the factor
// that undoes this is stored in one more chunk at the row's end.
void compute() {
    uvec4 at = coords_of_row(GROUP, SOURCE.ne);
    Address from = row_at(SOURCE, at);
    Address to = row_at(AS_F16, at);
    uint n_chunks = AS_F16.ne.x / 8u - 1u;
    float largest = 0.0f;
    for (uint index = LOCAL; index < n_chunks; index += THREADS) {
        Float8 chunk = get_float8(SOURCE, from, index);
        UNROLL for (uint i = 0u; i < 4u; i++) largest = max(largest, max(abs(chunk.low[i]), abs(chunk.high[i])));
    }
    uint exponent = clamp(as_uint(group_max(largest)) >> 23, 32u, 254u) - 12u;
    float factor = as_float((254u - exponent) << 23);
    for (uint index = LOCAL; index < n_chunks; index += THREADS) {
        store128(to + 16u * index, to_f16x8(get_float8(SOURCE, from, index), factor));
    }
    if (LOCAL == 0u) store32(to + 16u * n_chunks, exponent << 23);
}
#endif
