// Computing one graph on the device under test, or on the CPU.
#pragma once

#include "device.h"
#include "operators.h"

// The CPU quantizes activations to int8 for quantized weights, and the device may round them to f16.
constexpr double EXACT = 1e-4, F16_ERROR = 2e-3, INT8_ERROR = 0.02;

using Build = std::function<ggml_tensor *()>;

inline Floats as_floats(const ggml_tensor * shape, const void * data) {
    Floats values(ggml_nelements(shape));
    if (shape->type == GGML_TYPE_F32) std::copy_n(static_cast<const float *>(data), values.size(), values.begin());
    else if (shape->type == GGML_TYPE_I32) std::copy_n(static_cast<const int *>(data), values.size(), values.begin());
    else if (shape->type == GGML_TYPE_I64) std::copy_n(static_cast<const int64_t *>(data), values.size(), values.begin());
    else ggml_get_type_traits(shape->type)->to_float(data, values.data(), values.size());
    return values;
}

// The graph goes through the scheduler, so that results take the memory of operands as they do in a model.
inline Floats compute(const std::string & seed, const Build & build, bool on_device) {
    static const ggml_backend_ptr gpu = open_backend(), cpu(ggml_backend_cpu_init());
    const ggml_context_ptr context(c = ggml_init({256 << 20, nullptr, false}));
    random_value = Random(seed);
    ggml_tensor * result = build();
    if (!ggml_is_contiguous(result)) result = ggml_cont(c, result);
    ggml_set_output(result);
    ggml_cgraph * graph = ggml_new_graph(c);
    ggml_build_forward_expand(graph, result);
    if (!on_device) {
        CHECK(ggml_graph_compute_with_ctx(c, graph, 2) == GGML_STATUS_SUCCESS);
        return as_floats(result, result->data);
    }

    ggml_backend_t backends[] = {gpu.get(), cpu.get()};
    const ggml_backend_sched_ptr scheduler(ggml_backend_sched_new(backends, nullptr, 2, 2048, false, true));
    std::map<ggml_tensor *, void *> operands;
    for (ggml_tensor * tensor = ggml_get_first_tensor(c); tensor; tensor = ggml_get_next_tensor(c, tensor)) {
        if (tensor->op == GGML_OP_NONE && !tensor->view_src) {
            operands[tensor] = tensor->data;
            ggml_set_input(tensor);
        }
        CHECK(ggml_backend_supports_op(gpu.get(), tensor));
        ggml_backend_sched_set_tensor_backend(scheduler.get(), tensor, gpu.get());
        tensor->data = nullptr;
    }
    CHECK(ggml_backend_sched_alloc_graph(scheduler.get(), graph));
    for (const auto & [tensor, data] : operands) {
        if (tensor->buffer) ggml_backend_tensor_set(tensor, data, 0, ggml_nbytes(tensor));
    }
    CHECK(ggml_backend_sched_graph_compute(scheduler.get(), graph) == GGML_STATUS_SUCCESS);
    std::vector<char> bytes(ggml_nbytes(result));
    ggml_backend_tensor_get(result, bytes.data(), 0, bytes.size());
    return as_floats(result, bytes.data());
}
