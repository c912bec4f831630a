// Tensors, and graphs of operations on them.
//
// A function such as `ggml_add` computes nothing: it returns a tensor that records the operation. A graph puts such
// tensors in order, and a backend computes it. These functions cannot fail, so a wrong shape or a full context
// aborts, after the callback of `ggml_set_abort_callback`. Shapes are written with the fastest-varying dimension first.

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#ifdef __GNUC__
#    define GGML_API __attribute__((visibility("default"))) extern
#    define GGML_DEPRECATED(declaration, advice) declaration __attribute__((deprecated(advice)))
#    define GGML_ATTRIBUTE_FORMAT(...) __attribute__((format(printf, __VA_ARGS__)))
#    define GGML_UNREACHABLE() __builtin_unreachable()
#else
#    define GGML_API extern
#    define GGML_DEPRECATED(declaration, advice) declaration
#    define GGML_ATTRIBUTE_FORMAT(...)
#    define GGML_UNREACHABLE() GGML_ABORT("unreachable code was reached")
#endif

#ifdef __cplusplus
#    define GGML_NORETURN [[noreturn]]
#else
#    define GGML_NORETURN _Noreturn
#endif

#define GGML_RESTRICT __restrict

#define GGML_UNUSED(value) (void) (value)
#define GGML_UNUSED_VARS(...) ((void) sizeof((__VA_ARGS__, 0)))

// Rounds up to a multiple of a power of two.
#define GGML_PAD(size, unit) (((size) + (unit) - 1) & ~((unit) - 1))

// `ggml_abort` at this place, with a `printf` message.
#define GGML_ABORT(...) ggml_abort(__FILE__, __LINE__, __VA_ARGS__)

// Aborts unless the condition holds, in release builds too.
#define GGML_ASSERT(condition) if (!(condition)) GGML_ABORT("GGML_ASSERT(%s) failed", #condition)

// Declares constants `NAME0`, `NAME1` and so on for a tensor's `ne` or `nb`. They are 0 for NULL.
#define GGML_TENSOR_LOCAL(type, name, tensor, field, dim) \
    const type name##dim = (tensor) ? (tensor)->field[dim] : 0; GGML_UNUSED(name##dim);
#define GGML_TENSOR_LOCALS_1(...) GGML_TENSOR_LOCAL(__VA_ARGS__, 0)
#define GGML_TENSOR_LOCALS_2(...) GGML_TENSOR_LOCALS_1(__VA_ARGS__) GGML_TENSOR_LOCAL(__VA_ARGS__, 1)
#define GGML_TENSOR_LOCALS_3(...) GGML_TENSOR_LOCALS_2(__VA_ARGS__) GGML_TENSOR_LOCAL(__VA_ARGS__, 2)
#define GGML_TENSOR_LOCALS(...) GGML_TENSOR_LOCALS_3(__VA_ARGS__) GGML_TENSOR_LOCAL(__VA_ARGS__, 3)

// Declares `ne0` and `nb0` onwards for `dst`, `ne00` and `nb00` onwards for `src0`, and so on.
#define GGML_TENSOR_SHAPE_LOCALS(suffix, tensor) \
    GGML_TENSOR_LOCALS(int64_t, ne##suffix, tensor, ne) GGML_TENSOR_LOCALS(size_t, nb##suffix, tensor, nb)
#define GGML_TENSOR_BINARY_OP_LOCALS01 GGML_TENSOR_SHAPE_LOCALS(0, src0) GGML_TENSOR_SHAPE_LOCALS(1, src1)
#define GGML_TENSOR_UNARY_OP_LOCALS GGML_TENSOR_SHAPE_LOCALS(0, src0) GGML_TENSOR_SHAPE_LOCALS(, dst)
#define GGML_TENSOR_BINARY_OP_LOCALS GGML_TENSOR_UNARY_OP_LOCALS GGML_TENSOR_SHAPE_LOCALS(1, src1)
#define GGML_TENSOR_TERNARY_OP_LOCALS GGML_TENSOR_BINARY_OP_LOCALS GGML_TENSOR_SHAPE_LOCALS(2, src2)

#ifdef __cplusplus
extern "C" {
#endif

// An arena of tensors and graphs.
struct ggml_context;
// One allocation in a context.
struct ggml_object;
// Tensors in an order in which they can be computed.
struct ggml_cgraph;
// A block of memory that holds tensors.
struct ggml_backend_buffer;
// A pool of compute threads.
struct ggml_threadpool;

@TYPES@

typedef struct ggml_bf16_t ggml_bf16_t;
typedef struct ggml_fp8_e4m3_t ggml_fp8_e4m3_t;

static const size_t GGML_TENSOR_SIZE = sizeof(struct ggml_tensor);

// Reports a `printf` message to the abort callback, and ends the process.
GGML_NORETURN GGML_ATTRIBUTE_FORMAT(3, 4) void ggml_abort(const char *file, int line, const char *format, ...);

// `ggml_set_name` with a `printf` format.
GGML_ATTRIBUTE_FORMAT(2, 3) struct ggml_tensor *ggml_format_name(struct ggml_tensor *tensor, const char *format, ...);

@FUNCTIONS@

#ifdef __cplusplus
}
#endif
