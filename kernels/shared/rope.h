// The rotation of a pair under RoPE.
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

// With the factor of YaRN, and the sign of the direction.
SinCos rotation_of(uint pair, uint token, uint n_tokens) {
    Frequency frequency = frequency_of(pair);
    float position = float(int(get_index(POSITIONS, uvec4(frequency.axis * n_tokens + token, 0u, 0u, 0u))));
    float theta = position * exp2(p.log2_theta_scale * float(frequency.power));
    if (is_present(FREQ_FACTORS)) theta /= get(FREQ_FACTORS, uvec4(pair, 0u, 0u, 0u));
    float ramp_mix = p.ext_factor * (1.0f - clamp((float(pair) - p.ramp_start) / p.ramp_len, 0.0f, 1.0f));
    SinCos rotation = sin_cos(p.freq_scale * theta * (1.0f - ramp_mix) + theta * ramp_mix);
    rotation.cosine *= p.cosine_factor;
    rotation.sine *= p.sine_factor;
    return rotation;
}
