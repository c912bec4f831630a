// Normalizations. A group takes a row, or for GROUPED the planes of some neighbouring channels.
#include "encode.h"
#include "reduce.h"
#include "result.h"

#if defined(GROUPED)
uint first_channel() {
    return GROUP % p.groups_each * p.channels_each;
}

uint length_of_set() {
    return ROWS.ne.x * ROWS.ne.y * min(p.channels_each, ROWS.ne.z - first_channel());
}

uvec4 member(uvec4 row, uint index) {
    return place_of(index, ROWS.ne) + uvec4(0u, 0u, first_channel(), GROUP / p.groups_each);
}
#else
#define length_of_set() ROWS.ne.x
#define member with_x
#endif

void compute() {
    uvec4 row = place_of_row(GROUP, ROWS.ne);
    uint len = length_of_set();
    float mean = 0.0f;
#if defined(CENTRED)
    for (uint i = LOCAL; i < len; i += THREADS) mean += get(ROWS, member(row, i));
    mean = group_sum(mean) / float(len);
#endif
    float squares = 0.0f;
    for (uint i = LOCAL; i < len; i += THREADS) {
        float value = get(ROWS, member(row, i)) - mean;
        squares += value * value;
    }
    squares = group_sum(squares);
#if defined(BY_LENGTH)
    float factor = 1.0f / max(sqrt(squares), p.epsilon);
#else
    float factor = 1.0f / sqrt(squares / float(len) + p.epsilon);
#endif

#if defined(QUANTIZED)
    // Products of few tokens follow, which would else wait for a launch that only rounds.
    for (uint first = 32u * LOCAL; first < len; first += 32u * THREADS) {
        Group group;
        UNROLL for (uint i = 0u; i < 32u; i++) group.values[i] = (get(ROWS, with_x(row, first + i)) - mean) * factor;
        UNROLL for (uint i = 0u; i < 32u; i++) group.values[i] = emit(with_x(row, first + i), group.values[i]);
        store_token_group(QUANTIZED.data + (Address(GROUP) * len + first) / 32u * TOKEN_GROUP_BYTES, group);
    }
#else
    for (uint i = LOCAL; i < len; i += THREADS) {
        uvec4 at = member(row, i);
        emit(at, (get(ROWS, at) - mean) * factor);
    }
#endif
}
