// A device's buffers, copies and events.
#include "../support/device.h"

#include <cstring>
#include <numeric>

// Tensors of `len` floats in one buffer.
struct Tensors {
    ggml_context_ptr context{ggml_init({1 << 20, nullptr, true})};
    ggml_tensor * a;
    ggml_tensor * b;
    ggml_backend_buffer_ptr buffer;

    explicit Tensors(size_t len, ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(device()))
        : a(ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, len)), b(ggml_dup_tensor(context.get(), a)),
          buffer(ggml_backend_alloc_ctx_tensors_from_buft(context.get(), type)) {
        CHECK(buffer);
    }

    // A graph that adds `source` to `b`.
    ggml_cgraph * adding(ggml_tensor * source) const {
        ggml_tensor * sum = ggml_add_inplace(context.get(), b, source);
        CHECK(ggml_backend_view_init(sum) == GGML_STATUS_SUCCESS);
        ggml_cgraph * graph = ggml_new_graph_custom(context.get(), 8, false);
        ggml_build_forward_expand(graph, sum);
        return graph;
    }
};

static Floats counting(size_t len, float factor = 1) {
    Floats values(len);
    for (size_t at = 0; at < len; at++) values[at] = factor * (at % 9973);
    return values;
}

static Floats contents(const ggml_tensor * tensor) {
    Floats values(ggml_nelements(tensor));
    ggml_backend_tensor_get(tensor, values.data(), 0, ggml_nbytes(tensor));
    return values;
}

static void set(ggml_tensor * tensor, const Floats & values) {
    ggml_backend_tensor_set(tensor, values.data(), 0, ggml_nbytes(tensor));
}

static void figures() {
    ggml_backend_dev_props props;
    ggml_backend_dev_get_props(device(), &props);
    CHECK(props.memory_free > 0 && props.memory_free <= props.memory_total && strlen(props.description) > 0);
    CHECK(props.caps.async && props.caps.events);
    CHECK(props.caps.host_buffer == (ggml_backend_dev_host_buffer_type(device()) != nullptr));
}

// Each tensor is larger than the staging memory, and than the 128 MiB that one of Vulkan's bindings may hold.
static void large_tensors() {
    const size_t len = (136 << 20) / sizeof(float);
    const Tensors tensors(len);
    ggml_backend_buffer_clear(tensors.buffer.get(), 0);
    set(tensors.a, counting(len));
    CHECK(ggml_backend_graph_compute(open_backend().get(), tensors.adding(tensors.a)) == GGML_STATUS_SUCCESS);
    CHECK(contents(tensors.b) == counting(len));
}

static void odd_ranges() {
    const Tensors tensors(5);
    ggml_backend_buffer_clear(tensors.buffer.get(), '.');
    ggml_backend_tensor_memset(tensors.a, '#', 1, 6);
    ggml_backend_tensor_set(tensors.a, "abc", 9, 3);
    ggml_backend_tensor_copy(tensors.a, tensors.b);
    std::string found(13, ' ');
    ggml_backend_tensor_get(tensors.b, found.data(), 0, found.size());
    CHECK(found == ".######..abc.");
}

static void queued_work_keeps_its_order() {
    // Metal has no pinned memory.
    const ggml_backend_buffer_type_t host = ggml_backend_dev_host_buffer_type(device());
    const Tensors on_device(1000), pinned(1000, host ? host : ggml_backend_cpu_buffer_type());
    const auto backend = open_backend();
    const size_t size = ggml_nbytes(pinned.a);
    const Floats pageable = counting(1000, 10);
    CHECK(ggml_backend_buffer_is_host(pinned.buffer.get()));
    set(pinned.a, counting(1000));
    set(on_device.b, counting(1000, 100));
    ggml_cgraph * graph = on_device.adding(on_device.a);
    for (const void * terms : {static_cast<const void *>(pinned.a->data), static_cast<const void *>(pageable.data())}) {
        ggml_backend_tensor_set_async(backend.get(), on_device.a, terms, 0, size);
        for (int replay = 0; replay < 2; replay++) CHECK(ggml_backend_graph_compute_async(backend.get(), graph) == GGML_STATUS_SUCCESS);
    }
    ggml_backend_tensor_get_async(backend.get(), on_device.b, pinned.b->data, 0, size);
    const ggml_backend_event_ptr event(ggml_backend_event_new(device()));
    ggml_backend_event_record(event.get(), backend.get());
    ggml_backend_event_synchronize(event.get());
    CHECK(contents(pinned.b) == counting(1000, 122));
}

static void backends_wait_for_each_other() {
    const Tensors first(1 << 18), second(1 << 18);
    const auto sender = open_backend(), receiver = open_backend();
    const ggml_backend_event_ptr event(ggml_backend_event_new(device()));
    set(first.a, counting(1 << 18));
    set(first.b, counting(1 << 18));
    set(second.b, counting(1 << 18, 10));
    ggml_cgraph * counts_up = first.adding(first.a);
    ggml_backend_graph_compute_async(sender.get(), counts_up);
    ggml_backend_tensor_copy_async(sender.get(), receiver.get(), first.b, second.a);
    ggml_backend_graph_compute_async(sender.get(), counts_up);
    ggml_backend_graph_compute_async(receiver.get(), second.adding(second.a));
    ggml_backend_event_record(event.get(), sender.get());
    ggml_backend_event_wait(receiver.get(), event.get());
    CHECK(ggml_backend_graph_compute(receiver.get(), second.adding(first.b)) == GGML_STATUS_SUCCESS);
    CHECK(contents(second.b) == counting(1 << 18, 15));
}

static void imported_memory() {
    Floats memory(3000);
    float * start = memory.data() + (128 - reinterpret_cast<uintptr_t>(memory.data()) % 128) / sizeof(float);
    std::iota(start, start + 2000, 0.f);
    const Tensors sums(2000);
    const ggml_backend_buffer_ptr buffer(ggml_backend_dev_buffer_from_host_ptr(device(), start, 8192, 8192));
    CHECK(buffer);
    ggml_tensor * terms = ggml_dup_tensor(sums.context.get(), sums.a);
    CHECK(ggml_backend_tensor_alloc(buffer.get(), terms, start) == GGML_STATUS_SUCCESS);
    set(sums.b, counting(2000));
    CHECK(ggml_backend_graph_compute(open_backend().get(), sums.adding(terms)) == GGML_STATUS_SUCCESS);
    CHECK(contents(sums.b) == counting(2000, 2));
}

static void failures_are_returned() {
    CHECK(!ggml_backend_buft_alloc_buffer(ggml_backend_dev_buffer_type(device()), size_t(1) << 50));
    CHECK(logged("cannot allocate"));
    const Tensors here(8), elsewhere(8, ggml_backend_cpu_buffer_type());
    const auto backend = open_backend();
    CHECK(ggml_backend_graph_compute(backend.get(), here.adding(elsewhere.a)) == GGML_STATUS_FAILED);
    CHECK(logged("elsewhere"));
    CHECK(ggml_backend_graph_compute(backend.get(), here.adding(here.a)) == GGML_STATUS_SUCCESS);
}

int main(int argc, char ** argv) {
    return run_tests({
        {"figures", figures},
        {"large tensors", large_tensors},
        {"odd ranges", odd_ranges},
        {"queued work keeps its order", queued_work_keeps_its_order},
        {"backends wait for each other", backends_wait_for_each_other},
        {"imported memory", imported_memory},
        {"failures are returned", failures_are_returned},
    }, argc, argv);
}
