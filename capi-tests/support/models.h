// Small seeded models, made through the public functions alone.
#pragma once

#include <cstring>
#include <filesystem>
#include <regex>
#include <variant>

#include "check.h"

constexpr int N_VOCAB = 96, N_EMBD = 128, N_LAYER = 3;

// An int is written as U32, and a long as I32.
using Setting = std::variant<int, long, double, bool, std::string, std::vector<int>, std::vector<bool>, std::vector<uint64_t>,
                             std::vector<std::string>>;
// A key that starts with a dot follows the architecture's name.
using Settings = std::map<std::string, Setting>;

struct Weight {
    std::vector<int64_t> shape;
    Floats values;
    // I32 or I64, for a table of indices.
    ggml_type type = GGML_TYPE_F32;
};

using Weights = std::map<std::string, Weight>;

// Norms and scales lie near 1. Near 0, attention would be uniform and a wrong position would go unseen.
inline Weight seeded(const std::string & name, std::vector<int64_t> shape) {
    static const std::regex factor("norm(?!.*\\.bias$)|scale$|^rope_|time_mix_ln.weight"), table("embd|token_types"), rate("ssm_a$");
    shape.resize(GGML_MAX_DIMS, 1);
    Floats values(shape[0] * shape[1] * shape[2] * shape[3]);
    // An SSM's state decays only if ssm_a is negative.
    const float middle = std::regex_search(name, rate) ? -1 : std::regex_search(name, factor);
    const float spread = shape[1] == 1 ? 0.2f : std::regex_search(name, table) ? 0.5f : std::sqrt(3.0f / shape[0]);
    Random random(name);
    for (float & value : values) value = middle + spread * random();
    return {shape, values};
}

// Each row has different indices below `bound`, which is no multiple of 7.
inline Weight indices(std::vector<int64_t> shape, ggml_type type, int bound) {
    Weight table = seeded("", shape);
    for (size_t at = 0; at < table.values.size(); at++) table.values[at] = (at / shape[0] + at % shape[0] * 7) % bound;
    return {table.shape, table.values, type};
}

// Wherever there are tensors for all the `parts`, puts one in their place that has the rows of each in turn.
inline void fuse(Weights & weights, const std::vector<std::string> & parts, const std::string & whole) {
    for (const auto & [name, first] : Weights(weights)) {
        const size_t at = name.find(parts[0]);
        const auto other = [&, name = name](const std::string & part) { return std::string(name).replace(at, parts[0].size(), part); };
        if (at == name.npos || !std::all_of(parts.begin(), parts.end(), [&](auto & part) { return weights.count(other(part)); })) continue;
        Weight fused{first.shape, {}};
        const bool is_bias = name.find(".bias") != name.npos;
        const int64_t n_matrices = first.shape[is_bias ? 1 : 2];
        for (int64_t matrix = 0; matrix < n_matrices; matrix++) {
            for (const std::string & part : parts) {
                const Floats & values = weights[other(part)].values;
                const size_t len = values.size() / n_matrices;
                fused.values.insert(fused.values.end(), values.begin() + matrix * len, values.begin() + (matrix + 1) * len);
            }
        }
        fused.shape[!is_bias] = fused.values.size() / n_matrices / (is_bias ? 1 : first.shape[0]);
        for (const std::string & part : parts) weights.erase(other(part));
        weights[other(whole)] = fused;
    }
}

inline void fuse_attention(Weights & weights) {
    fuse(weights, {".attn_q.", ".attn_k.", ".attn_v."}, ".attn_qkv.");
}

inline void fuse_experts(Weights & weights) {
    fuse(weights, {"ffn_gate_exps.", "ffn_up_exps."}, "ffn_gate_up_exps.");
}

using Metadata = std::unique_ptr<gguf_context, void (*)(gguf_context *)>;

