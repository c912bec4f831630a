// MUL_MAT and MUL_MAT_ID for decode, which is bound by reading the weights. A team walks ROWS rows together, and reads
// each weight once for COLUMNS columns of activations. With IDS each column has its own expert. With GATES a second
// matrix gives the epilogue's `gate_value`.
//
// An output's arithmetic depends on TEAM alone, and so not on the batch.
#include "quantize.h"
#include "reduce.h"
#include "epilogue.h"
#include "rows.h"

#if defined(GATES)
#define ALL_ROWS (2u * ROWS)
#else
#define ALL_ROWS ROWS
#define GATES WEIGHTS
#endif

void compute() {
    uvec4 ne = RESULT.ne;
    uint rows_each = THREADS / TEAM * ROWS;
    // Groups that read the same weights are neighbours, so that they find them in the cache.
    uvec4 block = coords_of(GROUP, uvec4(divide_up(ne.y, COLUMNS), divide_up(ne.x, rows_each), ne.z, ne.w));
    uvec4 first = uvec4(block.y * rows_each + LOCAL / TEAM * ROWS, block.x * COLUMNS, block.z, block.w);
    uint n_steps = p.n_steps;
#if defined(IDS)
    uvec4 matrix = uvec4(0u, 0u, get_index(IDS, uvec4(first.y, first.z, 0u, 0u)), 0u);
    if (matrix.z >= WEIGHTS.ne.z) n_steps = 0u;
#else
    uvec4 matrix = uvec4(0u, 0u, first.z / (ne.z / WEIGHTS.ne.z), first.w / (ne.w / WEIGHTS.ne.w));
#endif

    Address rows[ALL_ROWS];
    Address activations[COLUMNS];
    float sums[ALL_ROWS * COLUMNS];
    UNROLL for (uint row = 0u; row < ALL_ROWS; row++) {
        matrix.y = min(first.x + row % ROWS, ne.x - 1u);
        rows[row] = row < ROWS ? row_at(WEIGHTS, matrix) : row_at(GATES, matrix);
    }
    UNROLL for (uint column = 0u; column < COLUMNS; column++) {
        uint y = min(first.y + column, ne.y - 1u) % ACTIVATIONS.ne.y;
        activations[column] = row_at(ACTIVATIONS, uvec4(0u, y, first.z, first.w));
    }
    UNROLL for (uint i = 0u; i < ALL_ROWS * COLUMNS; i++) sums[i] = 0.0f;

    for (uint index = LOCAL % TEAM; index < n_steps; index += TEAM) {
#if defined(IN_INT8)
        Run runs[2u * ALL_ROWS];
        UNROLL for (uint i = 0u; i < 2u * ALL_ROWS; i++) {
            runs[i] = decode_run(WEIGHTS.type, rows[i / 2u], index, i % 2u);
        }
        UNROLL for (uint column = 0u; column < COLUMNS; column++) {
            Address activation = activations[column] + index * INT8_GROUP_BYTES;
            vec4 scales = as_floats(load128(activation + 32u));
            UNROLL for (uint part = 0u; part < 2u; part++) {
                uvec4 quants = load128(activation + 16u * part);
                UNROLL for (uint row = 0u; row < ALL_ROWS; row++) {
                    Run run = runs[2u * row + part];
                    int sum = 0;
                    UNROLL for (uint i = 0u; i < 4u; i++) sum = dot_int8(run.codes[i], quants[i], sum);
                    uint at = row * COLUMNS + column;
                    sums[at] = fma(run.scale * scales.x, float(sum), fma(run.offset, scales[1u + part], sums[at]));
                }
            }
        }
#else
        Float8 weights[ALL_ROWS];
        UNROLL for (uint row = 0u; row < ALL_ROWS; row++) weights[row] = get_float8(WEIGHTS, rows[row], index);
        UNROLL for (uint column = 0u; column < COLUMNS; column++) {
            Float8 activation = get_float8(ACTIVATIONS, activations[column], index);
            UNROLL for (uint row = 0u; row < ALL_ROWS; row++) {
                sums[row * COLUMNS + column] += dot_float8(weights[row], activation);
            }
        }
#endif
    }

    // Each thread of a team finishes other outputs, so that their operands are fetched together.
    UNROLL for (uint i = 0u; i < ALL_ROWS * COLUMNS; i++) sums[i] = team_sum(sums[i], TEAM);
    for (uint mine = LOCAL % TEAM; mine < ROWS * COLUMNS; mine += TEAM) {
        float sum = 0.0f;
        float gate = 0.0f;
        UNROLL for (uint i = 0u; i < ROWS * COLUMNS; i++) {
            sum = i == mine ? sums[i] : sum;
            gate = i == mine ? sums[(ALL_ROWS - ROWS) * COLUMNS + i] : gate;
        }
        uvec4 at = first + uvec4(mine / COLUMNS, mine % COLUMNS, 0u, 0u);
        if (at.x < ne.x && at.y < ne.y) emit_gated(at, sum, gate);
    }
}
