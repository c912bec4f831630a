// The tuner, on the mock driver of kernels/emulator. Each run is a process of its own.
#include "../support/device_graphs.h"
#include "../support/mock_cuda.h"
#include "../support/models.h"

// What only one variant of the mul_mat below has in its text. The tuner tries them in this order.
const std::string FIRST = "#define FRAGMENTS 2u\n#define TILE_COLUMNS 64u", SECOND = "#define FRAGMENTS 1u",
                  THIRD = "#define TILE_COLUMNS 128u\n#define STAGES 3u\n#define RING_BYTES 18432u\n#define RESIDENT 2u";

static std::string slow(const std::string & text) {
    return " MOCK_CUDA_SLOW='" + text + "'";
}

static std::string fatal(const std::string & text) {
    return " MOCK_CUDA_FAULTY='" + text + "'";
}

// Two operands of the tensor cores' instruction are swapped.
static std::string wrong(const std::string & text) {
    return fatal(text) + " MOCK_CUDA_OLD='activations.z, activations.w' MOCK_CUDA_NEW='activations.w, activations.z'";
}

// What a child process does. It prints the log, whether the result is right, and which kernel gave it.
static int report() try {
    print_log();
    const Build build = [] { return OP(mul_mat, any({64, 20}, GGML_TYPE_F16), any({64, 70})); };
    compute("tuner", build, true);
    const std::pair<std::string, const char *> kernels[] = {{FIRST, "first"}, {SECOND, "second"}, {THIRD, "third"}, {"computes TILE rows", "shared"}};
    std::vector<int> before;
    for (const auto & [text, name] : kernels) before.push_back(launches_with(text));
    printf(near(compute("tuner", build, false), compute("tuner", build, true), F16_ERROR) ? "right" : "wrong");
    for (size_t index = 0; index < before.size(); index++) {
        if (launches_with(kernels[index].first) > before[index]) printf(" by the %s", kernels[index].second);
    }
    return 0;
} catch (const Failure &) {
    return printf("failed"), 0;
}

// Each cache starts as a copy of one that has the self-test's verdict.
static std::string run(const std::string & cache, const std::string & variables = "") {
    static const std::string tested = output_under("GUANACO_GPU_VARIANT=shared GUANACO_KERNEL_CACHE=tested", "--report");
    CHECK(contains(tested, "right by the shared"));
    if (!std::filesystem::exists(cache)) std::filesystem::copy("tested", cache);
    const std::string output = output_under(variables + " GUANACO_KERNEL_CACHE=" + cache, "--report");
    return std::regex_replace(output, std::regex("loaded the .*\n"), "");
}

static void the_fastest_that_agrees_is_kept() {
    const std::string output = run("mixed", "GUANACO_GPU_TUNE=1" + slow(FIRST) + wrong(SECOND));
    CHECK(contains(output, "WARNING: CUDA0 does without its kernel \"prefill-64rows-64columns\""));
    CHECK(contains(output, "* prefill-128rows-128columns") && contains(output, "right by the third"));
    CHECK(run("mixed") == "right by the third");
    // This shows too that the fault gives wrong results if nothing tests for it.
    CHECK(run("mixed", wrong(THIRD)) == "wrong by the third");
}

static void first_use_says_so_and_goes_on_past_a_wrong_variant() {
    const std::string output = run("wrong", wrong(FIRST));
    CHECK(contains(output, "CUDA0 is tuning its kernels") && contains(output, "right by the second"));
    CHECK(run("wrong", wrong(FIRST)) == "right by the second");
    CHECK(contains(run("wrong", "MOCK_CUDA_VERSION=13010"), "is tuning its kernels"));
}

static void the_shared_kernels_may_win() {
    CHECK(contains(run("slow", slow(TUNED)), "right by the shared"));
}

static void a_variant_that_loses_the_gpu_is_tried_once() {
    CHECK(contains(run("fatal", fatal(FIRST)), "failed"));
    const std::string output = run("fatal", fatal(FIRST));
    CHECK(contains(output, "uses only the shared kernels") && contains(output, "right by the shared"));
    // A search starts afresh.
    CHECK(contains(run("fatal", "GUANACO_GPU_TUNE=1"), "right by the first"));
    CHECK(run("fatal") == "right by the first");
}

// Its weights are F32, so only attention has variants.
static void doctor_prints_a_table() {
    const Settings small = {{".block_count", 1}, {".embedding_length", 16}, {".feed_forward_length", 16}, {".attention.head_count", 1}};
    Dl_info library;
    CHECK(dladdr(dlsym(RTLD_DEFAULT, "llama_decode"), &library));
    const std::string doctor = "'" + (std::filesystem::path(library.dli_fname).parent_path() / "../bin/guanaco").string() + "' doctor --device CUDA0 --tune ";
    const std::string table = output_of("MOCK_CUDA_CORES=1" + slow("#define CELLS 64u") + " " + doctor + Blueprint{"llama", small}.write("small"));
    CHECK(std::regex_search(table, std::regex("flash_attn, 1 heads on 1, K F16 16, V F16 16; up to 32 tokens\n +shared +20.0 us\n"
                                              " +attention-16queries-64cells +1010.0 us\n +\\* attention-16queries-128cells +11.0 us\n")));
    CHECK(contains(table, "over 256 tokens") && std::regex_search(table, std::regex("shapes tuned +5,")));
    CHECK(contains(output_of("! " + doctor + "missing.gguf"), "FAILED: the model does not load"));
}

int main(int argc, char ** argv) {
    if (argc > 1 && argv[1] == std::string("--report")) return report();
    return run_tests({
        {"tuner with a slow and a wrong variant", the_fastest_that_agrees_is_kept},
        {"tuner on first use", first_use_says_so_and_goes_on_past_a_wrong_variant},
        {"tuner with only slow variants", the_shared_kernels_may_win},
        {"tuner with a fatal variant", a_variant_that_loses_the_gpu_is_tried_once},
        {"tuner under guanaco doctor", doctor_prints_a_table},
    }, argc, argv);
}
