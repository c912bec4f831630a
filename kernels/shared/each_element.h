// The end of a kernel that has defined `float value_at(uvec4 at)`: one thread for each element of the result.
#include "result.h"

void compute() {
    uint index = GROUP * THREADS + LOCAL;
    if (index >= count_of(RESULT.ne)) return;
    uvec4 at = place_of(index, RESULT.ne);
    emit(at, value_at(at));
}
