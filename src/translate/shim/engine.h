// What the files of the translating library share.
#pragma once

#include <llama.h>

#include <string>

// Defined in ../src/lib.rs.
enum Struct { MODEL_PARAMS, CONTEXT_PARAMS, QUANTIZE_PARAMS, PERF_CONTEXT_DATA };
extern "C" {
void * guanaco_engine_function(const char * name);
bool guanaco_app_is_before(const char * release);
void guanaco_from_app(Struct of, const void * theirs, void * ours);
void guanaco_to_app(Struct of, const void * ours, void * theirs);
}

// libllama's or libggml's own function of this name. A plain call would reach this library's, if it has one.
#define ENGINE(function) \
    ([] { \
        static void * const address = guanaco_engine_function(#function); \
        return reinterpret_cast<decltype(&function)>(address); \
    }())

// Starts the definition of an export whose name llama.h declares with another type.
#define REDEFINE(result, name, parameters) \
    result redefined_##name parameters asm(#name); \
    result redefined_##name parameters

inline void write_log(ggml_log_level level, const std::string & line) {
    ggml_log_callback callback;
    void * user_data;
    llama_log_get(&callback, &user_data);
    callback(level, (line + "\n").c_str(), user_data);
}
