// Operators that slide a window over an image. TAPS, STRIDES, PADDING and DILATION have an entry for each side.
// Places in the padding wrap around to large numbers, so one comparison finds them.
#include "tensor.h"

#if defined(TO_COLUMNS)
// The image is [x, y, z, channel], and the result [patch, window, image].
float value_at(uvec4 at) {
    uvec4 tap = place_of(at.x, TAPS);
    uvec4 from = place_of(p.first_window + at.y, WINDOWS) * STRIDES + tap * DILATION - PADDING;
    if (from.x >= IMAGE.ne.x || from.y >= IMAGE.ne.y || from.z >= IMAGE.ne.z) return 0.0f;
    Address row = row_at(IMAGE, uvec4(0u, from.y, from.z, tap.w)) + Address(at.z) * p.image_stride;
    return get_in_row(IMAGE, row, from.x);
}

#elif defined(FROM_COLUMNS)
float value_at(uvec4 at) {
    uint reach = at.x + PADDING.x;
    float sum = 0.0f;
    for (uint tap = reach % STRIDES.x; tap < TAPS.x && tap <= reach; tap += STRIDES.x) {
        uint window = (reach - tap) / STRIDES.x;
        if (window < IMAGE.ne.y) sum += get(IMAGE, uvec4(at.y * TAPS.x + tap, window, 0u, at.z));
    }
    return sum;
}

#elif defined(TRANSPOSED)
float value_at(uvec4 at) {
    float sum = 0.0f;
    for (uint down = at.y % STRIDES.y; down < TAPS.y && down <= at.y; down += STRIDES.y) {
        for (uint across = at.x % STRIDES.x; across < TAPS.x && across <= at.x; across += STRIDES.x) {
            uint x = (at.x - across) / STRIDES.x;
            uint y = (at.y - down) / STRIDES.y;
            for (uint channel = 0u; x < IMAGE.ne.x && y < IMAGE.ne.y && channel < IMAGE.ne.z; channel++) {
                sum += get(IMAGE, uvec4(x, y, channel, at.w)) * get(WEIGHTS, uvec4(across, down, at.z, channel));
            }
        }
    }
    return sum;
}

#elif defined(SHORT)
// The inputs are [time, channel, sequence], and the result [channel, time, sequence].
float value_at(uvec4 at) {
    float sum = 0.0f;
    for (uint tap = 0u; tap < WEIGHTS.ne.x; tap++) {
        sum += get(IMAGE, uvec4(at.y + tap, at.x, at.z, 0u)) * get(WEIGHTS, uvec4(tap, at.x, 0u, 0u));
    }
    return sum;
}

#else
float value_at(uvec4 at) {
    float sum = 0.0f;
    float highest = LOWEST_FLOAT;
    float inside = 0.0f;
    for (uint down = 0u; down < TAPS.y; down++) {
        for (uint across = 0u; across < TAPS.x; across++) {
            uvec4 from = at * STRIDES + uvec4(across, down, 0u, 0u) * DILATION - PADDING;
            if (from.x >= IMAGE.ne.x || from.y >= IMAGE.ne.y) continue;
            float value = get(IMAGE, from);
#if defined(DEPTHWISE)
            value *= get(WEIGHTS, uvec4(across, down, 0u, at.z));
#endif
            sum += value;
            highest = max(highest, value);
            inside += 1.0f;
        }
    }
#if defined(MAXIMUM)
    return highest;
#elif defined(MEAN_INSIDE)
    return sum / max(inside, 1.0f);
#elif defined(MEAN_WITH_PADDING)
    return sum / float(TAPS.x * TAPS.y);
#else
    return sum;
#endif
}
#endif

#include "each_element.h"
