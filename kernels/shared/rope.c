// RoPE, with a thread for each pair. With CACHE_ROWS the result is a KV cache, and each token is written to its row.
#include "tensor.h"

// Which of a token's M-RoPE positions rotates a pair, and the power of theta_scale that gives its frequency.
struct Frequency {
    uint axis;
    uint power;
};

Frequency frequency_of(uint pair) {
    Frequency frequency;
    frequency.axis = 0u;
    frequency.power = pair;
#if defined(SECTIONS)
    uint sector = pair % (SECTIONS.x + SECTIONS.y + SECTIONS.z + SECTIONS.w);
#if defined(INTERLEAVED)
    uint section = sector % 3u;
    uint section_len = section == 0u ? SECTIONS.x : section == 1u ? SECTIONS.y : SECTIONS.z;
    frequency.axis = sector / 3u < section_len ? section : 3u;
#else
    UNROLL for (uint axis = 0u; axis < 3u; axis++) {
        if (frequency.axis == axis && sector >= SECTIONS[axis]) {
            sector -= SECTIONS[axis];
            frequency.axis++;
        }
    }
#if defined(VISION)
    frequency.power = sector;
#endif
#endif
#endif
    return frequency;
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
    uvec4 at = coords_of(index, ne);
    uint pair = at.x;
    if (pair >= p.n_pairs) {
        // The values on both sides of the rotated ones stay as they are.
        for (uint i = 2u * pair; i < min(2u * pair + 2u, HEADS.ne.x); i++) {
            at.x = i - 2u * p.n_pairs < p.offset ? i - 2u * p.n_pairs : i;
            store_at(at, get(HEADS, at));
        }
        return;
    }

    Frequency frequency = frequency_of(pair);
    float position = float(int(get_index(POSITIONS, uvec4(frequency.axis * ne.z + at.z, 0u, 0u, 0u))));
    float theta = position * exp2(p.log2_theta_scale * float(frequency.power));
    if (is_present(FREQ_FACTORS)) theta /= get(FREQ_FACTORS, uvec4(pair, 0u, 0u, 0u));
    float ramp_mix = p.ext_factor * (1.0f - clamp((float(pair) - p.ramp_start) / p.ramp_len, 0.0f, 1.0f));
    SinCos rotation = sin_cos(p.freq_scale * theta * (1.0f - ramp_mix) + theta * ramp_mix);
    float cosine = rotation.cosine * p.cosine_factor;
    float sine = rotation.sine * p.sine_factor;

    uvec4 first = with_x(at, p.offset + (p.gap == 1u ? 2u * pair : pair));
    uvec4 second = with_x(at, first.x + p.gap);
    float x = get(HEADS, first);
    float y = get(HEADS, second);
    store_at(first, x * cosine - y * sine);
    store_at(second, x * sine + y * cosine);
}
