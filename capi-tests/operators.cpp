// Every operator on the CPU, against what llama.cpp computes from the same operands.
#include "support/operators.h"

static const Recorded RECORDED = {
#include "recorded/operators.inc"
};

static void compute(const std::string & name, ggml_tensor * (*build)()) {
    const ggml_context_ptr context(c = ggml_init({64 << 20, nullptr, false}));
    random_value = Random(name);
    ggml_tensor * result = build();
    ggml_cgraph * graph = ggml_new_graph(c);
    ggml_build_forward_expand(graph, result);
    CHECK(ggml_graph_compute_with_ctx(c, graph, 2) == GGML_STATUS_SUCCESS);

    Floats values;
    for (int at = 0; at < ggml_nelements(result); at++) {
        values.push_back(result->type == GGML_TYPE_I64 ? static_cast<int64_t *>(result->data)[at]
              : ggml_get_f32_1d(result, at));
    }
    expect_recorded(RECORDED, name, values, 1e-3);
}

int main(int argc, char ** argv) {
    Tests tests;
    for (const auto & [name, build] : cases) {
        tests.push_back({name, [name = name, build = build] { compute(name, build); }});
    }
    return run_tests(tests, argc, argv);
}
