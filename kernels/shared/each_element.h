// The end of a kernel that has defined `float value_at(uvec4 at)`: one thread for each element of the result.
// With AS_INT8 it also quantizes the result for a mul_mat_vec, which saves a launch and a barrier.
#include "epilogue.h"

#if defined(AS_INT8)
#include "quantize.h"

struct Results {
    float values[THREADS];
};
SHARED(Results, s);
#endif

void compute() {
    uint index = GROUP * THREADS + LOCAL;
    float value = 0.0f;
    if (index < count_of(RESULT.ne)) {
        uvec4 at = coords_of(index, RESULT.ne);
        value = emit(at, value_at(at));
    }
#if defined(AS_INT8)
    s.values[LOCAL] = value;
    barrier();
    if (LOCAL % 32u != 0u || index >= count_of(RESULT.ne)) return;
    Group group;
    UNROLL for (uint i = 0u; i < 32u; i++) group.values[i] = s.values[LOCAL + i];
    store_int8_group(AS_INT8.data + Address(index / 32u) * INT8_GROUP_BYTES, group);
#endif
}
