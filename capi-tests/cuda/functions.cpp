// ggml-cuda.h, on the mock driver of kernels/emulator, which has two GPUs.
#include "../support/mock_cuda.h"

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
    const int & launches = *static_cast<int *>(of_mock("mock_graph_launches"));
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

// What a child process prints: the log, the count of devices, and what it has found of the first.
static int report() {
    printf("%d devices", ggml_backend_cuda_get_device_count());
    size_t free, total;
    ggml_backend_cuda_get_device_memory(0, &free, &total);
    if (free > 0) printf(", with free memory");
    if (launches_with("#define USES_TENSOR_CORES") > 0) printf(", with tensor cores");
    return 0;
}

static std::string report_under(const std::string & variables) {
    return output_under(variables, "--report");
}

static void no_nvrtc() {
    const std::string text = report_under("GUANACO_NVRTC=./missing");
    CHECK(text.find("CUDA is not used: NVRTC is missing: run `pip install nvidia-cuda-nvrtc`") == 0);
    CHECK(text.substr(text.find('\n')) == "\n0 devices");
}

static void old_gpus() {
    for (const std::string variables : {"MOCK_CUDA_CAPABILITY=70", "MOCK_CUDA_CAPABILITY=61 GUANACO_NVRTC=./missing"}) {
        CHECK(contains(report_under(variables), "`pip install nvidia-cuda-nvrtc-cu12`, or install the CUDA 12 toolkit\n0 devices"));
    }
    CHECK(contains(report_under("MOCK_CUDA_CAPABILITY=52"), "the kernels need 6.1\n0 devices"));
}

static void nvrtc_of_pip_and_conda() {
    const std::pair<std::string, std::string> places[] = {
        {"VIRTUAL_ENV", "lib/python3.12/site-packages/nvidia/cu13/lib"}, {"CONDA_PREFIX", "lib"}};
    for (const auto & [variable, folder] : places) {
        const auto prefix = std::filesystem::absolute(variable);
        std::filesystem::create_directories(prefix / folder);
        std::filesystem::create_symlink(getenv("GUANACO_NVRTC"), prefix / folder / "libnvrtc.so.13");
        CHECK(contains(report_under("GUANACO_NVRTC= " + variable + "='" + prefix.string() + "'"), "2 devices"));
    }
}

// With no kernel cache, the self-test runs what the device has.
static void gtx_16() {
    const std::string turing = "GUANACO_KERNEL_CACHE= MOCK_CUDA_CAPABILITY=75 MOCK_CUDA_NAME=";
    CHECK(contains(report_under(turing + "'NVIDIA GeForce RTX 2060'"), "with tensor cores"));
    const std::string text = report_under(turing + "'NVIDIA GeForce GTX 1660 Ti'");
    CHECK(contains(text, "2 devices") && !contains(text, "with tensor cores"));
}

int main(int argc, char ** argv) {
    if (argc > 1 && argv[1] == std::string("--report")) return report();
    setenv("GGML_CUDA_P2P", "1", true);
    return run_tests({
        {"device properties", device_properties},
        {"a replay is one launch", a_replay_is_one_launch},
        {"peer copy", peer_copy},
        {"allreduce", allreduce},
        {"registered memory", registered_memory},
        {"no NVRTC", no_nvrtc},
        {"old GPUs", old_gpus},
        {"NVRTC of pip and conda", nvrtc_of_pip_and_conda},
        {"GTX 16", gtx_16},
        {"integrated GPU", [] { CHECK(contains(report_under("MOCK_CUDA_INTEGRATED=1"), "with free memory")); }},
    }, argc, argv);
}
