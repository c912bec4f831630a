// MUL_MAT and MUL_MAT_ID for prefill. A group takes a tile of rows, FRAGMENTS times 16 for each warp, and TILE_COLUMNS
// columns, in steps of 64 values. Copies run STAGES - 1 steps ahead. Each warp has a ring for the spans of its own rows,
// and all share one for the activations. With experts, a group takes all the columns of one expert.
#include "weights.h"

#define N_STEPS (LENGTH / 64u)
#define COLUMN_TILES (TILE_COLUMNS / 8u)
// Eight threads copy one step of a column.
#define COPIES_EACH (8u * TILE_COLUMNS / THREADS)
// Shared memory has each warp's ring, that of the activations, and the rows' addresses, for which registers are short.
#define ACTIVATIONS_AT (WARPS * RING_BYTES)
#define ROWS_AT (ACTIVATIONS_AT + STAGES * TILE_COLUMNS * 128u)

struct Work {
    uint matrix;
    uint first_pair;
    // With experts, these are indices in MEMBERS.
    uint first_column;
    uint end_column;
};

uint column_of(const Work & work, uint index) {
    uint listed = min(work.first_column + index, work.end_column - 1u);
#if defined(HAS_EXPERTS)
    return get_index(MEMBERS, uvec4(listed, 0u, 0u, 0u));
#else
    return listed;
#endif
}

// Where a step has 16 bytes of a column. Odd columns have their halves swapped, so that a load meets each bank once.
static uint piece_at(uint step, uint column, uint piece) {
    return ACTIVATIONS_AT + (step % STAGES * TILE_COLUMNS + column) * 128u + (piece ^ column % 2u * 4u) * 16u;
}

// The first of the pieces of ACTIVATIONS that a thread copies, for each of its columns. Without experts ACTIVATIONS has
// room for whole tiles, so they are evenly spaced and take one register.
struct Sources {
#if defined(HAS_EXPERTS)
    uint pieces[COPIES_EACH];
    uint of(uint index) const { return pieces[index]; }
#else
    uint first;
    Address of(uint index) const { return Address(first) + index * (THREADS / 8u) * (LENGTH / 8u); }
#endif
};

Sources sources_of(const Work & work) {
    Sources sources;
#if defined(HAS_EXPERTS)
    UNROLL for (uint i = 0u; i < COPIES_EACH; i++) {
        sources.pieces[i] = activations_of(column_of(work, (i * THREADS + LOCAL) / 8u)) * (LENGTH / 8u) + LOCAL % 8u;
    }
#else
    sources.first = (work.first_column + LOCAL / 8u) * (LENGTH / 8u) + LOCAL % 8u;
#endif
    return sources;
}

void copy_activations(const Sources & sources, uint step) {
    if (step >= N_STEPS) return;
    uvec4 * to = &shared_at<uvec4>(piece_at(step, LOCAL / 8u, LOCAL % 8u));
    Address from = ACTIVATIONS.data + 128u * step;
    UNROLL for (uint i = 0u; i < COPIES_EACH; i++) start_copy(to + i * THREADS, from + 16u * Address(sources.of(i)));
}

