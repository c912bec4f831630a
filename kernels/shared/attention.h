// What the kernels of attention share. A group takes BLOCK queries that read the same keys and values: the heads
// that share them, token after token. If PARTIALS is present, it takes only one split of the cells.
#include "reduce.h"
#include "rows.h"

#define KEY_EIGHTS ((KEY_LEN + 7u) / 8u)
#define VALUE_EIGHTS ((VALUE_LEN + 7u) / 8u)
#define NO_ROW 0xffffffffu

struct Work {
    uint first_query;
    uint queries;
    uint first_head;
    uint slice;
    uint split;
    uint first_cell;
    uint end_cell;
    Address keys;
    Address values;
};

Address rows_for(Tensor rows, Work work) {
    return row_at(rows, uvec4(0u, 0u, work.first_head / (QUERIES.ne.z / rows.ne.z),
                              work.slice / (QUERIES.ne.w / rows.ne.w)));
}

Work work_of_group() {
    uvec4 ne = QUERIES.ne;
    Work work;
    work.queries = ne.y * p.sharing;
    uint blocks = divide_up(work.queries, BLOCK);
    uvec4 at = place_of(GROUP, uvec4(blocks, ne.z / p.sharing, PARTIALS.ne.y, ne.w));
    // Under a causal mask the last blocks take longest, so they start first.
    work.first_query = (blocks - 1u - at.x) * BLOCK;
    work.first_head = at.y * p.sharing;
    work.split = at.z;
    work.slice = at.w;
    work.first_cell = at.z * p.cells_each;
    work.end_cell = min(work.first_cell + p.cells_each, is_present(CELL_ROWS) ? CELL_ROWS.ne.x : KEYS.ne.y);
    work.keys = rows_for(KEYS, work);
    work.values = rows_for(VALUES, work);
    return work;
}

// A query's token, head and slice. Past the last one, that again.
uvec4 place_of_query(Work work, uint query) {
    uint index = min(work.first_query + query, work.queries - 1u);
    return uvec4(0u, index / p.sharing, work.first_head + index % p.sharing, work.slice);
}

Address mask_for(uvec4 at) {
    return row_at(MASK, uvec4(0u, at.y, at.z % MASK.ne.z, at.w % MASK.ne.w));
}

uint row_of_cell(Work work, uint cell) {
    if (cell >= work.end_cell) return NO_ROW;
    uint row = is_present(CELL_ROWS) ? get_index(CELL_ROWS, uvec4(cell, work.slice, 0u, 0u)) : cell;
    return row < KEYS.ne.y ? row : NO_ROW;
}

float bias_of(Address mask, uint cell, uint row) {
    if (row == NO_ROW) return MINUS_INFINITY;
    return is_present(MASK) ? get_in_row(MASK, mask, cell) : 0.0f;
}

float score_of(float product, float bias, float slope) {
    if (bias == MINUS_INFINITY) return bias;
    return slope * bias + (p.softcap == 0.0f ? product : p.softcap * exact_tanh(product / p.softcap));
}

// One value of a query's result, from its sum under weights that add up to `total` and are relative to `highest`.
void store_value(Work work, uint query, uint index, float sum, float highest, float total) {
    if (work.first_query + query >= work.queries) return;
    uvec4 at = place_of_query(work, query);
    if (is_present(PARTIALS)) {
        uvec4 to = uvec4(index, work.split, (at.w * RESULT.ne.z + at.y) * RESULT.ne.y + at.z, 0u);
        put(PARTIALS, to, sum);
        if (index == 0u) put(PARTIALS, with_x(to, VALUE_LEN), highest);
        if (index == 0u) put(PARTIALS, with_x(to, VALUE_LEN + 1u), total);
        return;
    }
    if (is_present(SINKS)) total += exp(min(get(SINKS, uvec4(at.z, 0u, 0u, 0u)) - highest, 80.0f));
    put(RESULT, uvec4(index, at.z, at.y, at.w), total > 0.0f ? sum / total : 0.0f);
}