inline Metadata metadata(const std::string & architecture, const Settings & settings) {
    Metadata file(gguf_init_empty(), gguf_free);
    gguf_set_val_str(file.get(), "general.architecture", architecture.c_str());
    for (const auto & [name, setting] : settings) {
        const std::string full = name[0] == '.' ? architecture + name : name;
        const char * key = full.c_str();
        if (auto * count = std::get_if<int>(&setting)) gguf_set_val_u32(file.get(), key, *count);
        if (auto * index = std::get_if<long>(&setting)) gguf_set_val_i32(file.get(), key, *index);
        if (auto * number = std::get_if<double>(&setting)) gguf_set_val_f32(file.get(), key, *number);
        if (auto * flag = std::get_if<bool>(&setting)) gguf_set_val_bool(file.get(), key, *flag);
        if (auto * text = std::get_if<std::string>(&setting)) gguf_set_val_str(file.get(), key, text->c_str());
        if (auto * list = std::get_if<std::vector<int>>(&setting)) {
            gguf_set_arr_data(file.get(), key, GGUF_TYPE_INT32, list->data(), list->size());
        }
        if (auto * list = std::get_if<std::vector<uint64_t>>(&setting)) {
            gguf_set_arr_data(file.get(), key, GGUF_TYPE_UINT64, list->data(), list->size());
        }
        if (auto * list = std::get_if<std::vector<std::string>>(&setting)) {
            std::vector<const char *> texts;
            for (const std::string & text : *list) texts.push_back(text.c_str());
            gguf_set_arr_str(file.get(), key, texts.data(), texts.size());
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
    for (const auto & [name, weight] : weights) bytes += 2 * ggml_tensor_overhead() + sizeof(int64_t) * weight.values.size();
    const std::unique_ptr<ggml_context, void (*)(ggml_context *)> arena(ggml_init({bytes, nullptr, false}), ggml_free);
    for (const auto & [name, weight] : weights) {
        const bool is_matrix = weight.type == GGML_TYPE_F32 && weight.shape[1] > 1;
        const ggml_type own = is_matrix && weight.shape[0] % ggml_blck_size(type) == 0 ? type : weight.type;
        ggml_tensor * tensor = ggml_set_name(ggml_new_tensor(arena.get(), own, GGML_MAX_DIMS, weight.shape.data()), name.c_str());
        if (own == GGML_TYPE_I32) std::copy(weight.values.begin(), weight.values.end(), (int32_t *) tensor->data);
        else if (own == GGML_TYPE_I64) std::copy(weight.values.begin(), weight.values.end(), (int64_t *) tensor->data);
        else ggml_quantize_chunk(own, weight.values.data(), tensor->data, 0, ggml_nrows(tensor), tensor->ne[0], nullptr);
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
    std::function<void(Weights &)> edit = {};

    Metadata header() const {
        Settings all = settings;
        all.insert({
            {"tokenizer.ggml.model", std::string("no_vocab")},
            {".vocab_size", N_VOCAB},
            {".context_length", 1024},
            {".embedding_length", N_EMBD},
            {".block_count", N_LAYER},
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
        llama_model_params params = llama_model_default_params();
        params.load_mtp = true;
        CHECK(llama_model_ptr(llama_model_init_from_user(header().get(), add, &all, params)));
        const std::regex unwanted(without), pattern(renamed.first);
        Weights kept;
        for (const auto & [name, weight] : all) {
            if (!std::regex_search(name, unwanted)) kept[std::regex_replace(name, pattern, renamed.second)] = weight;
        }
        for (const auto & [name, shape] : added) kept[name] = seeded(name, shape);
        if (edit) edit(kept);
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

// Gemma 3 with a sliding window of 16 in two layers of the three.
inline llama_model * window_model() {
    const Blueprint blueprint{"gemma3", {{".attention.sliding_window", 16}, {".attention.sliding_window_pattern", 3}}};
    static const llama_model_ptr model = load(blueprint.write("window"));
    return model.get();
}
