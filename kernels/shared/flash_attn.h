// What the FLASH_ATTN_EXT kernels share. A group takes BLOCK queries that read the same KV head: the `gqa_ratio` query
// heads of one token, then those of the next. If PARTIALS is present, it takes only one split of the KV cells.
// Heads are read in chunks of eight values.
#include "reduce.h"
#include "rows.h"

#define K_CHUNKS ((HEAD_DIM_K + 7u) / 8u)
#define V_CHUNKS ((HEAD_DIM_V + 7u) / 8u)
#define NO_ROW 0xffffffffu

struct Work {
    uint first_query;
    uint queries;
    uint first_head;
    uint seq;
    uint split;
    uint first_cell;
    uint end_cell;
    Address keys;
    Address values;
};

Address rows_for(Tensor rows, Work work) {
    return row_at(rows, uvec4(0u, 0u, work.first_head / (QUERIES.ne.z / rows.ne.z),
                              work.seq / (QUERIES.ne.w / rows.ne.w)));
}

// Without `kv_per_split`, splits start at fixed cells. The first 64 have 256 cells each, and then each 32 are twice as
// long as those before, which bounds the memory of PARTIALS.
uint first_cell_of_split(uint split) {
    if (p.kv_per_split != 0u) return split * p.kv_per_split;
    uint doublings = max(split / 32u, 1u) - 1u;
    return (split - 32u * doublings) << (8u + doublings);
}

Work work_of_group() {
    uvec4 ne = QUERIES.ne;
    Work work;
    work.queries = ne.y * p.gqa_ratio;
    uint blocks = divide_up(work.queries, BLOCK);
    uvec4 at = coords_of(GROUP, uvec4(blocks, ne.z / p.gqa_ratio, PARTIALS.ne.y, ne.w));
    // Under a causal mask the last blocks take longest, so they start first.
    work.first_query = (blocks - 1u - at.x) * BLOCK;
    work.first_head = at.y * p.gqa_ratio;
    work.split = at.z;
    work.seq = at.w;
    work.first_cell = first_cell_of_split(at.z);
    work.end_cell = min(first_cell_of_split(at.z + 1u), is_present(KV_ROWS) ? KV_ROWS.ne.x : KEYS.ne.y);
    work.keys = rows_for(KEYS, work);
    work.values = rows_for(VALUES, work);
    return work;
}

// A query's token, head and sequence. An index past the last query gives the last.
uvec4 coords_of_query(Work work, uint query) {
    uint index = min(work.first_query + query, work.queries - 1u);
    return uvec4(0u, index / p.gqa_ratio, work.first_head + index % p.gqa_ratio, work.seq);
}

Address mask_for(uvec4 at) {
    return row_at(MASK, uvec4(0u, at.y, at.z % MASK.ne.z, at.w % MASK.ne.w));
}

uint row_of_cell(Work work, uint cell) {
    if (cell >= work.end_cell) return NO_ROW;
    uint row = is_present(KV_ROWS) ? get_index(KV_ROWS, uvec4(cell, work.seq, 0u, 0u)) : cell;
    return row < KEYS.ne.y ? row : NO_ROW;
}

float bias_of(Address mask, uint cell, uint row) {
    if (row == NO_ROW) return MINUS_INFINITY;
    return is_present(MASK) ? get_in_row(MASK, mask, cell) : 0.0f;
}

float score_of(float qk, float bias, float slope) {
    if (bias == MINUS_INFINITY) return bias;
    return slope * bias + (p.logit_softcap == 0.0f ? qk : p.logit_softcap * exact_tanh(qk / p.logit_softcap));
}

// One value of a query's result, from its sum under softmax weights that are relative to `max_score` and add up
// to `total`.
void store_value(Work work, uint query, uint index, float sum, float max_score, float total) {
    if (work.first_query + query >= work.queries) return;
    uvec4 at = coords_of_query(work, query);
    if (is_present(PARTIALS)) {
        uvec4 to = uvec4(index, work.split, (at.w * RESULT.ne.z + at.y) * RESULT.ne.y + at.z, 0u);
        put(PARTIALS, to, sum);
        if (index == 0u) put(PARTIALS, with_x(to, HEAD_DIM_V), max_score);
        if (index == 0u) put(PARTIALS, with_x(to, HEAD_DIM_V + 1u), total);
        return;
    }
    if (is_present(SINKS)) total += exp(min(get(SINKS, uvec4(at.z, 0u, 0u, 0u)) - max_score, 80.0f));
    put(RESULT, uvec4(index, at.z, at.y, at.w), total > 0.0f ? sum / total : 0.0f);
}
