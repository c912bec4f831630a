// Applies what is fused after a mul_mat to the sums that cuBLASLt has left. A thread takes one pair of one column.
#include "matrices.h"

template <uint M> void finish_stored(uint pair, uint column) {
    Tensor sums = OF_MATRIX(SUMS);
    Pair<uint> rows = rows_of_pair<M>(pair);
    float factor = get(FACTORS, uvec4(column, 0u, 0u, 0u));
    float first = get(sums, uvec4(min(rows.first, sums.ne.x - 1u), column, 0u, 0u));
    float second = get(OF_MATRIX(GATE_SUMS), uvec4(min(rows.second, sums.ne.x - 1u), column, 0u, 0u));
    finish<M>(pair, coords_of_column(column), {first * factor, second * factor});
}

void compute() {
    Part part = part_of(GROUP % p.n_parts);
    FOR_MATRIX(part.matrix, finish_stored, part.index * THREADS + LOCAL, GROUP / p.n_parts);
}
