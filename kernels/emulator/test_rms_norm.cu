// A driver's own kernel, for tests only: RMS norm, with the row's squares in dynamic shared memory.
#include "epilogue.h"
#include "reduce.h"

void compute() {
    float * squares = reinterpret_cast<float *>(dynamic_shared());
    const uvec4 row = coords_of_row(GROUP, ROWS.ne);
    const uint len = ROWS.ne.x;
    for (uint i = LOCAL; i < len; i += THREADS) squares[i] = get(ROWS, with_x(row, i)) * get(ROWS, with_x(row, i));
    barrier();
    // Backwards, so that each thread reads what others wrote.
    float sum = 0.0f;
    for (uint i = LOCAL; i < len; i += THREADS) sum += squares[len - 1u - i];
    const float factor = 1.0f / sqrt(group_sum(sum) / float(len) + p.eps);
    for (uint i = LOCAL; i < len; i += THREADS) emit(with_x(row, i), get(ROWS, with_x(row, i)) * factor);
}
