// One to three matrices that multiply the same activations, and what is fused after each. Their macros and operands
// start with M0_, M1_ and M2_.
//
// Rows go in pairs, which one thread finishes: a row and its gate's, the two rows that RoPE rotates together, or else
// rows that are eight apart. A column is a row of the result, by its index.
#include "warp.h"
#if defined(ROPE_HEAD_DIM)
#include "rope.h"
#endif

// OF_MATRIX is for a template's M. FOR_MATRIX calls a template for an index that is no constant.
#if N_MATRICES == 1
#define OF_MATRIX(NAME) M0_##NAME
#define FOR_MATRIX(matrix, function, ...) function<0u>(__VA_ARGS__)
#elif N_MATRICES == 2
#define OF_MATRIX(NAME) (M == 0u ? M0_##NAME : M1_##NAME)
#define FOR_MATRIX(matrix, function, ...) (matrix == 0u ? function<0u>(__VA_ARGS__) : function<1u>(__VA_ARGS__))
#else
#define OF_MATRIX(NAME) (M == 0u ? M0_##NAME : M == 1u ? M1_##NAME : M2_##NAME)
#define FOR_MATRIX(matrix, function, ...) \
    (matrix == 0u ? function<0u>(__VA_ARGS__) : matrix == 1u ? function<1u>(__VA_ARGS__) : function<2u>(__VA_ARGS__))
#endif

// The matrices divide `p.n_parts` parts of the work among them. A part is of one matrix.
struct Part {
    uint matrix;
    uint index;
    uint count;
};

Part part_of(uint index) {
#if N_MATRICES > 2
    if (index >= p.M0_parts + p.M1_parts) return {2u, index - p.M0_parts - p.M1_parts, p.M2_parts};
#endif
#if N_MATRICES > 1
    if (index >= p.M0_parts) return {1u, index - p.M0_parts, p.M1_parts};
#endif
    return {0u, index, p.M0_parts};
}

uvec4 coords_of_column(uint column) {
    return COLUMNS.z * COLUMNS.w == 1u ? uvec4(0u, column, 0u, 0u) : coords_of_row(column, COLUMNS);
}

// The row of the activations that gives a column. A token's experts may share one.
uint activations_of(uint column) {
#if defined(HAS_EXPERTS)
    return p.rows_per_token == 1u ? column / COLUMNS.y : column;
#else
    return column;
#endif
}

template <uint M> Pair<uint> rows_of_pair(uint pair) {
    if (OF_MATRIX(IS_GATED)) return {pair, pair};
#if defined(ROPE_HEAD_DIM)
    if (OF_MATRIX(ROTATES)) {
        uint in_head = pair % (ROPE_HEAD_DIM / 2u);
        if (p.gap == 1u || in_head >= p.n_pairs) return {2u * pair, 2u * pair + 1u};
        return {2u * pair - in_head, 2u * pair - in_head + p.gap};
    }
#endif
    return {pair / 8u * 16u + pair % 8u, pair / 8u * 16u + pair % 8u + 8u};
}

template <uint M> uint count_pairs() {
    uint n_rows = OF_MATRIX(WEIGHTS).ne.y;
    return OF_MATRIX(IS_GATED) ? n_rows : divide_up(n_rows, 16u) * 8u;
}

// In place of a row past the last, it gives the last.
template <uint M> Pair<Address> addresses_of_pair(uint pair, uint expert) {
    Tensor weights = OF_MATRIX(WEIGHTS);
    Pair<uint> rows = rows_of_pair<M>(pair);
    return {row_at(weights, uvec4(0u, min(rows.first, weights.ne.y - 1u), expert, 0u)),
            row_at(OF_MATRIX(GATES), uvec4(0u, min(rows.second, weights.ne.y - 1u), expert, 0u))};
}

template <uint M> float epilogue(uvec4 at, float x, float gate_value) {
    if (M == 0u) { M0_EPILOGUE }
#if N_MATRICES > 1
    if (M == 1u) { M1_EPILOGUE }
#endif
#if N_MATRICES > 2
    if (M == 2u) { M2_EPILOGUE }
#endif
    return x;
}

template <uint M> void finish(uint pair, uvec4 column, Pair<float> sums) {
    uint n_rows = OF_MATRIX(WEIGHTS).ne.y;
    Pair<uint> rows = rows_of_pair<M>(pair);
    if (rows.first >= n_rows) return;
    bool has_second = !OF_MATRIX(IS_GATED) && rows.second < n_rows;
    Pair<float> values = {epilogue<M>(with_x(column, rows.first), sums.first, sums.second), 0.0f};
    if (has_second) values.second = epilogue<M>(with_x(column, rows.second), sums.second, 0.0f);
#if defined(ROPE_HEAD_DIM)
    if (OF_MATRIX(ROTATES) && pair % (ROPE_HEAD_DIM / 2u) < p.n_pairs) {
        SinCos rotation = rotation_of(pair % (ROPE_HEAD_DIM / 2u), column.y, COLUMNS.y);
        values = {values.first * rotation.cosine - values.second * rotation.sine,
                  values.first * rotation.sine + values.second * rotation.cosine};
    }
#endif
    Tensor result = OF_MATRIX(RESULT);
    if (OF_MATRIX(WRITES_CACHE)) {
        column.y = get_index(OF_MATRIX(CACHE_ROWS), uvec4(column.y, 0u, 0u, 0u));
        if (column.y >= result.ne.y) return;
    }
    put(result, with_x(column, rows.first), values.first);
    if (has_second) put(result, with_x(column, rows.second), values.second);
}
