// IM2COL, COL2IM_1D, transposed and depthwise convolutions, and pooling. TAPS (the kernel's size), STRIDES, PADDING and
// DILATION have an entry for each dimension. Coordinates in the padding wrap to large numbers, so one comparison finds
// them.
#include "tensor.h"

#if defined(IM2COL)
// The image is [x, y, z, channel], and the result [patch, window, image].
float value_at(uvec4 at) {
    uvec4 tap = coords_of(at.x, TAPS);
    uvec4 from = coords_of(p.first_window + at.y, WINDOWS) * STRIDES + tap * DILATION - PADDING;
    if (from.x >= IMAGE.ne.x || from.y >= IMAGE.ne.y || from.z >= IMAGE.ne.z) return 0.0f;
    Address row = row_at(IMAGE, uvec4(0u, from.y, from.z, tap.w)) + Address(at.z) * p.image_stride;
    return get_in_row(IMAGE, row, from.x);
}

#elif defined(COL2IM_1D)
float value_at(uvec4 at) {
    uint reach = at.x + PADDING.x;
    float sum = 0.0f;
    for (uint tap = reach % STRIDES.x; tap < TAPS.x && tap <= reach; tap += STRIDES.x) {
        uint window = (reach - tap) / STRIDES.x;
        if (window < IMAGE.ne.y) sum += get(IMAGE, uvec4(at.y * TAPS.x + tap, window, 0u, at.z));
    }
    return sum;
}

#elif defined(CONV_TRANSPOSE)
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

#else
// Pooling, and CONV_2D_DW.
float value_at(uvec4 at) {
    float sum = 0.0f;
    float max_value = LOWEST_FLOAT;
    float inside = 0.0f;
    for (uint down = 0u; down < TAPS.y; down++) {
        for (uint across = 0u; across < TAPS.x; across++) {
            uvec4 from = at * STRIDES + uvec4(across, down, 0u, 0u) * DILATION - PADDING;
            if (from.x >= IMAGE.ne.x || from.y >= IMAGE.ne.y) continue;
            float value = get(IMAGE, from);
#if defined(CONV_2D_DW)
            value *= get(WEIGHTS, uvec4(across, down, 0u, at.z));
#endif
            sum += value;
            max_value = max(max_value, value);
            inside += 1.0f;
        }
    }
#if defined(POOL_MAX)
    return max_value;
#elif defined(POOL_AVG)
    return sum / max(inside, 1.0f);
#elif defined(POOL_AVG_WITH_PADDING)
    return sum / float(TAPS.x * TAPS.y);
#else
    return sum;
#endif
}
#endif

#include "each_element.h"
