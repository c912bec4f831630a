// Brings the tokens of a product into the form that its kernel reads.
#include "encode.h"
#include "reduce.h"
#include "rows.h"

#if defined(QUANTIZED)
// A thread rounds a group of 32 values to bytes.
void compute() {
    uint index = GROUP * THREADS + LOCAL;
    if (index >= count_of(SOURCE.ne) / 32u) return;
    uvec4 at = place_of(32u * index, SOURCE.ne);
    Group group;
    UNROLL for (uint part = 0u; part < 4u; part++) {
        Eight eight = get_eight(SOURCE, row_at(SOURCE, at), at.x / 8u + part);
        UNROLL for (uint i = 0u; i < 4u; i++) {
            group.values[8u * part + i] = eight.low[i];
            group.values[8u * part + 4u + i] = eight.high[i];
        }
    }
    store_token_group(row_at(QUANTIZED, at) + at.x / 32u * TOKEN_GROUP_BYTES, group);
}

#else
// A group turns a token into halves. It is scaled by a power of two first, so that none overflows, and the factor
// that undoes this takes the place of the row's last eight.
void compute() {
    uvec4 at = place_of_row(GROUP, SOURCE.ne);
    Address from = row_at(SOURCE, at);
    Address to = row_at(HALVES, at);
    uint eights = HALVES.ne.x / 8u - 1u;
    float largest = 0.0f;
    for (uint index = LOCAL; index < eights; index += THREADS) {
        Eight eight = get_eight(SOURCE, from, index);
        UNROLL for (uint i = 0u; i < 4u; i++) largest = max(largest, max(abs(eight.low[i]), abs(eight.high[i])));
    }
    uint exponent = clamp(as_uint(group_max(largest)) >> 23, 32u, 254u) - 12u;
    float factor = as_float((254u - exponent) << 23);
    for (uint index = LOCAL; index < eights; index += THREADS) {
        store128(to + 16u * index, to_halves(get_eight(SOURCE, from, index), factor));
    }
    if (LOCAL == 0u) store32(to + 16u * eights, exponent << 23);
}
#endif
