// Joins the splits of attention. Each has a query's sums, and after them its highest score and its total weight.
#include "tensor.h"

float value_at(uvec4 at) {
    uvec4 ne = RESULT.ne;
    uvec4 from = uvec4(ne.x, 0u, (at.w * ne.z + at.z) * ne.y + at.y, 0u);
    float sink = is_present(SINKS) ? get(SINKS, uvec4(at.y, 0u, 0u, 0u)) : MINUS_INFINITY;
    float highest = sink;
    for (from.y = 0u; from.y < PARTIALS.ne.y; from.y++) highest = max(highest, get(PARTIALS, from));
    float sum = 0.0f;
    float total = exp(sink - highest);
    for (from.y = 0u; from.y < PARTIALS.ne.y; from.y++) {
        float weight = exp(get(PARTIALS, from) - highest);
        sum += weight * get(PARTIALS, with_x(from, at.x));
        total += weight * get(PARTIALS, with_x(from, ne.x + 1u));
    }
    return total > 0.0f ? sum / total : 0.0f;
}

#include "each_element.h"
