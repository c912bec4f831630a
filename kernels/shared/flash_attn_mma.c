// Flash attention for prefill, on tensor cores. KV cells come 64 at a time, and their K and V in strips of STRIP
// dimensions. Scores and sums pass through shared memory to one team for each query, which keeps its online softmax.
#include "flash_attn.h"

#define CELLS 64u
#define TEAM (THREADS / BLOCK)
#define CELLS_EACH (CELLS / TEAM)
#define SUBGROUPS (THREADS / SUBGROUP)
#define KEY_STRIPS ((HEAD_DIM_K + STRIP - 1u) / STRIP)
#define VALUE_STRIPS ((HEAD_DIM_V + STRIP - 1u) / STRIP)
#define SCORE_FRAGMENTS (BLOCK / MMA_M * (CELLS / MMA_N))
#define VALUE_FRAGMENTS (BLOCK / MMA_M * (STRIP / MMA_N))
#define FRAGMENTS_EACH ((SCORE_FRAGMENTS + SUBGROUPS - 1u) / SUBGROUPS)
// Rows are a vector longer than their values, so that neighbours lie in other banks.
#define QUERY_PITCH (KEY_STRIPS * STRIP / 8u + 1u)
#define STRIP_PITCH (STRIP / 8u + 1u)
#define WEIGHT_PITCH (CELLS / 8u + 1u)
#define SUM_PITCH (CELLS + 4u)

struct Workspace {
    uvec4 queries[BLOCK * QUERY_PITCH];
    uvec4 strip[CELLS * STRIP_PITCH];
    uvec4 weights[BLOCK * WEIGHT_PITCH];
    float sums[BLOCK * SUM_PITCH];
    uint rows[CELLS];
};
SHARED(Workspace, s);

void stage_strip(Tensor all, Address first_row, uint strip, uint n_chunks) {
    for (uint i = LOCAL; i < CELLS * STRIP / 8u; i += THREADS) {
        uint cell = i / (STRIP / 8u);
        uint index = strip * (STRIP / 8u) + i % (STRIP / 8u);
        uvec4 bits = uvec4(0u);
        if (s.rows[cell] != NO_ROW && index < n_chunks) {
            bits = get_f16x8(all, first_row + Address(s.rows[cell]) * all.nb.y, index);
        }
        s.strip[cell * STRIP_PITCH + i % (STRIP / 8u)] = bits;
    }
}

// Leaves Q K^T in `sums`.
void multiply_keys(Work work) {
    Sums sums[FRAGMENTS_EACH];
    UNROLL for (uint i = 0u; i < FRAGMENTS_EACH; i++) CLEAR_SUMS(sums[i]);
    for (uint strip = 0u; strip < KEY_STRIPS; strip++) {
        barrier();
        stage_strip(KEYS, work.keys, strip, K_CHUNKS);
        barrier();
        UNROLL for (uint i = 0u; i < FRAGMENTS_EACH; i++) {
            uint which = i * SUBGROUPS + LOCAL / SUBGROUP;
            uint query = which / (CELLS / MMA_N) * MMA_M;
            uint cell = which % (CELLS / MMA_N) * MMA_N;
            if (which < SCORE_FRAGMENTS) {
                for (uint k = 0u; k < STRIP / 8u; k += MMA_K / 8u) {
                    Left left;
                    Right right;
                    LOAD_LEFT(left, s.queries, query * QUERY_PITCH + strip * (STRIP / 8u) + k, QUERY_PITCH);
                    LOAD_RIGHT_BY_COLUMNS(right, s.strip, cell * STRIP_PITCH + k, STRIP_PITCH);
                    MULTIPLY_ADD(sums[i], left, right);
                }
                if (strip == KEY_STRIPS - 1u) STORE_SUMS(sums[i], s.sums, query * SUM_PITCH + cell, SUM_PITCH);
            }
        }
    }
    barrier();
}

