// Which weights are copied, and which are read from the mapped file.
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <fstream>

#include "support/processes.h"
#include "support/runs.h"

constexpr size_t MIB = 1 << 20;

// Stands in for a system that reports free memory and then refuses it.
static bool refuses_large_allocations = false;

extern "C" void * mmap(void * address, size_t size, int protection, int flags, int descriptor, off_t offset) noexcept {
    static const auto real = reinterpret_cast<decltype(&mmap)>(dlsym(RTLD_NEXT, "mmap"));
    if (refuses_large_allocations && flags & MAP_ANONYMOUS && size > 8 * MIB) return errno = ENOMEM, MAP_FAILED;
    return real(address, size, protection, flags, descriptor, offset);
}

extern "C" void * mmap64(void * address, size_t size, int protection, int flags, int descriptor, off64_t offset) noexcept {
    return mmap(address, size, protection, flags, descriptor, offset);
}

// 19 MiB of matrices that the CPU repacks.
static std::string quantized_model(const std::string & name = "quantized") {
    const Settings settings{{".feed_forward_length", 4096}, {".block_count", 12}};
    static const std::string original = Blueprint{"llama", settings, "scale$|bias$|^rope_|^output.weight", GGML_TYPE_Q8_0}.write("original");
    std::filesystem::copy_file(original, name + ".gguf", std::filesystem::copy_options::overwrite_existing);
    return name + ".gguf";
}

static Floats logits(const llama_model_ptr & model) {
    CHECK(model);
    return decode(start(model.get(), [](auto & params) { params.n_batch = params.n_ubatch = 4, params.n_threads = params.n_threads_batch = 1; }), {{0, 0, 4}});
}

static size_t mapped_bytes(const std::string & path) {
    size_t bytes = 0;
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
        size_t start, end;
        if (line.find("/" + path) != line.npos && sscanf(line.c_str(), "%zx-%zx", &start, &end) == 2) bytes += end - start;
    }
    return bytes;
}

static void allow_more(int resource, const std::string & usage, size_t bytes) {
    std::ifstream status("/proc/self/status");
    size_t kibibytes = 0;
    for (std::string word; status >> word && word != usage;) {}
    status >> kibibytes;
    const rlimit limit{1024 * kibibytes + bytes, RLIM_INFINITY};
    CHECK(setrlimit(resource, &limit) == 0);
}

static void a_repacked_model_outlives_its_file() {
    const std::string path = quantized_model("overwritten");
    const auto model = load(path);
    const Floats expected = logits(model);
    CHECK(mapped_bytes(path) == 0);
    std::ofstream(path) << "something else";
    CHECK(logits(model) == expected);
    llama_model_save_to_file(model.get(), "saved.gguf");
    CHECK(errors.empty() && logits(load("saved.gguf")) == expected);
}

static void without_repacking_the_weights_stay_mapped() {
    llama_model_params params = llama_model_default_params();
    params.use_extra_bufts = false;
    const std::string path = quantized_model();
    const auto model = load(path, params);
    CHECK(model && mapped_bytes(path) > 18 * MIB);
}

static void free_memory_heeds_limits() {
    for (const auto & [resource, usage] : {std::pair{RLIMIT_AS, "VmSize:"}, std::pair{RLIMIT_DATA, "VmData:"}}) {
        in_child([resource = resource, usage = usage] {
            allow_more(resource, usage, 100 * MIB);
            size_t free, total;
            ggml_backend_dev_memory(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), &free, &total);
            CHECK(free > 90 * MIB && free <= 101 * MIB && total >= free);
        });
    }
}

static void a_model_larger_than_memory_stays_mapped() {
    const std::string path = quantized_model();
    const Floats expected = logits(load(path));
    in_child([&] {
        allow_more(RLIMIT_DATA, "VmData:", 16 * MIB);
        const auto model = load(path);
        CHECK(errors.empty() && mapped_bytes(path) > 18 * MIB && logits(model) == expected);
    });
}

static void a_refused_allocation_falls_back_to_the_mapping() {
    const std::string path = quantized_model();
    const Floats expected = logits(load(path));
    refuses_large_allocations = true;
    const auto model = load(path);
    refuses_large_allocations = false;
    CHECK(mapped_bytes(path) > 18 * MIB && logits(model) == expected);
}

int main(int argc, char ** argv) {
    Tests tests{
        {"a repacked model outlives its file", a_repacked_model_outlives_its_file},
        {"without repacking the weights stay mapped", without_repacking_the_weights_stay_mapped},
        {"a refused allocation falls back to the mapping", a_refused_allocation_falls_back_to_the_mapping},
    };
    // Valgrind itself needs the memory that a cap takes away.
    if (!under_valgrind()) {
        tests.insert(tests.end(), {
            {"free memory heeds limits", free_memory_heeds_limits},
            {"a model larger than memory stays mapped", a_model_larger_than_memory_stays_mapped},
        });
    }
    return run_tests(tests, argc, argv);
}
