// A small graph for each operator, on seeded operands.
#pragma once

#include "check.h"

#include <ggml-cpp.h>
#include <ggml-cpu.h>

using Shape = std::array<int64_t, 4>;

static ggml_context * c;
inline Random random_value("operators");

inline ggml_tensor * filled(ggml_type type, Shape shape, const std::function<float(float)> & from_random) {
    for (int64_t & length : shape) length = std::max<int64_t>(length, 1);
    ggml_tensor * tensor = ggml_new_tensor(c, type, 4, shape.data());
    Floats values(ggml_nelements(tensor));
    for (float & value : values) value = from_random(random_value());
    if (type == GGML_TYPE_I32) {
        std::copy(values.begin(), values.end(), static_cast<int *>(tensor->data));
    } else {
        const Floats importance(shape[0], 1);
        const float * weights = ggml_quantize_requires_imatrix(type) ? importance.data() : nullptr;
        ggml_quantize_chunk(type, values.data(), tensor->data, 0, ggml_nrows(tensor), shape[0], weights);
    }
    return tensor;
}

inline ggml_tensor * any(Shape shape = {37, 5, 3, 2}, ggml_type type = GGML_TYPE_F32) {
    return filled(type, shape, [](float value) { return 2 * value; });
}

inline ggml_tensor * positive(Shape shape = {37, 5, 3, 2}) {
    return filled(GGML_TYPE_F32, shape, [](float value) { return 0.6f + 0.35f * value; });
}

inline ggml_tensor * below(int limit, Shape shape) {
    return filled(GGML_TYPE_I32, shape, [=](float value) { return (value + 1) / 2 * limit; });
}

inline ggml_tensor * listed(const std::vector<int> & ids, int rows = 1) {
    ggml_tensor * tensor = ggml_new_tensor_2d(c, GGML_TYPE_I32, ids.size() / rows, rows);
    std::copy(ids.begin(), ids.end(), static_cast<int *>(tensor->data));
    return tensor;
}

// A function that takes the operands in order, whatever order the compiler evaluates arguments in.
template <typename Function, typename... Operands> struct InOrder {
    ggml_tensor * result;
    InOrder(Function function, Operands... operands) : result(function(c, operands...)) {}
};
#define OP(function, ...) InOrder{ggml_##function, __VA_ARGS__}.result
#define CASE(name, ...) {name, [] { return __VA_ARGS__; }}
#define PLAIN(function, ...) CASE(#function, OP(function, __VA_ARGS__))

inline int sections[4] = {3, 2, 2, 1};
inline int64_t image_shape[4] = {7, 6, 3, 2};
inline const Shape heads = {32, 2, 6};

inline ggml_tensor * rope(int mode, int n_dims) {
    if (mode < GGML_ROPE_TYPE_MROPE) {
        return OP(rope_ext, any({24, 3, 5}), below(900, {5}), positive({12}), n_dims, mode, 64, 1e4f, 0.25f, 0.7f,
              1.1f, 32.f, 1.f);
    }
    return OP(rope_multi, any({16, 3, 5}), below(900, {20}), nullptr, n_dims, sections, mode, 64, 1e4f, 1.f, 0.f, 1.f,
          32.f, 1.f);
}

inline ggml_tensor * trained(ggml_tensor * weights) {
    ggml_set_param(weights);
    return weights;
}

