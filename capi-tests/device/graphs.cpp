// Operators, weight types and fused kernels on a device, against the CPU.
#include "../support/device_graphs.h"

#include <regex>

static Tests tests;

static void add(const std::string & name, double tolerance, const Build & build) {
    tests.push_back({name, [=] { CHECK(near(compute(name, build, false), compute(name, build, true), tolerance)); }});
}

static void add_types() {
    for (int number = 0; number < GGML_TYPE_COUNT; number++) {
        const ggml_type type = ggml_type(number);
        const bool is_weight = ggml_type_size(type) && ggml_get_type_traits(type)->to_float;
        if (!is_weight || type == GGML_TYPE_Q8_1 || type == GGML_TYPE_Q8_K) continue;
        const std::string name = std::string("type ") + ggml_type_name(type);
        add(name + " get_rows", 1e-6, [=] { return OP(get_rows, any({512, 3}, type), listed({2, 0})); });
        add(name + " in decode", INT8_ERROR, [=] { return OP(mul_mat, any({768, 21}, type), any({768})); });
        add(name + " in prefill", INT8_ERROR, [=] { return OP(mul_mat, any({512, 70}, type), any({512, 19})); });
    }
    for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_F8_E4M3, GGML_TYPE_Q4_0, GGML_TYPE_Q4_1,
                                 GGML_TYPE_Q5_0, GGML_TYPE_Q5_1, GGML_TYPE_Q8_0, GGML_TYPE_IQ4_NL}) {
        add(std::string("KV cache of ") + ggml_type_name(type), EXACT,
            [=] { return OP(set_rows, any({64, 6}, type), any({64, 3}), listed({4, 0, 5})); });
    }
    add("KV cache of values halfway between two codes", EXACT, [] {
        ggml_tensor * sixths = filled(GGML_TYPE_F32, {64, 3}, [](float value) { return 0.7f * std::round(6 * value); });
        return OP(set_rows, any({64, 6}, GGML_TYPE_Q8_0), sixths, listed({4, 0, 5}));
    });
}

static void add_mul_mat() {
    for (const int n_tokens : {1, 3, 8, 9, 70}) {
        const std::string count = ", " + std::to_string(n_tokens) + " tokens";
        add("mul_mat of odd rows" + count, F16_ERROR, [=] { return OP(mul_mat, any({45, 67, 2}, GGML_TYPE_F16), any({45, n_tokens, 4})); });
        add("mul_mat_id" + count, INT8_ERROR, [=] {
            return OP(mul_mat_id, any({64, 70, 5}, GGML_TYPE_Q4_0), any({64, 1, n_tokens}),
                      filled(GGML_TYPE_I32, {3, n_tokens}, [](float value) { return std::floor(3 * value + 2); }));
        });
    }
    add("mul_mat in large tiles", INT8_ERROR, [] { return OP(mul_mat, any({96, 130}, GGML_TYPE_Q4_1), any({96, 130, 16})); });
    add("mul_mat of f16 in large tiles", F16_ERROR, [] { return OP(mul_mat, any({32, 130}, GGML_TYPE_F16), any({32, 130, 16})); });
    add("mul_mat beyond the range of f16", INT8_ERROR,
        [] { return OP(mul_mat, any({64, 9}, GGML_TYPE_Q8_0), OP(scale, any({64, 12}), 1e6f)); });
}

static ggml_tensor * flash_attn(int n_tokens, int n_kv, int head_dim_k, int head_dim_v, ggml_type type) {
    ggml_tensor * mask = filled(GGML_TYPE_F16, {n_kv, n_tokens}, [](float value) { return value < 0 ? -INFINITY : value; });
    ggml_tensor * result = OP(flash_attn_ext, any({head_dim_k, n_tokens, 4}), any({head_dim_k, n_kv, 2}, type),
                              any({head_dim_v, n_kv, 2}, type), mask, 0.1f, 0.f, 0.f);
    ggml_flash_attn_ext_add_sinks(result, any({4}));
    return result;
}

