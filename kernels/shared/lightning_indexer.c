// LIGHTNING_INDEXER: the cheap score of each KV cell, by which sparse attention selects its top k.
#include "rows.h"

// A cell's score is its mask plus the weighted sum over the heads of ReLU(q . k).
float value_at(uvec4 at) {
    float score = get_repeated(MASK, at);
    if (score == MINUS_INFINITY) return score;
    Float8 key[N_CHUNKS];
    Address row = row_at(KEYS, uvec4(0u, 0u, at.x, at.w));
    UNROLL for (uint i = 0u; i < N_CHUNKS; i++) key[i] = get_float8(KEYS, row, i);
    float sum = 0.0f;
    for (uint head = 0u; head < QUERIES.ne.y; head++) {
        Address query = row_at(QUERIES, uvec4(0u, head, at.y, at.w));
        float qk = 0.0f;
        UNROLL for (uint i = 0u; i < N_CHUNKS; i++) qk += dot_float8(key[i], get_float8(QUERIES, query, i));
        sum += max(qk, 0.0f) * get(WEIGHTS, with_x(at, head));
    }
    return score + sum;
}

#include "each_element.h"
