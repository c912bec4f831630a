// The end of a kernel that has defined `float value_at(uvec4 at)`: one thread for each element of the result.
// With QUANTIZED it also rounds the result for a product of few tokens, which saves that a launch and a barrier.
#include "result.h"

#if defined(QUANTIZED)
#include "encode.h"

struct Results {
    float values[THREADS];
};
SHARED(Results, s);
#endif

void compute() {
    uint index = GROUP * THREADS + LOCAL;
    float value = 0.0f;
    if (index < count_of(RESULT.ne)) {
        uvec4 at = place_of(index, RESULT.ne);
        value = emit(at, value_at(at));
    }
#if defined(QUANTIZED)
    s.values[LOCAL] = value;
    barrier();
    if (LOCAL % 32u != 0u || index >= count_of(RESULT.ne)) return;
    Group group;
    UNROLL for (uint i = 0u; i < 32u; i++) group.values[i] = s.values[LOCAL + i];
    store_token_group(QUANTIZED.data + Address(index / 32u) * TOKEN_GROUP_BYTES, group);
#endif
}
