// Flash attention with its scores and sums in registers. A warp takes 16 queries. The KV cache comes in tiles of CELLS
// cells, the next while one is used. In prefill each warp has other queries. In decode all have the same, each takes a
// part of every tile, and their results are merged.
//
// The group first reads its rows of the mask, WINDOW cells at a time. It then skips the tiles and cells that none of its
// queries sees, and the mask where that is all zeros. All of these would add exact zeros, so a query's bits do not
// depend on the other queries.
#include "warp.h"
#include "flash_attn.h"

#define QUERY_WARPS (BLOCK / 16u)
#define CELL_WARPS (WARPS / QUERY_WARPS)
// A slice is 16 cells, or 16 values of a head.
#define CELL_SLICES (CELLS / CELL_WARPS / 16u)
#define K_SLICES (HEAD_DIM_K / 16u)
#define V_SLICES (HEAD_DIM_V / 16u)
// Rows are a chunk longer than their values, so that neighbours lie in other banks.
#define K_PITCH (K_CHUNKS + 1u)
#define V_PITCH (V_CHUNKS + 1u)
#define TILE_BYTES (16u * CELLS * (K_PITCH + V_PITCH))
// Shared memory has two tiles, what the mask says of each eight cells, and the queries if registers are short.
#define SEEN_AT (2u * TILE_BYTES)
#define BIASED_AT (SEEN_AT + WINDOW / 8u)
#define QUERIES_AT (BIASED_AT + WINDOW / 8u)
// At the end it has each warp's sums for each query, with the maximum score and the total weight.
#define RESULT_PITCH (HEAD_DIM_V + 8u)

#define LOG2_E 1.44269504f
// It stays finite when multiplied by LOG2_E.
#define LOWEST_SCORE -1e30f

// A thread has two queries, which are eight apart.
static uint query_of(uint side) {
    return WARP % QUERY_WARPS * 16u + 8u * side + QUAD;
}

static uint first_cell_of_warp() {
    return WARP / QUERY_WARPS * 16u * CELL_SLICES;
}

// Eight values of the mask. Those past its end repeat the last.
uvec4 mask_chunk(Address row, uint first) {
    if (row % 16u == 0u && first + 8u <= MASK.ne.x) return load128(row + 2u * first);
    uvec4 bits(0u);
    UNROLL for (uint i = 0u; i < 8u; i++) bits[i / 2u] |= load16(row + 2u * min(first + i, MASK.ne.x - 1u)) << i % 2u * 16u;
    return bits;
}

// Notes, for each eight cells, a bit for each that some query sees, and whether any has a bias for any query.
void read_mask(const Work & work, uint window, uint n_tiles) {
    uvec4 first_query = coords_of_query(work, 0u);
    uint last_token = coords_of_query(work, BLOCK - 1u).y;
    ROLLED for (uint index = LOCAL; index < n_tiles * (CELLS / 8u); index += THREADS) {
        uint first = window + 8u * index;
        uint seen = 0u;
        UNROLL for (uint i = 0u; i < 8u; i++) seen |= uint(row_of_cell(work, first + i) != NO_ROW) << i;
        bool is_biased = seen != 255u;
        if (seen != 0u && is_present(MASK)) {
            uvec4 finite(0u);
            Address row = mask_for(first_query);
            UNROLL_BY_4 for (uint token = first_query.y; token <= last_token; token++, row += MASK.nb.y) {
                uvec4 bits = mask_chunk(row, first);
                finite = finite | (bits ^ 0xfc00fc00u);
                is_biased |= (bits.x | bits.y | bits.z | bits.w) != 0u;
            }
            UNROLL for (uint i = 0u; i < 8u; i++) {
                if ((finite[i / 2u] >> i % 2u * 16u & 0xffffu) == 0u) seen &= ~(1u << i);
            }
        }
        shared_at<Byte>(SEEN_AT + index) = seen;
        shared_at<Byte>(BIASED_AT + index) = is_biased;
    }
}

static bool is_any_noted(uint notes_at, uint tile) {
    uint any = 0u;
    UNROLL for (uint i = 0u; i < CELLS / 8u; i += 4u) any |= shared_at<uint>(notes_at + tile * (CELLS / 8u) + i);
    return any != 0u;
}

static bool is_seen(uint cell_in_window) {
    return shared_at<Byte>(SEEN_AT + cell_in_window / 8u) >> cell_in_window % 8u & 1u;
}

static uint first_seen_tile(uint tile, uint n_tiles) {
    while (tile < n_tiles && !is_any_noted(SEEN_AT, tile)) tile++;
    return tile;
}

