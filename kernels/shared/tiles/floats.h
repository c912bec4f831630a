// The tile of a product in plain floats: TILE is 64, and each of 128 threads has four rows of eight tokens.

// Rows are a vector longer than their values, so that neighbours lie in other banks.
#define PITCH 9u

struct Staged {
    vec4 weights[TILE * PITCH];
    vec4 tokens[TILE * PITCH];
};
SHARED(Staged, s);

#define Piece Eight
#define no_piece eight_zeros
#define get_piece get_eight

struct Totals {
    vec4 of_token[8];
};

Totals no_totals() {
    Totals totals;
    UNROLL for (uint i = 0u; i < 8u; i++) totals.of_token[i] = vec4(0.0f);
    return totals;
}

void stage(uint line, uint index, Eight weights, Eight token) {
    uint at = line * PITCH + 2u * index;
    s.weights[at] = weights.low;
    s.weights[at + 1u] = weights.high;
    s.tokens[at] = token.low;
    s.tokens[at + 1u] = token.high;
}

Totals with_staged(Totals totals, uint tokens) {
    uint first = LOCAL / 16u * 8u;
    for (uint k = 0u; k < 8u && first < tokens; k++) {
        vec4 rows[4];
        UNROLL for (uint i = 0u; i < 4u; i++) rows[i] = s.weights[(LOCAL % 16u + 16u * i) * PITCH + k];
        UNROLL for (uint j = 0u; j < 8u; j++) {
            vec4 token = s.tokens[(first + j) * PITCH + k];
            UNROLL for (uint i = 0u; i < 4u; i++) {
                UNROLL for (uint c = 0u; c < 4u; c++) {
                    totals.of_token[j][i] = fma(rows[i][c], token[c], totals.of_token[j][i]);
                }
            }
        }
    }
    return totals;
}

void emit_tile(Totals totals, Span span, uint first_row) {
    uint first = span.first + LOCAL / 16u * 8u;
    // Not unrolled, since what was fused to the product may be long.
    for (uint j = 0u; j < 8u && first + j < span.end; j++) {
        vec4 sums = totals.of_token[0];
        UNROLL for (uint i = 0u; i < 7u; i++) totals.of_token[i] = totals.of_token[i + 1u];
        uvec4 at = place_of_token(span, first + j);
        for (at.x = first_row + LOCAL % 16u; at.x < min(first_row + TILE, RESULT.ne.x); at.x += 16u) {
            emit(at, sums.x);
            sums = vec4(sums.y, sums.z, sums.w, 0.0f);
        }
    }
}
