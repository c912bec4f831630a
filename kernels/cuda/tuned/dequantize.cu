// Decodes a matrix to f16 for cuBLASLt, eight values in each thread.
#include "rows.h"

void compute() {
    uint index = GROUP * THREADS + LOCAL;
    uint row = index / (WEIGHTS.ne.x / 8u);
    if (row >= WEIGHTS.ne.y) return;
    uvec4 chunk = get_f16x8(WEIGHTS, row_at(WEIGHTS, uvec4(0u, row, 0u, 0u)), index % (WEIGHTS.ne.x / 8u));
    store128(AS_F16.data + 16u * Address(index), chunk);
}
