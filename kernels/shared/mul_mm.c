// MUL_MAT and MUL_MAT_ID for prefill. A group computes TILE rows of weights by TILE columns of activations, 32 values
// of K at a time. Each thread dequantizes 16 weights and 16 activations into shared memory, and fetches the next while
// those are multiplied. With MEMBERS, a group takes all the columns of one expert.
#include "epilogue.h"
#include "rows.h"

// The columns of a tile.
struct ColumnRange {
    uvec4 matrix;
    uint first;
    uint end;
};

// The row of the result that a column of activations gives.
uvec4 coords_of_column(ColumnRange range, uint column) {
#if defined(MEMBERS)
    return coords_of_row(get_index(MEMBERS, uvec4(column, 0u, 0u, 0u)), RESULT.ne);
#else
    return uvec4(0u, column, range.matrix.z, range.matrix.w);
#endif
}

Address activations_at(uvec4 at) {
    return row_at(ACTIVATIONS, uvec4(0u, at.y % ACTIVATIONS.ne.y, at.z, at.w));
}

#if defined(IN_INT8)
#include "mul_mm/int8.h"
#elif defined(USES_TENSOR_CORES)
#include "mul_mm/f16.h"
#else
#include "mul_mm/f32.h"
#endif

#if !defined(IN_INT8)
Accumulators accumulate_tile(Address weights, Address column, uint n_chunks, uint columns) {
    Accumulators acc = zero_accumulators();
    Chunk next[4];
    for (uint done = 0u; done < n_chunks + 4u; done += 4u) {
        if (done > 0u) {
            barrier();
            UNROLL for (uint i = 0u; i < 2u; i++) stage(LOCAL / 2u, LOCAL % 2u * 2u + i, next[i], next[2u + i]);
            barrier();
        }
        UNROLL for (uint i = 0u; i < 2u; i++) {
            uint index = (done / 2u + LOCAL % 2u) * 2u + i;
            next[i] = zero_chunk();
            next[2u + i] = zero_chunk();
            if (index < n_chunks) {
                next[i] = get_chunk(WEIGHTS, weights, index);
                next[2u + i] = get_chunk(ACTIVATIONS, column, index);
            }
        }
        if (done > 0u) acc = accumulate_staged(acc, columns);
    }
    return acc;
}
#endif

void multiply_tile(ColumnRange range, uvec4 matrix, uint first_row, uint n_chunks) {
    matrix.y = min(first_row + LOCAL / 2u, RESULT.ne.x - 1u);
    Address weights = row_at(WEIGHTS, matrix);
    Address column = activations_at(coords_of_column(range, min(range.first + LOCAL / 2u, range.end - 1u)));
    emit_tile(accumulate_tile(weights, column, n_chunks, range.end - range.first), range, first_row);
}

void compute() {
    uvec4 ne = RESULT.ne;
    uint n_chunks = divide_up(WEIGHTS.ne.x, 8u);
    ColumnRange range;
#if defined(MEMBERS)
    uint expert = GROUP / divide_up(ne.x, TILE);
    range.matrix = uvec4(0u, 0u, expert, 0u);
    range.first = get_index(BOUNDS, uvec4(0u, expert, 0u, 0u));
    range.end = get_index(BOUNDS, uvec4(1u, expert, 0u, 0u));
    for (; range.first < range.end; range.first += TILE) {
        multiply_tile(range, range.matrix, GROUP % divide_up(ne.x, TILE) * TILE, expert < WEIGHTS.ne.z ? n_chunks : 0u);
    }
#else
    range.matrix = coords_of(GROUP, uvec4(divide_up(ne.y, TILE), divide_up(ne.x, TILE), ne.z, ne.w));
    range.first = range.matrix.x * TILE;
    range.end = ne.y;
    uvec4 matrix = uvec4(0u, 0u, range.matrix.z / (ne.z / WEIGHTS.ne.z), range.matrix.w / (ne.w / WEIGHTS.ne.w));
    multiply_tile(range, matrix, range.matrix.y * TILE, n_chunks);
#endif
}
