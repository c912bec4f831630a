// ggml-cuda.h, on the mock driver of kernels/emulator, which has two GPUs.
#include "../support/check.h"

#include <dlfcn.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <ggml-cuda.h>

// A backend, with two tensors on its GPU.
struct Gpu {
    ggml_backend_ptr backend;
    ggml_context_ptr context{ggml_init({1 << 20, nullptr, true})};
    ggml_tensor * terms = ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, 3);
    ggml_tensor * result = ggml_sum(context.get(), ggml_cumsum(context.get(), terms));
    ggml_backend_buffer_ptr buffer;

    Gpu(int index, const Floats & values)
        : backend(ggml_backend_cuda_init(index)),
          buffer(ggml_backend_alloc_ctx_tensors_from_buft(context.get(), ggml_backend_cuda_buffer_type(index))) {
        CHECK(backend && buffer);
        ggml_backend_tensor_set(terms, values.data(), 0, ggml_nbytes(terms));
    }

    Floats read(const ggml_tensor * tensor) const {
        Floats values(ggml_nelements(tensor));
        ggml_backend_synchronize(backend.get());
        ggml_backend_tensor_get(tensor, values.data(), 0, ggml_nbytes(tensor));
        return values;
    }
};

static void device_properties() {
    CHECK(ggml_backend_cuda_get_device_count() == 2 && ggml_backend_cuda_reg() == ggml_backend_reg_by_name(GGML_CUDA_NAME));
    char name[32];
    ggml_backend_cuda_get_device_description(1, name, sizeof name);
    CHECK(name == std::string("Mock GPU 1"));
    size_t free, total;
    ggml_backend_cuda_get_device_memory(1, &free, &total);
    CHECK(free > 0 && free <= total);
    ggml_backend_dev_props props;
    ggml_backend_dev_get_props(ggml_backend_dev_by_name("CUDA1"), &props);
    CHECK(props.device_id == std::string("0000:0b:00.0"));
    CHECK(ggml_backend_buft_name(ggml_backend_cuda_host_buffer_type()) == std::string("CUDA_Host"));
    CHECK(ggml_backend_is_cuda(Gpu(0, {1, 2, 3}).backend.get()));
    CHECK(!ggml_backend_is_cuda(ggml_backend_ptr(ggml_backend_cpu_init()).get()) && !ggml_backend_is_cuda(nullptr));
    CHECK(!ggml_backend_cuda_init(2) && !ggml_backend_cuda_init(-1) && !ggml_backend_cuda_buffer_type(2));
}

static void a_replay_is_one_launch() {
    const int & launches = *static_cast<int *>(dlsym(dlopen("libcuda.so", RTLD_NOW), "mock_graph_launches"));
    const Gpu gpu(0, {1, 2, 3});
    ggml_cgraph * graph = ggml_new_graph(gpu.context.get());
    ggml_build_forward_expand(graph, gpu.result);
    const int before = launches;
    for (int run = 0; run < 3; run++) {
        const float first = run;
        ggml_backend_tensor_set(gpu.terms, &first, 0, sizeof first);
        CHECK(ggml_backend_graph_compute(gpu.backend.get(), graph) == GGML_STATUS_SUCCESS);
        CHECK(gpu.read(gpu.result) == Floats{3 * first + 7} && launches == before + run);
    }
}

static void peer_copy() {
    const Gpu from(0, {1, 2, 3}), to(1, {0, 0, 0});
    const Floats later = {4, 5, 6};
    ggml_backend_tensor_copy_async(from.backend.get(), to.backend.get(), from.terms, to.terms);
    ggml_backend_tensor_set_async(from.backend.get(), from.terms, later.data(), 0, ggml_nbytes(from.terms));
    CHECK(to.read(to.terms) == Floats{1, 2, 3} && from.read(from.terms) == later);
}

static void allreduce() {
    const Gpu a(0, {1, 2, 3}), b(1, {10, 20, 30});
    ggml_backend_t backends[] = {a.backend.get(), b.backend.get()};
    ggml_tensor * alike[] = {a.terms, b.terms}, * unlike[] = {a.terms, b.result};
    CHECK(!ggml_backend_cuda_allreduce_tensor(backends, unlike, 2));
    CHECK(ggml_backend_cuda_allreduce_tensor(backends, alike, 2));
    CHECK(a.read(a.terms) == Floats{11, 22, 33} && b.read(b.terms) == a.read(a.terms));
}

// The mock does a copy only when it is waited for, so a read that is not staged has not happened at first.
static void registered_memory() {
    const Gpu gpu(0, {1, 2, 3});
    alignas(64) float memory[3] = {};
    CHECK(!ggml_backend_cuda_register_host_buffer(memory, sizeof memory));
    setenv("GGML_CUDA_REGISTER_HOST", "1", true);
    for (int round = 0; round < 2; round++) {
        memory[2] = 0;
        CHECK(ggml_backend_cuda_register_host_buffer(memory, sizeof memory));
        ggml_backend_tensor_get_async(gpu.backend.get(), gpu.terms, memory, 0, sizeof memory);
        CHECK(memory[2] == 0);
        ggml_backend_cuda_unregister_host_buffer(memory);
        CHECK(memory[2] == 3);
    }
}

// What this program prints when it only counts the devices.
static std::string report_under(const std::string & variables, const std::string & program) {
    FILE * child = popen(("ONLY_COUNT=1 " + variables + " '" + program + "' 2>&1").c_str(), "r");
    std::string text(4096, 0);
    text.resize(fread(text.data(), 1, text.size(), child));
    CHECK(pclose(child) == 0);
    return text;
}

int main(int argc, char ** argv) {
    if (getenv("ONLY_COUNT")) return printf("%d devices", ggml_backend_cuda_get_device_count()) < 0;
    setenv("GGML_CUDA_P2P", "1", true);
    return run_tests({
        {"device properties", device_properties},
        {"a replay is one launch", a_replay_is_one_launch},
        {"peer copy", peer_copy},
        {"allreduce", allreduce},
        {"registered memory", registered_memory},
        {"no NVRTC", [&] {
            const std::string text = report_under("GUANACO_NVRTC=./missing", argv[0]);
            CHECK(text.find("CUDA is not used: NVRTC is missing") == 0 && text.substr(text.find('\n')) == "\n0 devices");
        }},
        {"old GPUs", [&] {
            CHECK(report_under("MOCK_CUDA_CAPABILITY=70", argv[0]).find("7.0, which needs NVRTC 12\n0 devices") != std::string::npos);
            CHECK(report_under("MOCK_CUDA_CAPABILITY=52", argv[0]).find("the kernels need 6.1\n0 devices") != std::string::npos);
        }},
    }, argc, argv);
}
