// The self-test of the GPU backends, on the mock driver of kernels/emulator. Each run is a process of its own.
#include "../support/mock_cuda.h"

// Two operands of the tensor cores' instruction are swapped.
const std::string WRONG_TENSOR_CORES = "MOCK_CUDA_FAULTY='#define USES_TENSOR_CORES' MOCK_CUDA_OLD='(right).x, (right).y' MOCK_CUDA_NEW='(right).y, (right).x'";
const std::string WRONG_ROPE = "MOCK_CUDA_FAULTY='y * rotation.sine' MOCK_CUDA_OLD='- y * rotation.sine' MOCK_CUDA_NEW='+ y * rotation.sine'";
const std::string FATAL_TENSOR_CORES = "MOCK_CUDA_FAULTY='#define USES_TENSOR_CORES'";

// Whether a device multiplies a batch of activations by an F16 identity matrix correctly.
static bool multiplies_correctly(ggml_backend_dev_t device) {
    const int n = 64;
    const ggml_backend_ptr backend(ggml_backend_dev_init(device, nullptr));
    const ggml_context_ptr context(ggml_init({1 << 20, nullptr, true}));
    ggml_tensor * identity = ggml_new_tensor_2d(context.get(), GGML_TYPE_F16, n, n);
    ggml_tensor * activations = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, n, n);
    ggml_tensor * result = ggml_mul_mat(context.get(), identity, activations);
    const ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors(context.get(), backend.get()));
    std::vector<ggml_fp16_t> ones(n * n);
    for (int at = 0; at < n; at++) ones[at * n + at] = ggml_fp32_to_fp16(1);
    Floats values(n * n), found(n * n);
    std::generate(values.begin(), values.end(), Random("activations"));
    ggml_backend_tensor_set(identity, ones.data(), 0, ggml_nbytes(identity));
    ggml_backend_tensor_set(activations, values.data(), 0, ggml_nbytes(activations));
    ggml_cgraph * graph = ggml_new_graph(context.get());
    ggml_build_forward_expand(graph, result);
    ggml_backend_graph_compute(backend.get(), graph);
    ggml_backend_tensor_get(result, found.data(), 0, ggml_nbytes(result));
    return near(values, found);
}

// What a child process does: it prints the warnings and errors, and what became of the backend.
static int report() {
    ggml_log_set([](ggml_log_level level, const char * text, void *) {
        if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) printf("log: %s", text);
    }, nullptr);
    const bool is_registered = ggml_backend_reg_by_name("CUDA");
    const int replays = *static_cast<int *>(of_mock("mock_graph_launches"));
    puts(replays > 0 ? "tested now" : "not tested");
    puts(!is_registered ? "absent" : multiplies_correctly(ggml_backend_dev_by_name("CUDA0")) ? "right" : "wrong");
    return 0;
}

struct Report {
    std::vector<std::string> log;
    std::string outcome;

    // Whether each of the two GPUs has one line, with these words.
    bool logs(const std::string & words) const {
        return log.size() == 2 && std::all_of(log.begin(), log.end(), [&](auto & line) { return line.find(words) != line.npos; });
    }
};

static Report run(const std::string & cache, const std::string & variables = "") {
    const std::string self = std::filesystem::read_symlink("/proc/self/exe");
    FILE * child = popen((variables + " GUANACO_GPU_VARIANT=shared GUANACO_KERNEL_CACHE=" + cache + " '" + self + "' --report").c_str(), "r");
    Report report;
    for (char line[1000]; fgets(line, sizeof line, child);) {
        if (std::string(line).rfind("log: ", 0) == 0) report.log.push_back(line);
        else report.outcome += line;
    }
    CHECK(pclose(child) == 0);
    return report;
}

static void a_sound_gpu_is_tested_once_for_each_driver() {
    const Report first = run("sound");
    CHECK(first.outcome == "tested now\nright\n" && first.log.empty());
    CHECK(run("sound").outcome == "not tested\nright\n");
    // This shows too that the fault gives wrong results if nothing tests for it.
    CHECK(run("sound", WRONG_TENSOR_CORES).outcome == "not tested\nwrong\n");
    CHECK(run("sound", WRONG_TENSOR_CORES + " MOCK_CUDA_VERSION=13010").outcome == "tested now\nright\n");
}

static void wrong_tensor_cores_are_not_used() {
    for (const std::string when : {"tested now", "not tested"}) {
        const Report report = run("tensor-cores", WRONG_TENSOR_CORES);
        CHECK(report.outcome == when + "\nright\n" && report.logs("does without tensor cores"));
    }
}

static void another_wrong_kernel_leaves_no_device() {
    for (int time = 0; time < 2; time++) {
        const Report report = run("rope", WRONG_ROPE);
        CHECK(report.outcome == "not tested\nabsent\n" && report.logs("failed the self-test: RoPE"));
    }
}

static void tensor_cores_that_lose_the_gpu_are_tried_once() {
    const Report first = run("fatal", FATAL_TENSOR_CORES);
    CHECK(first.outcome == "tested now\nabsent\n" && first.logs("lost in the self-test"));
    const Report second = run("fatal", FATAL_TENSOR_CORES);
    CHECK(second.outcome == "not tested\nright\n" && second.logs("does without tensor cores"));
}

static void a_gpu_that_is_lost_otherwise_is_tested_again() {
    const Report first = run("lost", "MOCK_CUDA_FAULTY='y * rotation.sine'");
    CHECK(first.outcome == "not tested\nabsent\n" && first.logs("the device is lost"));
    CHECK(run("lost").outcome == "tested now\nright\n");
}

int main(int argc, char ** argv) {
    if (argc > 1 && argv[1] == std::string("--report")) return report();
    return run_tests({
        {"self-test of a sound GPU", a_sound_gpu_is_tested_once_for_each_driver},
        {"self-test of wrong tensor cores", wrong_tensor_cores_are_not_used},
        {"self-test of another wrong kernel", another_wrong_kernel_leaves_no_device},
        {"self-test of tensor cores that lose the GPU", tensor_cores_that_lose_the_gpu_are_tried_once},
        {"self-test of a lost GPU", a_gpu_that_is_lost_otherwise_is_tested_again},
    }, argc, argv);
}