// Eight threads take a head. One that no query sees may hold anything, so it becomes zeros.
template <uint N_CHUNKS> void copy_head(uvec4 * to, Tensor cache, Address first_row, uint row) {
    Address from = first_row + Address(row) * cache.nb.y;
    UNROLL for (uint first = 0u; first < N_CHUNKS; first += 8u) {
        uint index = first + LOCAL % 8u;
        if (N_CHUNKS % 8u != 0u && index >= N_CHUNKS) break;
        if (row == NO_ROW) {
            to[index] = uvec4(0u);
        } else if (cache.type == F16) {
            start_copy(to + index, from + 16u * index);
        } else {
            to[index] = get_f16x8(cache, from, index);
        }
    }
}

void copy_tile(const Work & work, uint window, uint tile, uint stage) {
    uvec4 * keys = &shared_at<uvec4>(stage * TILE_BYTES);
    uvec4 * values = keys + CELLS * K_PITCH;
    ROLLED for (uint cell = LOCAL / 8u; cell < CELLS; cell += THREADS / 8u) {
        uint row = is_seen(tile * CELLS + cell) ? row_of_cell(work, window + tile * CELLS + cell) : NO_ROW;
        copy_head<K_CHUNKS>(keys + cell * K_PITCH, KEYS, work.keys, row);
        copy_head<V_CHUNKS>(values + cell * V_PITCH, VALUES, work.values, row);
    }
    commit_copies();
}

// What a warp carries from tile to tile. Weights are relative to `max_scores`, and a total is only the thread's share.
struct Attention {
#if !STAGES_QUERIES
    Left queries[K_SLICES];
#endif
    Sums sums[V_SLICES];
    float max_scores[2];
    float totals[2];
};

static Left & queries_of(Attention & attention, uint slice) {
#if STAGES_QUERIES
    return shared_at<Left>(QUERIES_AT + 16u * (slice * THREADS + LOCAL));
#else
    return attention.queries[slice];
#endif
}

void start(Attention & attention, const Work & work) {
    UNROLL for (uint side = 0u; side < 2u; side++) {
        Address row = row_at(QUERIES, coords_of_query(work, query_of(side))) + 8u * QUARTER;
        UNROLL for (uint i = 0u; i < 2u * K_SLICES; i++) {
            Pair<float> two = AT(Pair<float>, row + 32u * i);
            queries_of(attention, i / 2u)[i % 2u * 2u + side] = pack_f16(two.first * p.scale, two.second * p.scale);
        }
        attention.max_scores[side] = LOWEST_SCORE;
        attention.totals[side] = 0.0f;
    }
    UNROLL for (uint i = 0u; i < V_SLICES; i++) CLEAR_SUMS(attention.sums[i]);
}

struct Scores {
    Sums of_slice[CELL_SLICES];

    // A thread's scores for a query come two for each eight cells.
    float & at(uint side, uint index) { return of_slice[index / 4u].sides[index / 2u % 2u][2u * side + index % 2u]; }
};

#define SCORES_EACH (4u * CELL_SLICES)

void score(Scores & scores, Attention & attention, uint stage) {
    const uvec4 * keys = &shared_at<uvec4>(stage * TILE_BYTES) + first_cell_of_warp() * K_PITCH;
    UNROLL for (uint i = 0u; i < CELL_SLICES; i++) CLEAR_SUMS(scores.of_slice[i]);
    UNROLL for (uint slice = 0u; slice < K_SLICES; slice++) {
        Left left = queries_of(attention, slice);
        UNROLL for (uint i = 0u; i < CELL_SLICES; i++) {
            Right right;
            LOAD_RIGHT_BY_COLUMNS(right, keys, 16u * i * K_PITCH + 2u * slice, K_PITCH);
            MULTIPLY_ADD(scores.of_slice[i], left, right);
        }
    }
#if defined(HAS_SOFT_CAP)
    float inverse_cap = 1.0f / p.logit_softcap;
    UNROLL for (uint i = 0u; i < 2u * SCORES_EACH; i++) {
        float & value = scores.at(i % 2u, i / 2u);
        value = p.logit_softcap * exact_tanh(value * inverse_cap);
    }
#endif
}

void add_mask(Scores & scores, const Work & work, uint window, uint tile) {
    UNROLL for (uint side = 0u; side < 2u; side++) {
        uvec4 query = coords_of_query(work, query_of(side));
        float slope = alibi_slope(p.max_bias, query.z, QUERIES.ne.z);
        uint first = tile * CELLS + first_cell_of_warp() + 2u * QUARTER;
        Address biases = mask_for(query) + 2u * (window + first);
        UNROLL for (uint i = 0u; i < SCORES_EACH; i++) {
            uint cell = i / 2u * 8u + i % 2u;
            float bias = is_seen(first + cell) ? 0.0f : MINUS_INFINITY;
            if (bias == 0.0f && is_present(MASK)) bias = low_f16(load16(biases + 2u * cell));
            scores.at(side, i) = bias == MINUS_INFINITY ? bias : fma(slope, bias, scores.at(side, i));
        }
    }
}

