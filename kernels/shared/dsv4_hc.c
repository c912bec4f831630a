// DeepSeek 4's hyper-connections: DSV4_HC_PRE, DSV4_HC_POST, and otherwise DSV4_HC_COMB.
#include "tensor.h"

#if defined(DSV4_HC_PRE)
float value_at(uvec4 at) {
    float sum = 0.0f;
    for (uint stream = 0u; stream < RESIDUAL.ne.y; stream++) {
        uvec4 from = uvec4(at.x, stream, at.y, 0u);
        float value = get(RESIDUAL, from);
        sum += IS_GATED == 1u ? gated(value, get(WEIGHTS, from)) : value * get(WEIGHTS, uvec4(stream, at.y, 0u, 0u));
    }
    return sum * p.scale;
}
#include "each_element.h"

#elif defined(DSV4_HC_POST)
float value_at(uvec4 at) {
    float sum = get(LAYER_OUTPUT, uvec4(at.x, at.z, 0u, 0u)) * get(WEIGHTS, uvec4(at.y, at.z, 0u, 0u));
    if (!is_present(COMB)) return sum + get(RESIDUAL, at);
    for (uint source = 0u; source < RESIDUAL.ne.y; source++) {
        sum += get(COMB, uvec4(at.y, source, at.z, 0u)) * get(RESIDUAL, uvec4(at.x, source, at.z, 0u));
    }
    return sum;
}
#include "each_element.h"

#else
// One thread makes a token's matrix for four residual streams: a softmax for each source, then Sinkhorn's iteration.
void compute() {
    uint token = GROUP * THREADS + LOCAL;
    if (token >= RESULT.ne.z) return;
    float scale = get(SCALES, uvec4(2u, 0u, 0u, 0u));
    vec4 ones = vec4(1.0f);
    vec4 rows[4];
    UNROLL for (uint source = 0u; source < 4u; source++) {
        vec4 row;
        UNROLL for (uint i = 0u; i < 4u; i++) {
            uvec4 at = uvec4(8u + 4u * source + i, token, 0u, 0u);
            row[i] = get(BASE, at) + scale * get(MIXES, at);
        }
        float max_value = max(max(row.x, row.y), max(row.z, row.w));
        UNROLL for (uint i = 0u; i < 4u; i++) row[i] = exp(row[i] - max_value);
        rows[source] = row * (1.0f / dot(row, ones)) + vec4(p.eps);
    }
    for (uint done = 0u; done < p.n_iter; done++) {
        UNROLL for (uint source = 0u; source < 4u; source++) {
            if (done > 0u) rows[source] = rows[source] * (1.0f / (dot(rows[source], ones) + p.eps));
        }
        vec4 totals = rows[0] + rows[1] + rows[2] + rows[3] + vec4(p.eps);
        UNROLL for (uint source = 0u; source < 4u; source++) rows[source] = rows[source] / totals;
    }
    UNROLL for (uint i = 0u; i < 16u; i++) put(RESULT, uvec4(i % 4u, i / 4u, token, 0u), rows[i / 4u][i % 4u]);
}
#endif
