// The devices that tests run on, and what the library logs about them.
#pragma once

#include <ggml-backend.h>

#include <sstream>

#include "runs.h"

using Devices = std::vector<ggml_backend_dev_t>;

// Those that TEST_DEVICES lists with commas, or else the two simulated GPUs of src/ggml/tests/examples/ggml_mock.rs.
inline const Devices & test_devices() {
    static const Devices devices = [] {
        const char * asked = getenv("TEST_DEVICES");
        const auto target = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
        if (!asked) CHECK(ggml_backend_load((target / "release/examples/libggml_mock.so").c_str()));
        std::istringstream names(asked ? asked : "Mock0,Mock1");
        Devices found;
        for (std::string name; getline(names, name, ',');) {
            found.push_back(ggml_backend_dev_by_name(name.c_str()));
            CHECK(found.back());
        }
        return found;
    }();
    return devices;
}

inline llama_model_ptr load_on(Devices devices, const std::string & path, std::function<void(llama_model_params &)> change = {}) {
    llama_model_params params = llama_model_default_params();
    devices.push_back(nullptr);
    params.devices = devices.data();
    params.n_gpu_layers = -1;
    if (change) change(params);
    llama_model_ptr model(llama_model_load_from_file(path.c_str(), params));
    CHECK(model);
    return model;
}

// What -cmoe does.
inline void keep_experts_on_host(llama_model_params & params) {
    static const llama_model_tensor_buft_override overrides[] = {{"_exps", ggml_backend_cpu_buffer_type()}, {}};
    params.tensor_buft_overrides = overrides;
}

// An F32 KV cache and no flash attention, so that rounding does not decide which experts are picked.
inline void exact(llama_context_params & params) {
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
}

// Collects every line that is logged while it lives.
class Log {
public:
    Log() {
        llama_log_get(&outer, &outer_data);
        llama_log_set([](ggml_log_level level, const char * line, void * self) {
            auto * log = static_cast<Log *>(self);
            log->text += line;
            log->outer(level, line, log->outer_data);
        }, this);
    }

    ~Log() { llama_log_set(outer, outer_data); }

    // The groups of the pattern's last match, or nothing.
    std::vector<double> numbers(const std::string & pattern) const {
        const std::regex regex(pattern);
        std::vector<double> found;
        for (std::sregex_iterator match(text.begin(), text.end(), regex), end; match != end; ++match) {
            found.clear();
            for (size_t group = 1; group < match->size(); group++) found.push_back(std::stod(match->str(group)));
        }
        return found;
    }

    // The MiB in the last line about a device's buffer, or 0.
    double size(ggml_backend_dev_t device, const std::string & purpose) const {
        const auto found = numbers(ggml_backend_dev_name(device) + (" " + purpose) + R"( size = +([\d.]+) MiB)");
        return found.empty() ? 0 : found[0];
    }

    bool has(const std::string & words) const { return text.find(words) != std::string::npos; }

private:
    std::string text;
    ggml_log_callback outer;
    void * outer_data;
};
