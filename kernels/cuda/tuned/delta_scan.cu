// Carries the gated delta net's state through the chunks, on tensor cores in tf32, which has the range of f32. A warp
// keeps 16 rows of a head's state as an mma's sums. The next chunk is copied while one is used.
#include "delta_chunks.h"

// In floats. Rows are longer than their values, so that neighbours lie in other banks.
#define PITCH (HEAD_DIM + 8u)
#define QUERIES_AT (CHUNK * PITCH)
#define TABLES_AT (2u * CHUNK * PITCH)
#define STAGE_FLOATS (TABLES_AT + TABLE_FLOATS)

static float * stage_of(uint chunk) {
    return &shared_at<float>(chunk % 2u * 4u * STAGE_FLOATS);
}

void copy_chunk(uint chunk, uint head, uint seq) {
    float * to = stage_of(chunk);
    ROLLED for (uint token = LOCAL / 8u; token < CHUNK; token += THREADS / 8u) {
        Address key = row_for(KEYS, head, chunk * CHUNK + token, seq);
        Address query = row_for(QUERIES, head, chunk * CHUNK + token, seq);
        for (uint i = LOCAL % 8u * 4u; i < HEAD_DIM; i += 32u) {
            start_copy(to + token * PITCH + i, key + 4u * i);
            start_copy(to + QUERIES_AT + token * PITCH + i, query + 4u * i);
        }
    }
    Address tables = row_at(TABLES, uvec4(0u, chunk, head, seq));
    for (uint i = 4u * LOCAL; i < TABLE_FLOATS; i += 4u * THREADS) start_copy(to + TABLES_AT + i, tables + 4u * i);
    commit_copies();
}

// The tensor cores drop a float's last 13 bits. This adds what that loses on average, in a third of the instructions
// that rounding takes.
static uint to_tf32(float value) {
    return as_uint(value * (1.0f + 3.0f / 8192.0f));
}

// Sums as a left operand. That takes a thread's two columns for the places QUARTER and QUARTER + 4 along K, so the right
// operand must take the same two for them.
static uvec4 as_left(vec4 sums) {
    return uvec4(to_tf32(sums.x), to_tf32(sums.z), to_tf32(sums.y), to_tf32(sums.w));
}

// Adds the products of `left` with eight values of each of 16 rows.
static void multiply_rows(vec4 * sums, uvec4 left, const float * rows, uint pitch) {
    UNROLL for (uint i = 0u; i < 2u; i++) {
        Pair<float> two = *reinterpret_cast<const Pair<float> *>(rows + (8u * i + QUAD) * pitch + 2u * QUARTER);
        mma_m16n8k8_tf32(sums[i], left, to_tf32(two.first), to_tf32(two.second));
    }
}

// Of a thread's eight sums for a chunk.
static uint token_of(uint index) {
    return index / 4u * 8u + 2u * QUARTER + index % 2u;
}

void compute() {
    uvec4 ne = RESULT.ne;
    uvec4 block = coords_of(GROUP, uvec4(HEAD_DIM / (16u * WARPS), ne.y, ne.w, 1u));
    uint head = block.y;
    uint seq = block.z;
    uint first_row = (block.x * WARPS + WARP) * 16u + QUAD;
    copy_chunk(0u, head, seq);
    auto state_at = [&](Tensor states, uint tile, uint side) {
        return row_at(states, uvec4(0u, first_row + 8u * side, head, seq)) + (32u * tile + 8u * QUARTER);
    };
    vec4 state[HEAD_DIM / 8u];
    UNROLL for (uint i = 0u; i < HEAD_DIM / 8u; i++) {
        Pair<float> upper = AT(Pair<float>, state_at(STATES, i, 0u));
        Pair<float> lower = AT(Pair<float>, state_at(STATES, i, 1u));
        state[i] = vec4(upper.first, upper.second, lower.first, lower.second);
    }

    ROLLED for (uint chunk = 0u; chunk < TABLES.ne.y; chunk++) {
        wait_for_copies<0u>();
        barrier();
        if (chunk + 1u < TABLES.ne.y) copy_chunk(chunk + 1u, head, seq);
        const float * keys = stage_of(chunk);
        const float * tables = keys + TABLES_AT;
        auto coords_of_sum = [&](uint i) { return uvec4(first_row + i / 2u % 2u * 8u, head, chunk * CHUNK + token_of(i), seq); };
        vec4 errors[2];
        UNROLL for (uint i = 0u; i < 8u; i++) errors[i / 4u][i % 4u] = coords_of_sum(i).z < ne.z ? get(VALUES, coords_of_sum(i)) : 0.0f;

        vec4 recalled[2] = {};
        vec4 outputs[2] = {};
        UNROLL for (uint i = 0u; i < HEAD_DIM / 8u; i++) {
            uvec4 left = as_left(state[i]);
            multiply_rows(recalled, left, keys + 8u * i, PITCH);
            multiply_rows(outputs, left, keys + QUERIES_AT + 8u * i, PITCH);
        }
        UNROLL for (uint i = 0u; i < 8u; i++) {
            float decay = exp(tables[LOG_DECAYS_AT + token_of(i)]);
            errors[i / 4u][i % 4u] -= decay * recalled[i / 4u][i % 4u];
            outputs[i / 4u][i % 4u] *= decay;
        }
        vec4 deltas[2] = {};
        UNROLL for (uint i = 0u; i < 2u; i++) multiply_rows(deltas, as_left(errors[i]), tables + SOLVE_AT + 8u * i, CHUNK);
        UNROLL for (uint i = 0u; i < 2u; i++) multiply_rows(outputs, as_left(deltas[i]), tables + ATTEND_AT + 8u * i, CHUNK);

        float log_decay = tables[LOG_DECAYS_AT + CHUNK - 1u];
        UNROLL for (uint i = 0u; i < 8u; i++) {
            if (coords_of_sum(i).z < ne.z) put(RESULT, coords_of_sum(i), outputs[i / 4u][i % 4u] * p.scale);
            deltas[i / 4u][i % 4u] *= exp(log_decay - tables[LOG_DECAYS_AT + token_of(i)]);
        }
        UNROLL for (uint i = 0u; i < HEAD_DIM / 8u; i++) {
            state[i] = state[i] * exp(log_decay);
            UNROLL for (uint j = 0u; j < 2u; j++) {
                const float * key = keys + (8u * j + 2u * QUARTER) * PITCH + 8u * i + QUAD;
                mma_m16n8k8_tf32(state[i], as_left(deltas[j]), to_tf32(key[0]), to_tf32(key[PITCH]));
            }
        }
    }

    UNROLL for (uint i = 0u; i < HEAD_DIM / 8u; i++) {
        AT(Pair<float>, state_at(NEW_STATES, i, 0u)) = {state[i].x, state[i].y};
        AT(Pair<float>, state_at(NEW_STATES, i, 1u)) = {state[i].z, state[i].w};
    }
}
