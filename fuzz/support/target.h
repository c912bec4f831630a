// What every target shares. A target defines `attempt` and `seeds`, and is built in one of two ways:
// with FUZZING for libFuzzer, or as a plain program that tries its seeds and the files that it is given.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "../../capi-tests/support/runs.h"
#include "../../capi-tests/support/vocabularies.h"

using Bytes = std::string;

// Hands one input to the library, and throws if an invariant is broken. Returns whether the input was accepted.
static bool attempt(const Bytes & input);

// Inputs to start from. All must be accepted.
static std::vector<Bytes> seeds();

// A file in memory, for the functions that take a path.
class MemoryFile {
public:
    explicit MemoryFile(const Bytes & bytes = "") { write(bytes); }
    MemoryFile(const MemoryFile &) = delete;
    ~MemoryFile() { close(descriptor); }

    void write(const Bytes & bytes) const { CHECK(pwrite(descriptor, bytes.data(), bytes.size(), 0) == ssize_t(bytes.size())); }

    const int descriptor = memfd_create("input", 0);
    const std::string path = "/proc/self/fd/" + std::to_string(descriptor);
};

inline Bytes read_file(const std::string & path) {
    std::ifstream file(path, std::ios::binary);
    CHECK(file.is_open());
    std::stringstream bytes;
    bytes << file.rdbuf();
    return bytes.str();
}

inline Metadata parse_header(const Bytes & bytes) {
    return {gguf_init_from_buffer(bytes.data(), bytes.size(), {true, nullptr}), gguf_free};
}

inline Bytes header_bytes(const Metadata & file) {
    Bytes bytes(gguf_get_meta_size(file.get()), 0);
    gguf_get_meta_data(file.get(), bytes.data());
    return bytes;
}

inline llama_model_ptr load_vocabulary(const Bytes & header) {
    llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    return load(MemoryFile(header).path, params);
}

// The library turns a panic into an error. Here that is a failure too.
inline bool attempt_without_panic(const Bytes & input) {
    errors.clear();
    const bool accepted = attempt(input);
    for (const std::string & error : errors) CHECK(error.substr(error.find(':') + 1) != " internal error\n");
    return accepted;
}

#ifdef FUZZING

// Starts the library, and writes the seeds into the folder that the variable SEEDS names.
extern "C" int LLVMFuzzerInitialize(int *, char ***) {
    run_tests({}, 0, nullptr);
    if (const char * folder = getenv("SEEDS")) {
        int count = 0;
        for (const Bytes & seed : seeds()) std::ofstream(folder + ("/seed-" + std::to_string(count++)), std::ios::binary) << seed;
    }
    return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char * data, size_t size) {
    try {
        attempt_without_panic(Bytes(data, size));
    } catch (const Failure & failure) {
        fprintf(stderr, "FAILED %s\n", failure.what.c_str());
        for (const std::string & error : errors) fprintf(stderr, "  %s", error.c_str());
        abort();
    }
    return 0;
}

#else

int main(int argc, char ** argv) {
    Tests tests{{"seeds", [] {
        int count = 0;
        for (const Bytes & seed : seeds()) {
            if (!attempt_without_panic(seed)) throw Failure{"seed " + std::to_string(count) + " is refused"};
            count++;
        }
    }}};
    for (int at = 1; at < argc; at++) tests.emplace_back(argv[at], [=] { attempt_without_panic(read_file(argv[at])); });
    return run_tests(tests, 0, nullptr);
}

#endif
