// SUM_ROWS, MEAN, ARGMAX, COUNT_EQUAL and CUMSUM. A group takes a row.
#include "reduce.h"
#include "tensor.h"

void compute() {
    uvec4 row = coords_of_row(GROUP, ROWS.ne);
    uint len = ROWS.ne.x;
#if defined(SUM)
    float sum = 0.0f;
    for (uint x = LOCAL; x < len; x += THREADS) sum += get(ROWS, with_x(row, x));
    sum = group_sum(sum);
    if (LOCAL == 0u) put(RESULT, row, sum / p.divisor);

#elif defined(ARGMAX)
    // Of equal values, the last. A float holds the index exactly.
    float max_value = MINUS_INFINITY;
    float found = 0.0f;
    for (uint x = LOCAL; x < len; x += THREADS) {
        float value = get(ROWS, with_x(row, x));
        found = value >= max_value ? float(x) : found;
        max_value = value >= max_value ? value : max_value;
    }
    float overall = group_max(max_value);
    found = group_max(max_value == overall ? found : 0.0f);
    if (LOCAL == 0u) put_index(RESULT, uvec4(GROUP, 0u, 0u, 0u), uint(found));

#elif defined(COUNT_EQUAL)
    float count = 0.0f;
    for (uint index = LOCAL; index < count_of(ROWS.ne); index += THREADS) {
        uvec4 at = coords_of(index, ROWS.ne);
        count += get_index(ROWS, at) == get_index(OTHERS, at) ? 1.0f : 0.0f;
    }
    count = group_sum(count);
    if (LOCAL == 0u) store64(RESULT.data, Wide(uint(count)));

#elif defined(CUMSUM)
    uint each = divide_up(len, THREADS);
    uint end = min(len, (LOCAL + 1u) * each);
    float sum = 0.0f;
    for (uint x = LOCAL * each; x < end; x++) sum += get(ROWS, with_x(row, x));
    sum = group_exclusive_sum(sum);
    for (uint x = LOCAL * each; x < end; x++) {
        sum += get(ROWS, with_x(row, x));
        put(RESULT, with_x(row, x), sum);
    }
#endif
}