// Leaves each query's weighted sum of a strip of the values in `sums`.
void multiply_values(Work work, uint strip) {
    stage_strip(VALUES, work.values, strip, V_CHUNKS);
    barrier();
    for (uint which = LOCAL / SUBGROUP; which < VALUE_FRAGMENTS; which += SUBGROUPS) {
        uint query = which / (STRIP / MMA_N) * MMA_M;
        uint dim = which % (STRIP / MMA_N) * MMA_N;
        Sums sums;
        CLEAR_SUMS(sums);
        for (uint cell = 0u; cell < CELLS; cell += MMA_K) {
            Left left;
            Right right;
            LOAD_LEFT(left, s.weights, query * WEIGHT_PITCH + cell / 8u, WEIGHT_PITCH);
            LOAD_RIGHT_BY_ROWS(right, s.strip, cell * STRIP_PITCH + dim / 8u, STRIP_PITCH);
            MULTIPLY_ADD(sums, left, right);
        }
        STORE_SUMS(sums, s.sums, query * SUM_PITCH + dim, SUM_PITCH);
    }
    barrier();
}

void compute() {
    Work work = work_of_group();
    for (uint i = LOCAL; i < BLOCK * QUERY_PITCH; i += THREADS) {
        Address row = row_at(QUERIES, coords_of_query(work, i / QUERY_PITCH));
        s.queries[i] = uvec4(0u);
        if (i % QUERY_PITCH < K_CHUNKS) s.queries[i] = to_f16x8(get_float8(QUERIES, row, i % QUERY_PITCH), p.scale);
    }
    uint query = LOCAL / TEAM;
    uint my_cells = LOCAL % TEAM * CELLS_EACH;
    Address mask = mask_for(coords_of_query(work, query));
    float slope = alibi_slope(p.max_bias, coords_of_query(work, query).z, QUERIES.ne.z);
    float max_score = LOWEST_FLOAT;
    float total = 0.0f;
    float sums[VALUE_STRIPS * STRIP / TEAM];
    UNROLL for (uint i = 0u; i < VALUE_STRIPS * STRIP / TEAM; i++) sums[i] = 0.0f;

    for (uint first = work.first_cell; first < work.end_cell; first += CELLS) {
        barrier();
        if (LOCAL < CELLS) s.rows[LOCAL] = row_of_cell(work, first + LOCAL);
        barrier();
        float scores[CELLS_EACH];
        float best = MINUS_INFINITY;
        UNROLL for (uint i = 0u; i < CELLS_EACH; i++) {
            scores[i] = bias_of(mask, first + my_cells + i, s.rows[my_cells + i]);
            best = max(best, scores[i]);
        }
        if (group_max(best) == MINUS_INFINITY) continue;

        multiply_keys(work);
        float before = max_score;
        UNROLL for (uint i = 0u; i < CELLS_EACH; i++) {
            scores[i] = score_of(s.sums[query * SUM_PITCH + my_cells + i], scores[i], slope);
            max_score = max(max_score, scores[i]);
        }
        max_score = team_max(max_score, TEAM);
        float rescale = before == max_score ? 1.0f : exp(before - max_score);
        total *= rescale;
        UNROLL for (uint i = 0u; i < CELLS_EACH; i += 8u) {
            Float8 weights;
            UNROLL for (uint j = 0u; j < 4u; j++) {
                weights.low[j] = exp(scores[i + j] - max_score);
                weights.high[j] = exp(scores[i + 4u + j] - max_score);
            }
            total += dot(weights.low + weights.high, vec4(1.0f));
            s.weights[query * WEIGHT_PITCH + (my_cells + i) / 8u] = to_f16x8(weights, 1.0f);
        }
        for (uint strip = 0u; strip < VALUE_STRIPS; strip++) {
            multiply_values(work, strip);
            // Indices into `sums` must be constants for it to stay in registers.
            UNROLL for (uint i = 0u; i < VALUE_STRIPS * STRIP / TEAM; i++) {
                uint dim = i * TEAM % STRIP + LOCAL % TEAM;
                if (i * TEAM / STRIP == strip) sums[i] = sums[i] * rescale + s.sums[query * SUM_PITCH + dim];
            }
        }
    }

    total = team_sum(total, TEAM);
    for (uint strip = 0u; strip < VALUE_STRIPS; strip++) {
        barrier();
        UNROLL for (uint i = 0u; i < VALUE_STRIPS * STRIP / TEAM; i++) {
            if (i * TEAM / STRIP == strip) s.sums[query * SUM_PITCH + i * TEAM % STRIP + LOCAL % TEAM] = sums[i];
        }
        for (uint dim = LOCAL % TEAM; dim < STRIP && strip * STRIP + dim < HEAD_DIM_V; dim += TEAM) {
            store_value(work, query, strip * STRIP + dim, s.sums[query * SUM_PITCH + dim], max_score, total);
        }
    }
}
