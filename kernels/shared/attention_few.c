// Attention for a block of at most eight queries, which is bound by reading the cells. In each round a thread scores
// one cell, and then adds up eight of the values' places over its share of the cells.
#include "attention.h"

#define WAYS (THREADS / VALUE_EIGHTS)

struct Desk {
    vec4 queries[2u * KEY_EIGHTS * BLOCK];
    float weights[8u * THREADS];
    uint rows[THREADS];
    float highest[BLOCK];
    float total[BLOCK];
    float shrink[BLOCK];
};
SHARED(Desk, s);

void score_cell(Work work, uint cell) {
    uint row = row_of_cell(work, cell);
    float biases[BLOCK];
    float products[BLOCK];
    bool is_seen = false;
    UNROLL for (uint q = 0u; q < BLOCK; q++) {
        biases[q] = bias_of(mask_for(place_of_query(work, q)), cell, row);
        products[q] = 0.0f;
        is_seen = is_seen || biases[q] != MINUS_INFINITY;
    }
    Address key = work.keys + Address(row) * KEYS.nb.y;
    // Four eights are a block of a quantized key.
    for (uint block = 0u; is_seen && block < (KEY_EIGHTS + 3u) / 4u; block++) {
        UNROLL for (uint i = 0u; i < 4u; i++) {
            uint index = 4u * block + i;
            if (KEY_EIGHTS % 4u != 0u && index >= KEY_EIGHTS) break;
            Eight eight = get_eight(KEYS, key, index);
            UNROLL for (uint q = 0u; q < BLOCK; q++) {
                uint at = 2u * (q * KEY_EIGHTS + index);
                products[q] += dot_eight(eight, eight_of(s.queries[at], s.queries[at + 1u]));
            }
        }
    }
    s.rows[LOCAL] = is_seen ? row : NO_ROW;
    UNROLL for (uint q = 0u; q < BLOCK; q++) {
        float slope = alibi_slope(p.max_bias, place_of_query(work, q).z, QUERIES.ne.z);
        s.weights[q * THREADS + LOCAL] = score_of(products[q] * p.scale, biases[q], slope);
    }
}

// Each subgroup turns the scores of some queries into weights.
void weigh_cells() {
    for (uint q = LOCAL / SUBGROUP; q < BLOCK; q += THREADS / SUBGROUP) {
        float before = s.highest[q];
        float highest = before;
        for (uint i = LOCAL % SUBGROUP; i < THREADS; i += SUBGROUP) highest = max(highest, s.weights[q * THREADS + i]);
        highest = team_max(highest, SUBGROUP);
        float total = 0.0f;
        for (uint i = LOCAL % SUBGROUP; i < THREADS; i += SUBGROUP) {
            float weight = exp(s.weights[q * THREADS + i] - highest);
            s.weights[q * THREADS + i] = weight;
            total += weight;
        }
        total = team_sum(total, SUBGROUP);
        if (LOCAL % SUBGROUP == 0u) {
            s.shrink[q] = before == highest ? 1.0f : exp(before - highest);
            s.total[q] = s.total[q] * s.shrink[q] + total;
            s.highest[q] = highest;
        }
    }
}

void compute() {
    Work work = work_of_group();
    for (uint i = LOCAL; i < BLOCK * KEY_EIGHTS; i += THREADS) {
        Eight eight = get_eight(QUERIES, row_at(QUERIES, place_of_query(work, i / KEY_EIGHTS)), i % KEY_EIGHTS);
        s.queries[2u * i] = eight.low;
        s.queries[2u * i + 1u] = eight.high;
    }
    if (LOCAL < BLOCK) {
        s.highest[LOCAL] = LOWEST_FLOAT;
        s.total[LOCAL] = 0.0f;
    }
    Eight sums[BLOCK];
    UNROLL for (uint q = 0u; q < BLOCK; q++) sums[q] = eight_zeros();

    for (uint first = work.first_cell; first < work.end_cell; first += THREADS) {
        barrier();
        score_cell(work, first + LOCAL);
        barrier();
        weigh_cells();
        barrier();
        UNROLL for (uint q = 0u; q < BLOCK; q++) sums[q] = eight_of(sums[q].low * s.shrink[q], sums[q].high * s.shrink[q]);
        for (uint cell = LOCAL / VALUE_EIGHTS; LOCAL < WAYS * VALUE_EIGHTS && cell < THREADS; cell += WAYS) {
            uint row = s.rows[cell];
            if (row == NO_ROW) continue;
            Eight value = get_eight(VALUES, work.values + Address(row) * VALUES.nb.y, LOCAL % VALUE_EIGHTS);
            UNROLL for (uint q = 0u; q < BLOCK; q++) {
                float weight = s.weights[q * THREADS + cell];
                sums[q] = eight_of(sums[q].low + value.low * weight, sums[q].high + value.high * weight);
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
        for (uint index = LOCAL; index < VALUE_LEN; index += THREADS) {
            float sum = 0.0f;
            for (uint way = 0u; way < WAYS; way++) sum += s.weights[8u * VALUE_EIGHTS * way + index];
            store_value(work, q, index, sum, s.highest[q], s.total[q]);
        }
    }
}
