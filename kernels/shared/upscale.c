// UPSCALE. Every mode is separable: along each side, a pixel of the result is a weighted sum of a run of pixels.
#include "tensor.h"

// A division that is off by one ulp would put a quotient that is whole on the wrong side.
float divided(float a, float b) {
    float rough = a / b;
    return rough + fma(-rough, b, a) / b;
}

uint nearest(uint index, float scale, uint len) {
    return min(uint(divided(float(index), scale)), len - 1u);
}

struct Taps {
    int first;
    int end;
    float centre;
    float reach;
};

Taps taps_of(uint index, float scale, float offset, uint len) {
    Taps taps;
    taps.centre = divided(float(index) + offset, scale) - offset;
#if defined(ANTIALIASED)
    taps.reach = max(1.0f / scale, 1.0f);
    taps.first = max(int(taps.centre + 2.0f * offset - taps.reach), 0);
    taps.end = min(int(taps.centre + 2.0f * offset + taps.reach), int(len));
#else
    taps.reach = 1.0f;
    taps.first = int(floor(taps.centre)) + 1 - int(RADIUS);
    taps.end = taps.first + 2 * int(RADIUS);
#endif
    return taps;
}

// A tent, or Keys' cubic kernel with PyTorch's slope of -0.75.
float weight_of(Taps taps, int tap) {
    float d = abs(float(tap) - taps.centre) / taps.reach;
    if (RADIUS == 1u) return max(1.0f - d, 0.0f);
    return d <= 1.0f ? (d - 1.0f) * (1.25f * d * d - d - 1.0f) : -0.75f * (d - 1.0f) * (d - 2.0f) * (d - 2.0f);
}

float value_at(uvec4 at) {
    uvec4 ne = IMAGE.ne;
    uvec4 from = uvec4(nearest(at.x, p.scale0, ne.x), nearest(at.y, p.scale1, ne.y), nearest(at.z, p.scale2, ne.z),
                       nearest(at.w, p.scale3, ne.w));
    if (RADIUS == 0u) return get(IMAGE, from);
    Taps across = taps_of(at.x, p.scale0, p.offset, ne.x);
    Taps down = taps_of(at.y, p.scale1, p.offset, ne.y);
    float sum = 0.0f;
    float total = 0.0f;
    for (int y = down.first; y < down.end; y++) {
        for (int x = across.first; x < across.end; x++) {
            float weight = weight_of(across, x) * weight_of(down, y);
            from.x = uint(clamp(x, 0, int(ne.x) - 1));
            from.y = uint(clamp(y, 0, int(ne.y) - 1));
            sum += weight * get(IMAGE, from);
            total += weight;
        }
    }
    return total > 0.0f ? sum / total : 0.0f;
}

#include "each_element.h"
