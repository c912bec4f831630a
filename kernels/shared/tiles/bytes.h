// The tile of a product of bytes, on the matrix unit. A step takes two groups of 32 values, and each thread fetches
// one of a row and one of a token. A group's integer sums are scaled in the registers where the unit leaves them.
#include "encode.h"

// Rows are a vector longer than their values, so that neighbours lie in other banks.
#define PITCH 5u
// An integer sum that starts from this float's bits can be read as a float, which saves a conversion.
#define BIAS 12582912.0f

struct Staged {
    uvec4 weights[TILE * PITCH];
    uvec4 tokens[TILE * PITCH];
    // For each group and token: its scale, minus the bias times that, and the sum of its values.
    vec4 of_tokens[2u * TILE];
    // For each group and row: its scale and its offset.
    float of_rows[4u * TILE];
    float sums[THREADS / SUBGROUP * MATRIX_M * MATRIX_N];
};
SHARED(Staged, s);

#define factor_of_token(at) 1.0f
#include "tiles/fragments.h"

struct Fetched {
    Run runs[2];
    uvec4 token[3];
};

Fetched fetch(Address weights, Address token, uint group, uint groups) {
    Fetched next;
    UNROLL for (uint i = 0u; i < 2u; i++) next.runs[i] = run_of(uvec4(0u), 0.0f, 0.0f);
    UNROLL for (uint i = 0u; i < 3u; i++) next.token[i] = uvec4(0u);
    if (group < groups) {
        UNROLL for (uint i = 0u; i < 2u; i++) next.runs[i] = decode_run(WEIGHTS.type, weights, group, i);
        UNROLL for (uint i = 0u; i < 3u; i++) next.token[i] = load128(token + (group * TOKEN_GROUP_BYTES + 16u * i));
    }
    return next;
}

void stage(uint line, uint group, Fetched next) {
    UNROLL for (uint i = 0u; i < 2u; i++) {
        s.weights[line * PITCH + 2u * group + i] = next.runs[i].codes;
        s.tokens[line * PITCH + 2u * group + i] = next.token[i];
    }
    // Without its last two bits, the scale's product with the bias is exact.
    float scale = as_float(next.token[2].x & ~3u);
    float sum = as_float(next.token[2].y) + as_float(next.token[2].z);
    s.of_tokens[group * TILE + line] = vec4(scale, -BIAS * scale, sum, 0.0f);
    s.of_rows[2u * (group * TILE + line)] = next.runs[0].scale;
    s.of_rows[2u * (group * TILE + line) + 1u] = next.runs[0].offset;
}

// `rows` has the scales and offsets of a thread's two rows, and `upper` and `lower` are for its two tokens.
vec4 with_scaled(vec4 sums, uvec4 products, vec4 rows, vec4 upper, vec4 lower) {
    UNROLL for (uint i = 0u; i < 4u; i++) {
        vec4 token = i < 2u ? upper : lower;
        sums[i] = fma(fma(as_float(products[i]), token.x, token.y), rows[i % 2u * 2u], sums[i]);
        if (HAS_OFFSETS) sums[i] = fma(token.z, rows[i % 2u * 2u + 1u], sums[i]);
    }
    return sums;
}

Totals with_group(Totals totals, uint group, uint tokens) {
    Right codes[ACROSS_EACH];
    vec4 rows[2u * ACROSS_EACH];
    UNROLL for (uint i = 0u; i < ACROSS_EACH; i++) {
        LOAD_RIGHT_BY_COLUMNS(codes[i], s.weights, row_of_fragment(i) * PITCH + 2u * group, PITCH);
        UNROLL for (uint side = 0u; side < 2u; side++) {
            uint at = 2u * (group * TILE + row_of_fragment(i) + 8u * side + LOCAL % 4u * 2u);
            rows[2u * i + side] = vec4(s.of_rows[at], s.of_rows[at + 1u], s.of_rows[at + 2u], s.of_rows[at + 3u]);
        }
    }
    UNROLL for (uint j = 0u; j < DOWN_EACH; j++) {
        if (token_of_fragment(j) >= tokens) continue;
        Left left;
        LOAD_LEFT(left, s.tokens, token_of_fragment(j) * PITCH + 2u * group, PITCH);
        uint line = group * TILE + token_of_fragment(j) + LOCAL % SUBGROUP / 4u;
        vec4 upper = s.of_tokens[line];
        vec4 lower = s.of_tokens[line + 8u];
        UNROLL for (uint i = 0u; i < 2u * ACROSS_EACH; i++) {
            uvec4 products = multiply_bytes(left, codes[i / 2u], i % 2u, as_uint(BIAS));
            uint at = j * ACROSS_EACH + i / 2u;
            totals.sums[at].sides[i % 2u] = with_scaled(totals.sums[at].sides[i % 2u], products, rows[i], upper, lower);
        }
    }
    return totals;
}

Totals multiply_lines(Address weights, Address token, uint eights, uint tokens) {
    Totals totals = no_totals();
    Fetched next = fetch(weights, token, LOCAL % 2u, eights / 4u);
    for (uint done = 0u; done < eights / 4u; done += 2u) {
        barrier();
        stage(LOCAL / 2u, LOCAL % 2u, next);
        barrier();
        next = fetch(weights, token, done + 2u + LOCAL % 2u, eights / 4u);
        UNROLL for (uint group = 0u; group < 2u; group++) totals = with_group(totals, group, tokens);
    }
    return totals;
}
