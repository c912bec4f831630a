// Solves A X = B for a lower triangular A. Each thread substitutes down one column.
#include "tensor.h"

void compute() {
    uvec4 columns = uvec4(RESULT.ne.x, 1u, RESULT.ne.z, RESULT.ne.w);
    uint index = GROUP * THREADS + LOCAL;
    if (index >= count_of(columns)) return;
    uvec4 at = coords_of(index, columns);
    for (at.y = 0u; at.y < RESULT.ne.y; at.y++) {
        float rest = get(RIGHT_SIDE, at);
        for (uint solved = 0u; solved < at.y; solved++) {
            rest -= get(LOWER, with_x(at, solved)) * get(RESULT, uvec4(at.x, solved, at.z, at.w));
        }
        put(RESULT, at, rest / get(LOWER, with_x(at, at.y)));
    }
}
