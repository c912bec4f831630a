// Rotary position embedding, a pair to a thread. With CACHE_ROWS the result is a cache, and a token goes to its row.
#include "tensor.h"

// Which of a token's positions turns a pair, and the power of the ratio that it is turned by.
struct Dial {
    uint axis;
    uint power;
};

Dial dial_of(uint pair) {
    Dial dial;
    dial.axis = 0u;
    dial.power = pair;
#if defined(SECTIONS)
    uint place = pair % (SECTIONS.x + SECTIONS.y + SECTIONS.z + SECTIONS.w);
#if defined(INTERLEAVED)
    uint turn = place % 3u;
    dial.axis = place / 3u < (turn == 0u ? SECTIONS.x : turn == 1u ? SECTIONS.y : SECTIONS.z) ? turn : 3u;
#else
    UNROLL for (uint axis = 0u; axis < 3u; axis++) {
        if (dial.axis == axis && place >= SECTIONS[axis]) {
            place -= SECTIONS[axis];
            dial.axis++;
        }
    }
#if defined(VISION)
    dial.power = place;
#endif
#endif
#endif
    return dial;
}

void store_at(uvec4 at, float value) {
#if defined(CACHE_ROWS)
    uint row = get_index(CACHE_ROWS, uvec4(at.z, 0u, 0u, 0u));
    if (row < RESULT.ne.y) put(RESULT, uvec4(at.y * HEADS.ne.x + at.x, row, 0u, 0u), value);
#else
    put(RESULT, at, value);
#endif
}

void compute() {
    uvec4 ne = with_x(HEADS.ne, divide_up(HEADS.ne.x, 2u));
    uint index = GROUP * THREADS + LOCAL;
    if (index >= count_of(ne)) return;
    uvec4 at = place_of(index, ne);
    uint pair = at.x;
    if (pair >= p.pairs) {
        // The values on both sides of the turned ones stay as they are.
        for (uint i = 2u * pair; i < min(2u * pair + 2u, HEADS.ne.x); i++) {
            at.x = i - 2u * p.pairs < p.offset ? i - 2u * p.pairs : i;
            store_at(at, get(HEADS, at));
        }
        return;
    }

    Dial dial = dial_of(pair);
    float position = float(int(get_index(POSITIONS, uvec4(dial.axis * ne.z + at.z, 0u, 0u, 0u))));
    float angle = position * exp2(p.log_ratio * float(dial.power));
    if (is_present(DIVISORS)) angle /= get(DIVISORS, uvec4(pair, 0u, 0u, 0u));
    float share = p.extrapolation * (1.0f - clamp((float(pair) - p.ramp_start) / p.ramp_len, 0.0f, 1.0f));
    Turn turn = turn_by(p.interpolation * angle * (1.0f - share) + angle * share);
    float cosine = turn.cosine * p.cosine_factor;
    float sine = turn.sine * p.sine_factor;

    uvec4 first = with_x(at, p.offset + (p.gap == 1u ? 2u * pair : pair));
    uvec4 second = with_x(at, first.x + p.gap);
    float x = get(HEADS, first);
    float y = get(HEADS, second);
    store_at(first, x * cosine - y * sine);
    store_at(second, x * sine + y * cosine);
}
