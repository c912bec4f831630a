// The tables of one chunk of the gated delta net, with a thread for each entry.
#include "delta_chunks.h"
#include "rows.h"

// Rows are a vector longer than their values, so that neighbours lie in other banks.
struct Workspace {
    vec4 keys[CHUNK][HEAD_DIM / 4u + 1u];
    vec4 queries[CHUNK][HEAD_DIM / 4u + 1u];
    float log_decays[CHUNK];
    float betas[CHUNK];
    // How much of an earlier token's update a token's own takes back.
    float overlaps[CHUNK][CHUNK];
};
SHARED(Workspace, s);

void compute() {
    uvec4 at = coords_of_row(GROUP, TABLES.ne);
    uint first_token = at.y * CHUNK;
    uint head = at.z;
    uint token = LOCAL / CHUNK;
    uint other = LOCAL % CHUNK;
    for (uint i = other; i < HEAD_DIM / 4u; i += CHUNK) {
        s.keys[token][i] = as_floats(load128(row_for(KEYS, head, first_token + token, at.w) + 16u * i));
        s.queries[token][i] = as_floats(load128(row_for(QUERIES, head, first_token + token, at.w) + 16u * i));
    }
    if (LOCAL < CHUNK) {
        // Tokens past the last change nothing. A decay of zero must not make the logarithms infinite.
        uvec4 mine(0u, head, first_token + LOCAL, at.w);
        s.log_decays[LOCAL] = mine.z < KEYS.ne.z ? max(get(DECAYS, mine), -100.0f) : 0.0f;
        s.betas[LOCAL] = mine.z < KEYS.ne.z ? get(BETA, mine) : 0.0f;
    }
    barrier();

    // The logarithm of the decay from the other token to this one.
    float between = 0.0f;
    UNROLL for (uint i = 1u; i < CHUNK; i++) between += other < i && i <= token ? s.log_decays[i] : 0.0f;
    float key_dot = 0.0f;
    float query_dot = 0.0f;
    UNROLL_BY_4 for (uint i = 0u; i < HEAD_DIM / 4u; i++) {
        key_dot += dot(s.keys[token][i], s.keys[other][i]);
        query_dot += dot(s.queries[token][i], s.keys[other][i]);
    }
    s.overlaps[token][other] = s.betas[token] * exp(between) * key_dot;
    put(TABLES, with_x(at, ATTEND_AT + LOCAL), other <= token ? exp(between) * query_dot : 0.0f);
    if (other == 0u) put(TABLES, with_x(at, LOG_DECAYS_AT + token), s.log_decays[0] + between);
    barrier();

    // A thread finds a column of SOLVE by forward substitution.
    if (LOCAL >= CHUNK) return;
    float column[CHUNK];
    UNROLL for (uint row = 0u; row < CHUNK; row++) {
        column[row] = row == LOCAL ? s.betas[row] : 0.0f;
        UNROLL for (uint i = 0u; i < row; i++) column[row] = fma(-s.overlaps[row][i], column[i], column[row]);
        put(TABLES, with_x(at, SOLVE_AT + row * CHUNK + LOCAL), column[row]);
    }
}