inline const std::vector<std::pair<const char *, ggml_tensor * (*)()>> cases = {
    PLAIN(add, any(), any({37, 1, 3})),
    PLAIN(sub, any({36, 5}), any({4, 5})),
    PLAIN(mul, any({5000, 2}), any({1, 2})),
    PLAIN(div, any(), positive()),
    CASE("add of halves", OP(add, any({37, 5}, GGML_TYPE_F16), any({37}))),
    PLAIN(add_id, any({9, 2, 2}), any({9, 4}), listed({3, -1, 0, 2}, 2)),
    PLAIN(acc, any({9, 6}), any({4, 3}), size_t(72), size_t(216), size_t(216), size_t(8)),
    PLAIN(set, any({9, 6}), any({4, 3}), size_t(72), size_t(216), size_t(216), size_t(8)),
    PLAIN(sqr, any()), PLAIN(sqrt, positive()), PLAIN(log, positive()), PLAIN(sin, any()), PLAIN(cos, any()),
    PLAIN(abs, any()), PLAIN(sgn, any()), PLAIN(neg, any()), PLAIN(step, any()), PLAIN(tanh, any()),
    PLAIN(elu, any()), PLAIN(relu, any()), PLAIN(sigmoid, any()), PLAIN(silu, any()), PLAIN(exp, any()),
    PLAIN(gelu, any()), PLAIN(gelu_erf, any()), PLAIN(gelu_quick, any()), PLAIN(expm1, any()), PLAIN(softplus, any()),
    PLAIN(hardswish, any()), PLAIN(hardsigmoid, any()),
    PLAIN(floor, any()), PLAIN(ceil, any()), PLAIN(round, any()), PLAIN(trunc, any()),
    PLAIN(xielu, any(), 0.8f, 0.6f, 0.5f, -0.1f),
    PLAIN(leaky_relu, any(), 0.1f, false),
    PLAIN(scale_bias, any(), 1.5f, -0.25f),
    PLAIN(clamp, any(), -0.5f, 1.f),
    PLAIN(fill, any(), 3.f),
    PLAIN(reglu, any({38, 5})), PLAIN(geglu, any({38, 5})), PLAIN(swiglu_swapped, any({38, 5})),
    PLAIN(geglu_erf_split, any(), any()), PLAIN(geglu_quick_split, any(), any()),
    PLAIN(swiglu_oai, any(), any(), 1.702f, 1.f), PLAIN(swiglu_clamp, any(), any(), 1.f),

    PLAIN(norm, any(), 0.1f), PLAIN(rms_norm, any(), 0.1f), PLAIN(l2_norm, any(), 0.1f),
    PLAIN(group_norm, any({5, 4, 5, 2}), 2, 0.1f),
    PLAIN(soft_max_ext, any(), any({37, 5}, GGML_TYPE_F16), 0.5f, 8.f),
    PLAIN(sum, positive()), PLAIN(sum_rows, any()), PLAIN(mean, any()), PLAIN(cumsum, any()),
    PLAIN(count_equal, below(3, {20, 4}), below(3, {20, 4})),
    PLAIN(argmax, any({37, 9})), PLAIN(argsort, any(), GGML_SORT_ORDER_DESC), PLAIN(top_k, any(), 5),

    CASE("transposed copy", OP(cont, OP(transpose, any({70, 33, 2})))),
    CASE("copy to another shape", OP(cpy, OP(transpose, any({6, 10})), OP(transpose, any({15, 4}, GGML_TYPE_F16)))),
    CASE("through Q8_0", OP(cast, OP(cast, any({64, 3}), GGML_TYPE_Q8_0), GGML_TYPE_F32)),
    PLAIN(concat, any(), any({37, 2, 3, 2}), 1),
    PLAIN(repeat_4d, any({3, 2}), 21, 4, 2, 1),
    PLAIN(get_rows, any({9, 6, 2}, GGML_TYPE_F16), below(6, {4, 2})),
    PLAIN(set_rows, any({9, 6}, GGML_TYPE_F16), any({9, 3}), listed({4, 0, 5})),
    PLAIN(win_part, any({3, 5, 7}), 3), PLAIN(win_unpart, any({3, 3, 3, 6}), 5, 7, 3),
    PLAIN(pad_ext, any(), 1, 2, 0, 1, 2, 0, 0, 1), PLAIN(pad_ext_circular, any(), 1, 2, 0, 1, 2, 0, 0, 1),
    PLAIN(pad_reflect_1d, any(), 3, 2), PLAIN(roll, any(), 3, -2, 1, 0),

    CASE("rope", rope(GGML_ROPE_TYPE_NORMAL, 24)), CASE("rope neox", rope(GGML_ROPE_TYPE_NEOX, 16)),
    CASE("rope mrope", rope(GGML_ROPE_TYPE_MROPE, 16)), CASE("rope imrope", rope(GGML_ROPE_TYPE_IMROPE, 16)),
    CASE("rope vision", rope(GGML_ROPE_TYPE_VISION, 8)),
    PLAIN(rope_ext_back, any({24, 3, 5}), below(900, {5}), nullptr, 24, 0, 64, 1e4f, 1.f, 0.f, 1.f, 32.f, 1.f),
    PLAIN(arange, 1.f, 9.f, 0.75f), PLAIN(timestep_embedding, positive({4}), 11, 100),
    PLAIN(get_rel_pos, any({4, 5}, GGML_TYPE_F16), 3, 3),
    PLAIN(add_rel_pos, any({9, 6, 2}), any({3, 3, 2, 2}), any({3, 3, 2, 2})),

    PLAIN(mul_mat, any({37, 5, 3}), any({37, 4, 6, 2})),
    PLAIN(mul_mat_id, any({37, 5, 4}), any({37, 1, 2}), listed({3, -1, 0, 2}, 2)),
    PLAIN(out_prod, any({7, 5, 2}), any({6, 5, 4})),
    PLAIN(tri, any({6, 6, 2}), GGML_TRI_TYPE_LOWER), PLAIN(diag, any({6, 1, 2})),
    PLAIN(solve_tri, positive({5, 5, 2}), any({3, 5, 2}), true, true, false),
    PLAIN(flash_attn_ext, any({32, 3, 4}), any({32, 200, 2}, GGML_TYPE_F16), any({32, 200, 2}, GGML_TYPE_F16),
          any({200, 3}, GGML_TYPE_F16), 0.2f, 8.f, 5.f),

    PLAIN(im2col, any({3, 2, 3, 4}), any({7, 6, 3, 2}), 2, 1, 1, 0, 1, 2, true, GGML_TYPE_F32),
    PLAIN(im2col_back, any({18, 4, 4, 2}), any({3, 2, 3, 4}), image_shape, 2, 1, 1, 0, 1, 2, true),
    PLAIN(im2col_3d, any({2, 2, 2, 6}), any({5, 4, 3, 6}), 3, 2, 1, 1, 1, 0, 1, 1, 2, 1, GGML_TYPE_F32),
    PLAIN(col2im_1d, any({12, 5}), 2, 3, 1),
    PLAIN(conv_2d_direct, any({3, 2, 3, 4}), any({7, 6, 3, 2}), 2, 1, 1, 0, 1, 2),
    PLAIN(conv_3d_direct, any({2, 2, 2, 6}), any({5, 4, 3, 6}), 2, 1, 1, 1, 0, 1, 1, 2, 1, 3, 2, 2),
    PLAIN(conv_2d_dw_direct, any({3, 2, 1, 3}), any({7, 6, 3, 2}), 2, 1, 1, 0, 1, 2),
    PLAIN(conv_transpose_1d, any({3, 4, 5}), any({6, 5}), 2, 0, 1),
    PLAIN(conv_transpose_2d_p0, any({3, 2, 4, 5}), any({6, 4, 5, 2}), 2),
    PLAIN(pool_1d, any(), GGML_OP_POOL_AVG, 3, 2, 1),
    PLAIN(pool_2d, any(), GGML_OP_POOL_AVG, 3, 2, 2, 1, 1.f, 0.f),
    PLAIN(pool_2d_back, any({4, 5, 3}), any({7, 6, 3}), GGML_OP_POOL_MAX, 3, 2, 2, 1, 1.f, 0.f),
    CASE("nearest", OP(interpolate, any(), 50, 7, 6, 2, GGML_SCALE_MODE_NEAREST)),
    CASE("bilinear", OP(interpolate, any(), 50, 7, 3, 2,
          GGML_SCALE_MODE_BILINEAR | int(GGML_SCALE_FLAG_ALIGN_CORNERS))),
    CASE("antialiased", OP(interpolate, any(), 11, 3, 3, 2, GGML_SCALE_MODE_BILINEAR | int(GGML_SCALE_FLAG_ANTIALIAS))),
    CASE("bicubic", OP(interpolate, any(), 50, 7, 3, 2, GGML_SCALE_MODE_BICUBIC)),

    PLAIN(ssm_conv, any({9, 70, 2}), any({4, 70})),
    PLAIN(ssm_scan, any({16, 3, 4, 3}), any({3, 4, 5, 2}), any({4, 5, 2}), OP(neg, positive({1, 4})), any({16, 2, 5,
          2}),
          any({16, 2, 5, 2}), listed({2, 0}), 3),
    PLAIN(rwkv_wkv6, any(heads), any(heads), any(heads), any({32, 2}), positive(heads), any({2048, 2})),
    PLAIN(gated_linear_attn, any(heads), any(heads), any(heads), positive(heads), any({2048, 2}), 0.2f),
    PLAIN(rwkv_wkv7, any({64, 1, 4}), positive({64, 1, 4}), any({64, 1, 4}), any({64, 1, 4}),
          OP(l2_norm, any({64, 1, 4}), 0.f), OP(l2_norm, any({64, 1, 4}), 0.f), any({4096, 2})),
    PLAIN(gated_delta_net, any({8, 2, 5, 2}), OP(l2_norm, any({8, 2, 5, 2}), 0.f), any({8, 4, 5, 2}),
          OP(neg, positive({8, 4, 5, 2})), positive({1, 4, 5, 2}), any({8, 8, 4, 2}), 2),
    PLAIN(dsv4_hc_comb, any({24, 3}), any({3}), any({24}), 1e-3f, 3),
    PLAIN(dsv4_hc_pre, any({9, 4, 3}), any({4, 3})),
    PLAIN(dsv4_hc_pre_gated, any({9, 4, 3}), any({9, 4, 3}), 0.5f),
    PLAIN(dsv4_hc_post, any({9, 3}), any({9, 4, 3}), any({4, 3}), any({4, 4, 3})),
    PLAIN(lightning_indexer, any({16, 3, 2}), any({16, 1, 70}, GGML_TYPE_F16), any({3, 2}), any({70, 2},
          GGML_TYPE_F16)),
    CASE("top_k_mask", OP(exp, OP(top_k_mask, any({12, 2}), listed({0, 2, 1, -1}, 2), nullptr, below(12, {2, 3}),
          listed({7, 11}, 2)))),

    PLAIN(cross_entropy_loss, any(), positive()),
    PLAIN(cross_entropy_loss_back, positive({1}), any(), positive()),
    PLAIN(silu_back, any(), any()), PLAIN(sigmoid_back, any(), any()), PLAIN(rms_norm_back, any(), any(), 0.1f),
    PLAIN(soft_max_ext_back, any(), positive(), 0.5f, 0.f),
    PLAIN(repeat_back, any({6, 4, 2}), any({3, 2})),
    PLAIN(get_rows_back, any({9, 4}), listed({2, 0, 2, 4}), any({9, 6})),
    PLAIN(opt_step_adamw, trained(any()), any(), any(), positive(), positive({7})),
    PLAIN(opt_step_sgd, trained(any()), any(), positive({2})),
};
