// Storing a result. EPILOGUE holds the element-wise operators that were fused to the kernel, as statements that change
// `x`. They read their other operands themselves, except `gate_value`, the other result of a fused gate and up mul_mat.
#include "tensor.h"

float emit_gated(uvec4 at, float x, float gate_value) {
    EPILOGUE
    put(RESULT, at, x);
    return x;
}

float emit(uvec4 at, float x) {
    return emit_gated(at, x, 0.0f);
}
