// The f32 tile of mul_mm, without tensor cores: TILE is 64, and each of 128 threads has four rows by eight columns.

// Rows are a vector longer than their values, so that neighbours lie in other banks.
#define PITCH 9u

struct Staged {
    vec4 weights[TILE * PITCH];
    vec4 columns[TILE * PITCH];
};
SHARED(Staged, s);

#define Chunk Float8
#define zero_chunk float8_zeros
#define get_chunk get_float8

struct Accumulators {
    vec4 of_column[8];
};

Accumulators zero_accumulators() {
    Accumulators acc;
    UNROLL for (uint i = 0u; i < 8u; i++) acc.of_column[i] = vec4(0.0f);
    return acc;
}

void stage(uint line, uint index, Float8 weights, Float8 column) {
    uint at = line * PITCH + 2u * index;
    s.weights[at] = weights.low;
    s.weights[at + 1u] = weights.high;
    s.columns[at] = column.low;
    s.columns[at + 1u] = column.high;
}

Accumulators accumulate_staged(Accumulators acc, uint columns) {
    uint first = LOCAL / 16u * 8u;
    for (uint k = 0u; k < 8u && first < columns; k++) {
        vec4 rows[4];
        UNROLL for (uint i = 0u; i < 4u; i++) rows[i] = s.weights[(LOCAL % 16u + 16u * i) * PITCH + k];
        UNROLL for (uint j = 0u; j < 8u; j++) {
            vec4 column = s.columns[(first + j) * PITCH + k];
            UNROLL for (uint i = 0u; i < 4u; i++) {
                UNROLL for (uint c = 0u; c < 4u; c++) {
                    acc.of_column[j][i] = fma(rows[i][c], column[c], acc.of_column[j][i]);
                }
            }
        }
    }
    return acc;
}

void emit_tile(Accumulators acc, ColumnRange range, uint first_row) {
    uint first = range.first + LOCAL / 16u * 8u;
    // Not unrolled, since the epilogue may be long.
    for (uint j = 0u; j < 8u && first + j < range.end; j++) {
        vec4 sums = acc.of_column[0];
        UNROLL for (uint i = 0u; i < 7u; i++) acc.of_column[i] = acc.of_column[i + 1u];
        uvec4 at = coords_of_column(range, first + j);
        for (at.x = first_row + LOCAL % 16u; at.x < min(first_row + TILE, RESULT.ne.x); at.x += 16u) {
            emit(at, sums.x);
            sums = vec4(sums.y, sums.z, sums.w, 0.0f);
        }
    }
}
