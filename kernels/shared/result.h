// Storing a result. FINISH holds the element-wise operators that were fused to the kernel, as statements that
// change `x`. They read their other operands themselves, but for `partner`, the gate of a pair of products.
#include "tensor.h"

// An id of -1 has none.
float bias_by_id(Tensor biases, Tensor ids, uvec4 at) {
    uint id = get_index(ids, uvec4(at.y, at.z, 0u, 0u));
    return id < biases.ne.y ? get(biases, uvec4(at.x, id, 0u, 0u)) : 0.0f;
}

float emit_pair(uvec4 at, float x, float partner) {
    FINISH
    put(RESULT, at, x);
    return x;
}

float emit(uvec4 at, float x) {
    return emit_pair(at, x, 0.0f);
}
