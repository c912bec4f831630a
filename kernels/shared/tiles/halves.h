// The tile of a product of halves, on the matrix unit.

// Rows are a vector longer than their values, so that neighbours lie in other banks.
#define PITCH 5u

struct Staged {
    uvec4 weights[TILE * PITCH];
    uvec4 tokens[TILE * PITCH];
    float sums[THREADS / SUBGROUP * MATRIX_M * MATRIX_N];
};
SHARED(Staged, s);

#define factor_of_token(at) as_float(load32(token_row(at) + 2u * (TOKENS.ne.x - 8u)))
#include "tiles/fragments.h"

#define Piece uvec4
#define no_piece() uvec4(0u)
#define get_piece get_halves

void stage(uint line, uint index, uvec4 weights, uvec4 token) {
    s.weights[line * PITCH + index] = weights;
    s.tokens[line * PITCH + index] = token;
}

Totals with_staged(Totals totals, uint tokens) {
    UNROLL for (uint k = 0u; k < 4u; k += MATRIX_K / 8u) {
        Right rows[ACROSS_EACH];
        UNROLL for (uint i = 0u; i < ACROSS_EACH; i++) {
            LOAD_RIGHT_BY_COLUMNS(rows[i], s.weights, row_of_fragment(i) * PITCH + k, PITCH);
        }
        UNROLL for (uint j = 0u; j < DOWN_EACH; j++) {
            if (token_of_fragment(j) < tokens) {
                Left left;
                LOAD_LEFT(left, s.tokens, token_of_fragment(j) * PITCH + k, PITCH);
                UNROLL for (uint i = 0u; i < ACROSS_EACH; i++) {
                    MULTIPLY_ADD(totals.sums[j * ACROSS_EACH + i], left, rows[i]);
                }
            }
        }
    }
    return totals;
}
