// Which backends an app of another release gets.

#include <cstring>
#include <vector>

#include "engine.h"

// b6191 reaches a server through a function that is gone, and its tools take the RPC backend for a GPU in use.
static std::vector<ggml_backend_reg_t> registrations() {
    const bool hides_rpc = guanaco_app_is_before("b7700");
    std::vector<ggml_backend_reg_t> shown;
    for (size_t index = 0; index < ENGINE(ggml_backend_reg_count)(); index++) {
        const ggml_backend_reg_t registration = ENGINE(ggml_backend_reg_get)(index);
        if (!hides_rpc || strcmp(ggml_backend_reg_name(registration), "RPC") != 0) shown.push_back(registration);
    }
    return shown;
}

extern "C" {

size_t ggml_backend_reg_count() { return registrations().size(); }

ggml_backend_reg_t ggml_backend_reg_get(size_t index) {
    const std::vector<ggml_backend_reg_t> shown = registrations();
    return index < shown.size() ? shown[index] : nullptr;
}

// The app's plug-ins number ggml's operators differently, whatever API version they report. libggml loads its own
// without a call.
void ggml_backend_load_all() {}
void ggml_backend_load_all_from_path(const char *) {}
ggml_backend_reg_t ggml_backend_load(const char * path) {
    write_log(GGML_LOG_LEVEL_WARN, std::string("guanaco: a plug-in for another release of llama.cpp is not loaded: ") + (path ? path : ""));
    return nullptr;
}

}
