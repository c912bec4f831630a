// RMS_NORM, NORM, L2_NORM and GROUP_NORM. A group takes a row, or for GROUP_NORM the planes of some adjacent channels.
#include "quantize.h"
#include "reduce.h"
#include "epilogue.h"

#if defined(GROUP_NORM)
uint first_channel() {
    return GROUP % p.n_groups * p.channels_per_group;
}

uint length_of_set() {
    return ROWS.ne.x * ROWS.ne.y * min(p.channels_per_group, ROWS.ne.z - first_channel());
}

uvec4 member(uvec4 row, uint index) {
    return coords_of(index, ROWS.ne) + uvec4(0u, 0u, first_channel(), GROUP / p.n_groups);
}
#else
#define length_of_set() ROWS.ne.x
#define member with_x
#endif

void compute() {
    uvec4 row = coords_of_row(GROUP, ROWS.ne);
    uint len = length_of_set();
    float mean = 0.0f;
#if defined(SUBTRACTS_MEAN)
    for (uint i = LOCAL; i < len; i += THREADS) mean += get(ROWS, member(row, i));
    mean = group_sum(mean) / float(len);
#endif
    float squares = 0.0f;
    for (uint i = LOCAL; i < len; i += THREADS) {
        float value = get(ROWS, member(row, i)) - mean;
        squares += value * value;
    }
    squares = group_sum(squares);
#if defined(L2_NORM)
    float factor = 1.0f / max(sqrt(squares), p.eps);
#else
    float factor = 1.0f / sqrt(squares / float(len) + p.eps);
#endif

#if defined(AS_INT8)
    // A mul_mat_vec follows, which would otherwise wait for a launch that only quantizes.
    for (uint first = 32u * LOCAL; first < len; first += 32u * THREADS) {
        Group group;
        UNROLL for (uint i = 0u; i < 32u; i++) group.values[i] = (get(ROWS, with_x(row, first + i)) - mean) * factor;
        UNROLL for (uint i = 0u; i < 32u; i++) group.values[i] = emit(with_x(row, first + i), group.values[i]);
        store_int8_group(AS_INT8.data + (Address(GROUP) * len + first) / 32u * INT8_GROUP_BYTES, group);
    }
#else
    for (uint i = LOCAL; i < len; i += THREADS) {
        uvec4 at = member(row, i);
        emit(at, (get(ROWS, at) - mean) * factor);
    }
#endif
}
