// What the tiles on tensor cores share. Subgroups form a grid that is ACROSS wide along the weights' rows, and each
// holds DOWN_EACH by ACROSS_EACH fragments of sums. The activations are the left operand, so that a fragment's rows are
// contiguous in the result.

#define SUBGROUPS (THREADS / SUBGROUP)
#define ACROSS_EACH (TILE / MMA_N / ACROSS)
#define DOWN_EACH (TILE / MMA_M / (SUBGROUPS / ACROSS))
#define FRAGMENT (MMA_M * MMA_N)

struct Accumulators {
    Sums sums[DOWN_EACH * ACROSS_EACH];
};

Accumulators zero_accumulators() {
    Accumulators acc;
    UNROLL for (uint i = 0u; i < DOWN_EACH * ACROSS_EACH; i++) CLEAR_SUMS(acc.sums[i]);
    return acc;
}

uint column_of_fragment(uint down) {
    return (down * (SUBGROUPS / ACROSS) + LOCAL / SUBGROUP / ACROSS) * MMA_M;
}

uint row_of_fragment(uint across) {
    return (across * ACROSS + LOCAL / SUBGROUP % ACROSS) * MMA_N;
}

// A fragment's layout is not known, so it goes through shared memory.
void emit_tile(Accumulators acc, ColumnRange range, uint first_row) {
    uint mine = LOCAL / SUBGROUP * FRAGMENT;
    for (uint which = 0u; which < DOWN_EACH * ACROSS_EACH; which++) {
        barrier();
        UNROLL for (uint i = 0u; i < DOWN_EACH * ACROSS_EACH; i++) {
            if (i == which) STORE_SUMS(acc.sums[i], s.sums, mine, MMA_N);
        }
        barrier();
        for (uint i = LOCAL % SUBGROUP; i < FRAGMENT; i += SUBGROUP) {
            uint column = range.first + column_of_fragment(which / ACROSS_EACH) + i / MMA_N;
            uint row = first_row + row_of_fragment(which % ACROSS_EACH) + i % MMA_N;
            if (column >= range.end || row >= RESULT.ne.x) continue;
            uvec4 at = with_x(coords_of_column(range, column), row);
            emit(at, s.sums[mine + i] * scale_of_column(at));
        }
    }
}