template <typename F> void accumulate_tile(ColumnSums * sums, const Work & work, const Rows & rows) {
    constexpr uint SPAN_STEPS = F::SPAN / 64u;
    // A span is asked for no later than the activations of its first step.
    constexpr uint N_SLOTS = 1u + (STAGES - 2u + SPAN_STEPS) / SPAN_STEPS;
    static_assert(N_SLOTS * F::SLOT_BYTES <= RING_BYTES, "the ring is too small");
    auto slot_of = [](uint span) { return WARP * RING_BYTES + span % N_SLOTS * F::SLOT_BYTES; };
    auto copy_weights = [&](uint span) {
        if (span < F::N_SPANS) copy_spans<F>(slot_of(span), rows, span);
    };
    Sources sources = sources_of(work);
    ROLLED for (uint ahead = 0u; ahead + 1u < STAGES; ahead++) {
        if (ahead + 1u < N_SLOTS) copy_weights(ahead);
        copy_activations(sources, ahead);
        commit_copies();
    }

    ROLLED for (uint span = 0u; span < F::N_SPANS; span++) {
        UNROLL for (uint group = 0u; group < F::SPAN / 32u; group++) {
            uint step = span * SPAN_STEPS + group / 2u;
            if (group % 2u == 0u) {
                if (LENGTH % F::SPAN != 0u && step >= N_STEPS) break;
                wait_for_copies<STAGES - 2u>();
                barrier();
                if (group == 0u) copy_weights(span + N_SLOTS - 1u);
                copy_activations(sources, step + STAGES - 1u);
                commit_copies();
            }
            Decoded weights = decode_group<F>(slot_of(span), rows, span, group);
            const uvec4 * activations = &shared_at<uvec4>(piece_at(step, QUAD, group % 2u * 4u + QUARTER));
            UNROLL for (uint i = 0u; i < COLUMN_TILES; i++) {
#if defined(HAS_EXPERTS)
                // Most experts have few tokens.
                if (i % 2u == 0u && i > 0u && work.first_column + 8u * i >= work.end_column) break;
#endif
                accumulate_group(sums[i], weights, activations[64u * i]);
            }
        }
    }
}

// The sums pass through the warp's ring, 32 columns at a time, so that the epilogue is compiled once.
void finish_tile(const ColumnSums * sums, const Work & work) {
    uint n_columns = min(work.end_column - work.first_column, TILE_COLUMNS);
    ROLLED for (uint first = 0u; first < n_columns; first += 32u) {
        __syncwarp();
        UNROLL for (uint i = 0u; i < COLUMN_TILES; i++) {
            if (i / 4u * 32u == first) store_pairs(WARP * RING_BYTES + i % 4u * 64u * WARP_PAIRS, sums[i]);
        }
        __syncwarp();
        ROLLED for (uint index = LANE; index < min(n_columns - first, 32u) * WARP_PAIRS; index += 32u) {
            uint column = column_of(work, first + index / WARP_PAIRS);
            float factor = get(FACTORS, uvec4(activations_of(column), 0u, 0u, 0u));
            Pair<float> pair = shared_at<Pair<float>>(WARP * RING_BYTES + 8u * index);
            pair = {pair.first * factor, pair.second * factor};
            FOR_MATRIX(work.matrix, finish, work.first_pair + index % WARP_PAIRS, coords_of_column(column), pair);
        }
    }
}

// An expert that is out of range gives zeros.
void multiply_tile(ColumnSums * sums, const Work & work, uint expert) {
    if (expert >= M0_WEIGHTS.ne.z) return;
    Rows & rows = shared_at<Rows>(ROWS_AT + LOCAL / 4u * sizeof(Rows));
    if (QUARTER == 0u) rows = rows_from(work.matrix, work.first_pair, expert);
    __syncwarp();
    with_format(work.matrix, [&](auto format) { accumulate_tile<decltype(format)>(sums, work, rows); });
}

#if defined(HAS_EXPERTS)
void compute() {
    Part part = part_of(GROUP % p.n_parts);
    uint expert = GROUP / p.n_parts;
    Work work = {part.matrix, (part.index * WARPS + WARP) * WARP_PAIRS, get_index(BOUNDS, uvec4(0u, expert, 0u, 0u)),
                 get_index(BOUNDS, uvec4(1u, expert, 0u, 0u))};
    ROLLED for (; work.first_column < work.end_column; work.first_column += TILE_COLUMNS) {
        ColumnSums sums[COLUMN_TILES] = {};
        multiply_tile(sums, work, expert);
        finish_tile(sums, work);
        barrier();
    }
}
#else
// Groups that read the same weights are neighbours, so that they find them in the cache.
Work work_of(uint group) {
    uint n_column_tiles = p.groups / p.n_parts;
    Part part = part_of(group / n_column_tiles);
    return {part.matrix, (part.index * WARPS + WARP) * WARP_PAIRS, group % n_column_tiles * TILE_COLUMNS, count_of(COLUMNS)};
}

void compute() {
    ColumnSums sums[COLUMN_TILES] = {};
    multiply_tile(sums, work_of(GROUP), 0u);
    // The widest tiles have no registers to keep the work in meanwhile.
    finish_tile(sums, work_of(opaque(GROUP)));
}
#endif
