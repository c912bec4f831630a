// The int8 tile of mul_mm, on tensor cores. A step takes two groups of 32 values, and each thread fetches one group of
// weights and one of activations. A group's integer sums are scaled in the registers where the mma leaves them.
#include "quantize.h"

// Rows are a vector longer than their values, so that neighbours lie in other banks.
#define PITCH 5u
// An integer sum that starts from this float's bits can be read as a float, which saves a conversion.
#define BIAS 12582912.0f

struct Staged {
    uvec4 weights[TILE * PITCH];
    uvec4 columns[TILE * PITCH];
    // For each group and column: its scale, minus the bias times that, and the sum of its values.
    vec4 of_columns[2u * TILE];
    // For each group and row: its scale and its offset.
    float of_rows[4u * TILE];
    float sums[THREADS / SUBGROUP * MMA_M * MMA_N];
};
SHARED(Staged, s);

#define scale_of_column(at) 1.0f
#include "mul_mm/fragments.h"

struct Fetched {
    Run runs[2];
    uvec4 column[3];
};

Fetched fetch(Address weights, Address column, uint group, uint groups) {
    Fetched next;
    UNROLL for (uint i = 0u; i < 2u; i++) next.runs[i] = run_of(uvec4(0u), 0.0f, 0.0f);
    UNROLL for (uint i = 0u; i < 3u; i++) next.column[i] = uvec4(0u);
    if (group < groups) {
        UNROLL for (uint i = 0u; i < 2u; i++) next.runs[i] = decode_run(WEIGHTS.type, weights, group, i);
        UNROLL for (uint i = 0u; i < 3u; i++) next.column[i] = load128(column + (group * INT8_GROUP_BYTES + 16u * i));
    }
    return next;
}

void stage(uint line, uint group, Fetched next) {
    UNROLL for (uint i = 0u; i < 2u; i++) {
        s.weights[line * PITCH + 2u * group + i] = next.runs[i].codes;
        s.columns[line * PITCH + 2u * group + i] = next.column[i];
    }
    // Without its last two bits, the scale's product with the bias is exact.
    float scale = as_float(next.column[2].x & ~3u);
    float sum = as_float(next.column[2].y) + as_float(next.column[2].z);
    s.of_columns[group * TILE + line] = vec4(scale, -BIAS * scale, sum, 0.0f);
    s.of_rows[2u * (group * TILE + line)] = next.runs[0].scale;
    s.of_rows[2u * (group * TILE + line) + 1u] = next.runs[0].offset;
}

// `rows` has the scales and offsets of a thread's two rows, and `upper` and `lower` are for its two columns.
vec4 accumulate_scaled(vec4 sums, uvec4 products, vec4 rows, vec4 upper, vec4 lower) {
    UNROLL for (uint i = 0u; i < 4u; i++) {
        vec4 column = i < 2u ? upper : lower;
        sums[i] = fma(fma(as_float(products[i]), column.x, column.y), rows[i % 2u * 2u], sums[i]);
        if (HAS_OFFSETS) sums[i] = fma(column.z, rows[i % 2u * 2u + 1u], sums[i]);
    }
    return sums;
}

Accumulators accumulate_group(Accumulators acc, uint group, uint columns) {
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
        if (column_of_fragment(j) >= columns) continue;
        Left left;
        LOAD_LEFT(left, s.columns, column_of_fragment(j) * PITCH + 2u * group, PITCH);
        uint line = group * TILE + column_of_fragment(j) + LOCAL % SUBGROUP / 4u;
        vec4 upper = s.of_columns[line];
        vec4 lower = s.of_columns[line + 8u];
        UNROLL for (uint i = 0u; i < 2u * ACROSS_EACH; i++) {
            uvec4 products = mma_int8(left, codes[i / 2u], i % 2u, as_uint(BIAS));
            uint at = j * ACROSS_EACH + i / 2u;
            acc.sums[at].sides[i % 2u] = accumulate_scaled(acc.sums[at].sides[i % 2u], products, rows[i], upper, lower);
        }
    }
    return acc;
}

Accumulators accumulate_tile(Address weights, Address column, uint n_chunks, uint columns) {
    Accumulators acc = zero_accumulators();
    Fetched next = fetch(weights, column, LOCAL % 2u, n_chunks / 4u);
    for (uint done = 0u; done < n_chunks / 4u; done += 2u) {
        barrier();
        stage(LOCAL / 2u, LOCAL % 2u, next);
        barrier();
        next = fetch(weights, column, done + 2u + LOCAL % 2u, n_chunks / 4u);
        UNROLL for (uint group = 0u; group < 2u; group++) acc = accumulate_group(acc, group, columns);
    }
    return acc;
}
