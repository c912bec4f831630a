// Combines the KV splits of flash attention. Each has a query's sums, then its maximum score and its total weight.
#include "tensor.h"

float value_at(uvec4 at) {
    uvec4 ne = RESULT.ne;
    uvec4 from = uvec4(ne.x, 0u, (at.w * ne.z + at.z) * ne.y + at.y, 0u);
    float sink = is_present(SINKS) ? get(SINKS, uvec4(at.y, 0u, 0u, 0u)) : MINUS_INFINITY;
    float max_score = sink;
    for (from.y = 0u; from.y < PARTIALS.ne.y; from.y++) max_score = max(max_score, get(PARTIALS, from));
    float sum = 0.0f;
    float total = exp(sink - max_score);
    for (from.y = 0u; from.y < PARTIALS.ne.y; from.y++) {
        float weight = exp(get(PARTIALS, from) - max_score);
        sum += weight * get(PARTIALS, with_x(from, at.x));
        total += weight * get(PARTIALS, with_x(from, ne.x + 1u));
    }
    return total > 0.0f ? sum / total : 0.0f;
}

#include "each_element.h"
