// Flash attention for decode: a block of at most eight queries, which is bound by reading the KV cache. In each round a
// thread scores one cell, and then accumulates one chunk of V over its share of the cells.
#include "flash_attn.h"

// How many threads accumulate the same chunk of V.
#define N_SHARES (THREADS / V_CHUNKS)

struct Workspace {
    vec4 queries[2u * K_CHUNKS * BLOCK];
    float weights[8u * THREADS];
    uint rows[THREADS];
    float max_score[BLOCK];
    float total[BLOCK];
    float rescale[BLOCK];
};
SHARED(Workspace, s);

void score_cell(Work work, uint cell) {
    uint row = row_of_cell(work, cell);
    float biases[BLOCK];
    float qk[BLOCK];
    bool is_unmasked = false;
    UNROLL for (uint q = 0u; q < BLOCK; q++) {
        biases[q] = bias_of(mask_for(coords_of_query(work, q)), cell, row);
        qk[q] = 0.0f;
        is_unmasked = is_unmasked || biases[q] != MINUS_INFINITY;
    }
    Address key = work.keys + Address(row) * KEYS.nb.y;
    // Four chunks are a block of a quantized key.
    for (uint block = 0u; is_unmasked && block < (K_CHUNKS + 3u) / 4u; block++) {
        UNROLL for (uint i = 0u; i < 4u; i++) {
            uint index = 4u * block + i;
            if (K_CHUNKS % 4u != 0u && index >= K_CHUNKS) break;
            Float8 chunk = get_float8(KEYS, key, index);
            UNROLL for (uint q = 0u; q < BLOCK; q++) {
                uint at = 2u * (q * K_CHUNKS + index);
                qk[q] += dot_float8(chunk, float8_of(s.queries[at], s.queries[at + 1u]));
            }
        }
    }
    s.rows[LOCAL] = is_unmasked ? row : NO_ROW;
    UNROLL for (uint q = 0u; q < BLOCK; q++) {
        float slope = alibi_slope(p.max_bias, coords_of_query(work, q).z, QUERIES.ne.z);
        s.weights[q * THREADS + LOCAL] = score_of(qk[q] * p.scale, biases[q], slope);
    }
}

// The online softmax. Each subgroup converts the scores of some queries to weights.
void update_softmax() {
    for (uint q = LOCAL / SUBGROUP; q < BLOCK; q += THREADS / SUBGROUP) {
        float before = s.max_score[q];
        float max_score = before;
        for (uint i = LOCAL % SUBGROUP; i < THREADS; i += SUBGROUP) {
            max_score = max(max_score, s.weights[q * THREADS + i]);
        }
        max_score = team_max(max_score, SUBGROUP);
        float total = 0.0f;
        for (uint i = LOCAL % SUBGROUP; i < THREADS; i += SUBGROUP) {
            float weight = exp(s.weights[q * THREADS + i] - max_score);
            s.weights[q * THREADS + i] = weight;
            total += weight;
        }
        total = team_sum(total, SUBGROUP);
        if (LOCAL % SUBGROUP == 0u) {
            s.rescale[q] = before == max_score ? 1.0f : exp(before - max_score);
            s.total[q] = s.total[q] * s.rescale[q] + total;
            s.max_score[q] = max_score;
        }
    }
}

void compute() {
    Work work = work_of_group();
    for (uint i = LOCAL; i < BLOCK * K_CHUNKS; i += THREADS) {
        Float8 chunk = get_float8(QUERIES, row_at(QUERIES, coords_of_query(work, i / K_CHUNKS)), i % K_CHUNKS);
        s.queries[2u * i] = chunk.low;
        s.queries[2u * i + 1u] = chunk.high;
    }
    if (LOCAL < BLOCK) {
        s.max_score[LOCAL] = LOWEST_FLOAT;
        s.total[LOCAL] = 0.0f;
    }
    Float8 sums[BLOCK];
    UNROLL for (uint q = 0u; q < BLOCK; q++) sums[q] = float8_zeros();

    for (uint first = work.first_cell; first < work.end_cell; first += THREADS) {
        barrier();
        score_cell(work, first + LOCAL);
        barrier();
        update_softmax();
        barrier();
        UNROLL for (uint q = 0u; q < BLOCK; q++) {
            sums[q] = float8_of(sums[q].low * s.rescale[q], sums[q].high * s.rescale[q]);
        }
        for (uint cell = LOCAL / V_CHUNKS; LOCAL < N_SHARES * V_CHUNKS && cell < THREADS; cell += N_SHARES) {
            uint row = s.rows[cell];
            if (row == NO_ROW) continue;
            Float8 value = get_float8(VALUES, work.values + Address(row) * VALUES.nb.y, LOCAL % V_CHUNKS);
            UNROLL for (uint q = 0u; q < BLOCK; q++) {
                float weight = s.weights[q * THREADS + cell];
                sums[q] = float8_of(fma4(value.low, weight, sums[q].low), fma4(value.high, weight, sums[q].high));
            }
        }
    }

    for (uint q = 0u; q < BLOCK; q++) {
        barrier();
        UNROLL for (uint i = 0u; i < 4u; i++) {
            s.weights[8u * LOCAL + i] = sums[0].low[i];
            s.weights[8u * LOCAL + 4u + i] = sums[0].high[i];
        }
        UNROLL for (uint later = 1u; later < BLOCK; later++) sums[later - 1u] = sums[later];
        barrier();
        for (uint index = LOCAL; index < HEAD_DIM_V; index += THREADS) {
            float sum = 0.0f;
            for (uint share = 0u; share < N_SHARES; share++) sum += s.weights[8u * V_CHUNKS * share + index];
            store_value(work, q, index, sum, s.max_score[q], s.total[q]);
        }
    }
}
