// Assertions, the log, and comparison with values recorded from llama.cpp.
#pragma once

#include <llama-cpp.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

using Floats = std::vector<float>;

// The errors that the library has logged in this test.
inline std::vector<std::string> errors;

struct Failure {
    std::string what;
};

#define CHECK(...) \
    ((__VA_ARGS__) ? void() : throw Failure{std::string(__FILE__) + ":" + std::to_string(__LINE__) + ": " #__VA_ARGS__})

// Whether exactly one error has been logged since the last call, and it has these words.
inline bool logged(const std::string & words) {
    const bool found = errors.size() == 1 && errors[0].find(words) != std::string::npos;
    if (found) errors.clear();
    return found;
}

// The same numbers on every platform, from -1 to 1.
class Random {
public:
    explicit Random(const std::string & seed) {
        for (unsigned char byte : seed) state = (state ^ byte) * 0x100000001b3;
    }

    float operator()() {
        state = state * 6364136223846793005 + 1442695040888963407;
        return float(state >> 40) / (1 << 23) - 1;
    }

private:
    uint64_t state = 0xcbf29ce484222325;
};

inline double root_mean_square(const Floats & values) {
    double sum = 0;
    for (float value : values) sum += double(value) * value;
    return std::sqrt(sum / values.size());
}

// Whether two results differ by no more than rounding.
inline bool near(const Floats & a, const Floats & b, double tolerance = 0.005) {
    if (a.empty() || a.size() != b.size()) return false;
    Floats differences(a.size());
    std::transform(a.begin(), a.end(), b.begin(), differences.begin(), std::minus<>());
    return root_mean_square(differences) <= tolerance * root_mean_square(a);
}

// Random projections. Each moves by about the root mean square of any change to the values.
using Fingerprint = std::array<float, 6>;
using Recorded = std::map<std::string, Fingerprint>;

inline Fingerprint fingerprint(const Floats & values) {
    Random random("projections");
    Fingerprint sums{};
    for (float & sum : sums) {
        for (float value : values) sum += (random() < 0 ? -value : value) / std::sqrt(float(values.size()));
    }
    return sums;
}

// Whether the program was run with --record. See README.md.
inline bool is_recording = false;

// When recording, prints the line for the file in recorded/ instead.
inline void expect_recorded(const Recorded & recorded, const std::string & name, const Floats & values, double error = 0.01) {
    const Fingerprint found = fingerprint(values);
    if (is_recording) {
        printf("{\"%s\", {%.5g, %.5g, %.5g, %.5g, %.5g, %.5g}},\n", name.c_str(), found[0], found[1], found[2], found[3],
               found[4], found[5]);
        fflush(stdout);
        return;
    }
    if (!recorded.count(name)) throw Failure{"nothing is recorded for " + name};
    const double tolerance = error * root_mean_square(values);
    for (size_t at = 0; at < found.size(); at++) {
        if (!(std::abs(found[at] - recorded.at(name)[at]) <= tolerance)) throw Failure{name + " differs from its recorded values"};
    }
}

using Tests = std::vector<std::pair<std::string, std::function<void()>>>;

inline bool under_valgrind() {
    return getenv("LD_PRELOAD") && strstr(getenv("LD_PRELOAD"), "vgpreload");
}

// The exit status of a program that has no test of the name that was asked for. xtask knows it too.
constexpr int NO_TEST_MATCHES = 77;

// Runs the tests whose names contain the program's argument, or all.
inline int run_tests(const Tests & tests, int argc, char ** argv) {
    is_recording = argc > 1 && !strcmp(argv[1], "--record");
    const char * word = argc > 1 + is_recording ? argv[1 + is_recording] : nullptr;
    llama_log_set([](ggml_log_level level, const char * text, void *) {
        static std::mutex mutex;
        const std::lock_guard lock(mutex);
        if (level == GGML_LOG_LEVEL_ERROR) errors.push_back(text);
    }, nullptr);
    llama_backend_init();
    int n_run = 0, n_failed = 0;
    for (const auto & [name, test] : tests) {
        if (word && name.find(word) == std::string::npos) continue;
        n_run++;
        errors.clear();
        try {
            test();
            if (word && !is_recording) printf("passed %s\n", name.c_str());
        } catch (const Failure & failure) {
            fprintf(stderr, "FAILED %s: %s\n", name.c_str(), failure.what.c_str());
            for (const std::string & error : errors) fprintf(stderr, "  %s", error.c_str());
            n_failed++;
        }
    }
    if (n_run == 0) return fprintf(stderr, "no test matches '%s'\n", word ? word : ""), NO_TEST_MATCHES;
    return n_failed > 0;
}