// The online softmax, which turns scores into weights.
void exponentiate(Scores & scores, Attention & attention) {
    float rescales[2];
    UNROLL for (uint side = 0u; side < 2u; side++) {
        float max_score = attention.max_scores[side];
        UNROLL for (uint i = 0u; i < SCORES_EACH; i++) max_score = max(max_score, scores.at(side, i));
        max_score = team_max(max_score, 4u);
        rescales[side] = fast_exp2((attention.max_scores[side] - max_score) * LOG2_E);
        attention.max_scores[side] = max_score;
        attention.totals[side] *= rescales[side];
        UNROLL for (uint i = 0u; i < SCORES_EACH; i++) {
            scores.at(side, i) = fast_exp2((scores.at(side, i) - max_score) * LOG2_E);
            attention.totals[side] += scores.at(side, i);
        }
    }
    if (!__any_sync(0xffffffffu, rescales[0] != 1.0f || rescales[1] != 1.0f)) return;
    UNROLL for (uint i = 0u; i < 2u * V_SLICES; i++) {
        vec4 & sums = attention.sums[i / 2u].sides[i % 2u];
        sums = sums * vec4(rescales[0], rescales[0], rescales[1], rescales[1]);
    }
}

// Sums are laid out as a left operand is, so the weights stay in their threads.
void add_values(Attention & attention, const Scores & weights, uint stage) {
    const uvec4 * values = &shared_at<uvec4>(stage * TILE_BYTES) + CELLS * K_PITCH + first_cell_of_warp() * V_PITCH;
    UNROLL for (uint i = 0u; i < CELL_SLICES; i++) {
        Left left = to_f16x8(float8_of(weights.of_slice[i].sides[0], weights.of_slice[i].sides[1]), 1.0f);
        UNROLL for (uint slice = 0u; slice < V_SLICES; slice++) {
            Right right;
            LOAD_RIGHT_BY_ROWS(right, values, 16u * i * V_PITCH + 2u * slice, V_PITCH);
            MULTIPLY_ADD(attention.sums[slice], left, right);
        }
    }
}

void store_results(const Attention & attention, const Work & work) {
    float * results = &shared_at<float>(0u);
    float * mine = results + 16u * WARP * RESULT_PITCH;
    UNROLL for (uint i = 0u; i < V_SLICES; i++) STORE_SUMS(attention.sums[i], mine, 16u * i, RESULT_PITCH);
    UNROLL for (uint side = 0u; side < 2u; side++) {
        float total = team_sum(attention.totals[side], 4u);
        if (QUARTER < 2u) mine[(8u * side + QUAD) * RESULT_PITCH + HEAD_DIM_V + QUARTER] = QUARTER == 0u ? attention.max_scores[side] : total;
    }
    barrier();
    ROLLED for (uint query = WARP; query < min(BLOCK, work.queries - work.first_query); query += WARPS) {
        auto part = [&](uint warp) { return results + (warp * BLOCK + query) * RESULT_PITCH; };
        float max_score = LOWEST_SCORE;
        UNROLL for (uint i = 0u; i < CELL_WARPS; i++) max_score = max(max_score, part(i)[HEAD_DIM_V]);
        float weights[CELL_WARPS];
        float total = 0.0f;
        UNROLL for (uint i = 0u; i < CELL_WARPS; i++) {
            weights[i] = exp(part(i)[HEAD_DIM_V] - max_score);
            total = fma(weights[i], part(i)[HEAD_DIM_V + 1u], total);
        }
        for (uint index = LANE; index < HEAD_DIM_V; index += 32u) {
            float sum = 0.0f;
            UNROLL for (uint i = 0u; i < CELL_WARPS; i++) sum = fma(weights[i], part(i)[index], sum);
            store_value(work, query, index, sum, max_score, total);
        }
    }
}

void compute() {
    Work work = work_of_group();
    Attention attention;
    start(attention, work);
    ROLLED for (uint window = work.first_cell; window < work.end_cell; window += WINDOW) {
        uint n_tiles = divide_up(min(work.end_cell - window, WINDOW), CELLS);
        read_mask(work, window, n_tiles);
        barrier();
        uint tile = first_seen_tile(0u, n_tiles);
        if (tile < n_tiles) copy_tile(work, window, tile, 0u);
        ROLLED for (uint stage = 0u; tile < n_tiles; stage ^= 1u) {
            wait_for_copies<0u>();
            barrier();
            uint next = first_seen_tile(tile + 1u, n_tiles);
            if (next < n_tiles) copy_tile(work, window, next, stage ^ 1u);
            Scores scores;
            score(scores, attention, stage);
            if (is_any_noted(BIASED_AT, tile)) add_mask(scores, work, window, tile);
            exponentiate(scores, attention);
            add_values(attention, scores, stage);
            tile = next;
        }
        barrier();
    }
    barrier();
    store_results(attention, work);
}
