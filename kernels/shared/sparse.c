// Sparse attention: scoring cells cheaply, and masking all but the best.
#include "rows.h"

#if defined(INDEX_CELLS)
// A cell's score is its mask plus the weighted sum of the heads' positive products with its key.
float value_at(uvec4 at) {
    float score = get_repeated(MASK, at);
    if (score == MINUS_INFINITY) return score;
    Eight key[EIGHTS];
    Address row = row_at(KEYS, uvec4(0u, 0u, at.x, at.w));
    UNROLL for (uint i = 0u; i < EIGHTS; i++) key[i] = get_eight(KEYS, row, i);
    float sum = 0.0f;
    for (uint head = 0u; head < QUERIES.ne.y; head++) {
        Address query = row_at(QUERIES, uvec4(0u, head, at.y, at.w));
        float product = 0.0f;
        UNROLL for (uint i = 0u; i < EIGHTS; i++) product += dot_eight(key[i], get_eight(QUERIES, query, i));
        sum += max(product, 0.0f) * get(WEIGHTS, with_x(at, head));
    }
    return score + sum;
}
#include "each_element.h"

#else
// Restores the mask's entry for each picked cell, in a result that is all masked. A pick names a cell, or a block of
// cells if there is a table of them. Picks out of range, and those that scored minus infinity, are none.
void compute() {
    uint index = GROUP * THREADS + LOCAL;
    uint block_len = is_present(BLOCKS) ? BLOCKS.ne.x : 1u;
    if (index / block_len >= count_of(PICKS.ne)) return;
    uvec4 at = place_of(index / block_len, PICKS.ne);
    uint cell = get_index(PICKS, at);
    if (cell >= p.choices || (is_present(SCORES) && !(get(SCORES, with_x(at, cell)) > MINUS_INFINITY))) return;
    if (is_present(BLOCKS)) cell = get_index(BLOCKS, uvec4(index % block_len, cell, 0u, 0u));
    if (cell < RESULT.ne.x) put(RESULT, with_x(at, cell), get_repeated(MASK, with_x(at, cell)));
}
#endif
