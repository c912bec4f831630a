// A stand-in for cuBLASLt. It multiplies matrices in column-major order, f16 by f16 into f32, and refuses all else.
#include "mock_driver.h"

#include <cstdint>

namespace {

constexpr int R_32F = 0, R_16F = 2, COMPUTE_32F = 68, DESC_TRANSA = 3, OP_T = 1;

struct Operation {
    bool transposes_a = false;
};

struct Layout {
    int type;
    uint64_t rows, columns;
    int64_t stride;
};

}

extern "C" {

int cublasLtCreate(void ** handle) { return *handle = new char, 0; }
int cublasLtMatmulDescDestroy(Operation * operation) { return delete operation, 0; }
int cublasLtMatrixLayoutDestroy(Layout * layout) { return delete layout, 0; }

int cublasLtMatmulDescCreate(Operation ** operation, int compute_type, int scale_type) {
    DEMAND(compute_type == COMPUTE_32F && scale_type == R_32F);
    return *operation = new Operation, 0;
}

int cublasLtMatmulDescSetAttribute(Operation * operation, int attribute, const int * value, size_t size) {
    DEMAND(attribute == DESC_TRANSA && size == sizeof *value);
    return operation->transposes_a = *value == OP_T, 0;
}

int cublasLtMatrixLayoutCreate(Layout ** layout, int type, uint64_t rows, uint64_t columns, int64_t stride) {
    DEMAND(stride >= int64_t(rows));
    return *layout = new Layout{type, rows, columns, stride}, 0;
}

int cublasLtMatmul(void * handle, Operation * operation, const float * alpha, const _Float16 * a, Layout * of_a, const _Float16 * b,
                   Layout * of_b, const float * beta, const float * c, Layout * of_c, float * d, Layout * of_d, const void *,
                   void * workspace, size_t, void * stream) {
    DEMAND(handle && operation->transposes_a && *beta == 0 && c == d && of_c == of_d && uintptr_t(workspace) % 256 == 0);
    DEMAND(of_a->type == R_16F && of_b->type == R_16F && of_d->type == R_32F);
    DEMAND(of_a->rows == of_b->rows && of_d->rows == of_a->columns && of_d->columns == of_b->columns);
    return queue_library_call(stream, "cuBLASLt", [=, alpha = *alpha, left = *of_a, right = *of_b, sums = *of_d] {
        for (uint64_t column = 0; column < sums.columns; column++) {
            for (uint64_t row = 0; row < sums.rows; row++) {
                float sum = 0;
                for (uint64_t k = 0; k < left.rows; k++) sum += float(a[row * left.stride + k]) * float(b[column * right.stride + k]);
                d[column * sums.stride + row] = alpha * sum;
            }
        }
    });
}

}
