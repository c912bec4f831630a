// SSM_SCAN, GATED_DELTA_NET, RWKV_WKV7, and otherwise RWKV_WKV6 or GATED_LINEAR_ATTN. A head's recurrent state has rows
// of D_STATE values. Each row gives one output and needs no other row, so a team keeps it in registers for the whole
// sequence. Mamba's x, B and C, and RWKV's v, k and r, are VALUES, KEYS and QUERIES here.
//
// RESULT holds the outputs as [row, head, token, sequence]. SNAPSHOTS holds the states as [column, row, head and
// sequence, age], the newest first.
#include "reduce.h"
#include "tensor.h"

#define EACH ((D_STATE + TEAM - 1u) / TEAM)
// Runs a statement for each of a thread's columns, as `i` in its array and as `column` in the row.
#define FOR_COLUMNS(statement)                          \
    UNROLL for (uint i = 0u; i < EACH; i++) {           \
        uint column = i * TEAM + LOCAL % TEAM;          \
        if (D_STATE % TEAM == 0u || column < D_STATE) { \
            statement;                                  \
        }                                               \
    }

void compute() {
    uvec4 ne = RESULT.ne;
    uint n_rows = ne.x * ne.y * ne.w;
    uint index = (GROUP * THREADS + LOCAL) / TEAM;
    bool is_in_range = index < n_rows;
    uvec4 at = coords_of(min(index, n_rows - 1u), uvec4(ne.x, ne.y, 1u, ne.w));
    uint row = at.x;
    uint head = at.y;
    uint sequence = at.w;
#if defined(SSM_SCAN)
    uint state_id = min(get_index(STATE_IDS, uvec4(sequence, 0u, 0u, 0u)), STATES.ne.w - 1u);
#else
    uint state_id = sequence;
#endif
    float state[EACH];
    FOR_COLUMNS(state[i] = get(STATES, uvec4(column, row, head, state_id)))

    for (at.z = 0u; at.z < ne.z; at.z++) {
        float sum = 0.0f;
#if defined(SSM_SCAN)
        float dt = softplus(get(DT, uvec4(head, at.z, sequence, 0u)));
        float value = get(VALUES, at) * dt;
        uvec4 bc_row = uvec4(0u, head / (ne.y / KEYS.ne.y), at.z, sequence);
        FOR_COLUMNS(
            state[i] = state[i] * exp(dt * get(SSM_A, uvec4(column, head, 0u, 0u))) +
                       get(KEYS, with_x(bc_row, column)) * value;
            sum += state[i] * get(QUERIES, with_x(bc_row, column)))

#elif defined(GATED_DELTA_NET)
        uvec4 key_row = uvec4(0u, head % KEYS.ne.y, at.z, sequence / (ne.w / KEYS.ne.w));
        uvec4 query_row = uvec4(0u, head % QUERIES.ne.y, at.z, sequence / (ne.w / QUERIES.ne.w));
        float key[EACH];
        FOR_COLUMNS(
            key[i] = get(KEYS, with_x(key_row, column));
            state[i] *= exp(get(DECAYS, with_x(at, column)));
            sum += state[i] * key[i])
        float delta = (get(VALUES, at) - team_sum(sum, TEAM)) * get(BETA, with_x(at, 0u));
        sum = 0.0f;
        FOR_COLUMNS(state[i] += delta * key[i]; sum += state[i] * get(QUERIES, with_x(query_row, column)))

#elif defined(RWKV_WKV7)
        FOR_COLUMNS(sum += state[i] * get(WKV7_A, with_x(at, column)))
        float state_a = team_sum(sum, TEAM);
        float value = get(VALUES, at);
        sum = 0.0f;
        FOR_COLUMNS(
            uvec4 here = with_x(at, column);
            state[i] = state[i] * get(DECAYS, here) + value * get(KEYS, here) + state_a * get(WKV7_B, here);
            sum += state[i] * get(QUERIES, here))

#else
        float value = get(VALUES, at);
        FOR_COLUMNS(
            uvec4 here = with_x(at, column);
            float term = get(KEYS, here) * value;
            float before = state[i];
            state[i] = before * get(DECAYS, here) + term;
            float seen = is_present(TIME_FIRST) ? before + term * get(TIME_FIRST, uvec4(column, head, 0u, 0u))
                                                : state[i];
            sum += seen * get(QUERIES, here))
#endif
        sum = team_sum(sum, TEAM);
        if (is_in_range && LOCAL % TEAM == 0u) put(RESULT, at, sum * p.scale);
        uint age = ne.z - 1u - at.z;
        if (is_in_range && age < SNAPSHOTS.ne.w) {
            FOR_COLUMNS(put(SNAPSHOTS, uvec4(column, row, sequence * ne.y + head, age), state[i]))
        }
    }
}
