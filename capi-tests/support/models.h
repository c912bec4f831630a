// Small seeded models, made through the public functions alone.
#pragma once

#include <cstring>
#include <filesystem>
#include <regex>
#include <variant>

#include "check.h"

constexpr int N_VOCAB = 96, WIDTH = 128, N_LAYERS = 3;

using Setting = std::variant<int, double, bool, std::string, std::vector<int>, std::vector<bool>>;
// A key that starts with a dot follows the architecture's name.
using Settings = std::map<std::string, Setting>;

struct Weight {
    std::vector<int64_t> shape;
    Floats values;
};

using Weights = std::map<std::string, Weight>;

// Norms and scales lie near 1. Near 0, attention would be uniform and a wrong position would go unseen.
inline Weight seeded(const std::string & name, std::vector<int64_t> shape) {
    static const std::regex factor("norm(?!.*\\.bias$)|scale$|^rope_|time_mix_ln.weight"), table("embd|token_types"), rate("ssm_a$");
    shape.resize(GGML_MAX_DIMS, 1);
    Floats values(shape[0] * shape[1] * shape[2] * shape[3]);
    // A state decays only if its rate is negative.
    const float middle = std::regex_search(name, rate) ? -1 : std::regex_search(name, factor);
    const float spread = shape[1] == 1 ? 0.2f : std::regex_search(name, table) ? 0.5f : std::sqrt(3.0f / shape[0]);
    Random random(name);
    for (float & value : values) value = middle + spread * random();
    return {shape, values};
}

using Metadata = std::unique_ptr<gguf_context, void (*)(gguf_context *)>;

inline Metadata metadata(const std::string & architecture, const Settings & settings) {
    Metadata file(gguf_init_empty(), gguf_free);
    gguf_set_val_str(file.get(), "general.architecture", architecture.c_str());
    for (const auto & [name, setting] : settings) {
        const std::string full = name[0] == '.' ? architecture + name : name;
        const char * key = full.c_str();
        if (auto * count = std::get_if<int>(&setting)) gguf_set_val_u32(file.get(), key, *count);
        if (auto * number = std::get_if<double>(&setting)) gguf_set_val_f32(file.get(), key, *number);
        if (auto * flag = std::get_if<bool>(&setting)) gguf_set_val_bool(file.get(), key, *flag);
        if (auto * text = std::get_if<std::string>(&setting)) gguf_set_val_str(file.get(), key, text->c_str());
        if (auto * list = std::get_if<std::vector<int>>(&setting)) {
            gguf_set_arr_data(file.get(), key, GGUF_TYPE_INT32, list->data(), list->size());
        }
        if (auto * list = std::get_if<std::vector<bool>>(&setting)) {
            const std::vector<char> bytes(list->begin(), list->end());
            gguf_set_arr_data(file.get(), key, GGUF_TYPE_BOOL, bytes.data(), bytes.size());
        }
    }
    return file;
}

// Matrices are stored as `type`, and vectors as F32.
inline void write_gguf(const std::string & path, const Metadata & file, const Weights & weights, ggml_type type = GGML_TYPE_F32) {
    size_t bytes = ggml_tensor_overhead();
    for (const auto & [name, weight] : weights) bytes += 2 * ggml_tensor_overhead() + sizeof(float) * weight.values.size();
    const std::unique_ptr<ggml_context, void (*)(ggml_context *)> arena(ggml_init({bytes, nullptr, false}), ggml_free);
    for (const auto & [name, weight] : weights) {
        const ggml_type own = weight.shape[1] > 1 ? type : GGML_TYPE_F32;
        ggml_tensor * tensor = ggml_set_name(ggml_new_tensor(arena.get(), own, GGML_MAX_DIMS, weight.shape.data()), name.c_str());
        ggml_quantize_chunk(own, weight.values.data(), tensor->data, 0, ggml_nrows(tensor), tensor->ne[0], nullptr);
        gguf_add_tensor(file.get(), tensor);
    }
    CHECK(gguf_write_to_file(file.get(), path.c_str(), false));
}

struct Blueprint {
    std::string architecture = "llama";
    // Beside the usual ones, or in their place.
    Settings settings = {};
    // The optional tensors to leave out.
    std::string without = "scale$|bias$|^rope_";
    ggml_type type = GGML_TYPE_F32;
    // Tensors that llama.cpp requires and we do not, and a pattern in names with what it has in its place.
    std::map<std::string, std::vector<int64_t>> added = {};
    std::pair<std::string, std::string> renamed = {"^$", ""};

    Metadata header() const {
        Settings all = settings;
        all.insert({
            {"tokenizer.ggml.model", std::string("no_vocab")},
            {".vocab_size", N_VOCAB},
            {".context_length", 1024},
            {".embedding_length", WIDTH},
            {".block_count", N_LAYERS},
            {".feed_forward_length", 96},
            {".attention.head_count", 2},
            {".attention.head_count_kv", 1},
            {".attention.layer_norm_epsilon", 1e-5},
            {".attention.layer_norm_rms_epsilon", 1e-5},
        });
        return metadata(architecture, all);
    }

    // The library says which tensors the architecture has, and of what shapes.
    Weights weights() const {
        Weights all;
        const auto add = [](ggml_tensor * tensor, void * all) {
            static_cast<Weights *>(all)->emplace(tensor->name, seeded(tensor->name, {tensor->ne, tensor->ne + GGML_MAX_DIMS}));
        };
        CHECK(llama_model_ptr(llama_model_init_from_user(header().get(), add, &all, llama_model_default_params())));
        const std::regex unwanted(without), pattern(renamed.first);
        Weights kept;
        for (const auto & [name, weight] : all) {
            if (!std::regex_search(name, unwanted)) kept[std::regex_replace(name, pattern, renamed.second)] = weight;
        }
        for (const auto & [name, shape] : added) kept[name] = seeded(name, shape);
        return kept;
    }

    // A file that is there is kept, so that values can be recorded from the very models that we made.
    std::string write(const std::string & name) const {
        const std::string path = name + ".gguf";
        if (!std::filesystem::exists(path)) write_gguf(path, header(), weights(), type);
        return path;
    }
};

inline llama_model_ptr load(const std::string & path, llama_model_params params = llama_model_default_params()) {
    static ggml_backend_dev_t no_devices[] = {nullptr};
    params.devices = no_devices;
    return llama_model_ptr(llama_model_load_from_file(path.c_str(), params));
}

inline llama_model * plain_model() {
    static const llama_model_ptr model = load(Blueprint().write("plain"));
    return model.get();
}

// Gemma 3 with a window of 16 in two layers of the three.
inline llama_model * window_model() {
    const Blueprint blueprint{"gemma3", {{".attention.sliding_window", 16}, {".attention.sliding_window_pattern", 3}}};
    static const llama_model_ptr model = load(blueprint.write("window"));
    return model.get();
}
