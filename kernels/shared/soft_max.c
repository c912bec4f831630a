// SOFT_MAX. A group takes a row.
#include "reduce.h"
#include "tensor.h"

float score_at(uvec4 row, Address mask, float slope, uint x) {
    float score = get(SCORES, with_x(row, x)) * p.scale;
    return is_present(MASK) ? score + slope * get_in_row(MASK, mask, x) : score;
}

void compute() {
    uvec4 row = coords_of_row(GROUP, SCORES.ne);
    Address mask = row_at(MASK, row % MASK.ne);
    float slope = alibi_slope(p.max_bias, row.z, SCORES.ne.z);
    float sink = is_present(SINKS) ? get(SINKS, uvec4(row.z, 0u, 0u, 0u)) : MINUS_INFINITY;
    uint len = SCORES.ne.x;

    float max_value = sink;
    for (uint x = LOCAL; x < len; x += THREADS) max_value = max(max_value, score_at(row, mask, slope, x));
    max_value = group_max(max_value);
    float total = 0.0f;
    for (uint x = LOCAL; x < len; x += THREADS) total += exp(score_at(row, mask, slope, x) - max_value);
    float factor = 1.0f / (group_sum(total) + exp(sink - max_value));
    for (uint x = LOCAL; x < len; x += THREADS) {
        put(RESULT, with_x(row, x), exp(score_at(row, mask, slope, x) - max_value) * factor);
    }
}
