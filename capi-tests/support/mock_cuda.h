// For tests on the mock of NVIDIA's driver, in kernels/emulator.
#pragma once

#include <dlfcn.h>

#include <filesystem>

#include "check.h"

inline void * of_mock(const char * name) {
    return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
}

// How often kernels that have this in their text have run.
inline int launches_with(const std::string & text) {
    return reinterpret_cast<int (*)(const char *)>(of_mock("mock_launches_with"))(text.c_str());
}

// What only the tuned kernels have in their text.
inline const std::string TUNED = "#define IS_TUNED";

// What a shell command prints. It must succeed.
inline std::string output_of(const std::string & command) {
    FILE * child = popen((command + " 2>&1").c_str(), "r");
    std::string text;
    for (char line[1000]; fgets(line, sizeof line, child);) text += line;
    if (pclose(child) != 0) throw Failure{command + " failed: " + text};
    return text;
}

// Runs this program again, since a process reads the variables once.
inline std::string output_under(const std::string & variables, const std::string & arguments) {
    return output_of(variables + " '" + std::filesystem::read_symlink("/proc/self/exe").string() + "' " + arguments);
}

inline bool contains(const std::string & text, const std::string & words) {
    return text.find(words) != text.npos;
}

// Prints all but the debug lines of the log.
inline void print_log() {
    ggml_log_set([](ggml_log_level level, const char * text, void *) {
        if (level != GGML_LOG_LEVEL_DEBUG) printf("%s%s", level == GGML_LOG_LEVEL_INFO ? "" : "WARNING: ", text);
    }, nullptr);
}
