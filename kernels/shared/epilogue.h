// Storing a result. EPILOGUE holds the element-wise operators that were fused to the kernel, as statements that change
// `x`. They read their other operands themselves, except `gate_value`, the other result of a fused gate and up mul_mat.
#include "tensor.h"

// ADD_ID. An id of -1 adds nothing.
float add_id_row(Tensor biases, Tensor ids, uvec4 at) {
    uint id = get_index(ids, uvec4(at.y, at.z, 0u, 0u));
    return id < biases.ne.y ? get(biases, uvec4(at.x, id, 0u, 0u)) : 0.0f;
}

float emit_gated(uvec4 at, float x, float gate_value) {
    EPILOGUE
    put(RESULT, at, x);
    return x;
}

float emit(uvec4 at, float x) {
    return emit_gated(at, x, 0.0f);
}
