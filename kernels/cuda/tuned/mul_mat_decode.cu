// MUL_MAT and MUL_MAT_ID for decode, which is bound by reading the weights. A group takes TILE_COLUMNS columns and some
// tiles of rows, one after another. Its warps take the spans of a tile in turn, and each streams its own through a ring
// of STAGES slots, which stays full from one tile to the next.
//
// A result's arithmetic depends only on its weights' type and on WARPS, which follows from LENGTH. So it is the same
// in every batch and every variant.
//
// With CONVERTS, the group has one column, and converts its activations itself.
#include "weights.h"
#if defined(CONVERTS)
#include "activations.h"
#endif

#define COLUMN_TILES ((TILE_COLUMNS + 7u) / 8u)
// Shared memory has each warp's ring, and then the converted activations.
#define CONVERTED_AT (WARPS * RING_BYTES)

struct Work {
    Part part;
    uint first_column;
    uint n_columns;
    uint n_tiles;
    uint expert;
    // An expert that is out of range has none, and gives zeros.
    bool has_weights;
};

Work work_of_group() {
    Work work;
    // Groups that read the same weights are neighbours, so that they find them in the cache.
    uint n_column_tiles = p.groups / p.n_parts;
    work.part = part_of(GROUP / n_column_tiles);
    work.first_column = GROUP % n_column_tiles * TILE_COLUMNS;
    work.n_columns = min(count_of(COLUMNS) - work.first_column, TILE_COLUMNS);
    work.n_tiles = divide_up(FOR_MATRIX(work.part.matrix, count_pairs, ), WARP_PAIRS);
    work.expert = 0u;
#if defined(HAS_EXPERTS)
    work.expert = get_index(IDS, coords_of(work.first_column, IDS.ne));
#endif
    work.has_weights = work.expert < M0_WEIGHTS.ne.z;
    return work;
}

// Where a warp's next copies come from and go to.
struct Producer {
    Rows rows;
    uint tile;
    uint span;
    uint slot;
};

template <typename F> static uint slot_at(uint warp, uint slot) {
    return warp * RING_BYTES + slot * F::SLOT_BYTES;
}

// Every warp takes as many steps for a tile, though some may have no span in the last.
template <typename F> void produce(Producer & next, const Work & work) {
    if (next.tile < work.n_tiles && work.has_weights) {
        if (next.span < WARPS) next.rows = rows_from(work.part.matrix, next.tile * WARP_PAIRS, work.expert);
        if (next.span < F::N_SPANS) copy_spans<F>(slot_at<F>(WARP, next.slot), next.rows, next.span);
    }
    commit_copies();
    next.slot = next.slot + 1u == STAGES ? 0u : next.slot + 1u;
    next.span += WARPS;
    if (next.span - WARP >= F::N_SPANS) {
        next.span = WARP;
        next.tile += work.part.count;
    }
}

uvec4 activations_at(const Work & work, uint column_tile, uint first_value) {
#if defined(CONVERTS)
    return shared_at<uvec4>(CONVERTED_AT + 2u * first_value + 16u * QUARTER);
#else
    uint row = activations_of(work.first_column + min(8u * column_tile + QUAD, work.n_columns - 1u));
    return load128(ACTIVATIONS.data + Address(row) * (2u * LENGTH) + (2u * first_value + 16u * QUARTER));
#endif
}

template <typename F> void accumulate_span(ColumnSums * sums, const Work & work, uint slot, const Rows & rows, uint span) {
    UNROLL for (uint group = 0u; group < F::SPAN / 32u; group++) {
        uint first_value = span * F::SPAN + 32u * group;
        if (LENGTH % F::SPAN != 0u && first_value >= LENGTH) break;
        Decoded weights = decode_group<F>(slot, rows, span, group);
        UNROLL for (uint i = 0u; i < COLUMN_TILES; i++) accumulate_group(sums[i], weights, activations_at(work, i, first_value));
    }
}

// Each warp leaves its sums in the slot that it has just emptied, and they are added in the order of the warps.
template <typename F> void finish_tile(const ColumnSums * sums, const Work & work, uint tile, uint slot, float factor) {
    static_assert(64u * WARP_PAIRS * COLUMN_TILES <= F::SLOT_BYTES, "the sums do not fit in a slot");
    __syncwarp();
    UNROLL for (uint i = 0u; i < COLUMN_TILES; i++) store_pairs(slot_at<F>(WARP, slot) + 64u * WARP_PAIRS * i, sums[i]);
    barrier();
    ROLLED for (uint index = LOCAL; index < work.n_columns * WARP_PAIRS; index += THREADS) {
        Pair<float> total = {0.0f, 0.0f};
        UNROLL for (uint warp = 0u; warp < WARPS; warp++) {
            Pair<float> term = shared_at<Pair<float>>(slot_at<F>(warp, slot) + 8u * index);
            total = {total.first + term.first, total.second + term.second};
        }
        uint column = work.first_column + index / WARP_PAIRS;
#if !defined(CONVERTS)
        factor = get(FACTORS, uvec4(activations_of(column), 0u, 0u, 0u));
#endif
        total = {total.first * factor, total.second * factor};
        FOR_MATRIX(work.part.matrix, finish, tile * WARP_PAIRS + index % WARP_PAIRS, coords_of_column(column), total);
    }
    barrier();
}

template <typename F> void multiply(const Work & work) {
    Producer next = {{}, work.part.index, WARP, 0u};
    ROLLED for (uint i = 1u; i < STAGES; i++) produce<F>(next, work);
    float factor = 1.0f;
#if defined(CONVERTS)
    auto store = [](uint index, uvec4 chunk) { shared_at<uvec4>(CONVERTED_AT + 16u * index) = chunk; };
    factor = convert_row(activations_of(work.first_column), store);
    barrier();
#endif
    ROLLED for (uint tile = work.part.index; tile < work.n_tiles; tile += work.part.count) {
        Rows rows = rows_from(work.part.matrix, tile * WARP_PAIRS, work.expert);
        ColumnSums sums[COLUMN_TILES] = {};
        ROLLED for (uint first = 0u; first < F::N_SPANS; first += WARPS) {
            wait_for_copies<STAGES - 2u>();
            __syncwarp();
            produce<F>(next, work);
            // The oldest slot is the one that will be filled next.
            if (first + WARP < F::N_SPANS && work.has_weights) {
                accumulate_span<F>(sums, work, slot_at<F>(WARP, next.slot), rows, first + WARP);
            }
        }
        finish_tile<F>(sums, work, tile, next.slot, factor);
    }
}

void compute() {
    Work work = work_of_group();
    with_format(work.part.matrix, [&](auto format) { multiply<decltype(format)>(work); });
}
