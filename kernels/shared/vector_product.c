// Products of few tokens, which are bound by reading the weights. A team walks ROWS rows together, and reads each
// weight once for COLUMNS tokens. With IDS each token has its own matrix. With GATES a second matrix gives `partner`.
//
// An output's arithmetic depends on TEAM alone, and so not on the batch.
#include "encode.h"
#include "reduce.h"
#include "result.h"
#include "rows.h"

#if defined(GATES)
#define LINES (2u * ROWS)
#else
#define LINES ROWS
#define GATES WEIGHTS
#endif

void compute() {
    uvec4 ne = RESULT.ne;
    uint rows_each = THREADS / TEAM * ROWS;
    // Groups that read the same weights are neighbours, so that they find them in the cache.
    uvec4 block = place_of(GROUP, uvec4(divide_up(ne.y, COLUMNS), divide_up(ne.x, rows_each), ne.z, ne.w));
    uvec4 first = uvec4(block.y * rows_each + LOCAL / TEAM * ROWS, block.x * COLUMNS, block.z, block.w);
    uint steps = p.steps;
#if defined(IDS)
    uvec4 matrix = uvec4(0u, 0u, get_index(IDS, uvec4(first.y, first.z, 0u, 0u)), 0u);
    if (matrix.z >= WEIGHTS.ne.z) steps = 0u;
#else
    uvec4 matrix = uvec4(0u, 0u, first.z / (ne.z / WEIGHTS.ne.z), first.w / (ne.w / WEIGHTS.ne.w));
#endif

    Address lines[LINES];
    Address tokens[COLUMNS];
    float sums[LINES * COLUMNS];
    UNROLL for (uint line = 0u; line < LINES; line++) {
        matrix.y = min(first.x + line % ROWS, ne.x - 1u);
        lines[line] = line < ROWS ? row_at(WEIGHTS, matrix) : row_at(GATES, matrix);
    }
    UNROLL for (uint column = 0u; column < COLUMNS; column++) {
        tokens[column] = row_at(TOKENS, uvec4(0u, min(first.y + column, ne.y - 1u) % TOKENS.ne.y, first.z, first.w));
    }
    UNROLL for (uint i = 0u; i < LINES * COLUMNS; i++) sums[i] = 0.0f;

    for (uint index = LOCAL % TEAM; index < steps; index += TEAM) {
#if defined(IN_INTEGERS)
        Run runs[2u * LINES];
        UNROLL for (uint i = 0u; i < 2u * LINES; i++) runs[i] = decode_run(WEIGHTS.type, lines[i / 2u], index, i % 2u);
        UNROLL for (uint column = 0u; column < COLUMNS; column++) {
            Address token = tokens[column] + index * TOKEN_GROUP_BYTES;
            vec4 scales = as_floats(load128(token + 32u));
            UNROLL for (uint part = 0u; part < 2u; part++) {
                uvec4 bytes = load128(token + 16u * part);
                UNROLL for (uint line = 0u; line < LINES; line++) {
                    Run run = runs[2u * line + part];
                    int sum = 0;
                    UNROLL for (uint i = 0u; i < 4u; i++) sum = dot_bytes(run.codes[i], bytes[i], sum);
                    uint at = line * COLUMNS + column;
                    sums[at] = fma(run.scale * scales.x, float(sum), fma(run.offset, scales[1u + part], sums[at]));
                }
            }
        }
#else
        Eight weights[LINES];
        UNROLL for (uint line = 0u; line < LINES; line++) weights[line] = get_eight(WEIGHTS, lines[line], index);
        UNROLL for (uint column = 0u; column < COLUMNS; column++) {
            Eight token = get_eight(TOKENS, tokens[column], index);
            UNROLL for (uint line = 0u; line < LINES; line++) {
                sums[line * COLUMNS + column] += dot_eight(weights[line], token);
            }
        }
#endif
    }

    // Each thread of a team finishes other outputs, so that their operands are fetched together.
    UNROLL for (uint i = 0u; i < LINES * COLUMNS; i++) sums[i] = team_sum(sums[i], TEAM);
    for (uint mine = LOCAL % TEAM; mine < ROWS * COLUMNS; mine += TEAM) {
        float sum = 0.0f;
        float gate = 0.0f;
        UNROLL for (uint i = 0u; i < ROWS * COLUMNS; i++) {
            sum = i == mine ? sums[i] : sum;
            gate = i == mine ? sums[(LINES - ROWS) * COLUMNS + i] : gate;
        }
        uvec4 at = first + uvec4(mine / COLUMNS, mine % COLUMNS, 0u, 0u);
        if (at.x < ne.x && at.y < ne.y) emit_pair(at, sum, gate);
    }
}