static void add_long_rows() {
    add("flash_attn in KV splits", F16_ERROR, [] { return flash_attn(1, 700, 64, 64, GGML_TYPE_F16); });
    add("flash_attn in prefill", F16_ERROR, [] { return flash_attn(37, 150, 72, 40, GGML_TYPE_F16); });
    add("flash_attn with long heads", F16_ERROR, [] { return flash_attn(20, 70, 128, 128, GGML_TYPE_F16); });
    add("flash_attn for MLA", F16_ERROR, [] { return flash_attn(9, 70, 576, 512, GGML_TYPE_F16); });
    add("flash_attn on a quantized KV cache", INT8_ERROR, [] { return flash_attn(2, 150, 64, 64, GGML_TYPE_Q8_0); });
    add("vocabulary softmax", EXACT, [] { return OP(cumsum, OP(soft_max, any({20000, 2}))); });
    add("vocabulary argmax", 0, [] { return OP(argmax, any({20000, 2})); });
    add("vocabulary argsort", 0, [] { return OP(argsort, any({9000, 2}), GGML_SORT_ORDER_ASC); });
    add("vocabulary top 40", 0, [] { return OP(top_k, any({20000, 2}), 40); });
    add("vocabulary top 3000", 0, [] { return OP(top_k, any({9000}), 3000); });
}

static ggml_tensor * routed(int n_tokens, ggml_tensor * (*gate)(ggml_context *, ggml_tensor *), bool has_selection_bias) {
    ggml_tensor * scores = gate(c, OP(neg, any({20, n_tokens})));
    ggml_tensor * ids = OP(argsort_top_k, has_selection_bias ? OP(add, scores, any({20})) : scores, 4);
    ggml_tensor * weights = OP(reshape_2d, OP(get_rows, OP(reshape_3d, scores, 1, 20, n_tokens), ids), 4, n_tokens);
    weights = OP(scale, OP(div, weights, OP(clamp, OP(sum_rows, weights), 1e-4f, INFINITY)), 2.5f);
    return OP(mul, weights, OP(cast, OP(cont, ids), GGML_TYPE_F32));
}

static void add_fusions() {
    for (const int n_tokens : {1, 12}) {
        const std::string count = ", " + std::to_string(n_tokens) + " tokens";
        add("fused feed-forward" + count, 2 * INT8_ERROR, [=] {
            const auto weights = [](Shape shape) { return any(shape, GGML_TYPE_Q8_0); };
            ggml_tensor * residual = OP(neg, any({64, n_tokens}));
            ggml_tensor * x = OP(add, OP(mul, OP(rms_norm, residual, 1e-5f), any({64})), any({64}));
            ggml_tensor * hidden = OP(swiglu_split, OP(mul_mat, weights({64, 96}), x), OP(mul_mat, weights({64, 96}), x));
            return OP(add, OP(scale, OP(mul_mat, weights({96, 64}), hidden), 0.001f), residual);
        });
        add("fused routing by softmax" + count, EXACT, [=] { return routed(n_tokens, ggml_soft_max, false); });
        add("fused routing by sigmoid" + count, EXACT, [=] { return routed(n_tokens, ggml_sigmoid, true); });
    }
    add("fused quantization after flash_attn", INT8_ERROR, [] {
        return OP(mul_mat, any({192, 9}, GGML_TYPE_Q4_0), OP(reshape_2d, flash_attn(2, 300, 64, 48, GGML_TYPE_F16), 192, 2));
    });
    add("fused RoPE and KV cache write", F16_ERROR, [] {
        ggml_tensor * keys = OP(reshape_2d, rope(GGML_ROPE_TYPE_NEOX, 16), 72, 5);
        return OP(set_rows, any({72, 9}, GGML_TYPE_F16), keys, listed({8, 0, 3, 4, 1}));
    });
    add("fused chain whose middle is used again", EXACT, [] {
        ggml_tensor * middle = OP(tanh, OP(sqr, any()));
        return OP(mul, OP(exp, OP(neg, middle)), middle);
    });
    add("fused sum of many terms", EXACT, [] {
        ggml_tensor * sum = any();
        for (int term = 0; term < 12; term++) sum = OP(add, sum, any({37, 1, 3}));
        return sum;
    });
}

int main(int argc, char ** argv) {
    const std::regex for_training("^(?!rope|silu|sigmoid).*_back$|^opt_step|^cross_entropy");
    for (const auto & [name, build] : cases) {
        if (!std::regex_search(name, for_training)) add(std::string("operator ") + name, F16_ERROR, build);
    }
    add_types();
    add_mul_mat();
    add_long_rows();
    add_fusions();
    return run_tests(tests, argc, argv);
}
