// Operators that carry a state from token to token. A head's state is lines of DEPTH values, each of which gives one
// output and needs no other line. So a team keeps a line in registers for the whole sequence.
//
// RESULT holds the outputs as [line, head, token, sequence]. KEPT holds the states as [place, line, head and
// sequence, age], the last one first.
#include "reduce.h"
#include "tensor.h"

#define EACH ((DEPTH + TEAM - 1u) / TEAM)
// Runs a statement for each of a thread's places, as `i` in its array and as `place` in the line.
#define FOR_PLACES(statement)                           \
    UNROLL for (uint i = 0u; i < EACH; i++) {           \
        uint place = i * TEAM + LOCAL % TEAM;           \
        if (DEPTH % TEAM == 0u || place < DEPTH) {      \
            statement;                                  \
        }                                               \
    }

void compute() {
    uvec4 ne = RESULT.ne;
    uint lines = ne.x * ne.y * ne.w;
    uint index = (GROUP * THREADS + LOCAL) / TEAM;
    bool is_real = index < lines;
    uvec4 at = place_of(min(index, lines - 1u), uvec4(ne.x, ne.y, 1u, ne.w));
    uint line = at.x;
    uint head = at.y;
    uint sequence = at.w;
#if defined(STATE_SPACE)
    uint slot = min(get_index(SLOTS, uvec4(sequence, 0u, 0u, 0u)), STATES.ne.w - 1u);
#else
    uint slot = sequence;
#endif
    float held[EACH];
    FOR_PLACES(held[i] = get(STATES, uvec4(place, line, head, slot)))

    for (at.z = 0u; at.z < ne.z; at.z++) {
        float sum = 0.0f;
#if defined(STATE_SPACE)
        float pace = softplus(get(STEPS, uvec4(head, at.z, sequence, 0u)));
        float value = get(VALUES, at) * pace;
        uvec4 row = uvec4(0u, head / (ne.y / KEYS.ne.y), at.z, sequence);
        FOR_PLACES(
            held[i] = held[i] * exp(pace * get(RATES, uvec4(place, head, 0u, 0u))) +
                      get(KEYS, with_x(row, place)) * value;
            sum += held[i] * get(QUERIES, with_x(row, place)))

#elif defined(DELTA_NET)
        uvec4 key_row = uvec4(0u, head % KEYS.ne.y, at.z, sequence / (ne.w / KEYS.ne.w));
        uvec4 query_row = uvec4(0u, head % QUERIES.ne.y, at.z, sequence / (ne.w / QUERIES.ne.w));
        float key[EACH];
        FOR_PLACES(
            key[i] = get(KEYS, with_x(key_row, place));
            held[i] *= exp(get(DECAYS, with_x(at, place)));
            sum += held[i] * key[i])
        float change = (get(VALUES, at) - team_sum(sum, TEAM)) * get(RATES, with_x(at, 0u));
        sum = 0.0f;
        FOR_PLACES(held[i] += change * key[i]; sum += held[i] * get(QUERIES, with_x(query_row, place)))

#elif defined(RWKV7)
        FOR_PLACES(sum += held[i] * get(READERS, with_x(at, place)))
        float found = team_sum(sum, TEAM);
        float value = get(VALUES, at);
        sum = 0.0f;
        FOR_PLACES(
            uvec4 here = with_x(at, place);
            held[i] = held[i] * get(DECAYS, here) + value * get(KEYS, here) + found * get(WRITERS, here);
            sum += held[i] * get(QUERIES, here))

#else
        float value = get(VALUES, at);
        FOR_PLACES(
            uvec4 here = with_x(at, place);
            float term = get(KEYS, here) * value;
            float before = held[i];
            held[i] = before * get(DECAYS, here) + term;
            float seen = is_present(BONUSES) ? before + term * get(BONUSES, uvec4(place, head, 0u, 0u)) : held[i];
            sum += seen * get(QUERIES, here))
#endif
        sum = team_sum(sum, TEAM);
        if (is_real && LOCAL % TEAM == 0u) put(RESULT, at, sum * p.scale);
        uint age = ne.z - 1u - at.z;
        if (is_real && age < KEPT.ne.w) {
            FOR_PLACES(put(KEPT, uvec4(place, line, sequence * ne.y + head, age), held[i]))
        }
    }
}
