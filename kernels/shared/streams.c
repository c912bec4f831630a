// Hyper-connections: a residual of several streams, which each layer reads as a mixture and writes back to.
#include "tensor.h"

#if defined(READ)
float value_at(uvec4 at) {
    float sum = 0.0f;
    for (uint stream = 0u; stream < STREAMS.ne.y; stream++) {
        uvec4 from = uvec4(at.x, stream, at.y, 0u);
        float value = get(STREAMS, from);
        sum += IS_GATED == 1u ? gated(value, get(WEIGHTS, from)) : value * get(WEIGHTS, uvec4(stream, at.y, 0u, 0u));
    }
    return sum * p.scale;
}
#include "each_element.h"

#elif defined(WRITE)
float value_at(uvec4 at) {
    float sum = get(LAYER, uvec4(at.x, at.z, 0u, 0u)) * get(SHARES, uvec4(at.y, at.z, 0u, 0u));
    if (!is_present(MIXING)) return sum + get(STREAMS, at);
    for (uint source = 0u; source < STREAMS.ne.y; source++) {
        sum += get(MIXING, uvec4(at.y, source, at.z, 0u)) * get(STREAMS, uvec4(at.x, source, at.z, 0u));
    }
    return sum;
}
#include "each_element.h"

#else
// One thread makes a token's matrix for four streams: a softmax for each source, and then Sinkhorn's iteration.
void compute() {
    uint token = GROUP * THREADS + LOCAL;
    if (token >= RESULT.ne.z) return;
    float scale = get(SCALES, uvec4(2u, 0u, 0u, 0u));
    vec4 ones = vec4(1.0f);
    vec4 lines[4];
    UNROLL for (uint line = 0u; line < 4u; line++) {
        vec4 row;
        UNROLL for (uint i = 0u; i < 4u; i++) {
            uvec4 at = uvec4(8u + 4u * line + i, token, 0u, 0u);
            row[i] = get(BIASES, at) + scale * get(LOGITS, at);
        }
        float highest = max(max(row.x, row.y), max(row.z, row.w));
        UNROLL for (uint i = 0u; i < 4u; i++) row[i] = exp(row[i] - highest);
        lines[line] = row * (1.0f / dot(row, ones)) + vec4(p.epsilon);
    }
    for (uint done = 0u; done < p.rounds; done++) {
        UNROLL for (uint line = 0u; line < 4u; line++) {
            if (done > 0u) lines[line] = lines[line] * (1.0f / (dot(lines[line], ones) + p.epsilon));
        }
        vec4 totals = lines[0] + lines[1] + lines[2] + lines[3] + vec4(p.epsilon);
        UNROLL for (uint line = 0u; line < 4u; line++) lines[line] = lines[line] / totals;
    }
    UNROLL for (uint i = 0u; i < 16u; i++) put(RESULT, uvec4(i % 4u, i / 4u, token, 0u), lines[i / 4u][i % 4u]);
}
#endif
