// The tile of a product on the matrix unit. Subgroups form a grid that is ACROSS wide along the rows, and each holds
// DOWN_EACH by ACROSS_EACH fragments of sums. Tokens are the left operand, so that a fragment's lines are runs of
// the result.

// Rows are a vector longer than their values, so that neighbours lie in other banks.
#define PITCH 5u
#define SUBGROUPS (THREADS / SUBGROUP)
#define ACROSS_EACH (TILE / MATRIX_N / ACROSS)
#define DOWN_EACH (TILE / MATRIX_M / (SUBGROUPS / ACROSS))
#define FRAGMENT (MATRIX_M * MATRIX_N)

struct Staged {
    uvec4 weights[TILE * PITCH];
    uvec4 tokens[TILE * PITCH];
    float sums[SUBGROUPS * FRAGMENT];
};
SHARED(Staged, s);

#define Piece uvec4
#define no_piece() uvec4(0u)
#define get_piece get_halves

struct Totals {
    Sums sums[DOWN_EACH * ACROSS_EACH];
};

Totals no_totals() {
    Totals totals;
    UNROLL for (uint i = 0u; i < DOWN_EACH * ACROSS_EACH; i++) CLEAR_SUMS(totals.sums[i]);
    return totals;
}

void stage(uint line, uint index, uvec4 weights, uvec4 token) {
    s.weights[line * PITCH + index] = weights;
    s.tokens[line * PITCH + index] = token;
}

uint token_of_fragment(uint down) {
    return (down * (SUBGROUPS / ACROSS) + LOCAL / SUBGROUP / ACROSS) * MATRIX_M;
}

uint row_of_fragment(uint across) {
    return (across * ACROSS + LOCAL / SUBGROUP % ACROSS) * MATRIX_N;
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

// A fragment's layout is not known, so it goes through shared memory.
void emit_tile(Totals totals, Span span, uint first_row) {
    uint mine = LOCAL / SUBGROUP * FRAGMENT;
    for (uint fragment = 0u; fragment < DOWN_EACH * ACROSS_EACH; fragment++) {
        barrier();
        UNROLL for (uint i = 0u; i < DOWN_EACH * ACROSS_EACH; i++) {
            if (i == fragment) STORE_SUMS(totals.sums[i], s.sums, mine, MATRIX_N);
        }
        barrier();
        for (uint i = LOCAL % SUBGROUP; i < FRAGMENT; i += SUBGROUP) {
            uint token = span.first + token_of_fragment(fragment / ACROSS_EACH) + i / MATRIX_N;
            uint row = first_row + row_of_fragment(fragment % ACROSS_EACH) + i % MATRIX_N;
            if (token >= span.end || row >= RESULT.ne.x) continue;
            uvec4 at = with_x(place_of_token(span, token), row);
            emit(at, s.sums[mine + i] * as_float(load32(token_row(at) + 2u * (TOKENS.ne.x - 8u))));
        }
    }
}
