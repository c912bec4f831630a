// Rounding a row of SOURCE, which has LENGTH values, to f16. With NORM_THREADS, an RMS norm comes first.
#include "warp.h"
#include "reduce.h"
#include "rows.h"

#if defined(NORM_THREADS)
struct Squares {
    float of_warp[NORM_THREADS / 32u];
};
SHARED(Squares, s);

// It adds in the order of a norm.c with NORM_THREADS threads, so fusing the norm changes no bit.
float norm_factor(Address row) {
    UNROLL for (uint first = 0u; first < NORM_THREADS; first += THREADS) {
        if (first + LOCAL >= NORM_THREADS) break;
        float squares = 0.0f;
        UNROLL for (uint i = 0u; i < LENGTH; i += NORM_THREADS) {
            float value = i + first + LOCAL < LENGTH ? as_float(load32(row + 4u * (i + first + LOCAL))) : 0.0f;
            squares += value * value;
        }
        squares = team_sum(squares, 32u);
        if (LANE == 0u) s.of_warp[first / 32u + WARP] = squares;
    }
    barrier();
    float squares = team_sum(LANE < NORM_THREADS / 32u ? s.of_warp[LANE] : 0.0f, 32u);
    return 1.0f / sqrt(squares / float(LENGTH) + p.eps);
}
#else
float norm_factor(Address) {
    return 1.0f;
}
#endif

Float8 normalized_chunk(Address row, uint index, float factor) {
    Float8 chunk = get_float8(SOURCE, row, index);
    chunk = float8_of(chunk.low * factor, chunk.high * factor);
#if defined(NORM_WEIGHT)
    Float8 weights = get_float8(NORM_WEIGHT, NORM_WEIGHT.data, index);
    chunk = float8_of(chunk.low * weights.low, chunk.high * weights.high);
#endif
    return chunk;
}

// The group gives `store` each chunk of eight, scaled by a power of two so that no value overflows. The result is the
// factor that undoes this.
template <typename Store> float convert_row(uint index_of_row, Store store) {
    Address row = row_at(SOURCE, coords_of_row(index_of_row, SOURCE.ne));
    float factor = norm_factor(row);
    float largest = 0.0f;
    UNROLL_BY_4 for (uint index = LOCAL; index < LENGTH / 8u; index += THREADS) {
        Float8 chunk = normalized_chunk(row, index, factor);
        UNROLL for (uint i = 0u; i < 4u; i++) largest = max(largest, max(abs(chunk.low[i]), abs(chunk.high[i])));
    }
    uint exponent = clamp(as_uint(group_max(largest)) >> 23, 32u, 254u) - 12u;
    UNROLL_BY_4 for (uint index = LOCAL; index < LENGTH / 8u; index += THREADS) {
        store(index, to_f16x8(normalized_chunk(row, index, factor), as_float((254u - exponent) << 23)));
    }
    return as_float(exponent << 23);
}
