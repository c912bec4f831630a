// What the tiles on the matrix unit share. Subgroups form a grid that is ACROSS wide along the rows, and each holds
// DOWN_EACH by ACROSS_EACH fragments of sums. Tokens are the left operand, so that a fragment's lines are runs of
// the result.

#define SUBGROUPS (THREADS / SUBGROUP)
#define ACROSS_EACH (TILE / MATRIX_N / ACROSS)
#define DOWN_EACH (TILE / MATRIX_M / (SUBGROUPS / ACROSS))
#define FRAGMENT (MATRIX_M * MATRIX_N)

struct Totals {
    Sums sums[DOWN_EACH * ACROSS_EACH];
};

Totals no_totals() {
    Totals totals;
    UNROLL for (uint i = 0u; i < DOWN_EACH * ACROSS_EACH; i++) CLEAR_SUMS(totals.sums[i]);
    return totals;
}

uint token_of_fragment(uint down) {
    return (down * (SUBGROUPS / ACROSS) + LOCAL / SUBGROUP / ACROSS) * MATRIX_M;
}

uint row_of_fragment(uint across) {
    return (across * ACROSS + LOCAL / SUBGROUP % ACROSS) * MATRIX_N;
}

// A fragment's layout is not known, so it goes through shared memory.
void emit_tile(Totals totals, Span span, uint first_row) {
    uint mine = LOCAL / SUBGROUP * FRAGMENT;
    for (uint which = 0u; which < DOWN_EACH * ACROSS_EACH; which++) {
        barrier();
        UNROLL for (uint i = 0u; i < DOWN_EACH * ACROSS_EACH; i++) {
            if (i == which) STORE_SUMS(totals.sums[i], s.sums, mine, MATRIX_N);
        }
        barrier();
        for (uint i = LOCAL % SUBGROUP; i < FRAGMENT; i += SUBGROUP) {
            uint token = span.first + token_of_fragment(which / ACROSS_EACH) + i / MATRIX_N;
            uint row = first_row + row_of_fragment(which % ACROSS_EACH) + i % MATRIX_N;
            if (token >= span.end || row >= RESULT.ne.x) continue;
            uvec4 at = with_x(place_of_token(span, token), row);
            emit(at, s.sums[mine + i] * factor_of_token(at));
        }
    }
}
