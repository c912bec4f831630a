// Products of many tokens. A group computes TILE rows for TILE tokens, 32 values of their length at a time. Each
// thread decodes 16 weights and 16 token values into shared memory, and fetches the next while those are multiplied.
// With MEMBERS, a group takes all the tokens of one expert.
#include "result.h"
#include "rows.h"

// The tokens of a tile.
struct Span {
    uvec4 matrix;
    uint first;
    uint end;
};

// The row of the result that a token gives.
uvec4 place_of_token(Span span, uint token) {
#if defined(MEMBERS)
    return place_of_row(get_index(MEMBERS, uvec4(token, 0u, 0u, 0u)), RESULT.ne);
#else
    return uvec4(0u, token, span.matrix.z, span.matrix.w);
#endif
}

Address token_row(uvec4 at) {
    return row_at(TOKENS, uvec4(0u, at.y % TOKENS.ne.y, at.z, at.w));
}

#if defined(IN_INTEGERS)
#include "tiles/bytes.h"
#elif defined(USES_MATRIX_UNIT)
#include "tiles/halves.h"
#else
#include "tiles/floats.h"
#endif

#if !defined(IN_INTEGERS)
Totals multiply_lines(Address weights, Address token, uint eights, uint tokens) {
    Totals totals = no_totals();
    Piece next[4];
    for (uint done = 0u; done < eights + 4u; done += 4u) {
        if (done > 0u) {
            barrier();
            UNROLL for (uint i = 0u; i < 2u; i++) stage(LOCAL / 2u, LOCAL % 2u * 2u + i, next[i], next[2u + i]);
            barrier();
        }
        UNROLL for (uint i = 0u; i < 2u; i++) {
            uint index = (done / 2u + LOCAL % 2u) * 2u + i;
            next[i] = no_piece();
            next[2u + i] = no_piece();
            if (index < eights) {
                next[i] = get_piece(WEIGHTS, weights, index);
                next[2u + i] = get_piece(TOKENS, token, index);
            }
        }
        if (done > 0u) totals = with_staged(totals, tokens);
    }
    return totals;
}
#endif

void multiply_tile(Span span, uvec4 matrix, uint first_row, uint eights) {
    matrix.y = min(first_row + LOCAL / 2u, RESULT.ne.x - 1u);
    Address weights = row_at(WEIGHTS, matrix);
    Address token = token_row(place_of_token(span, min(span.first + LOCAL / 2u, span.end - 1u)));
    emit_tile(multiply_lines(weights, token, eights, span.end - span.first), span, first_row);
}

void compute() {
    uvec4 ne = RESULT.ne;
    uint eights = divide_up(WEIGHTS.ne.x, 8u);
    Span span;
#if defined(MEMBERS)
    uint expert = GROUP / divide_up(ne.x, TILE);
    span.matrix = uvec4(0u, 0u, expert, 0u);
    span.first = get_index(BOUNDS, uvec4(0u, expert, 0u, 0u));
    span.end = get_index(BOUNDS, uvec4(1u, expert, 0u, 0u));
    for (; span.first < span.end; span.first += TILE) {
        multiply_tile(span, span.matrix, GROUP % divide_up(ne.x, TILE) * TILE, expert < WEIGHTS.ne.z ? eights : 0u);
    }
#else
    span.matrix = place_of(GROUP, uvec4(divide_up(ne.y, TILE), divide_up(ne.x, TILE), ne.z, ne.w));
    span.first = span.matrix.x * TILE;
    span.end = ne.y;
    uvec4 matrix = uvec4(0u, 0u, span.matrix.z / (ne.z / WEIGHTS.ne.z), span.matrix.w / (ne.w / WEIGHTS.ne.w));
    multiply_tile(span, matrix, span.matrix.y * TILE, eights);
#endif
}
