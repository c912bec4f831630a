// The f16 tile of mul_mm, on tensor cores.

// Rows are a vector longer than their values, so that neighbours lie in other banks.
#define PITCH 5u

struct Staged {
    uvec4 weights[TILE * PITCH];
    uvec4 columns[TILE * PITCH];
    float sums[THREADS / SUBGROUP * MMA_M * MMA_N];
};
SHARED(Staged, s);

#define scale_of_column(at) as_float(load32(activations_at(at) + 2u * (ACTIVATIONS.ne.x - 8u)))
#include "mul_mm/fragments.h"

#define Chunk uvec4
#define zero_chunk() uvec4(0u)
#define get_chunk get_f16x8

void stage(uint line, uint index, uvec4 weights, uvec4 column) {
    s.weights[line * PITCH + index] = weights;
    s.columns[line * PITCH + index] = column;
}

Accumulators accumulate_staged(Accumulators acc, uint columns) {
    UNROLL for (uint k = 0u; k < 4u; k += MMA_K / 8u) {
        Right rows[ACROSS_EACH];
        UNROLL for (uint i = 0u; i < ACROSS_EACH; i++) {
            LOAD_RIGHT_BY_COLUMNS(rows[i], s.weights, row_of_fragment(i) * PITCH + k, PITCH);
        }
        UNROLL for (uint j = 0u; j < DOWN_EACH; j++) {
            if (column_of_fragment(j) < columns) {
                Left left;
                LOAD_LEFT(left, s.columns, column_of_fragment(j) * PITCH + k, PITCH);
                UNROLL for (uint i = 0u; i < ACROSS_EACH; i++) {
                    MULTIPLY_ADD(acc.sums[j * ACROSS_EACH + i], left, rows[i]);
                }
            }
        }
    }
    return acc;
}
